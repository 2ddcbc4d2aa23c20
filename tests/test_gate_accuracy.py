"""The accuracy table and the rules for special values, on every back end."""

import math

import pytest
import torch
from gate_checks import check, each_dtype, extras, pair, randn, run
from gatings import GATINGS

import glu_ext
from glu_ext.reference import ACTIVATIONS, Gating

INF, NAN = math.inf, math.nan
each_activation = pytest.mark.parametrize("activation", ACTIVATIONS)
each_gating = pytest.mark.parametrize("gating", GATINGS.values(), ids=GATINGS)
EVERY_GATING = [*ACTIVATIONS, *GATINGS.values()]


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).short().view(dtype)


def wide_sweep(dtype):
    """Dense where the curves bend and in their tails, then every magnitude that there is."""
    info = torch.finfo(dtype)
    magnitudes = torch.logspace(
        math.log2(info.tiny), math.log2(info.max) - 0.01, 2000, base=2, dtype=torch.float64
    )
    corners = torch.tensor([0, 2, 6, info.max, INF, NAN], dtype=torch.float64)
    positive = torch.cat([magnitudes, corners]).to(dtype)
    dense = [torch.empty(12000, dtype=dtype).uniform_(-end, end) for end in (2.5, 13, 110)]
    return torch.cat([*dense, positive, -positive])


def gates_of(dtype, device):
    return (every_value(dtype) if dtype.itemsize == 2 else wide_sweep(dtype)).to(device)


def nonzero_like(x):
    values = randn(*x.shape, device=x.device, dtype=x.dtype)
    return values.masked_fill(values.abs() < 0.01, 1)


@each_dtype()
@each_activation
def test_the_table_holds_for_every_gate(backend, activation, dtype):
    gate = gates_of(dtype, backend)
    check(gate, nonzero_like(gate), grad=nonzero_like(gate), gating=activation)


@each_dtype([torch.float16, torch.bfloat16])
def test_every_16_bit_value_passes_through_up_and_grad(backend, dtype):
    values = every_value(dtype).to(backend)
    ones = torch.ones_like(values)
    check(0.75 * ones, values, grad=ones, gating="identity", wanted=["up"])
    check(0.75 * ones, ones, grad=values.nan_to_num(), gating="identity")


@each_dtype([torch.float16, torch.bfloat16])
def test_products_are_rounded_once_to_nearest_even(backend, dtype):
    gate, up = pair(5000, device=backend, dtype=dtype)
    assert torch.equal(glu_ext.bilinear(gate, up), (gate.float() * up.float()).to(dtype))


def test_float16_has_float32s_range_inside(backend):
    gate = torch.tensor([300.0, 60000.0, -17.0, -20.0], device=backend).half()
    up = torch.tensor([0.01, 1e-5, 60000.0, 60000.0], device=backend).half()
    for activation in ("relu2", "silu"):
        assert check(gate, up, gating=activation)["out"].isfinite().all()


@each_dtype()
@each_gating
def test_the_table_holds_with_other_fields(backend, gating, dtype):
    gate = gates_of(dtype, backend)[::3].contiguous()
    up = nonzero_like(gate) * torch.tensor([1, 4, 30], device=backend)[torch.arange(len(gate)) % 3]
    # A larger gradient times the largest gates would leave float32's range on the way.
    check(gate, up, grad=nonzero_like(gate).clamp(-1, 1), gating=gating)


@each_dtype()
@each_activation
def test_every_activation_takes_the_general_fields_and_tensors(backend, activation, dtype):
    kind = {"device": backend, "dtype": dtype}
    gating = Gating(
        activation, gate_scale=1.25, gate_limit=5, up_limit=3, activation_limit=4, up_offset=0.5
    )
    tensors = extras((37, 83), beta=activation == "silu", **kind)
    check(*pair(37, 83, **kind), gating=gating, **tensors)


@each_dtype([torch.float32, torch.bfloat16])
@each_gating
def test_summed_gradients_with_other_fields(backend, gating, dtype):
    tensors = extras((50, 70), beta=gating.activation == "silu", device=backend)
    check(*pair(50, 70, device=backend, dtype=dtype), gating=gating, **tensors)


@each_dtype()
@pytest.mark.parametrize("name", ["gate_bias", "up_bias", "beta", "row_scale"])
def test_each_tensor_alone_and_in_its_own_dtype(backend, name, dtype):
    tensor = extras((9, 45), device=backend, dtype=torch.bfloat16)[name]
    for own in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        check(*pair(9, 45, device=backend, dtype=dtype), **{name: tensor.to(own)})


@pytest.mark.parametrize("shape", [(40000, 3), (2, 70001), (400, 400)], ids=str)
def test_long_sums_of_like_terms_do_not_drift(backend, shape):
    # Equal terms round the same way at each step, the worst case for a running float32 sum.
    gate, up, grad = (torch.full(shape, x, device=backend) for x in (1.1, 0.7, 0.3))
    tensors = extras(shape, device=backend)
    tensors = {name: torch.full_like(x, 0.9) for name, x in tensors.items()}
    check(gate, up, grad=grad, **tensors)
    check(gate, up, grad=grad, beta=torch.tensor(0.9, device=backend), wanted=["beta"])


@each_dtype([torch.float32, torch.float64])
@pytest.mark.parametrize("beta", [0.0, -1.5, 1e-3, 20.0, 2])
def test_any_beta_as_number_or_tensor(backend, beta, dtype):
    gate, up = pair(4, 200, device=backend, dtype=dtype, scale=4)
    gate[0, :2] = torch.tensor([INF, -INF])
    check(gate, up, gating=Gating(beta=3), beta=beta)
    for shape in [(), (1,), (200,)]:
        tensor = torch.full(shape, beta, device=backend, dtype=dtype)
        check(gate[1:], up[1:], gating=Gating(beta=3), beta=tensor)


@pytest.mark.parametrize("length", [1, 33])
@pytest.mark.parametrize(
    ("activation", "gate", "dtype", "value", "slope"),
    [
        ("silu", -INF, torch.float32, 0, 0),
        ("gelu", INF, torch.float32, INF, 1),
        ("gelu", -6, torch.float32, -5.9195e-9, None),
        ("gelu_tanh", 12, torch.float32, 12, 1),
        ("gelu_tanh", 256, torch.float16, 256, 1),
        ("gelu", 1, torch.float32, 0.841345, None),
        ("gelu_tanh", 1, torch.float32, 0.841192, None),
    ],
)
def test_known_values(backend, activation, gate, dtype, value, slope, length):
    ones = torch.ones(length, device=backend, dtype=dtype)
    results = run(gate * ones, ones, gating=activation)
    assert results["out"].tolist() == pytest.approx([value] * length, rel=5e-5, abs=0)
    if slope is not None:
        assert results["gate"].tolist() == [slope] * length


@each_dtype()
def test_infinite_gates_give_the_limits(backend, dtype):
    gate = torch.tensor([INF, -INF], device=backend, dtype=dtype).repeat(19)
    for gating in EVERY_GATING:
        check(gate, torch.full_like(gate, 1.5), grad=torch.ones_like(gate), gating=gating)


def test_infinite_gates_add_nothing_to_betas_gradient(backend):
    gate = torch.tensor([INF, -INF], device=backend).repeat(19)
    results = run(gate, torch.ones_like(gate), beta=torch.ones_like(gate))
    assert results["beta"].tolist() == [0] * 38


@each_dtype()
def test_infinite_ups_are_limited_or_passed_on(backend, dtype):
    up = torch.tensor([INF, -INF], device=backend, dtype=dtype).repeat(19)
    for gating in EVERY_GATING:
        gate = torch.full_like(up, 1.25)
        out = check(gate, up, grad=torch.ones_like(up), gating=gating, wanted=["up"])["out"]
        assert torch.equal(run(gate, up, gating=gating)["gate"].isfinite(), out.isfinite())


@each_dtype()
@pytest.mark.parametrize("name", ["gate", "up", "gate_bias", "up_bias"])
def test_nan_gets_through_and_stays_in_its_place(backend, name, dtype):
    x = torch.tensor([-100, -1, 0, 1, 100], device=backend, dtype=dtype).repeat(15)
    poisoned = torch.arange(len(x), device=backend) % 2 == 0
    arguments = {"gate": x, "up": x.roll(1)} | {name: x.masked_fill(poisoned, NAN)}
    other = "up" if name.startswith("gate") else "gate"
    for gating in [*EVERY_GATING, Gating(gate_limit=7), Gating("relu", activation_limit=1)]:
        results = run(**arguments, gating=gating)
        assert torch.equal(results["out"].isnan(), poisoned), gating
        assert not results[other][~poisoned].isnan().any(), gating
        if isinstance(gating, str) and gating.endswith(("silu", "gelu")):
            assert results["gate"][poisoned].isnan().all(), gating
            assert results[other][poisoned].isnan().all(), gating


@pytest.mark.parametrize("name", ["beta", "row_scale"])
def test_nan_factors_get_through(backend, name):
    nan = torch.full((1,), NAN, device=backend)
    for gating in ("silu", GATINGS["everything"]):
        assert glu_ext.gated(*pair(40, device=backend), gating=gating, **{name: nan}).isnan().all()


@each_dtype()
@pytest.mark.parametrize("bad", [INF, -INF, NAN])
def test_a_non_finite_gradient_stays_non_finite(backend, bad, dtype):
    x = torch.tensor([-1e4, -100, -1, 0, 1, 100, 1e4], device=backend, dtype=dtype)
    gate, up = (t.contiguous() for t in torch.meshgrid(x, x, indexing="ij"))
    tensors = extras((7, 7), device=backend, dtype=dtype)
    for options in [*({"gating": gating} for gating in EVERY_GATING), tensors]:
        results = run(gate, up, grad=torch.full_like(gate, bad), **options)
        for name in results.keys() - {"out"}:
            assert not results[name].isfinite().any(), (options.get("gating"), name)


@each_dtype()
@pytest.mark.parametrize(
    ("gating", "gate", "up", "expected"),
    [
        ("relu", 0, 2, (0, 0)),
        ("relu", -0.0, 2, (0, 0)),
        ("relu2", 0, 2, (0, 0)),
        ("relu6", 0, 2, (0, 0)),
        ("relu6", 6, 2, (0, 6)),
        (Gating("leaky_relu", negative_slope=0.25), 0, 2, (0.5, 0)),
        (Gating("identity", gate_limit=3, up_limit=2), 3, 2, (2, 3)),
        (Gating("identity", gate_limit=3, up_limit=2), -4, -2, (-2, -4)),
        (Gating("identity", gate_limit=3, up_limit=2), 3.5, -2.5, (0, 0)),
        (Gating("identity", gate_limit=0), 0, 2, (2, 0)),
        (Gating("identity", gate_limit=-1, gate_scale=2), -0.5, 2, (4, -1)),
        (Gating("relu2", activation_limit=9), 3, 2, (12, 9)),
        (Gating("relu2", activation_limit=9), 3.5, 2, (0, 9)),
    ],
    ids=str,
)
def test_slopes_at_corners(backend, gating, gate, up, expected, dtype):
    ones = torch.ones(33, device=backend, dtype=dtype)
    results = run(gate * ones, up * ones, gating=gating)
    assert set(zip(results["gate"].tolist(), results["up"].tolist(), strict=True)) == {expected}

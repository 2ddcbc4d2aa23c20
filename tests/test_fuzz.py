"""The raw operators: they pass PyTorch's checks, and wrong arguments never crash them."""

import math
import random

import pytest
import torch
from gate_checks import assert_accurate, extras, randn, tensors_of, unchanged
from gatings import GPT_OSS
from mlp_checks import BIASES, eager_mlp, grad_for, layer
from test_gate_properties import random_call

import glu_ext
from glu_ext._runtime.operators import as_bits, drop_none, from_bits
from glu_ext.gating import decode, encode
from glu_ext.reference.gating import LAYOUTS, as_gating

OPERANDS = ("gate", "up", "gate_bias", "up_bias", "beta", "row_scale")
LAYER = ("x", "w_gate", "w_up", "w_down", *BIASES)
OPS = torch.ops.glu_ext
REFUSALS = (ValueError, TypeError, RuntimeError)


def raw(call):
    """The arguments of torch.ops.glu_ext.gated, by name, for those of glu_ext.gated."""
    activation, constants = encode(as_gating(call.get("gating", "silu")))
    gate, up, *others = ((name, call.get(name)) for name in OPERANDS)
    options = {"layout": call.get("layout"), "dim": call.get("dim", -1)}
    return dict([gate, up], activation=activation, constants=constants) | options | dict(others)


CALLS = {
    "plain": lambda **k: {"gate": randn(3, 8, **k), "up": randn(3, 8, **k)},
    "strided": lambda **k: {"gate": randn(8, 6, **k).T[::2], "up": randn(3, 9, **k)[:, 1:]},
    "broadcast": lambda **k: {"gate": randn(8, **k).half(), "up": randn(8, 3, **k).T},
    "packed": lambda **k: {
        "gate": randn(2, 3, 8, **k).transpose(1, 2),
        "layout": "interleaved",
        "dim": 1,
        "gating": GPT_OSS,
        **extras((2, 4, 3), 1, **k),
    },
}


@pytest.mark.parametrize("make", CALLS.values(), ids=CALLS)
def test_opcheck(device, make):
    call = make(device=device)
    grad = torch.randn_like(glu_ext.gated(**call))
    backward = grad, as_bits([name in call for name in OPERANDS]), *raw(call).values()
    for operator in (OPS.gated_backward, OPS._gated_backward):
        torch.library.opcheck(operator, backward)
    torch.library.opcheck(OPS._gated, tuple(raw(call).values()))
    for x in tensors_of(call).values():
        x.requires_grad_()
    for operator in (OPS.gated, OPS.native_gate):
        torch.library.opcheck(operator, tuple(raw(call).values()))


def without_memory(x):
    """A tensor as FSDP leaves it between uses: its shape intact and its storage freed."""
    x = x.clone()
    x.untyped_storage().resize_(0)
    return x


def spoiled_tensor(rng, x, others):
    shape = [rng.choice([0, 1, 2, 3, 8, 33]) for _ in range(rng.randint(0, 4))]
    fresh = randn(*shape, device=others[0].device)
    if x is None or not x.ndim:
        return rng.choice([None, fresh, rng.choice(others)])
    dim = rng.randrange(x.ndim)
    changes = [
        lambda: None,
        lambda: fresh.to(x.dtype),
        lambda: rng.choice(others),
        lambda: x.narrow(dim, 0, max(x.shape[dim] - 1, 0)),
        lambda: x.narrow(dim, 0, min(x.shape[dim], 1)).expand(x.shape),
        lambda: torch.cat([x, x], dim),
        lambda: x.transpose(0, dim),
        lambda: x.flatten(),
        lambda: x.unsqueeze(dim),
        lambda: x[(None,) * 20],
        lambda: x.to(rng.choice([torch.int8, torch.int64, torch.bool, torch.complex64])),
        lambda: x.to(rng.choice([torch.float16, torch.bfloat16, torch.float32, torch.float64])),
        lambda: x.cpu(),
    ]
    return rng.choice(changes)()


def spoiled(rng, arguments):
    """`arguments` with one or two of them made strange, and most often wrong."""
    others, changed = list(tensors_of(arguments).values()), dict(arguments)
    for name in rng.sample(list(arguments), rng.randint(1, 2)):
        choices = {
            "activation": ["", "swish", "gelu", "silu\0", "é"],
            "constants": [[], [1.0] * 9, [1.0] * 11, [math.inf] * 9 + [0.0]],
            "layout": [None, "", *LAYOUTS],
            "dim": [0, 1, -2, 4, -5, 2**31, 2**32, -(2**63)],
            "needs": [-1, 0, 31, 63, 127, 128],
        }.get(name)
        changed[name] = (
            rng.choice(choices) if choices else spoiled_tensor(rng, arguments[name], others)
        )
    return changed


def public(arguments):
    gating = decode(arguments["activation"], arguments["constants"])
    return {name: arguments[name] for name in (*OPERANDS, "layout", "dim")} | {"gating": gating}


def attempt(function, arguments):
    """The result, or None if the call was refused; either way it may change no input."""
    print(
        {
            k: (x.dtype, x.shape, x.stride()) if torch.is_tensor(x) else x
            for k, x in arguments.items()
        }
    )
    with unchanged(*(x for k, x in tensors_of(arguments).items() if k != "out")):
        try:
            return function(*arguments.values())
        except REFUSALS:
            return None


def assert_right(results, call, **grad):
    # A spoiled tensor may hold more digits than the arithmetic does, which the table excludes.
    if results["out"].dtype == torch.float64 or all(
        x.itemsize < 8 for x in tensors_of(call).values()
    ):
        assert_accurate(results, **call, **grad)


@pytest.mark.sanitize
@pytest.mark.parametrize("seed", range(3))
def test_the_operators_refuse_or_are_right(device, seed):
    rng, refused = random.Random(seed), 0
    for _ in range(200):
        call = random_call(rng, device)
        needs = as_bits([name in call["wanted"] for name in OPERANDS])
        intact = {"grad": call["grad"], "needs": needs} | raw(call)
        arguments = spoiled(rng, intact)
        forward = {name: arguments[name] for name in raw(call)}
        out = attempt(OPS.gated, forward)
        gradients = attempt(OPS.gated_backward, arguments)
        if out is None:
            assert gradients is None
            refused += 1
        elif gradients is None:
            assert any(arguments[name] is not x for name, x in intact.items())
        elif arguments["grad"].dtype == out.dtype:
            asked = from_bits(arguments["needs"], len(OPERANDS))
            wanted = [name for name, need in zip(OPERANDS, asked, strict=True) if need]
            wanted = [name for name in wanted if arguments[name] is not None]
            results = dict(zip(wanted, drop_none(gradients), strict=True), out=out)
            assert_right(results, public(forward), grad=arguments["grad"])
    assert 40 < refused < 180


@pytest.mark.sanitize
@pytest.mark.parametrize("seed", range(3))
def test_the_kernels_accept_just_what_the_torch_back_end_does(device, seed):
    def function(*values):
        return glu_ext.gated(**dict(zip(arguments, values, strict=True)), gating=call["gating"])

    rng = random.Random(seed)
    for _ in range(200):
        call = random_call(rng, device)
        arguments = spoiled(rng, {name: raw(call)[name] for name in (*OPERANDS, "layout", "dim")})
        out = attempt(function, arguments)
        with glu_ext.use_backend("torch"):
            assert (out is None) == (attempt(function, arguments) is None)
        if out is not None:
            assert_right({"out": out}, arguments | {"gating": call["gating"]})


@pytest.mark.sanitize
def test_views_of_one_buffer_as_inputs_and_out(device):
    def view():
        strides = rng.choice([(5, 1), (10, 1), (10, 2), (1, 3), (1, 6), (0, 1), (2, 1)])
        return buffer.as_strided((3, 5), strides, rng.choice([0, 0, 1, 5, 15, 30, 31]))

    rng, refused = random.Random(0), 0
    for _ in range(500):
        buffer = randn(64, device=device)
        gate, up, out = view(), view(), view()
        expected = buffer.clone()
        result = glu_ext.swiglu(gate, up)
        try:
            glu_ext.swiglu(gate, up, out=out)
        except ValueError:
            refused += 1
        else:
            assert torch.equal(out, result)
            expected.as_strided(out.shape, out.stride(), out.storage_offset()).copy_(result)
        assert torch.equal(buffer, expected)
    assert 100 < refused < 450


@pytest.mark.parametrize("name", [*OPERANDS, "out"])
def test_a_tensor_whose_storage_was_freed(device, name):
    x = randn(64, 64, device=device)
    call = {"gate": x, "up": x, **extras(x.shape, device=device), "out": x.clone()}
    with pytest.raises(REFUSALS):
        glu_ext.gated(**call | {name: without_memory(call[name])})


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("tokens", [(2, 3), 100], ids=str)
def test_opcheck_of_the_mlp(device, tokens, keep):
    tensors = layer(tokens, biases=BIASES, device=device)
    arguments = (*tensors.values(), None, *encode(GPT_OSS))
    torch.library.opcheck(OPS._gated_mlp, (*arguments, keep))
    kept = OPS._gated_mlp(*arguments, keep)[1:]
    torch.library.opcheck(OPS._gated_mlp_backward, (grad_for(tensors), 127, *kept, *arguments))
    for x in tensors.values():
        x.requires_grad_()
    torch.library.opcheck(OPS.gated_mlp, (*arguments, not keep))


@pytest.mark.parametrize("needs", [0b111, 0b001, 0b010, 0b100])
def test_opcheck_of_linear(device, needs):
    x, weight, bias = (randn(*shape, device=device) for shape in [(2, 3, 8), (5, 8), (5,)])
    torch.library.opcheck(OPS._linear, (x, weight, bias))
    given = x if needs & 0b010 else None, weight if needs & 0b001 else None
    torch.library.opcheck(OPS._linear_backward, (randn(2, 3, 5, device=device), needs, *given))


@pytest.mark.sanitize
def test_linear_refuses_or_is_right(device):
    rng, refused = random.Random(0), 0
    for _ in range(200):
        m, n, k = (rng.choice([1, 8, 33, 96]) for _ in range(3))
        shapes = {"grad": (m, n), "x": (m, k), "weight": (n, k), "bias": (n,)}
        intact = {name: randn(*shape, device=device, scale=1) for name, shape in shapes.items()}
        given = spoiled(rng, intact | {"needs": 7})
        attempt(OPS._linear_backward, {key: given[key] for key in ("grad", "needs", "x", "weight")})
        forward = {key: given[key] for key in ("x", "weight", "bias")}
        out = attempt(OPS._linear, forward)
        refused += out is None
        if out is not None:
            expected = torch.nn.functional.linear(*forward.values())
            torch.testing.assert_close(out, expected, rtol=1e-4, atol=1e-3)
    assert 40 < refused < 180


@pytest.mark.sanitize
@pytest.mark.parametrize("seed", range(2))
def test_the_mlp_refuses_or_is_right(device, seed):
    def function(*values):
        return glu_ext.gated_mlp(**dict(zip(LAYER, values, strict=True)))

    def forward(*values):
        return OPS._gated_mlp(*values, None, *encode(as_gating("silu")), True)

    def backward(*values):
        return OPS._gated_mlp_backward(*values, None, *encode(as_gating("silu")))

    rng, refused = random.Random(seed), 0
    for _ in range(200):
        sizes = [rng.choice([1, 8, 33, 96]) for _ in range(4)]
        dtype = rng.choice([torch.float32, torch.bfloat16, torch.float16])
        tensors = layer(*sizes, biases=BIASES, device=device, dtype=dtype)
        _, gate, up = forward(*tensors.values())
        intact = {"grad": grad_for(tensors), "needs": 127, "gate": gate, "up": up}
        arguments = spoiled(rng, intact | tensors)
        attempt(backward, arguments)
        tensors = {name: arguments[name] for name in LAYER}
        out, raw_out = attempt(function, tensors), attempt(forward, tensors)
        assert (out is None) == (raw_out is None)
        if out is None:
            refused += 1
            continue
        expected = eager_mlp(**tensors)
        tolerance = 0.03 * expected.norm().item() + 0.01
        for got in (out, raw_out[0]):
            torch.testing.assert_close(got, expected, rtol=0, atol=tolerance)
    assert 40 < refused < 180


@pytest.mark.parametrize("name", ["b_gate", "b_up"])
def test_the_mlps_backward_refuses_a_matrix_for_a_bias(device, name):
    tensors = layer(40, biases=BIASES, device=device) | {name: randn(40, 136, device=device)}
    with unchanged(*tensors.values()), pytest.raises(REFUSALS):
        OPS._gated_mlp_backward(
            grad_for(tensors), 127, None, None, *tensors.values(), None, *encode(GPT_OSS)
        )

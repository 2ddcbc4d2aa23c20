"""Which route a product takes, on this machine and on others, and that it is the one that runs."""

import itertools

import pytest
import torch
from gate_checks import dtype_name, each_dtype
from gatings import GATINGS
from glu_ext._C import Machine, Product, choose_route, machine_for, refusal
from mlp_checks import check_mlp, grad_for, layer, run_mlp
from products import ROUTES, forced, recorded

import glu_ext

CPU = -1
MACHINES = {
    "fast_library": {},
    "slow_library": {"has_onednn": True, "library_is_fast": False},
    "amx": {"has_onednn": True, "has_amx": True},
    "portable": {"is_portable": True},
    "ampere": {"is_card": True},
    "hopper": {"is_card": True, "has_hopper_gemm": True, "multiprocessors": 132},
}


def machine(name):
    made = Machine()
    for fact, value in MACHINES[name].items():
        setattr(made, fact, value)
    return made


@pytest.mark.parametrize(
    ("name", "purpose", "dtype", "tokens", "expected"),
    [
        ("fast_library", "gate", "bfloat16", 80, "few_tokens"),
        ("fast_library", "gate", "bfloat16", 81, "unfused"),
        ("fast_library", "linear", "bfloat16", 81, "library"),
        ("fast_library", "gate_keep_inputs", "bfloat16", 1, "unfused"),
        ("slow_library", "linear", "float16", 256, "few_tokens"),
        ("slow_library", "linear", "float16", 257, "onednn"),
        ("slow_library", "input_gradient", "float32", 1, "onednn"),
        ("slow_library", "linear", "float64", 500, "library"),
        ("amx", "linear", "bfloat16", 17, "library"),
        ("amx", "linear", "float32", 17, "few_tokens"),
        ("portable", "linear", "float32", 17, "library"),
        ("ampere", "gate", "bfloat16", 16, "few_tokens"),
        ("ampere", "gate", "bfloat16", 4096, "unfused"),
        ("hopper", "gate", "bfloat16", 17, "unfused"),
        ("hopper", "gate_keep_inputs", "bfloat16", 4096, "hopper_gemm"),
        ("hopper", "gate_keep_inputs", "float32", 4096, "unfused"),
        ("hopper", "gate_gradient", "float16", 4096, "hopper_gemm"),
        ("hopper", "gate_gradient", "float16", 2048, "unfused"),
    ],
)
def test_the_rules(name, purpose, dtype, tokens, expected):
    assert (
        choose_route(Product(purpose, dtype, m=tokens, n=14336, k=4096), machine(name)) == expected
    )


def test_every_product_gets_a_route_and_every_refusal_a_reason():
    purposes = ("linear", "gate", "gate_keep_inputs", "weight_gradient", "gate_gradient")
    sizes = itertools.product([0, 1, 100, 5000], repeat=3)
    for name, purpose, shape in itertools.product(MACHINES, purposes, sizes):
        product, where = Product(purpose, "bfloat16", *shape), machine(name)
        reasons = {route: refusal(route, product, where) for route in (*ROUTES, "unfused")}
        chosen = choose_route(product, where)
        assert reasons[chosen] is None
        assert all(reasons[route] for route in itertools.takewhile(chosen.__ne__, reasons))


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"gating": GATINGS["everything"]}, "Gating"), ({"has_dense_rows": False}, "strided")],
)
def test_a_refusal_names_its_cause(options, reason):
    assert reason in refusal(
        "few_tokens", Product("gate", "float32", 1, 64, 64, **options), Machine()
    )


def test_a_forced_route_gives_way_where_it_has_no_kernel(native):
    if native != "cpu":
        pytest.skip("a card has no kernel for float64 at all")
    has_kernel = glu_ext.build_info().cpu_isa != "portable"
    assert machine_for(CPU, "float64").has_few_tokens_kernel == has_kernel
    with forced("few_tokens"), recorded() as products:
        glu_ext.gated_mlp(**layer(3, dtype=torch.float64))
    assert set(products.routes) == {"few_tokens" if has_kernel else "library"}


@each_dtype([torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [2, 300])
def test_the_route_that_is_chosen_or_forced_runs(route, tokens, dtype):
    if route == "hopper_gemm":
        pytest.skip("test_sanitize.py runs it")
    tensors = layer(tokens, 256, 256, dtype=dtype)
    product = Product("linear", dtype_name(dtype), tokens, 256, 256)
    expected = choose_route(product, machine_for(CPU, dtype_name(dtype)))
    assert route in ("chosen", expected)
    with recorded() as inference:
        glu_ext.gated_mlp(**tensors)
    assert set(inference.routes) == {expected}
    with recorded() as training:
        run_mlp(glu_ext.gated_mlp, tensors, grad_for(tensors))
    if route == "few_tokens":  # gate and up are two jobs of one launch
        assert training.routes == ["few_tokens"] * 2 + ["library"] * 6
    elif route != "chosen":
        assert training.routes == [route] * 9


def test_onednn_can_be_switched_off():
    with torch.backends.mkldnn.flags(enabled=False), forced("onednn"), recorded() as products:
        check_mlp(layer(300))
    assert set(products.routes) == {"library"}


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")
@pytest.mark.parametrize(("wanted", "most"), [((), 80), (None, 200)], ids=["inference", "training"])
@pytest.mark.slow
def test_onednn_is_shown_few_shapes_however_many_token_counts(wanted, most):
    """It keeps a megabyte for each."""
    tensors = layer(1200, 16, 32)
    grad = grad_for(tensors)
    with forced("onednn"), recorded() as products:
        for tokens in range(70, 1200, 11):
            run_mlp(
                glu_ext.gated_mlp, tensors | {"x": tensors["x"][:tokens]}, grad[:tokens], wanted
            )
    calls = zip(products.routes, products.shapes, strict=True)
    assert most / 4 < len({str(shapes) for route, shapes in calls if route == "onednn"}) <= most

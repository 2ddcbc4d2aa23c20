"""Which route a product takes, on this machine and on others, and that it is the one that runs."""

import itertools

import pytest
import torch
from gate_checks import dtype_name, each_dtype
from gatings import GATINGS
from glu_ext._C import Machine, Product, choose_route, machine_for, refusal
from mlp_checks import grad_for, layer, run_mlp
from products import ROUTES, forced, recorded

import glu_ext

CPU = -1
MACHINES = {
    "avx": {},
    "avx2": {"register_bytes": 32},
    "amx": {"has_amx": True},
    "portable": {"register_bytes": 16},
    "portable_without_gemm": {"register_bytes": 16, "library_has_dtype": False},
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
        ("avx", "gate", "bfloat16", 24, "few_tokens"),
        ("avx", "gate", "bfloat16", 25, "many_tokens"),
        ("avx2", "gate", "bfloat16", 11, "many_tokens"),
        ("avx", "linear", "float32", 4096, "many_tokens"),
        ("avx", "gate_keep_inputs", "bfloat16", 1, "unfused"),
        ("avx", "gate_keep_inputs", "bfloat16", 100, "many_tokens"),
        ("avx", "gate_gradient", "bfloat16", 100, "unfused"),
        ("amx", "linear", "bfloat16", 16, "few_tokens"),
        ("amx", "linear", "bfloat16", 17, "library"),
        ("amx", "gate", "bfloat16", 17, "unfused"),
        ("portable", "linear", "float32", 17, "library"),
        ("portable_without_gemm", "linear", "float16", 17, "many_tokens"),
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


@pytest.mark.parametrize(
    ("sizes", "order", "reason"),
    [
        ((4000, 16, 32), "rows", "narrow"),
        ((4000, 2048, 8), "weights_transposed", "narrow"),
        ((8192, 2048, 4), "other", "short"),
    ],
)
def test_skinny_products_go_to_a_library_that_has_the_dtype(sizes, order, reason):
    product = Product("linear", "bfloat16", *sizes, order=order)
    assert reason in refusal("many_tokens", product, machine("avx"))
    assert choose_route(product, machine("portable_without_gemm")) == "many_tokens"


def test_every_product_gets_a_route_and_every_refusal_a_reason():
    purposes = ("linear", "gate", "gate_keep_inputs", "gate_gradient")
    sizes = itertools.product([0, 1, 100, 5000], repeat=3)
    for name, purpose, shape in itertools.product(MACHINES, purposes, sizes):
        product, where = Product(purpose, "bfloat16", *shape), machine(name)
        reasons = {route: refusal(route, product, where) for route in (*ROUTES, "unfused")}
        chosen = choose_route(product, where)
        assert reasons[chosen] is None
        assert all(reasons[route] for route in itertools.takewhile(chosen.__ne__, reasons))


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"gating": GATINGS["everything"]}, "Gating"), ({"is_dense": False}, "strided")],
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
    launches = {
        # Gate and up are one launch, and a weight's gradient has x transposed.
        "few_tokens": ["few_tokens"] * 2 + ["few_tokens", "library"] * 3,
        "many_tokens": ["many_tokens"] * 8,
        "library": ["library"] * 9,
    }
    assert route == "chosen" or training.routes == launches[route]

"""`linear` does what `F.linear` does, on our kernels."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from gate_checks import allocated_bytes, each_dtype, randn, saved_storages, unchanged
from mlp_checks import assert_as_good_as_eager, run_mlp
from products import counted, forced, recorded
from test_mlp import STRIDES
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import glu_ext
from glu_ext._mlp import linear as module


@pytest.fixture(autouse=True)
def any_size_trains_on_our_kernels(monkeypatch):
    monkeypatch.setattr(module, "_WORTH_A_NODE", 0)


def stock(x, weight, bias=None):
    return F.linear(x, weight, bias)


def operands(*tokens, inputs=72, outputs=40, **kind):
    shapes = {"x": (*tokens, inputs), "weight": (outputs, inputs), "bias": (outputs,)}
    return {name: randn(*shape, scale=1, **kind) for name, shape in shapes.items()}


def check(tensors, wanted=None, function=glu_ext.linear):
    grad = torch.randn_like(stock(**tensors))
    eager = run_mlp(stock, tensors, grad, wanted)
    exact = run_mlp(stock, {k: x.double() for k, x in tensors.items()}, grad.double(), wanted)
    for names in ((), wanted):
        with unchanged(grad, *tensors.values()):
            assert_as_good_as_eager(run_mlp(function, tensors, grad, names), eager, exact)


def our_launches(function):
    before = glu_ext._C.launches()
    function()
    return glu_ext._C.launches() - before


@each_dtype()
@pytest.mark.parametrize("tokens", [(), (0,), (1,), (2, 3), (3, 50)], ids=str)
@pytest.mark.usefixtures("route")
def test_values_and_gradients(device, tokens, dtype):
    tensors = operands(*tokens, device=device, dtype=dtype)
    for wanted in (None, ["x"], ["weight"], ["bias"]):
        check(tensors, wanted)
    del tensors["bias"]
    check(tensors)


@pytest.mark.parametrize("restride", STRIDES.values(), ids=STRIDES)
@pytest.mark.parametrize("tokens", [(2, 2), (3, 30)], ids=str)
def test_each_tensor_with_other_strides(device, tokens, restride):
    tensors = operands(*tokens, device=device, dtype=torch.bfloat16)
    for name in tensors:
        check(tensors | {name: restride(tensors[name])})


@pytest.mark.parametrize(("tokens", "kernel"), [(1, "few_tokens"), (100, "many_tokens")])
@pytest.mark.parametrize("autocast", [False, True])
def test_our_kernels_run(tokens, kernel, autocast):
    tensors = operands(tokens)
    with forced(kernel), torch.autocast("cpu", enabled=autocast), recorded() as products:
        got = glu_ext.linear(**tensors)
        run_mlp(glu_ext.linear, tensors, got, ["x"])
    assert products.routes == [kernel] * 3
    assert got.dtype == (torch.bfloat16 if autocast else torch.float32)


def test_another_back_end_is_obeyed():
    with glu_ext.use_backend("torch"):
        assert our_launches(lambda: check(operands(2))) == 0


UNUSUAL = {
    "a_vector_for_a_weight": lambda t: {"weight": t["weight"][0], "bias": None},
    "a_scalar_bias": lambda t: {"bias": t["bias"][0]},
    "a_bias_for_each_token": lambda t: {"bias": t["bias"].expand(3, -1)},
    "integers": lambda t: {k: x.long() for k, x in t.items()},
    "complex": lambda t: {k: x * 1j for k, x in t.items()},
    "a_sparse_x": lambda t: {"x": t["x"].to_sparse()},
    "no_inputs": lambda t: {"x": t["x"][:, :0], "weight": t["weight"][:, :0]},
    "meta": lambda t: {k: x.to("meta") for k, x in t.items()},
    "a_wrong_width": lambda t: {"x": t["x"][:, 1:]},
    "a_wrong_dtype": lambda t: {"weight": t["weight"].double()},
    "a_scalar_x": lambda t: {"x": t["x"][0, 0]},
    "a_list": lambda t: {"x": t["x"].tolist()},
    "no_weight": lambda t: {"weight": None},
}


@pytest.mark.parametrize("change", UNUSUAL.values(), ids=UNUSUAL)
@pytest.mark.parametrize("setting", ["inference", "training", "autocast"])
def test_unusual_arguments_get_pytorchs_result_or_error(change, setting):
    def outcome(function):
        try:
            with torch.autocast("cpu", enabled=setting == "autocast"):
                return function(**tensors)
        except (TypeError, RuntimeError) as error:
            return type(error)

    tensors = {k: x.requires_grad_(setting == "training") for k, x in operands(3).items()}
    tensors |= change(tensors)
    got, expected = outcome(glu_ext.linear), outcome(stock)
    if isinstance(expected, type):
        assert got is expected
    else:
        assert_close(got, expected)


def leaves(tensors, names=("x", "weight", "bias")):
    return {name: x.clone().requires_grad_(name in names) for name, x in tensors.items()}


@pytest.mark.parametrize("learning", ["x", "weight", "bias"])
def test_it_keeps_what_pytorch_keeps(learning):
    tensors = leaves(operands(2, 30), [learning])
    ours, theirs = (saved_storages(partial(f, **tensors)) for f in (glu_ext.linear, stock))
    assert ours == theirs


def test_a_weight_is_cast_once_in_an_autocast_region():
    def many_calls(function):
        with torch.autocast("cpu"):
            return [function(**tensors) for _ in range(8)]

    tensors = leaves(operands(2))
    ours, theirs = (allocated_bytes(partial(many_calls, f)) for f in (glu_ext.linear, stock))
    assert 0 < ours <= theirs


def test_the_result_may_be_changed_in_place():
    check(operands(2, 5), function=lambda **tensors: glu_ext.linear(**tensors).mul_(1))


def test_higher_derivatives_and_transforms():
    tensors = tuple(leaves(operands(2, 2, inputs=3, outputs=4, dtype=torch.float64)).values())
    assert torch.autograd.gradcheck(
        glu_ext.linear, tensors, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(glu_ext.linear, tensors)
    per_row = partial(torch.func.vmap, in_dims=(0, None, None))
    assert_close(per_row(glu_ext.linear)(*tensors), stock(*tensors))


def test_only_the_gradients_that_are_asked_for_are_computed():
    tensors = leaves(operands(40))
    with forced("many_tokens"), recorded() as products:
        torch.autograd.grad(glu_ext.linear(**tensors).sum(), tensors["x"])
    assert products.routes == ["many_tokens"] * 2


@pytest.mark.parametrize("watched", [None, "forward", "backward"])
def test_a_checkpoint_repeats_no_more_than_pytorchs(watched):
    def step(function):
        def both(x, weight, bias):
            return function(function(x, weight, bias).sin(), weight, bias)

        def watching(name):
            return FlopCounterMode(display=False) if name == watched else nullcontext()

        tensors = leaves(given)
        with watching("forward"):
            y = checkpoint(both, *tensors.values(), use_reentrant=False)
        with watching("backward"):
            y.sum().backward()
        return [x.grad for x in tensors.values()]

    given = operands(40, inputs=40, dtype=torch.float64)
    with forced("many_tokens"):
        assert_close(step(glu_ext.linear), step(stock))
        ours = our_launches(partial(step, glu_ext.linear))
    with counted() as theirs:
        step(stock)
    assert ours == {None: len(theirs), "forward": 0, "backward": 2}[watched]


def test_a_replaced_function_and_a_mode_are_honoured(monkeypatch):
    tensors = operands(2)
    with FlopCounterMode(display=False) as counter:
        glu_ext.linear(**tensors)
    assert counter.get_total_flops() == 2 * 2 * 72 * 40
    monkeypatch.setattr(F, "linear", lambda *_: "replaced")
    assert glu_ext.linear(**tensors) == "replaced"


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_graphs_call_our_kernels_on_any_number_of_tokens(compiler):
    compiled = torch.compile(glu_ext.linear, fullgraph=True, dynamic=True, backend=compiler)
    for tokens in (5, 7, 90):
        tensors = operands(2, tokens, inputs=256, outputs=264)
        with (
            forced("many_tokens"),
            torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"),
        ):
            assert our_launches(partial(check, tensors, function=compiled)) == 4


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_autocast():
    def step(function):
        with torch.autocast("cpu"):
            return run_mlp(function, tensors, torch.ones(16, 256, dtype=torch.bfloat16))

    tensors = operands(16, inputs=256, outputs=256)
    compiled = torch.compile(glu_ext.linear, fullgraph=True, backend="aot_eager")
    with forced("many_tokens"):
        assert our_launches(partial(step, compiled)) == 3
    assert_close(step(compiled), step(stock), rtol=0.02, atol=0.1)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.usefixtures("fresh_compiler")
def test_export_gets_pytorchs_operator(strict):
    class Projection(torch.nn.Module):
        def forward(self, x, weight, bias):
            return glu_ext.linear(x, weight, bias)

    given = tuple(operands(16, inputs=256, outputs=256).values())
    program = torch.export.export(Projection(), given, strict=strict)
    called = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert called == [torch.ops.aten.linear.default]

"""`gated_mlp` in training, under autocast, and through transforms and tracers."""

import itertools
import math
from functools import partial

import pytest
import torch
from gate_checks import (
    assert_same_bits,
    dtype_name,
    each_dtype,
    saved_storages,
    storages,
    unchanged,
)
from gatings import GPT_OSS
from mlp_checks import (
    BIASES,
    assert_as_good_as_eager,
    check_mlp,
    eager_mlp,
    exact_mlp,
    grad_for,
    layer,
    run_mlp,
)
from products import counted
from torch import func
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import glu_ext

each_route = pytest.mark.usefixtures("route")
each_recompute = pytest.mark.parametrize("recompute", [False, True])


def trainable(tensors):
    return {name: x.requires_grad_() for name, x in tensors.items()}


@each_recompute
@each_route
def test_any_set_of_frozen_tensors(device, recompute):
    tensors = layer(20, biases=BIASES, device=device)
    grad = grad_for(tensors)
    expected = check_mlp(tensors, grad=grad, recompute=recompute)
    for count in range(1, len(tensors)):
        for wanted in itertools.combinations(tensors, count):
            got = run_mlp(glu_ext.gated_mlp, tensors, grad, wanted, recompute=recompute)
            assert_close(got, {name: expected[name] for name in got})


def test_frozen_weights_cost_no_products():
    def products(wanted):
        with counted() as found:
            run_mlp(glu_ext.gated_mlp, tensors, grad_for(tensors), wanted)
        return len(found)

    tensors = layer(300, dtype=torch.float64)
    assert [products(x) for x in (None, ["x"], ["w_down"], ["w_up"])] == [9, 6, 4, 5]


def test_a_flop_counter_sees_every_product(device):
    tensors = layer(3, device=device)
    with FlopCounterMode(display=False) as counter:
        glu_ext.gated_mlp(**tensors)
    assert counter.get_total_flops() == 3 * (2 * 3 * 72 * 136)


def kept_bytes(function, tensors, **options):
    saved = saved_storages(lambda: function(**tensors, **options))
    weights = storages(*(x for name, x in tensors.items() if name != "x"))
    # Under autocast, a weight may be kept as its cast copy; tokens are chosen to tell them apart.
    cast = tensors["w_gate"].numel() * 2
    return sum(size for at, size in saved.items() if at not in weights and size != cast)


@each_dtype([torch.float32, torch.bfloat16])
@pytest.mark.parametrize("gating", ["silu", "gelu"])
def test_bytes_kept_for_backward(device, gating, dtype):
    tensors = trainable(layer(300, 32, 128, device=device, dtype=dtype))
    eager = kept_bytes(eager_mlp, tensors)
    kept = partial(kept_bytes, glu_ext.gated_mlp, tensors, gating=gating)
    assert tensors["x"].nbytes < kept() <= 0.55 * eager
    assert tensors["x"].nbytes == kept(recompute=True) <= 0.1 * eager


def test_bytes_kept_under_autocast(device):
    tensors = trainable(layer(300, 32, 128, device=device))
    with torch.autocast(device, torch.bfloat16):
        eager = kept_bytes(eager_mlp, tensors)
        assert 0 < kept_bytes(glu_ext.gated_mlp, tensors) <= 0.55 * eager
        assert 0 < kept_bytes(glu_ext.gated_mlp, tensors, recompute=True) <= 0.12 * eager


def test_frozen_weights_keep_nothing_that_only_they_need(device):
    tensors = layer(300, 32, 128, device=device)
    hidden = 300 * 128 * 4
    for name, most in [("x", 2 * hidden), ("w_down", 2 * hidden), ("w_up", 2.25 * hidden)]:
        call = tensors | {name: tensors[name].clone().requires_grad_()}
        assert 0 < kept_bytes(glu_ext.gated_mlp, call) <= most, name


@each_recompute
@pytest.mark.parametrize("tokens", [2, 100])
@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16], ids=dtype_name)
@pytest.mark.parametrize("x_is_low", [False, True])
@each_route
def test_autocast_with_backward_outside_it(device, x_is_low, low, tokens, recompute):
    def under_autocast(function):
        return torch.autocast(device, low)(function)

    tensors = layer(tokens, biases=BIASES, device=device)
    grad = grad_for(tensors).to(low)
    if x_is_low:
        tensors["x"] = tensors["x"].to(low)
    eager, exact = run_mlp(under_autocast(eager_mlp), tensors, grad), exact_mlp(tensors, grad)
    for wanted in ((), None):
        got = run_mlp(under_autocast(glu_ext.gated_mlp), tensors, grad, wanted, recompute=recompute)
        assert got["out"].dtype == low
        assert_as_good_as_eager(got, eager, exact)


@each_recompute
@each_route
def test_autocast_around_backward_alone_does_no_harm(device, recompute):
    tensors = trainable(layer(20, device=device))
    out = glu_ext.gated_mlp(**tensors, recompute=recompute)
    with torch.autocast(device, torch.bfloat16):
        got = torch.autograd.grad(out.sum(), list(tensors.values()))
    expected = torch.autograd.grad(eager_mlp(**tensors).sum(), list(tensors.values()))
    # Eager's own backward products are cast here, so bfloat16's accuracy is all that is due.
    assert_close(got, expected, rtol=0.02, atol=0.2)


def test_autocast_leaves_float64_alone(device):
    with torch.autocast(device, torch.bfloat16):
        check_mlp(layer(3, device=device, dtype=torch.float64))


@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_precision_settings_are_left_alone(device, precision):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        tensors = layer(100, device=device)
        run_mlp(glu_ext.gated_mlp, tensors, grad_for(tensors))
        assert torch.get_float32_matmul_precision() == precision
    finally:
        torch.set_float32_matmul_precision(before)


@each_recompute
@pytest.mark.parametrize("reentrant", [False, True])
@each_route
def test_checkpoint(device, reentrant, recompute):
    tensors = trainable(layer(40, biases=BIASES, device=device))
    mlp = partial(glu_ext.gated_mlp, recompute=recompute)
    grad, weights = grad_for(tensors), {k: x for k, x in tensors.items() if k != "x"}
    checkpoint(lambda x: mlp(x, **weights), tensors["x"], use_reentrant=reentrant).backward(grad)
    expected = run_mlp(mlp, tensors, grad)
    for name, x in tensors.items():
        assert_same_bits(x.grad, expected[name])


@each_recompute
@each_dtype([torch.float32, torch.bfloat16])
@each_route
def test_backward_twice_and_a_result_changed_in_place(device, dtype, recompute):
    tensors = trainable(layer((2, 20), biases=BIASES, device=device, dtype=dtype))
    grad = grad_for(tensors)
    expected = run_mlp(glu_ext.gated_mlp, tensors, grad, recompute=recompute)
    with unchanged(grad, *tensors.values()):
        out = glu_ext.gated_mlp(**tensors, recompute=recompute).add_(1)
        for _ in range(2):
            got = torch.autograd.grad(out, list(tensors.values()), grad, retain_graph=True)
            for name, x in zip(tensors, got, strict=True):
                assert_same_bits(x, expected[name])


@each_recompute
@pytest.mark.parametrize("name", ["x", "w_gate", "w_down"])
@pytest.mark.usefixtures("each_graph")
def test_a_tensor_changed_before_backward_is_noticed(device, name, recompute):
    tensors = trainable(layer(5, device=device))
    out = glu_ext.gated_mlp(**tensors, recompute=recompute)
    tensors[name].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@each_recompute
def test_one_accumulation_per_weight_however_many_tokens(device, recompute):
    tensors, fired = trainable(layer(9000, 8, 512, device=device)), []
    for name, x in tensors.items():
        x.register_post_accumulate_grad_hook(lambda _, name=name: fired.append(name))
    glu_ext.gated_mlp(**tensors, recompute=recompute).sum().backward()
    assert sorted(fired) == sorted(tensors)


@each_recompute
@each_route
def test_an_overflowed_gradient_reaches_every_weight(device, recompute):
    tensors = layer(40, biases=BIASES, device=device, dtype=torch.float16)
    grad = grad_for(tensors)
    grad[3, 5] = math.inf
    got = run_mlp(glu_ext.gated_mlp, tensors, grad, gating="relu", recompute=recompute)
    assert [name for name, x in got.items() if x.isfinite().all()] == ["out"]


@each_recompute
@pytest.mark.parametrize("gating", ["silu", GPT_OSS], ids=["silu", "gpt_oss"])
@pytest.mark.usefixtures("each_graph")
def test_gradcheck_and_gradgradcheck(device, gating, recompute):
    def function(*values):
        named = dict(zip(tensors, values, strict=True))
        return glu_ext.gated_mlp(**named, gating=gating, recompute=recompute)

    tensors = trainable(layer((2, 2), 3, 5, 2, biases=BIASES, device=device, dtype=torch.float64))
    inputs, modes = list(tensors.values()), {"check_batched_grad": True, "fast_mode": True}
    assert gradcheck(function, inputs, check_forward_ad=True, **modes)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, **modes)


@each_recompute
@pytest.mark.parametrize("autocast", [False, True])
@each_route
def test_a_gradient_penalty(device, autocast, recompute):
    def slope_of(function):
        def slope(**tensors):
            with torch.autocast(device, torch.bfloat16, enabled=autocast):
                out = function(**tensors)
            return torch.autograd.grad(out.square().sum(), tensors["x"], create_graph=True)[0]

        return slope

    tensors = layer(100, biases=BIASES, device=device)
    grad = grad_for(tensors)
    assert_as_good_as_eager(
        run_mlp(slope_of(partial(glu_ext.gated_mlp, recompute=recompute)), tensors, grad),
        run_mlp(slope_of(eager_mlp), tensors, grad),
        run_mlp(slope_of(eager_mlp), {k: x.double() for k, x in tensors.items()}, grad.double()),
        torch.bfloat16 if autocast else None,
    )


def loss(f):
    return lambda *x: f(*x).square().mean()


def dual(f, x, *weights):
    with torch.no_grad(), forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(x, x), *weights)))


TRANSFORMS = {
    "per_sample_gradients": lambda f, *t: func.vmap(
        func.grad(loss(f), (1, 2, 3)), (0, None, None, None)
    )(*t),
    "ensemble": lambda f, x, *w: func.vmap(f, (None, 0, 0, 0))(
        x, *(torch.stack([v, -v]) for v in w)
    ),
    "jvp": lambda f, *t: func.jvp(f, t, t),
    "dual": dual,
    "jacrev": lambda f, *t: func.jacrev(f)(*t),
    "hessian": lambda f, *t: func.hessian(loss(f))(*t),
    "vectorized_jacobian": lambda f, *t: torch.autograd.functional.jacobian(f, t, vectorize=True),
}


@each_recompute
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.usefixtures("each_graph")
def test_transforms(device, transform, recompute):
    tensors = layer(3, 8, 16, device=device).values()
    mlp = partial(glu_ext.gated_mlp, recompute=recompute)
    assert_close(transform(mlp, *tensors), transform(eager_mlp, *tensors))


@each_recompute
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.slow
def test_one_graph_each_for_inference_and_training(device, recompute):
    compiled = torch.compile(glu_ext.gated_mlp, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (3, 4, 100, 3000):
        tensors = layer((2, tokens), biases=BIASES, device=device)
        with torch.compiler.set_stance("default" if tokens == 3 else "fail_on_recompile"):
            check_mlp(tensors, function=compiled, recompute=recompute)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.slow
def test_inductor_under_autocast(device):
    tensors = layer((2, 20), biases=["b_up"], device=device)
    grad, autocast = grad_for(tensors).bfloat16(), torch.autocast(device, torch.bfloat16)
    got = run_mlp(autocast(torch.compile(glu_ext.gated_mlp, fullgraph=True)), tensors, grad)
    eager = run_mlp(autocast(eager_mlp), tensors, grad)
    assert_as_good_as_eager(got, eager, exact_mlp(tensors, grad))


@each_recompute
@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_training_keeps_as_little(device, recompute):
    tensors = trainable(layer(300, 32, 128, device=device))
    # Inductor's way of choosing what to keep, without its code generation.
    backend = "aot_eager_decomp_partition"
    compiled = torch.compile(glu_ext.gated_mlp, fullgraph=True, backend=backend)
    compiled(**tensors, recompute=recompute)
    most = (0.1 if recompute else 0.55) * kept_bytes(eager_mlp, tensors)
    assert 0 < kept_bytes(compiled, tensors, recompute=recompute) <= most


class Layer(torch.nn.Module):
    def __init__(self, tensors):
        super().__init__()
        self.weights = torch.nn.ParameterDict({k: x for k, x in tensors.items() if k != "x"})

    def forward(self, x):
        return glu_ext.gated_mlp(x, **dict(self.weights.items()))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.usefixtures("fresh_compiler")
def test_export_serves_any_number_of_tokens(device, strict):
    tensors = layer(5, biases=BIASES, device=device)
    shapes = ({0: torch.export.Dim("tokens")},)
    program = torch.export.export(
        Layer(tensors), (tensors["x"],), dynamic_shapes=shapes, strict=strict
    )
    for tokens in (2, 3000):
        x = torch.randn(tokens, 72, device=device)
        assert_close(program.module()(x), eager_mlp(**tensors | {"x": x}))


@pytest.mark.slow
def test_onnx_gets_standard_operators():
    pytest.importorskip("onnxscript")
    pytest.importorskip("onnxruntime")
    tensors = layer(5, biases=BIASES)
    program = torch.onnx.export(Layer(tensors).eval(), (tensors["x"],), verbose=False)
    assert {node.domain for node in program.model_proto.graph.node} == {""}
    assert_close(program(tensors["x"])[0], eager_mlp(**tensors))


@pytest.mark.parametrize("wanted", [(), None], ids=["inference", "training"])
@pytest.mark.parametrize("tokens", [2, 100])
def test_make_fx_does_not_bake_in_the_result(device, tokens, wanted):
    def function(tensors, grad):
        return run_mlp(glu_ext.gated_mlp, tensors, grad, wanted)

    example, tensors = (layer(tokens, device=device) for _ in range(2))
    grad = grad_for(tensors)
    got = make_fx(function)(example, grad)(tensors, grad)
    assert_as_good_as_eager(got, run_mlp(eager_mlp, tensors, grad), exact_mlp(tensors, grad))


@pytest.mark.parametrize("wanted", [(), None], ids=["inference", "training"])
@pytest.mark.parametrize("tokens", [2, 100])
def test_meta_and_fake_tensors(device, tokens, wanted):
    def described(device):
        tensors = layer((2, tokens), 8, 12, 6, biases=BIASES, device=device, dtype=torch.bfloat16)
        results = run_mlp(glu_ext.gated_mlp, tensors, grad_for(tensors), wanted)
        assert results["out"].device.type == device
        return {name: (x.shape, x.dtype) for name, x in results.items()}

    with FakeTensorMode():
        fake = described(device)
    assert fake == described("meta") == described(device)

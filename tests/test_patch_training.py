"""A patched MLP's graph behaves as stock's: in checkpoints, partial passes and autocast."""

import copy
import functools
import weakref
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.nn.functional as F
from gate_checks import saved_storages, storages
from patching import MLP, Packed, assert_close, compare, routes, twins, wide_input
from products import counted
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import CheckpointError, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import glu_ext

pytestmark = pytest.mark.usefixtures("each_graph")


def square(size=16):
    """With as many tokens, every tensor that is saved has one shape, so a mix-up raises nothing."""
    return MLP(**{name: nn.Linear(size, size) for name in ("gate", "up", "down")})


def looking(name):
    return lambda module: getattr(module, name).register_forward_hook(lambda *_: None)


ONE_PASS_ONLY = {
    **{f"hook on {name}": looking(name) for name in ("gate", "up", "down", "act")},
    "flop counter": lambda _: FlopCounterMode(display=False),
    "function mode": lambda _: BaseTorchFunctionMode(),
    "dual level": lambda _: forward_ad.dual_level(),
    "torch back end": lambda _: glu_ext.use_backend("torch"),
}
each_change = pytest.mark.parametrize("change", ONE_PASS_ONLY.values(), ids=ONE_PASS_ONLY)
each_pass = pytest.mark.parametrize("in_forward", [False, True], ids=["backward", "forward"])


def checkpointed_gradients(module, x, change, in_forward):
    x = x.detach().requires_grad_()
    with change(module) if in_forward else nullcontext():
        y = checkpoint(lambda x: module(x).sin(), x, use_reentrant=False)
    with nullcontext() if in_forward else change(module):
        y.sum().backward()
    return [tensor.grad for tensor in (x, *module.parameters())]


@each_change
@each_pass
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("hooked", [False, True], ids=["whole", "gate only"])
@pytest.mark.parametrize(("make", "width"), [(square, 16), (MLP, 8)])
def test_a_change_in_one_pass_of_a_checkpoint(make, width, hooked, recompute, in_forward, change):
    stock, patched, _ = twins(make(), recompute=recompute)
    if hooked:
        looking("up")(patched)
    x = torch.randn(16, width, dtype=torch.float64, requires_grad=True)
    assert_close(*(checkpointed_gradients(m, x, change, in_forward) for m in (patched, stock)))


@each_change
@each_pass
@pytest.mark.parametrize("options", [{}, {"recompute": True}, {"learnable_beta": True}], ids=str)
def test_the_same_for_our_own_module(options, in_forward, change):
    module = glu_ext.nn.GatedMLP(16, 16, dtype=torch.float64, **options)
    parts = MLP(gate=module.gate_proj, up=module.up_proj, down=module.down_proj)
    x = torch.randn(16, 16, dtype=torch.float64, requires_grad=True)
    expected = torch.autograd.grad(module(x).sin().sum(), [x, *module.parameters()])
    assert_close(checkpointed_gradients(module, x, lambda _: change(parts), in_forward), expected)


def test_micro_batches_with_different_routes_and_nested_checkpoints():
    def gradients(module):
        def nested(x):
            return checkpoint(module, module(x), use_reentrant=False)

        first = checkpoint(nested, x, use_reentrant=False)
        with looking("down")(module):
            second = checkpoint(nested, 2 * x, use_reentrant=False)
        loss, wanted = (first + second).sum(), [x, *module.parameters()]
        once = torch.autograd.grad(loss, wanted, retain_graph=True)
        with looking("gate")(module):
            return once + torch.autograd.grad(loss, wanted)

    x = torch.randn(16, 16, dtype=torch.float64, requires_grad=True)
    assert_close(*map(gradients, twins(square())[:2]))


def test_patching_between_the_passes_is_harmless_and_unpatching_is_refused():
    module, x = square().double(), torch.randn(16, 16, dtype=torch.float64, requires_grad=True)
    expected = torch.autograd.grad(module(x).sum(), x)
    y = checkpoint(module, x, use_reentrant=False)
    glu_ext.patch(module)
    assert_close(torch.autograd.grad(y.sum(), x), expected)
    y = checkpoint(module, x, use_reentrant=False)
    glu_ext.unpatch(module)
    with pytest.raises(CheckpointError):
        y.sum().backward()


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("hooked", [False, True])
def test_a_checkpoint_lets_go_of_its_input_in_the_backward_pass(hooked, recompute):
    _, patched, _ = twins(MLP(), recompute=recompute)
    if hooked:
        looking("up")(patched)
    x = wide_input().requires_grad_() + 1
    memory = weakref.ref(x.untyped_storage())
    loss = checkpoint(patched, x, use_reentrant=False).sum()
    del x
    assert memory() is not None
    loss.backward()
    assert memory() is None


def test_a_gradient_taken_inside_a_checkpoint_repeats_it_no_more_often():
    def runs_and_gradient(module):
        def slope(x):
            runs.append(1)
            return torch.autograd.grad(module(module(module(x))).sum(), x, create_graph=True)[0]

        runs, x = [], torch.full((2, 8), 0.5, dtype=torch.float64, requires_grad=True)
        loss = checkpoint(slope, x, use_reentrant=False).square().sum()
        return torch.autograd.grad(loss, x), len(runs)

    (expected, theirs), (got, ours) = map(runs_and_gradient, twins(MLP())[:2])
    assert_close(got, expected)
    assert ours == theirs


def count_products(step, make=MLP, **options):
    """For the stock module and for the patched one, whose results must agree."""
    found, counts = [], []
    for module in twins(make(), **options)[:2]:
        torch.manual_seed(0)
        x = wide_input().requires_grad_()
        with counted() as products:
            found.append(step(module, x))
        counts.append(len(products))
    assert_close(*found)
    return counts


def residual_step(module, x, compiler=lambda function: function, **options):
    block = compiler(
        lambda x: checkpoint(lambda x: x + module(x), x, use_reentrant=False, **options)
    )
    return torch.autograd.grad(block(x).sum(), [x, *module.parameters()])


KEEP_PRODUCTS = functools.partial(
    create_selective_checkpoint_contexts, [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_checkpoints_repeat_stops_before_the_down_projection(recompute):
    assert count_products(residual_step, recompute=recompute) == [11, 11]
    assert count_products(residual_step, Packed, recompute=recompute) == [7, 7]


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(("options", "products"), [({}, 11), ({"context_fn": KEEP_PRODUCTS}, 9)])
def test_a_compiled_checkpoint(options, products):
    module, x = MLP(bias=False).double(), wide_input().requires_grad_()
    expected = residual_step(module, x)
    glu_ext.patch(module)
    block = torch.compile(
        lambda x: checkpoint(lambda x: x + module(x), x, use_reentrant=False, **options),
        fullgraph=True,
        backend="aot_eager_decomp_partition",
    )
    assert_close(residual_step(module, x, lambda _: block), expected)
    with counted() as found:
        residual_step(module, x, lambda _: block)
    assert len(found) == products


def test_selective_checkpointing_keeps_the_gate_fused():
    stock, patched, _ = twins(MLP())
    x = wide_input().requires_grad_()
    with routes() as seen:
        got = residual_step(patched, x, context_fn=KEEP_PRODUCTS)
    assert seen and seen[0] == "mlp"
    assert_close(got, residual_step(stock, x))


@pytest.mark.parametrize(
    ("wanted", "products"),
    [
        (lambda m, x: [x], 3),
        (lambda m, x: [m.down.weight], 1),
        (lambda m, x: [m.down.bias], 0),
        (lambda m, x: [m.up.weight], 2),
        (lambda m, x: [x, m.gate.weight], 4),
    ],
)
def test_only_the_gradients_that_are_asked_for_are_computed(wanted, products):
    counts = count_products(lambda m, x: torch.autograd.grad(m(x).sum(), wanted(m, x)))
    assert counts == [3 + products] * 2


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
@pytest.mark.skipif(torch.__version__ < "2.11", reason="its pipeline frees nodes written in Python")
def test_a_zero_bubble_pipelines_backward():
    from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight

    def step(module, x):
        y = x + module(x)
        of_input, groups = stage_backward_input([y], [torch.ones_like(y)], [x], module.parameters())
        stage_backward_weight(module.parameters(), groups)
        return [*of_input, *(p.grad for p in module.parameters())]

    assert count_products(step, lambda: MLP(bias=False)) == [3 + 6] * 2
    assert count_products(step) == [3 + 6] * 2


def kept_bytes(module, call):
    own = storages(*module.parameters())
    return sum(size for at, size in saved_storages(call).items() if at not in own)


@pytest.mark.parametrize("make", [MLP, Packed])
def test_calls_in_one_autocast_region_share_the_casts(device, make):
    def kept(module):
        outputs = []
        with torch.autocast(device, torch.bfloat16):
            return kept_bytes(module, lambda: outputs.extend(module(x) for _ in range(64)))

    x = torch.randn(1, 8, device=device, requires_grad=True)
    stock, patched = (module.to(device, torch.float32) for module in twins(make())[:2])
    assert kept(patched) < kept(stock)


@pytest.mark.parametrize("context", [torch.no_grad, torch.enable_grad])
def test_a_packed_weight_is_cast_once_in_an_autocast_region(context):
    module, x = Packed(), torch.randn(1, 8)
    glu_ext.patch(module)
    with torch.autocast("cpu"), context(), routes() as seen:
        module(x)
        with torch.autograd.profiler.profile(record_shapes=True) as profile:
            module(x)
    casts = [e.input_shapes[0] for e in profile.function_events if e.name == "aten::_to_copy"]
    assert (casts, seen) == ([[1, 8]], ["mlp", "mlp"])


@pytest.mark.parametrize("learning", ["up", "down", "gate", "up down"])
@pytest.mark.parametrize("hooked", [False, True])
def test_frozen_parts_keep_no_more_than_in_stock(hooked, learning):
    stock, patched, _ = twins(MLP().requires_grad_(False))
    x, found, kept = wide_input(), [], []
    for module in (stock, patched):
        for name in learning.split():
            getattr(module, name).requires_grad_()
        with looking("down")(module) if hooked else nullcontext():
            kept.append(kept_bytes(module, lambda module=module: module(x)))
            found.append(
                torch.autograd.grad(
                    module(x).sum(), [p for p in module.parameters() if p.requires_grad]
                )
            )
    assert_close(*found)
    assert kept[1] <= kept[0]


def test_float8_weights_under_autocast():
    stock, patched = (m.to(torch.float8_e4m3fn).requires_grad_(False) for m in twins(MLP())[:2])
    x = torch.randn(5, 8)
    with torch.autocast("cpu"), routes() as seen:
        assert_close([patched(x)], [stock(x)], tolerance=3e-2)
    assert seen == ["mlp"]


@pytest.mark.parametrize("name", ["gate", "down"])
@pytest.mark.parametrize("shape", [lambda n: (1,), lambda n: (1, n), lambda n: ()])
def test_a_bias_that_broadcasts(name, shape):
    module = MLP()
    projection = getattr(module, name)
    projection.bias = nn.Parameter(torch.randn(shape(projection.out_features)))
    assert compare(*twins(module)[:2]) == ["gate"]


def test_bad_input_raises_what_stock_raises():
    for x in (torch.ones(2, 5, dtype=torch.float64), torch.ones(2, 8)):
        messages = []
        for module in twins(MLP())[:2]:
            with pytest.raises(RuntimeError) as caught:
                module(x)
            messages.append(str(caught.value))
        assert messages[0] == messages[1]


@pytest.mark.parametrize("recompute", [False, True])
def test_a_sparse_incoming_gradient(recompute):
    def gradients(module):
        return torch.autograd.grad(module(x), [x, *module.parameters()], grad)

    x, grad = wide_input(6).requires_grad_(), wide_input(6).relu().to_sparse()
    assert_close(*map(gradients, twins(MLP(bias=False), recompute=recompute)[:2]))


@pytest.mark.parametrize("hooked", [False, True])
def test_a_tensor_that_outlived_a_transform(hooked):
    escaped = []
    torch.func.grad(lambda x: escaped.append(x * 2) or x.sum())(wide_input())
    stock, patched, _ = twins(MLP())
    with looking("down")(patched) if hooked else nullcontext():
        for context in (torch.no_grad, torch.enable_grad):
            with context():
                assert_close([patched(escaped[0])], [stock(escaped[0])])
    assert_close([glu_ext.swiglu(escaped[0], escaped[0])], [F.silu(escaped[0]) * escaped[0]])


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("make", [MLP, Packed])
@pytest.mark.parametrize("context", [nullcontext, torch.autograd.graph.save_on_cpu])
def test_a_loss_on_the_input_gradient_alone(context, make, recompute):
    def gradients(module):
        with context():
            (slope,) = torch.autograd.grad(module(x).sum(), x, create_graph=True)
        return torch.autograd.grad(
            slope.square().sum(), list(module.parameters()), allow_unused=True
        )

    x = wide_input().requires_grad_()
    expected, got = map(gradients, twins(make(), recompute=recompute)[:2])
    assert expected[-1] is None
    assert_close(got, expected)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_zero_tensor_with_an_offset_as_the_incoming_gradient(recompute):
    def gradients(module):
        loss = torch.cat([x, module(x)]).sgn().sum()
        return torch.autograd.grad(loss, [x, *module.parameters()])

    x = wide_input().requires_grad_()
    assert_close(*map(gradients, twins(MLP(), recompute=recompute)[:2]))


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = MLP()

    def forward(self, x):
        x += self.mlp(x.transpose(1, 2)).transpose(1, 2)
        return x


@pytest.mark.parametrize("recompute", [False, True])
def test_a_transposed_input_that_is_then_changed_in_place(recompute):
    assert compare(*twins(Mixer(), recompute=recompute)[:2], wide_input(2, 8, width=3)) == ["mlp"]


def test_a_device_without_autocast_or_kernels(monkeypatch):
    @contextmanager
    def no_autocast():
        def refuse(*_):
            raise RuntimeError("unknown device type for autocast")

        with monkeypatch.context() as patching:
            patching.setattr(torch.amp, "is_autocast_available", lambda _: False)
            patching.setattr(torch, "is_autocast_enabled", refuse)
            yield

    module = MLP()
    expected = copy.deepcopy(module)(x := torch.randn(3, 8))
    weights = module.gate.weight, module.up.weight, module.down.weight
    biases = {f"b_{name}": getattr(module, name).bias for name in ("gate", "up", "down")}
    with no_autocast(), glu_ext.use_backend("torch"):
        torch.testing.assert_close(glu_ext.gated_mlp(x, *weights, **biases), expected)

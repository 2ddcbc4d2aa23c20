"""A patched model stays an ordinary model."""

import copy
import gc
import inspect
import io
import pickle
import subprocess
import sys
import traceback
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from patching import MLP, Packed, assert_close, compare, results, routes, twins, wide_input
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import glu_ext
from glu_ext._patch import apply
from glu_ext._patch.install import runtime
from glu_ext.nn import _projections


class Normed(MLP):
    def __init__(self):
        super().__init__(nn.GELU(), norm=nn.LayerNorm(16), limit=3.0)

    def forward(self, x):
        return self.down(self.norm(self.act(self.gate(x).clamp(max=self.limit)) * self.up(x)))


def stack():
    return nn.Sequential(MLP(), Packed(), Normed())


FUSED = ["mlp", "mlp", "gate"]


def test_structure_is_unchanged():
    model = stack()
    before = repr(model), list(model.named_modules()), list(model.named_parameters())
    keys, attributes = list(model.state_dict()), [set(vars(m)) for m in model.modules()]
    assert glu_ext.patch(model).patched == ["0", "1", "2"]
    assert (repr(model), list(model.named_modules()), list(model.named_parameters())) == before
    assert list(model.state_dict()) == keys
    assert [set(vars(m)) for m in model.modules()] == attributes
    assert isinstance(model[0], MLP)
    assert inspect.signature(model[0].forward) == inspect.signature(MLP().forward)


def test_unpatch_restores_the_classes_and_the_bits():
    stock, patched, _ = twins(stack())
    glu_ext.unpatch(patched)
    glu_ext.unpatch(patched)
    assert list(map(type, patched)) == [MLP, Packed, Normed]
    assert compare(stock, patched, tolerance=0) == []


def test_unpatch_reaches_a_forward_that_someone_has_wrapped():
    stock, patched, _ = twins(MLP())
    inner = patched.forward
    patched.forward = lambda x: inner(x)
    assert compare(stock, patched) == ["mlp"]
    glu_ext.unpatch(patched)
    assert compare(stock, patched, tolerance=0) == []


def test_patching_twice_changes_nothing():
    _, patched, report = twins(stack())
    kinds = list(map(type, patched))
    assert glu_ext.patch(patched) == report
    assert list(map(type, patched)) == kinds


def test_registry_of_subclasses_is_left_alone():
    registry = []

    class Registered(MLP):
        def __init_subclass__(cls):
            registry.append(cls)

    module = Registered()
    assert glu_ext.patch(module).patched == [""]
    copy.deepcopy(module)
    assert registry == []


def test_shared_module_is_patched_once():
    module = MLP()
    stock, patched, report = twins(nn.Sequential(module, module))
    assert report.patched == ["0"]
    assert compare(stock, patched) == ["mlp", "mlp"]


def test_report_is_a_short_summary():
    model = nn.Sequential(*(MLP() for _ in range(30)), MLP(nn.Mish()), glu_ext.nn.SwiGLUFFN(8))
    assert str(glu_ext.patch(model)).splitlines() == [
        "glu_ext patched 30 and skipped 1 modules",
        "  patched 0 and 29 more: MLP: whole MLP, Gating('silu')",
        "  skipped 30: MLP: no Gating is known to compute its gate: mish is no part of any Gating",
    ]
    assert str(glu_ext.patch(nn.Linear(2, 2))) == "glu_ext found no gated MLP"


def test_bad_arguments():
    for function in (glu_ext.patch, glu_ext.unpatch):
        with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
            function("llama")
    with pytest.raises(TypeError, match="recompute must be True or False, got 'yes'"):
        glu_ext.patch(MLP(), recompute="yes")


@pytest.mark.parametrize("part", ["gate", "mlp"])
def test_replacement_that_disagrees_is_not_installed(monkeypatch, part):
    wrong, run_layer = glu_ext.Gating("gelu_tanh"), _projections.run_layer
    if part == "gate":
        monkeypatch.setattr(runtime, "gated", lambda *a, **_: glu_ext.gated(*a, gating=wrong))
    else:
        monkeypatch.setattr(_projections, "run_layer", lambda x, *_: run_layer(x, wrong, False))
    module = MLP(nn.GELU())
    assert "disagreed with it in a numerical probe" in glu_ext.patch(module).skipped[""]
    assert type(module) is MLP


def through_torch_save(model):
    buffer = io.BytesIO()
    torch.save(model, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save]
)
def test_copies_are_patched_and_independent(duplicate):
    stock, patched, _ = twins(stack(), recompute=True)
    clone = duplicate(patched)
    assert list(map(type, clone)) == list(map(type, patched))
    for parameter in patched.parameters():
        parameter.data.zero_()
    assert compare(stock, clone) == FUSED
    glu_ext.unpatch(clone)
    assert type(clone[0]) is MLP is not type(patched[0])


def test_data_parallel_replica_uses_its_own_children():
    _, patched, _ = twins(MLP())
    other, replica = MLP().double(), patched._replicate_for_data_parallel()
    replica._modules.update(other._modules)
    x = wide_input()
    assert_close([replica(x)], [other(x)])


def test_patched_model_is_freed_without_the_garbage_collector():
    module = MLP()
    glu_ext.patch(module)
    gc.collect()
    weight = weakref.ref(module.gate.weight)
    del module
    assert weight() is None


def test_no_tensor_outlives_its_last_use():
    module, seen = Normed(), []
    glu_ext.patch(module)
    for projection in (module.gate, module.up):
        projection.register_forward_hook(lambda _, __, out: seen.append(weakref.ref(out)))
    module.norm.register_forward_pre_hook(lambda *_: seen.append([ref() for ref in seen]))
    with torch.no_grad():
        module(torch.ones(2, 8))
    assert seen[2] == [None, None]


def test_traceback_points_into_the_authors_code():
    module = Normed()
    glu_ext.patch(module)
    with pytest.raises(RuntimeError) as caught:
        module(torch.ones(2, 5))
    lines = [frame.line for frame in traceback.extract_tb(caught.tb) if frame.name == "forward"]
    assert any("self.gate(x)" in line for line in lines)


@pytest.mark.parametrize(
    "context",
    [
        torch.no_grad,
        torch.inference_mode,
        FakeTensorMode,
        lambda: torch.device("meta"),
        lambda: torch.autocast("cpu"),
        lambda: glu_ext.use_backend("torch"),
        lambda: glu_ext.use_backend("reference"),
    ],
)
def test_patching_within_a_context(context):
    model, state = stack(), torch.get_rng_state()
    with context():
        assert glu_ext.patch(model).patched == ["0", "1", "2"]
    assert torch.equal(torch.get_rng_state(), state)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_patched_on_meta_and_then_loaded():
    with torch.device("meta"):
        model = stack()
    glu_ext.patch(model)
    assert model(torch.empty(3, 8, device="meta")).shape == (3, 8)
    stock = stack().double()
    model.load_state_dict(copy.deepcopy(stock.state_dict()), assign=True)
    assert compare(stock, model) == FUSED


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 4e-2), (torch.float16, 5e-3)]
)
def test_moved_and_cast(device, dtype, tolerance):
    stock, patched, _ = twins(nn.Sequential(MLP(), Packed()))
    x = torch.randn(5, 8).to(device, dtype)
    stock.to(device, dtype), patched.to(device, dtype)
    assert compare(stock, patched, x, tolerance=tolerance) == ["mlp", "mlp"]


def test_native_kernels_run():
    kernels = pytest.importorskip("glu_ext._C")
    for module in stack():
        glu_ext.patch(module)
        before = kernels.launches()
        module(torch.randn(2, 8))
        assert kernels.launches() > before


@pytest.mark.parametrize("make", [MLP, Packed, Normed])
def test_autocast_with_backward_outside(device, make):
    found = []
    for module in twins(make())[:2]:
        module.to(device, torch.float32)
        module.forward = torch.autocast(device, torch.bfloat16)(module.forward)
        found.append(results(module, torch.linspace(-2, 2, 40, device=device).view(5, 8)))
    assert_close(*found, tolerance=4e-2)


@pytest.mark.parametrize("recompute", [False, True])
def test_zero_tokens_give_zero_gradients(recompute):
    stock, patched, _ = twins(stack(), recompute=recompute)
    assert compare(stock, patched, torch.empty(0, 8, dtype=torch.float64)) == FUSED


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("recompute", [False, True])
def test_checkpoint(reentrant, recompute):
    stock, patched, _ = twins(stack(), recompute=recompute)
    inner = patched.forward
    patched.forward = lambda x: checkpoint(inner, x, use_reentrant=reentrant)
    assert set(compare(stock, patched)) == set(FUSED)


def test_recompute_keeps_only_the_input():
    module, x, kept = MLP(), torch.randn(100, 8, requires_grad=True), []
    glu_ext.patch(module, recompute=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        module(x)
    assert [t.numel() for t in kept if t.numel() >= x.numel()] == [x.numel()]


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize("name", ["gate", "up", "down"])
def test_hook_on_a_projection_fires_once(name, before):
    module, calls = MLP(), []
    if not before:
        glu_ext.patch(module)
    handle = getattr(module, name).register_forward_hook(lambda *_: calls.append(name))
    if before:
        assert "gate only" in glu_ext.patch(module).details[""]
    with routes() as seen:
        module(torch.randn(2, 8)).sum().backward()
        handle.remove()
        module(torch.randn(2, 8))
    assert (calls, seen) == ([name], ["gate", "mlp"])


def test_global_hook_sees_every_module():
    module, calls = MLP(), []
    glu_ext.patch(module)
    with nn.modules.module.register_module_forward_hook(lambda m, *_: calls.append(m)):
        module(torch.randn(2, 8))
    assert calls == [module.gate, module.act, module.up, module.down, module]


class Int8Linear(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.register_buffer("codes", (linear.weight.detach() * 100).to(torch.int8))

    def forward(self, x):
        return F.linear(x, self.codes.to(x.dtype) / 100)


@pytest.mark.parametrize("before", [False, True])
def test_quantized_projection_is_called(before):
    stock, patched, _ = twins(MLP())
    for module in (stock, patched):
        module.up = Int8Linear(module.up)
    if before:
        glu_ext.patch(patched)
    assert compare(stock, patched) == ["gate"]


class Scaled(MLP):
    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x)) * self.scale


@pytest.mark.parametrize("before", [False, True])
def test_parametrizations_come_and_go(before):
    stock, patched, _ = twins(Scaled(scale=nn.Parameter(torch.ones(8))))
    for module in (stock, patched):
        parametrize.register_parametrization(module, "scale", nn.Tanh())
        parametrize.register_parametrization(module.gate, "weight", nn.Tanh())
    if before:
        glu_ext.patch(patched)
    assert compare(stock, patched) == ["gate"]
    for module in (stock, patched):
        parametrize.remove_parametrizations(module, "scale")
        parametrize.remove_parametrizations(module.gate, "weight")
    assert compare(stock, patched) == ["mlp"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_makes_one_graph(device, dynamic):
    torch.compiler.reset()
    stock, patched, _ = twins(stack().to(device))
    graphs = []
    compiled = torch.compile(
        patched, fullgraph=True, dynamic=dynamic, backend=lambda g, _: graphs.append(g) or g
    )
    for rows in (2, 3)[: 1 + dynamic]:
        compare(stock, compiled, wide_input(rows, 5).to(device))
    assert len(graphs) == 1
    assert "silu" not in {getattr(node.target, "__name__", "") for node in graphs[0].graph.nodes}


def test_compile_follows_closures_partials_and_bound_methods():
    torch.compiler.reset()
    beta = 1.5

    class Swish(nn.Module):
        def bend(self, x):
            return x * torch.sigmoid(beta * x)

        def forward(self, x):
            return self.bend(x)

    stock, patched, _ = twins(nn.Sequential(MLP(Swish()), MLP(partial(F.gelu, approximate="tanh"))))
    graphs = []
    compare(
        stock, torch.compile(patched, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    )
    assert [str(node.target) for node in graphs[0].graph.nodes].count(
        "glu_ext.gated_mlp.default"
    ) == 2


def test_compiled_model_notices_a_change():
    torch.compiler.reset()
    stock, patched, _ = twins(Normed())
    compiled = torch.compile(patched, fullgraph=True, backend="aot_eager")
    for limit in (3.0, 1.0):
        stock.limit = patched.limit = limit
        compare(stock, compiled)


@pytest.mark.parametrize(
    "capture",
    [
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
        lambda model, x: torch.jit.trace(model, x),
        lambda model, x: torch.jit.script(model),
        lambda model, x: torch.fx.symbolic_trace(model),
    ],
    ids=["export", "strict export", "jit.trace", "jit.script", "fx"],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_captured(capture):
    stock, patched, _ = twins(stack())
    x = wide_input()
    assert_close([capture(patched, wide_input())(x)], [stock(x)])


def test_torch_func():
    def gradients(module):
        def loss(parameters, x):
            return torch.func.functional_call(module, parameters, (x,)).square().sum()

        per_row = torch.func.vmap(torch.func.grad(loss), (None, 0))
        return list(per_row(dict(module.named_parameters()), x).values())

    x = wide_input()
    assert_close(*map(gradients, twins(stack())[:2]))


def test_watched_layers_keep_their_bits_and_classes():
    stock = stack().double()
    model = copy.deepcopy(stock)
    with apply.watched(model) as names:
        assert compare(stock, model, tolerance=0) == ["gate"] * 3
        assert type(copy.deepcopy(model)[0]) is MLP
    assert names == ["0", "1", "2"]
    assert list(map(type, model)) == [MLP, Packed, Normed]


@pytest.mark.slow
def test_no_model_library_is_imported():
    script = (
        "import sys, glu_ext; glu_ext.patch(glu_ext.nn.SwiGLUFFN(8));"
        "print(*{'transformers', 'timm', 'diffusers', 'peft'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b""

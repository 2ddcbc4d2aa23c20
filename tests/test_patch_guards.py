"""Whatever could tell the fused code from the author's makes the author's statements run."""

import copy
import functools
import inspect
from contextlib import contextmanager, suppress

import pytest
import torch
import torch.nn.functional as F
from patching import MLP, Packed, assert_close, compare, results, routes, twins, wide_input
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import glu_ext
from glu_ext._patch.analysis import sites
from glu_ext._patch.source import functions

LINEAR = F.linear


def doubled_linear(x, weight, bias=None):
    return 2 * LINEAR(x, weight, bias)


class Swap(TorchFunctionMode):
    def __init__(self, old, new):
        super().__init__()
        self.old, self.new = old, new

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (self.new if function is self.old else function)(*args, **(kwargs or {}))


class DoubleSilu(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        return 2 * result if operator is torch.ops.aten.silu.default else result


@contextmanager
def replaced(owner, name, value):
    with pytest.MonkeyPatch.context() as patching:
        patching.setattr(owner, name, value)
        yield


@contextmanager
def kernel_of(name, function):
    library = torch.library.Library("aten", "IMPL")
    library.impl(name, function, "CPU")
    try:
        yield
    finally:
        library._destroy()


def doubled_mm(a, b):
    return 2 * (a[:, :, None] * b).sum(1)


INTERCEPTIONS = {
    "F.linear": lambda: replaced(F, "linear", doubled_linear),
    "Tensor.__mul__": lambda: replaced(torch.Tensor, "__mul__", lambda a, b: a + b),
    "SiLU's code": lambda: replaced(nn.SiLU.forward, "__code__", nn.Tanh.forward.__code__),
    "Linear's code": lambda: replaced(
        nn.Linear.forward, "__code__", (lambda s, x: F.linear(x, -s.weight)).__code__
    ),
    "Linear.__call__": lambda: replaced(nn.Linear, "__call__", lambda s, x: -s.forward(x)),
    "mode on F.silu": lambda: Swap(F.silu, lambda x, inplace: x.tanh()),
    "mode on F.linear": lambda: Swap(F.linear, doubled_linear),
    "dispatch mode": DoubleSilu,
    "kernel of mm": lambda: kernel_of("mm", doubled_mm),
    "kernel of silu": lambda: kernel_of("silu", torch.tanh),
}


@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.parametrize("interception", INTERCEPTIONS.values(), ids=INTERCEPTIONS)
def test_code_in_the_way_of_an_operator_is_honoured(interception):
    stock, patched, _ = twins(MLP(bias=False))
    x = wide_input()
    usual = stock(x)
    with interception():
        assert not torch.allclose(stock(x), usual)
        compare(stock, patched, x)
        with torch.no_grad():
            assert_close([patched(x)], [stock(x)])
    assert compare(stock, patched) == ["mlp"]


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_a_kernel_of_mm_is_honoured_in_backward_alone_and_by_the_function():
    def gradient(module):
        y = module(x)
        with kernel_of("mm", doubled_mm):
            return torch.autograd.grad(y.sum(), x)

    stock, patched, _ = twins(MLP(bias=False))
    x = wide_input().requires_grad_()
    assert_close(gradient(patched), gradient(stock))
    with kernel_of("mm", doubled_mm), torch.no_grad():
        got = glu_ext.gated_mlp(x, stock.gate.weight, stock.up.weight, stock.down.weight)
        assert_close([got], [stock(x)])


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("name", ["F.linear", "mode on F.linear", "mode on F.silu"])
def test_compiled_code_honours_them_too(name):
    stock, patched, _ = twins(MLP())
    compiled, x = torch.compile(patched, fullgraph=True, backend="aot_eager"), wide_input()
    assert_close([compiled(x)], [stock(x)])
    with INTERCEPTIONS[name]():
        assert_close([compiled(x)], [stock(x)])


class Tanhing(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is F.silu:
            function, kwargs = torch.tanh, None
        return super().__torch_function__(function, types, args, kwargs)


def test_a_tensor_subclass_sees_the_authors_operators():
    stock, patched, _ = twins(MLP())
    x = wide_input().as_subclass(Tanhing)
    assert_close([patched(x)], [stock(x)])


def swish(x, beta=1.5):
    return x * torch.sigmoid(beta * x)


class Shifted(MLP):
    def forward(self, x, shift=1):
        return self.down(self.act(self.gate(x)) * self.up(x)) + shift


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [
        (
            Shifted.forward,
            "__code__",
            (lambda self, x, shift=1: 2 * self.down(self.up(x))).__code__,
        ),
        (Shifted.forward, "__defaults__", (5,)),
        (swish, "__code__", (lambda x, beta: x.tanh()).__code__),
        (swish, "__defaults__", (2.5,)),
    ],
)
def test_a_function_changed_in_place(function, name, value):
    stock, patched, _ = twins(Shifted(swish))
    assert compare(stock, patched) == ["mlp"]
    with replaced(function, name, value):
        assert compare(stock, patched) == []


class OwnActivation(MLP):
    def __init__(self, beta):
        super().__init__((lambda x: x * torch.sigmoid(beta * x)) if beta else lambda x: F.silu(x))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("beta", [None, 1.5], ids=["plain", "closure"])
def test_layers_that_each_define_their_activation_share_a_class_and_a_graph(beta):
    stock, patched, _ = twins(nn.ModuleList(OwnActivation(beta) for _ in range(60)))
    assert len({id(type(layer)) for layer in patched}) == 1
    assert compare(stock[-1], patched[-1]) == ["mlp"]
    graphs, x = [], wide_input()

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for theirs, ours in zip(stock, patched, strict=True):
        ours.compile(fullgraph=True, backend=backend)
        assert_close([ours(x)], [theirs(x)])
    assert len(graphs) == 1 and (beta or "gated_mlp" in graphs[0].code)
    patched[0].act = stock[0].act = OwnActivation(beta=3.0).act
    assert_close([patched[0](x), patched[0].forward(x)], [stock[0](x)] * 2)


def newton(lines):
    steps = "        y = y * (1.5 - 0.5 * x * y * y)\n" * lines
    classes = {"MLP": MLP}
    exec(f"class Newton(MLP):\n    def forward(self, x, y):\n{steps}        return y", classes)
    return classes["Newton"]()


def test_a_formula_that_doubles_with_each_line_takes_linear_work(monkeypatch):
    def work(lines):
        visited.clear()
        assert not glu_ext.patch(newton(lines)).patched
        return len(visited)

    def counting_walk(term):
        for part in walk(term):
            visited.append(part)
            assert len(visited) < 1e6
            yield part

    visited, walk = [], sites.walk
    monkeypatch.setattr(sites, "walk", counting_walk)
    assert 0 < work(48) <= 5 * work(12)


@pytest.mark.parametrize("name", ["gate", "up"])
def test_a_hook_keeps_what_an_activation_then_overwrites(name):
    class InPlace(MLP):
        def forward(self, x):
            return self.down(self.act(self.gate(x)) * self.up(x).clamp_(-1, 1))

    def kept_and_results(module):
        kept = []
        getattr(module, name).register_forward_hook(lambda _, __, out: kept.append(out.detach()))
        return results(module, x) + kept

    x = wide_input()
    assert_close(*map(kept_and_results, twins(InPlace(nn.SiLU(inplace=True)))[:2]))


def test_an_in_place_activation_stays_fused_while_nobody_keeps_its_input():
    stock, patched, _ = twins(MLP(nn.SiLU(inplace=True)))
    patched.gate.register_forward_hook(lambda *_: None)
    assert compare(stock, patched) == ["gate"]


class Buffered(nn.Module):
    def __init__(self, linear, buffer, share):
        super().__init__()
        self.linear, self.buffer, self.share = linear, buffer, share

    def forward(self, x):
        return self.share(self.buffer.copy_(self.linear(x)))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    "share", [lambda t: t, lambda t: t[:], torch.detach], ids=["itself", "view", "alias"]
)
def test_projections_that_write_into_one_buffer(share, compiles):
    module, buffer = MLP(), torch.empty(2, 6, 16, dtype=torch.float64)
    module.gate, module.up = (Buffered(part, buffer, share) for part in (module.gate, module.up))
    stock, patched, _ = twins(module)
    x = wide_input()
    if compiles:
        patched.compile(fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert_close([patched(x)], [stock(x)])


class LimitsAsItGoes(MLP):
    def forward(self, x):
        opened = self.act(self.gate(x).clamp(max=self.limit))
        return self.down(opened * self.up(x).clamp(-self.limit, self.limit))


@pytest.mark.parametrize("name", ["gate", "up"])
@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m, "limit", 3.0 - m.limit),
        lambda m: setattr(m, "act", nn.GELU() if isinstance(m.act, nn.SiLU) else nn.SiLU()),
        lambda m: setattr(m.down, "forward", lambda x: x) or setattr(m, "down", nn.Tanh()),
    ],
    ids=["limit", "activation", "down"],
)
def test_a_projection_that_changes_the_module_while_it_runs(change, name):
    stock, patched, _ = twins(LimitsAsItGoes(limit=2.0))
    for module in (stock, patched):
        getattr(module, name).register_forward_hook(lambda *_, module=module: change(module))
    for _ in range(3):
        compare(stock, patched)


def test_limits_after_a_hooked_projection_stay_fused():
    stock, patched, _ = twins(LimitsAsItGoes(limit=2.0))
    for part in (patched.gate, patched.up):
        part.register_forward_hook(lambda *_: None)
    assert compare(stock, patched) == ["gate"]


def counting(function):
    function.calls, function.scale = 0, 3

    @functools.wraps(function)
    def wrapper(self, *args):
        function.calls += 1
        signature = inspect.signature(function)
        facts = function.__annotations__["x"], signature.return_annotation, function.__qualname__
        self.facts = (*facts, function.__doc__, list(signature.parameters))
        wrapper.runs += 1
        return function.scale * function(self, *args)

    wrapper.runs = 0
    return wrapper


class Counted(MLP):
    @counting
    def forward(self, x: "input") -> "output":  # noqa: F821
        """Its doc."""
        return self.down(self.act(self.gate(x)) * self.up(x))


def test_a_decorator_that_reads_its_function(monkeypatch):
    stock, patched, _ = twins(Counted())
    inner = Counted.forward.__wrapped__
    monkeypatch.setattr(inner, "scale", 4)
    before = inner.calls
    assert compare(stock, patched) == ["mlp"]
    assert (patched.facts, inner.calls) == (stock.facts, before + 2)
    assert patched.forward.runs == stock.forward.runs


def registered(function):
    scales = {function: 3}

    @functools.wraps(function)
    def wrapper(self, x):
        return scales.get(function, 1) * function(self, x)

    return wrapper


def test_a_decorator_that_looks_its_function_up_is_left_alone():
    class Registered(MLP):
        forward = registered(MLP.forward)

    stock, patched, report = twins(Registered())
    assert "decorator" in report.skipped[""]
    assert compare(stock, patched) == []


class Logging(MLP):
    def reset(self, x):
        self.old, self.log = self.log, []
        return x

    def forward(self, x):
        self.log.append(self.reset(x).shape)
        self.log.append(self.reset(y := 1) + y)
        self.log.append(self.reset(self.down(self.act(self.gate(x)) * self.up(x))))
        return self.old[-1]


def test_a_callee_is_looked_up_before_its_arguments():
    stock, patched, _ = twins(Logging(log=[]))
    assert compare(stock, patched) == ["mlp"]
    assert patched.log == stock.log == []


class Redirecting(MLP):
    redirects = False

    def __getattr__(self, name):
        return super().__getattr__(
            {"gate": "up", "act": "other"}.get(name, name) if self.redirects else name
        )


def test_a_child_that_is_redirected_after_patching():
    stock, patched, _ = twins(Redirecting(other=nn.Tanh()))
    assert compare(stock, patched) == ["mlp"]
    stock.redirects = patched.redirects = True
    assert compare(stock, patched) == []
    stock.other = patched.other = nn.SiLU()
    assert compare(stock, patched) == ["mlp"]


@pytest.mark.parametrize(
    "shadow",
    [lambda m: vars(m).update(gate=m.up), lambda m: vars(m.up).update(weight=m.gate.weight)],
)
def test_a_child_or_a_weight_that_an_attribute_shadows(shadow):
    stock, patched, _ = twins(MLP())
    shadow(stock), shadow(patched)
    assert compare(stock, patched)


def test_patching_runs_no_del():
    class Closing(MLP):
        def __del__(self):
            closed.append(id(self))

    closed, module = [], Closing()
    assert glu_ext.patch(module).patched == [""]
    assert closed == []


class AddsToItsGate(MLP):
    def forward(self, x):
        gate = self.gate(x)
        hidden = self.act(gate) * self.up(x)
        gate += hidden
        return self.down(gate)


@pytest.mark.parametrize("act", [nn.Sigmoid(), nn.ReLU()], ids=str)
def test_a_gate_that_is_changed_in_place_afterwards(act):
    assert compare(*twins(AddsToItsGate(act))[:2]) == ["gate"]


def test_a_gate_that_a_hook_keeps_and_changes_after_the_pass():
    def gradient(module):
        kept = []
        module.gate.register_forward_hook(lambda _, __, out: kept.append(out))
        y = module(x)
        kept[0].detach().zero_()
        return torch.autograd.grad(y.sum(), x)

    x = wide_input().requires_grad_()
    assert_close(*map(gradient, twins(MLP(nn.Sigmoid()))[:2]))


class Suppressing(MLP):
    def forward(self, x):
        with suppress(KeyError):
            opened = self.act(self.gate(x))
            hidden = opened * self.up(x)
            self.table["key"]
            opened = hidden
        return self.down(opened)


def test_an_activation_that_is_read_after_a_suppressed_exception():
    compare(*twins(Suppressing(table={}))[:2])


def test_pytorchs_own_contexts_suppress_nothing():
    class Reusing(MLP):
        def forward(self, x):
            with torch.enable_grad():
                hidden = self.act(self.gate(x))
                hidden = hidden * self.up(x)
            return self.down(hidden)

    assert compare(*twins(Reusing())[:2]) == ["gate"]


@pytest.mark.parametrize("before", [False, True])
def test_accelerates_hooks_come_and_go(before):
    hooks = pytest.importorskip("accelerate.hooks")
    stock, patched, _ = twins(MLP())
    for module in patched.modules():
        hooks.add_hook_to_module(module, hooks.ModelHook())
    if before:
        glu_ext.unpatch(patched)
        hooks.remove_hook_from_module(patched, recurse=True)
        glu_ext.patch(patched)
    else:
        assert compare(stock, patched) == []
        hooks.remove_hook_from_module(patched, recurse=True)
    assert compare(stock, patched) == ["mlp"]


def test_a_tool_that_reads_the_graph_finds_the_chunk():
    """Torch-Pruning hooks the projections, and follows the nodes between them."""

    def nodes(node):
        yield node.name()
        for parent, _ in node.next_functions:
            yield from nodes(parent) if parent else ()

    module = Packed()
    glu_ext.patch(module)
    for part in module.children():
        part.register_forward_hook(lambda *_: None)
    assert "SplitBackward0" in nodes(module(torch.randn(2, 8)).grad_fn)


def test_a_fault_in_reading_source_is_reported(monkeypatch):
    class Unread(MLP):
        def forward(self, x):
            return self.down(self.act(self.gate(x)) * self.up(x)) - 12345

    monkeypatch.setattr(functions, "fingerprint", lambda _: 1 / 0)
    assert "ZeroDivisionError" in glu_ext.patch(Unread()).skipped[""]


def test_without_kernels_the_authors_formula_runs(monkeypatch):
    stock, patched, _ = twins(MLP())
    monkeypatch.setattr(glu_ext._patch.install.runtime, "kernels", None)
    monkeypatch.setattr(glu_ext._patch.install.runtime, "has_kernels", lambda _: False)
    with routes():
        assert_close(
            results(patched, x := wide_input()), results(copy.deepcopy(stock), x), tolerance=0
        )

"""Whole MLPs that have casts in them, or that are split between two modules."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from patching import MLP, assert_close, compare, results, routes, twins, wide_input
from products import counted
from tiny_models import tiny
from torch import nn
from torch.utils.checkpoint import checkpoint

import glu_ext


class LikeT5(MLP):
    def forward(self, x):
        h = self.act(self.gate(x)) * self.up(x)
        if isinstance(self.down.weight, torch.Tensor) and h.dtype != self.down.weight.dtype:
            h = h.to(self.down.weight.dtype)
        return self.down(h)


class LikeTheWeight(MLP):
    def forward(self, x):
        return self.down((self.act(self.gate(x)) * self.up(x)).to(self.down.weight.dtype))


class InFloat32(MLP):
    def forward(self, x):
        gate, up = self.gate(x), self.up(x)
        return self.down((self.act(gate.float()) * up.float()).to(gate.dtype))


class LikeTheInput(MLP):
    def forward(self, x):
        return self.down((self.act(self.gate(x).float()) * self.up(x).float()).to(x.dtype))


CASTING = [LikeT5, LikeTheWeight, InFloat32, LikeTheInput]
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 4e-2, torch.float16: 5e-3}


def twins_in(dtype, module):
    stock, patched, _ = twins(module)
    return stock.to(dtype), patched.to(dtype)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("make", CASTING)
def test_casts_that_only_round_are_fused(make, dtype):
    x = torch.randn(5, 8).to(dtype)
    assert compare(*twins_in(dtype, make()), x, tolerance=TOLERANCES[dtype]) == ["mlp"]


@pytest.mark.parametrize("make", [LikeT5, LikeTheWeight])
def test_cast_to_another_dtype_is_kept(make):
    stock, patched = twins_in(torch.float16, make())
    stock.down.float(), patched.down.float()
    x = torch.randn(5, 8).half()
    assert compare(stock, patched, x, tolerance=5e-3) == ["gate"]
    assert "gate only" in glu_ext.patch(patched).details[""]
    stock.float(), patched.float()
    assert compare(stock, patched, x.float(), tolerance=1e-5) == ["mlp"]


@pytest.mark.parametrize(
    ("down", "route"), [(torch.float32, "mlp"), (torch.float64, "gate"), (torch.float16, "gate")]
)
def test_cast_under_autocast(down, route):
    stock, patched = twins_in(torch.float32, LikeT5())
    for module in (stock, patched):
        module.down.to(down)
        module.forward = torch.autocast("cpu", torch.bfloat16)(module.forward)
    assert compare(stock, patched, torch.randn(5, 8), tolerance=4e-2) == [route]


class ToAnotherTensor(MLP):
    def forward(self, x):
        h = (self.act(self.gate(x)) * self.up(x)).to(self.coarse.dtype)
        return self.down(h.to(x.dtype))


class NeverBack(MLP):
    def forward(self, x):
        return self.down((self.act(self.gate(x)) * self.up(x)).float())


class Counting(MLP):
    def differs(self, h):
        self.coarse += 1
        return h.dtype != self.down.weight.dtype

    def forward(self, x):
        h = self.act(self.gate(x)) * self.up(x)
        if self.differs(h):
            h = h.to(self.down.weight.dtype)
        return self.down(h)


class WithAnElse(MLP):
    def forward(self, x):
        h = self.act(self.gate(x)) * self.up(x)
        if h.dtype != self.down.weight.dtype:  # noqa: SIM108
            h = h.to(self.down.weight.dtype)
        else:
            h = h + 1
        return self.down(h)


class ReturnsTheGate(MLP):
    def forward(self, x):
        gate = self.gate(x)
        return self.down((self.act(gate.float()) * self.up(x).float()).to(gate.dtype)), gate


@pytest.mark.parametrize("make", [ToAnotherTensor, NeverBack, Counting, WithAnElse, ReturnsTheGate])
def test_other_casts_stay(make):
    stock, patched = twins_in(torch.float32, make(coarse=torch.zeros(1, dtype=torch.bfloat16)))
    assert compare(stock, patched, torch.randn(5, 8), tolerance=1e-2) == ["gate"]
    assert torch.equal(patched.coarse, stock.coarse)


def test_replaced_cast_runs():
    stock, patched = twins_in(torch.float32, InFloat32())
    with mock.patch.object(torch.Tensor, "float", lambda self: 2 * self):
        assert compare(stock, patched, torch.randn(5, 8), tolerance=1e-5) == ["gate"]


def test_t5_generates_the_same_with_whole_mlps():
    stock, patched, _ = twins(tiny("t5"), linears=True)
    ids = torch.randint(3, 64, (2, 5))
    with routes() as seen:
        found = [model.generate(ids, max_new_tokens=3) for model in (stock, patched)]
    assert torch.equal(*found) and set(seen) == {"mlp"}


def test_dense_layers_of_gemma3n_are_whole():
    models = pytest.importorskip("transformers.models.gemma3n.modeling_gemma3n")
    config = models.Gemma3nTextConfig(hidden_size=8, intermediate_size=16)
    layers = nn.Sequential(*(models.Gemma3nTextMLP(config, index) for index in (0, -1)))
    assert compare(*twins(layers)[:2]) == ["gate", "mlp"]


def feed_forward(activation="geglu", **options):
    attention = pytest.importorskip("diffusers.models.attention")
    return attention.FeedForward(8, activation_fn=activation, **options)


def clvp():
    models = pytest.importorskip("transformers.models.clvp.modeling_clvp")
    config = models.ClvpEncoderConfig(hidden_size=8, intermediate_size=16, num_attention_heads=2)
    return models.ClvpEncoderMLP(config).eval()


def cpm_ant(dropout):
    models = pytest.importorskip("transformers.models.cpmant.modeling_cpmant")
    module = models.CpmAntFeedForward(models.CpmAntConfig(hidden_size=8, dim_ff=16))
    module.dropout = dropout
    return module.eval()


SPLIT = {
    "geglu": feed_forward,
    "swiglu": lambda: feed_forward("swiglu", bias=False),
    "clvp": clvp,
    "cpm_ant": lambda: cpm_ant(nn.Dropout()),
    "cpm_ant without dropout": lambda: cpm_ant(None),
}


@pytest.mark.parametrize("name", SPLIT)
def test_split_mlp_is_whole_and_so_are_its_copies(name):
    stock, patched, report = twins(SPLIT[name](), linears=True)
    (details,) = report.details.values()
    assert f"whole MLP with its {type(stock).__name__}" in details
    for module in (patched, copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert compare(stock, module) == ["mlp"]
    glu_ext.unpatch(patched)
    assert type(patched) is type(stock)
    assert compare(stock, patched, tolerance=0) == []


@pytest.mark.parametrize("activation", ["gelu", "geglu-approximate", "linear-silu"])
def test_feed_forward_without_a_gate_is_left_alone(activation):
    stock, patched, report = twins(feed_forward(activation))
    assert (report.patched, report.skipped) == ([], {})
    assert type(patched) is type(stock)


def test_dropouts_of_a_feed_forward():
    stock, patched, _ = twins(feed_forward(dropout=0.5, final_dropout=True))
    assert compare(stock, patched) == ["gate"]
    stock.net[1].eval(), patched.net[1].eval()  # the last one goes on dropping
    assert compare(stock, patched) == ["mlp"]


@pytest.mark.parametrize("name", ["net.0", "net.0.proj", "net.1", "net.2"])
def test_hooked_or_skipped_part_is_called(name):
    stock, patched, _ = twins(feed_forward())
    skipping = copy.deepcopy(stock)
    glu_ext.patch(skipping, skip=name)
    for module in (skipping, copy.deepcopy(skipping)):
        assert compare(stock, module) == ([] if name == "net.0" else ["gate"])
    for module in (stock, patched):
        module.get_submodule(name).register_forward_hook(lambda _, __, out: out + 1)
    assert compare(stock, patched) == ["gate"]


@pytest.mark.parametrize(
    ("change", "seen"),
    [
        (lambda ff: ff.net.insert(1, nn.Tanh()), ["gate"]),
        (lambda ff: ff.net.append(nn.Tanh()), ["mlp"]),
        (lambda ff: ff.net.pop(2), ["gate"]),
        (lambda ff: ff.net.insert(0, nn.Tanh()), ["gate"]),
        (lambda ff: setattr(ff.net[0], "activation", nn.Tanh()), []),
        (lambda ff: setattr(ff.net[0], "forward", lambda x: x.repeat(1, 1, 4)), []),
    ],
)
def test_changed_feed_forward(change, seen):
    stock, patched, _ = twins(feed_forward("swiglu"))
    change(stock), change(patched)
    assert compare(stock, patched) == seen


def test_replaced_forward_of_the_childs_class_runs():
    stock, patched, _ = twins(feed_forward())
    with mock.patch.object(type(stock.net[0]), "forward", lambda self, x: self.proj(x)[..., ::2]):
        assert compare(stock, patched, tolerance=0) == []
        assert glu_ext.patch(copy.deepcopy(stock)).patched == []


def test_child_with_other_code_keeps_its_own_forward():
    module = feed_forward("swiglu")

    class Shifted(type(module.net[0])):
        def forward(self, hidden_states):
            hidden_states, gate = self.proj(hidden_states + 1).chunk(2, dim=-1)
            return hidden_states * self.activation(gate)

    module.net[0] = Shifted(8, 32)
    assert compare(*twins(module)[:2]) == ["gate"]


def test_the_branches_for_npus_and_deprecations_are_taken():
    stock, patched, _ = twins(feed_forward())
    with pytest.warns(FutureWarning, match="scale"), routes() as seen:
        patched(wide_input(), scale=1.0)
    assert seen == ["gate"]
    npu = mock.Mock(npu_geglu=lambda x, **_: x.chunk(2, -1))
    names = {"is_torch_npu_available": lambda: True, "torch_npu": npu}
    with mock.patch.dict(stock.net[0].forward.__globals__, names):
        assert compare(stock, patched, tolerance=0) == []


def test_checkpointed_feed_forward_costs_no_more_products():
    found = []
    for module in twins(feed_forward())[:2]:
        module.forward = lambda x, inner=module.forward: checkpoint(inner, x, use_reentrant=False)
        with counted() as products, routes() as seen:
            found.append((results(module, torch.linspace(-2, 2, 40).double().view(5, 8)), products))
    assert_close(found[1][0], found[0][0])
    assert len(found[1][1]) <= len(found[0][1]) and set(seen) == {"mlp"}


def test_recompute_reaches_a_feed_forward():
    module, x, kept = feed_forward(), torch.randn(100, 8, requires_grad=True), []
    glu_ext.patch(module, recompute=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        module(x)
    assert [t.shape for t in kept if len(t) == len(x)] == [x.shape]


def test_monitor_knows_a_split_mlp_by_its_gate():
    stock, patched, _ = twins(feed_forward())
    x, found = wide_input(), []
    for module in (stock, patched):
        with glu_ext.monitor(module) as report:
            module(x)
        found.append(str(report))
        assert list(report.layers) == ["net.0"]
    assert found[0] == found[1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("make", [clvp, LikeT5])
def test_captured(make):
    stock, patched, _ = twins(make())
    x = wide_input()
    assert compare(stock, patched) == ["mlp"]
    for captured in (torch.jit.trace(patched, x), torch.export.export(patched, (x,)).module()):
        assert_close([captured(x)], [stock(x)])


@pytest.mark.slow
@pytest.mark.parametrize("make", [*SPLIT.values(), *CASTING])
def test_compile_makes_one_graph_with_the_whole_mlp(fresh_compiler, make):
    stock, patched, _ = twins(make(), linears=True)
    graphs = []
    compiled = torch.compile(patched, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    compare(stock, compiled, tolerance=1e-6)
    (graph,) = graphs
    assert "glu_ext.gated_mlp.default" in [str(node.target) for node in graph.graph.nodes]

import copy
import math
import pickle
import sys
import weakref
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import glu_ext
from glu_ext.diagnostics import Tally, _monitor, _tally
from glu_ext.nn import Gate, GatedMLP, _watch


class Stock(nn.Module):
    def __init__(self, d_model=8, d_ff=40):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(d_model, d_ff), nn.Linear(d_model, d_ff)
        self.down_proj = nn.Linear(d_ff, d_model)

    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


def ours(**options):
    return GatedMLP(8, 40, bias=True, **options)


def patched():
    module = Stock()
    assert glu_ext.patch(module).patched
    return module


def hooked():
    module = ours()
    module.down_proj.register_forward_hook(lambda *_: None)
    return module


KINDS = {"ours": ours, "hooked": hooked, "patched": patched, "recognised": Stock}
every_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


def assert_describes(tally, values, tolerance=1e-5):
    values = values.detach().double().cpu().numpy()
    finite = values[np.isfinite(values)]
    assert (tally.count, tally.nonfinite) == (values.size, values.size - finite.size)
    assert tally.std == pytest.approx(finite.std(), rel=tolerance)
    assert tally.mean == pytest.approx(finite.mean(), rel=tolerance, abs=tolerance * finite.std())
    assert (tally.min, tally.max) == pytest.approx((finite.min(), finite.max()), rel=tolerance)


def watch(model, *inputs):
    with glu_ext.monitor(model) as report:
        model(*inputs)
    return report


@every_kind
@pytest.mark.parametrize("training", [True, False])
def test_statistics_over_several_calls_and_tiles(monkeypatch, device, make, training):
    monkeypatch.setattr(_monitor, "_TOKENS", 7)
    monkeypatch.setattr(_tally, "_CPU_TILE", 130)
    model = nn.Sequential(make(), make()).to(device)
    batches = [torch.randn(2, n, 8, device=device) * n + n for n in (1, 9, 0, 4)]
    with glu_ext.monitor(model) as report, torch.set_grad_enabled(training):
        for batch in batches:
            model(batch)
    x = torch.cat(batches, 1)
    assert list(report.layers) == ["0", "1"]
    for mlp, stats in zip(model, report.layers.values(), strict=True):
        gate, up = mlp.gate_proj(x), mlp.up_proj(x)
        assert stats.tokens == 28
        assert_describes(stats.gate, gate)
        assert_describes(stats.up, up)
        assert_describes(stats.output, F.silu(gate) * up)
        x = mlp(x)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    "make", [*KINDS.values(), lambda: ours(gating=nn.RReLU(), dropout=0.5)], ids=[*KINDS, "random"]
)
def test_no_bit_changes(device, make, autocast):
    model, x = nn.Sequential(make(), make()).to(device), torch.randn(70, 8, device=device)

    def step():
        torch.manual_seed(1)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            y = model(model(x))
        gradients = torch.autograd.grad(y.float().square().sum(), list(model.parameters()))
        with torch.inference_mode():
            return [y, *gradients, model(x[:1]), torch.rand(3), torch.rand(3, device=device)]

    expected = step()
    with glu_ext.monitor(model) as report:
        torch.testing.assert_close(step(), expected, rtol=0, atol=0)
    assert report.layers["1"].tokens == 141
    assert "gate" in str(report)


SELECTIVE = partial(
    create_selective_checkpoint_contexts, [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
)


@every_kind
@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": SELECTIVE},
    ],
    ids=["reentrant", "plain", "selective"],
)
def test_a_checkpointed_call_counts_once(device, make, options):
    model = nn.Sequential(make(), make()).to(device)

    def gradient():
        x = torch.linspace(-2, 2, 40, device=device).view(5, 8).requires_grad_()
        checkpoint(model, x, **options).sum().backward()
        return x.grad

    expected = gradient()
    with glu_ext.monitor(model) as report:
        assert torch.equal(gradient(), expected)
    assert [stats.tokens for stats in report.layers.values()] == [5, 5]


@every_kind
def test_leaves_nothing_behind_even_after_an_error(make):
    model = make()

    def state():
        return [(type(m), {k: copy.copy(v) for k, v in vars(m).items()}) for m in model.modules()]

    before = state()
    with pytest.raises(KeyError), glu_ext.monitor(model) as report:
        model(torch.randn(3, 8))
        raise KeyError
    assert state() == before and not _watch.watchers
    model(torch.randn(3, 8))
    assert report.layers[""].tokens == 3


@every_kind
def test_holds_constant_memory(make):
    model, sizes = make(), []
    with glu_ext.monitor(model) as report:
        for calls in (1, 30):
            for _ in range(calls):
                x = torch.randn(100, 8, requires_grad=True)
                model(x)
            sizes.append(len(pickle.dumps(report)))
        last = weakref.ref(x)
        del x
        assert last() is None
    assert sizes[1] - sizes[0] < 64  # larger counts take a few bytes more


def test_monitors_nest_and_keep_to_their_own_model():
    model, other, x = Stock(), ours(), torch.randn(3, 8)
    with glu_ext.monitor(model) as outer:
        with glu_ext.monitor(model) as inner:
            other(model(x))
        model(x)
    assert (outer.layers[""].tokens, inner.layers[""].tokens) == (6, 3)


@pytest.mark.parametrize("patch", [False, True])
@pytest.mark.parametrize(
    ("kind", "layer"), [("llama", "mlp"), ("phi3", "mlp"), ("mixtral", "mlp.experts")]
)
def test_transformers_models(kind, layer, patch):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(
        kind,
        hidden_size=16,
        intermediate_size=24,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_hidden_layers=2,
        vocab_size=50,
        pad_token_id=0,
    )
    model, ids = transformers.AutoModel.from_config(config), torch.randint(50, (2, 40))
    if patch:
        glu_ext.patch(model)
    expected = model(ids)[0]
    with glu_ext.monitor(model) as report:
        assert torch.equal(model(ids)[0], expected)
    assert list(report.layers) == [f"layers.{i}.{layer}" for i in range(2)]
    routed = getattr(config, "num_experts_per_tok", 1)
    assert all(stats.output.count == 80 * 24 * routed for stats in report.layers.values())
    assert not report.warnings


def test_without_kernels():
    mlp, x = ours(), torch.randn(5, 8)
    with glu_ext.use_backend("torch"):
        assert_describes(watch(mlp, x).layers[""].up, mlp.up_proj(x))


def test_a_dtensor_is_described_by_its_local_shard():
    fake = pytest.importorskip("torch.testing._internal.distributed.fake_pg")
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=fake.FakeStore())
    try:
        mesh, shards = init_device_mesh("cpu", (2,)), torch.randn(2, 5, 6)
        report = watch(Gate(), *(DTensor.from_local(x, mesh, [Shard(1)]) for x in shards))
    finally:
        torch.distributed.destroy_process_group()
    assert_describes(report.layers[""].output, F.silu(shards[0]) * shards[1])


def test_a_packed_gate_with_channels_first():
    x = torch.randn(2, 8, 6, 6)
    x[:, 4] = -1
    stats = watch(Gate("relu", layout="gate_last", dim=1), x).layers[""]
    assert_describes(stats.gate, x[:, 4:])
    assert_describes(stats.output, F.relu(x[:, 4:]) * x[:, :4])
    assert (stats.tokens, stats.dead) == (72, 0.25)


def test_one_gate_shared_by_two_widths_and_a_broadcast():
    gate = Gate("relu")
    with glu_ext.monitor(gate) as report:
        gate(-torch.ones(3), torch.randn(5, 3))
        gate(torch.tensor(1.0), torch.randn(2, 9))
    assert (report.layers[""].tokens, report.layers[""].dead) == (7, 0.25)


def test_a_grouped_gate_with_a_learned_beta():
    mlp, x, hidden = ours(group_size=4, learnable_beta=True), torch.randn(70, 8), []
    nn.init.constant_(mlp.beta, 3)
    mlp.down_proj.register_forward_pre_hook(lambda _, args: hidden.extend(args))
    stats = watch(mlp, x).layers[""]
    assert_describes(stats.gate, mlp.gate_proj(x))
    assert_describes(stats.output, hidden[0])
    assert not stats.warnings


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_tally_sets_non_finite_values_apart(device, dtype):
    values = (100 * torch.randn(4, 50, 30, device=device)).to(dtype)
    values[0] = torch.nan
    values[2, 3, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    tally = Tally()
    tally.add(values[0])
    assert math.isnan(tally.mean) and math.isnan(tally.std) and not tally.histogram()[0].any()
    for part in values[1:]:
        tally.add(part)
    assert_describes(tally, values)


@pytest.mark.parametrize(("mean", "std"), [(1000, 0.1), (0, 1e30)])
def test_tally_is_accurate_at_any_scale(mean, std):
    values, tally = mean + std * torch.randn(300, 70), Tally()
    tally.add(values)
    assert_describes(tally, values)


def test_histogram_samples_every_channel_and_weighs_calls_by_size():
    large, small = torch.randn(256, 1024) + 1000 * (torch.arange(1024) % 2), -1e9 * torch.ones(9, 9)
    tally = Tally()
    tally.add(large)
    tally.add(small)
    shares, edges = tally.histogram()
    exact = np.histogram(large.numpy(), edges)[0] / tally.count
    assert np.abs(shares.cumsum() - exact.cumsum()).max() < 0.03
    assert shares[0] == pytest.approx(81 / tally.count) and shares.sum() == pytest.approx(1)


def shut(mlp):
    mlp.gate_proj.bias[:10] = -30


def freeze(mlp):
    mlp.gate_proj.weight.zero_()
    mlp.gate_proj.bias.fill_(1)


@pytest.mark.parametrize(
    ("gating", "spoil", "warnings"),
    [
        ("relu", shut, ["25% of the units are dead"]),
        ("silu", shut, ["25% of the units are dead"]),
        (F.relu, shut, ["25% of the units are dead"]),
        ("silu", freeze, ["collapsed gate"]),
        (F.mish, freeze, ["collapsed gate"]),
        ("sigmoid", lambda mlp: mlp.gate_proj.bias.fill_(20), ["collapsed gate"]),
        ("sigmoid", lambda mlp: mlp.gate_proj.bias[:1].fill_(-500), ["gate reaches -50"]),
        ("silu", lambda mlp: mlp.up_proj.bias[:1].fill_(999), ["up reaches 100", "output reaches"]),
        (
            "silu",
            lambda mlp: mlp.up_proj.bias[:1].fill_(math.nan),
            ["up has 200 non-finite", "output has 200 non-finite"],
        ),
    ],
)
def test_names_the_layer_that_looks_wrong(gating, spoil, warnings):
    model = nn.ModuleDict({"good": ours(gating=gating), "bad": ours(gating=gating)})
    with torch.no_grad():
        spoil(model["bad"])
    with glu_ext.monitor(model) as report:
        for mlp in model.values():
            mlp(torch.randn(200, 8))
    assert list(report.warnings) == ["bad"]
    for found, start in zip(report.warnings["bad"], warnings, strict=True):
        assert found.startswith(start)
    assert f"warning: bad: {warnings[0]}" in str(report)


def test_a_few_tokens_raise_no_alarm():
    report = watch(ours(gating="relu"), torch.randn(1, 8))
    assert report.layers[""].dead > 0.2 and not report.warnings


def test_table():
    model = nn.ModuleDict({"used": Gate("relu"), "idle": Gate("relu")})
    with glu_ext.monitor(model) as report:
        model["used"](torch.tensor([[-1.0, 3.0]]), torch.tensor([[2.0, 4.0]]))
    assert str(report).splitlines() == [
        "layer  tensor  mean  std  min  max  non-finite   dead",
        "used   gate       1    2   -1    3           0",
        "       up         3    1    2    4           0",
        "       output     6    6    0   12           0  50.0%",
        "not run, or run only compiled or transformed: idle",
    ]


@every_kind
def test_compiled_transformed_and_meta_calls_run_unseen(make):
    torch.compiler.reset()
    model, x = make(), torch.randn(3, 8)
    expected = model(x)
    with glu_ext.monitor(model) as report:
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close([compiled(x), torch.vmap(model)(x)], [expected, expected])
        assert model.to("meta")(x.to("meta")).shape == x.shape
    assert "not run, or run only compiled or transformed: (model)" in str(report)
    with pytest.raises(ValueError, match="nothing to plot"):
        report.plot()


def test_plot(tmp_path):
    pytest.importorskip("matplotlib")
    model = nn.Sequential()
    for name in ("_first", "$^_$"):
        model.add_module(name, ours())
    report = watch(model, torch.randn(70, 8))
    figure = report.plot(tmp_path / "gates.png")
    assert (tmp_path / "gates.png").read_bytes().startswith(b"\x89PNG")
    assert [panel.get_title() for panel in figure.axes] == ["gate", "up", "output"]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["_first", "$^_$"]
    density, edges, _ = figure.axes[2].patches[1].get_data()
    assert density * np.diff(edges) == pytest.approx(report.layers["$^_$"].output.histogram()[0])


def test_plot_without_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        watch(ours(), torch.randn(2, 8)).plot()


def test_bad_models():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got list"):
        watch([ours()])
    with pytest.raises(ValueError, match="a Linear, has no gated layer"):
        watch(nn.Linear(2, 2))


class Convolved(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Conv1d(4, 6, 1), nn.Conv1d(4, 6, 1)
        self.gate.bias.data[:3] = -100

    def forward(self, x):
        return F.silu(self.gate(x)) * self.up(x)


class ConvolvedThenTransposed(Convolved):
    def forward(self, x):
        return F.silu(self.gate(x).transpose(1, 2)) * self.up(x).transpose(1, 2)


class ConvolvedThenReshaped(Convolved):
    def forward(self, x):
        return F.silu(self.gate(x).unsqueeze(-1)) * self.up(x).unsqueeze(-1)


class ProjectedThenTransposed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(4, 6), nn.Linear(4, 6)
        self.gate.bias.data[:3] = -100

    def forward(self, x):
        x = x.mT
        return F.silu(self.gate(x).transpose(1, 2)) * self.up(x).transpose(1, 2)


def watch_many_lengths(module, call):
    with torch.no_grad(), glu_ext.monitor(module) as report:
        for length in range(2, 100):
            call(torch.randn(1, 4, length))
    (stats,) = report.layers.values()
    return stats


@pytest.mark.parametrize(
    "kind", [Convolved, ConvolvedThenTransposed, ConvolvedThenReshaped, ProjectedThenTransposed]
)
def test_channels_that_are_not_last(kind):
    stats = watch_many_lengths(module := kind(), module)
    assert stats.dead == 0.5
    assert stats.output.channel_ranges().shape == (2, 6)


def test_a_gate_with_the_wrong_dim_says_so_and_does_not_grow():
    gate = Gate()
    stats = watch_many_lengths(gate, lambda x: gate(x, x))
    assert math.isnan(stats.dead) and "check its dim" in stats.warnings[0]
    assert stats.output.channel_ranges().numel() < 100

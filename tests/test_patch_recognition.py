"""What the patcher takes, what it makes of it, and what it must leave alone."""

import copy
import functools
import importlib
import math

import pytest
import torch
import torch.nn.functional as F
from patching import MLP, Packed, compare, twins, wide_input
from torch import nn

import glu_ext
from glu_ext import Gating

LIMIT = 3.0


class Formula(MLP):
    def forward(self, x):
        return self.down(self.formula(self.gate(x), self.up(x)))


def python_gelu_tanh(x):
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    return 0.5 * x * (1 + torch.tanh(inner))


def gpt_oss(gate, up, alpha=1.702):
    gate = gate.clamp(min=None, max=7.0)
    up = up.clamp(min=-7.0, max=7.0)
    return (up + 1) * (gate * torch.sigmoid(gate * alpha))


FORMULAS = [
    (lambda g, u: F.silu(g) * u, Gating("silu")),
    (lambda g, u: u * g * g.sigmoid(), Gating("silu")),
    (lambda g, u: g * F.silu(u), Gating("silu")),
    (lambda g, u: torch.mul(F.gelu(g), u), Gating("gelu")),
    (lambda g, u: g * 0.5 * (1 + torch.erf(g / math.sqrt(2))) * u, Gating("gelu")),
    (lambda g, u: F.gelu(g, approximate="tanh") * u, Gating("gelu_tanh")),
    (lambda g, u: python_gelu_tanh(g) * u, Gating("gelu_tanh")),
    (lambda g, u: g * torch.sigmoid(1.702 * g) * u, Gating("quick_gelu")),
    (lambda g, u: g * torch.sigmoid(1.7 * g) * u, Gating("silu", beta=1.7)),
    (lambda g, u: F.relu(g) * u, Gating("relu")),
    (lambda g, u: F.relu(g) ** 2 * u, Gating("relu2")),
    (lambda g, u: F.relu6(g) * u, Gating("relu6")),
    (lambda g, u: F.leaky_relu(g, 0.2) * u, Gating("leaky_relu", negative_slope=0.2)),
    (lambda g, u: torch.sigmoid(g) * u, Gating("sigmoid")),
    (lambda g, u: g * u, Gating("identity")),
    (lambda g, u: F.silu(g * 0.5) * u, Gating("silu", gate_scale=0.5)),
    (lambda g, u: F.silu(g.clamp(max=4) / 2) * u, Gating("silu", gate_scale=0.5, gate_limit=2)),
    (lambda g, u: F.silu(g).clamp_max(LIMIT) * u, Gating("silu", activation_limit=3)),
    (lambda g, u: F.silu(g) * u.clip(-1e9, 1e9), Gating("silu", up_limit=1e9)),
    (lambda g, u: F.relu(g) * u.sigmoid(), Gating("relu", up_activation="sigmoid")),
    (gpt_oss, Gating("quick_gelu", gate_limit=7, up_limit=7, up_offset=1)),
    (
        lambda g, u: 4 * torch.tanh(g / 4) * g.sigmoid() * (8 * torch.tanh(u / 8)),
        Gating("silu", gate_softcap=4, up_softcap=8),
    ),
]


@pytest.mark.parametrize(("formula", "gating"), FORMULAS)
def test_formula_becomes_its_gating(formula, gating):
    stock, patched, report = twins(Formula(formula=formula))
    assert report.details == {"": f"Formula: whole MLP, {gating}"}
    assert compare(stock, patched) == ["mlp"]


def leaks_a_gradient(g, u):
    return F.silu(g.detach()) * u


@pytest.mark.parametrize(
    "formula",
    [
        lambda g, u: F.mish(g) * u,
        lambda g, u: F.silu(g) * u * 0.5,
        lambda g, u: F.silu(g) * u + g,
        lambda g, u: (F.silu(g) + 1e-12) * u,
        lambda g, u: F.silu(g.clamp(-7, 7)) * u,
        lambda g, u: F.silu(g) * u.clamp(max=7),
        lambda g, u: F.silu(g) * u.clamp(-1e30, 7e30),
        lambda g, u: (g + F.relu(-g)) * u,  # has slope 1 at 0, where relu has 0
        lambda g, u: F.silu(g) * u * u,
        lambda g, u: 0.5 * g * (1 + torch.tanh(0.7979 * (g + 0.0447 * g**3))) * u,
        lambda g, u: torch.where(g > 1e6, 0, F.silu(g)) * u,
        lambda g, u: F.silu(g) * u.flip(-1),
        lambda g, u: F.dropout(F.silu(g), 0.5) * u,
        leaks_a_gradient,
    ],
)
def test_near_miss_is_skipped_with_a_reason(formula):
    stock, patched, report = twins(Formula(formula=formula))
    assert report.patched == []
    assert report.skipped[""].startswith("Formula: ")
    assert type(patched) is Formula
    assert compare(stock, patched) == []


@pytest.mark.parametrize(
    ("act", "name"),
    [
        (nn.GELU(), "gelu"),
        (nn.GELU("tanh"), "gelu_tanh"),
        (functools.partial(F.gelu, approximate="tanh"), "gelu_tanh"),
        (nn.SiLU(inplace=True), "silu"),
        (nn.ReLU(inplace=True), "relu"),
        (nn.ReLU6(), "relu6"),
        (nn.LeakyReLU(), "leaky_relu"),
        (nn.Sigmoid(), "sigmoid"),
        (nn.Identity(), "identity"),
        (F.silu, "silu"),
    ],
)
def test_activation_objects(act, name):
    stock, patched, report = twins(MLP(act))
    assert report.details == {"": f"MLP: whole MLP, Gating({name!r})"}
    assert compare(stock, patched) == ["mlp"]


def test_activation_with_parameters_is_skipped():
    report = glu_ext.patch(MLP(nn.PReLU()))
    assert report.patched == []
    assert "prelu" in report.skipped[""]


CASES = {}


def case(*routes, **attributes):
    """Registers a class, with the routes that one call must take."""

    def register(kind):
        CASES[kind.__name__] = (functools.partial(kind, **attributes), list(routes))
        return kind

    return register


case("mlp")(Packed)


@case("gate")
class Interleaved(Packed):
    def forward(self, x):
        x = self.both(x)
        return self.down(F.silu(x[..., ::2]) * x[..., 1::2])


@case("gate")
class InterleavedGateOdd(Packed):
    def forward(self, x):
        x = self.both(x)
        return self.down(F.silu(x[..., 1::2]) * x[..., ::2])


@case("mlp")
class TorchGlu(Packed):
    def forward(self, x):
        return self.down(F.glu(self.both(x)))


@case("gate")
class Slices(Packed):
    def forward(self, x):
        x = self.both(x)
        half = x.shape[-1] // 2
        return self.down(F.silu(x[..., :half]) * x[..., half:])


@case("gate")
class ChunksOfAnotherDim(Packed):
    def forward(self, x):
        a, b = self.both(x).chunk(2, dim=1)
        return F.silu(a) * b


@case("gate")
class HalfUsedAgain(Packed):
    def forward(self, x):
        gate, up = self.both(x).chunk(2, dim=-1)
        return self.down(F.silu(gate) * up), up


@case()
class SameHalfTwice(Packed):
    def forward(self, x):
        gate, _ = self.both(x).chunk(2, dim=-1)
        return self.down(F.silu(gate) * gate)


@case("mlp")
class ReusesNames(MLP):
    def forward(self, x):
        h = self.gate(x)
        g = self.act(h)
        h = self.up(x)
        x = g * h
        x = self.down(x)
        return x


@case("gate", norm=nn.LayerNorm(16))
class ReusesNamesWithNorm(MLP):
    def forward(self, x):
        h = self.gate(x)
        g = self.act(h)
        h = self.up(x)
        return self.down(self.norm(g * h))


@case("mlp", norm=nn.LayerNorm(8))
class Residual(MLP):
    def forward(self, x):
        h = self.norm(x)
        return x + 0.5 * self.down(self.act(self.gate(h)) * self.up(h))


@case("mlp")
class MultipliesInPlace(MLP):
    def forward(self, x):
        h = F.gelu(self.gate(x))
        h *= self.up(x)
        return self.down(h)


@case()
class OverwritesAGateThatItReturns(MLP):
    def forward(self, x):
        gate = self.gate(x)
        return self.down(F.silu(gate, inplace=True) * self.up(x)), gate


@case("gate")
class ReturnsItsGate(MLP):
    def forward(self, x):
        gate = self.gate(x)
        return self.down(self.act(gate) * self.up(x)), gate


@case("gate")
class ReturnsItsHidden(MLP):
    def forward(self, x):
        hidden = self.act(self.gate(x)) * self.up(x)
        return self.down(hidden), hidden


@case()
class ReturnsItsActivation(MLP):
    def forward(self, x):
        opened = self.act(self.gate(x))
        return self.down(opened * self.up(x)), opened


@case()
class ClosureSeesItsActivation(MLP):
    def forward(self, x):
        def penalty():
            return opened.abs().mean()

        opened = self.act(self.gate(x))
        return self.down(opened * self.up(x)), penalty()


@case()
class ReadsItsLocals(MLP):
    def forward(self, x):
        opened = self.act(self.gate(x))
        return self.down(opened * self.up(x)), locals()["opened"]


@case()
class ActivationOutlivesItsLoop(MLP):
    def forward(self, x):
        for _ in range(2):
            opened = self.act(self.gate(x))
            x = self.down(opened * self.up(x)).tanh()
        return x, opened


@case()
class ActivationFeedsTheNextRound(MLP):
    def forward(self, x):
        opened = 0
        for _ in range(2):
            x = x + torch.as_tensor(opened).sum()
            opened = self.act(self.gate(x))
            x = self.down(opened * self.up(x)).tanh()
        return x


@case("mlp", "mlp", "mlp")
class Tiles(MLP):
    def forward(self, x):
        outputs = []
        for tile in x.split(2, dim=1):
            outputs.append(self.down(self.act(self.gate(tile)) * self.up(tile)))
        return torch.cat(outputs, dim=1)


@case("mlp", "mlp")
class Twice(MLP):
    def forward(self, x):
        x = self.down(self.act(self.gate(x)) * self.up(x))
        return self.down(F.gelu(self.up(x)) * self.gate(x))


@case()
class ChangesItsGateMidway(MLP):
    def forward(self, x):
        gate = self.gate(x)
        opened = self.act(gate.clone())
        opened.mul_(2)
        return self.down(opened * self.up(x))


@case()
class ChangesItsInputMidway(MLP):
    def forward(self, x):
        gate = self.gate(x)
        opened = gate.sigmoid()
        gate.zero_()
        return self.down(opened * self.up(x))


@case("gate")
class ChangesItsInputBetweenProjections(MLP):
    def forward(self, x):
        gate = self.gate(x.detach().clone())
        with torch.no_grad():
            x.mul_(2)
        return self.down(self.act(gate) * self.up(x))


@case("mlp")
class PartlyWithoutGradients(MLP):
    def forward(self, x):
        with torch.no_grad():
            fixed = self.down(self.act(self.gate(x)) * self.up(x))
        return fixed * x


@case("gate")
class GateWithoutGradients(MLP):
    def forward(self, x):
        gate, up = self.gate(x).detach(), self.up(x)
        return self.down(self.act(gate) * up)


@case("mlp")
class HelperMethod(MLP):
    def combine(self, gate, up):
        return self.act(gate) * up

    def forward(self, x):
        return self.down(self.combine(self.gate(x), self.up(x)))


@case("mlp")
class Checkpointed(MLP):
    def inner(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))

    def forward(self, x):
        return x + self.inner(x)


def doubled(function):
    @functools.wraps(function)
    def wrapper(self, *args, **kwargs):
        return 2 * function(self, *args, **kwargs)

    return wrapper


@case("mlp")
class Decorated(MLP):
    @doubled
    @torch.enable_grad()
    def forward(self, x, /, *rest, shift=1.5, **more):
        """A docstring
at the margin."""  # fmt: skip
        return self.down(self.act(self.gate(x)) * self.up(x)) + shift


@case("mlp")
class UsesSuper(MLP):
    def forward(self, x):
        x = x + len(super().extra_repr())
        return self.down(self.act(self.gate(x)) * self.up(x))


@case()
class LooksItsClassUp(MLP):
    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x)) * {LooksItsClassUp: 2}[type(self)]


@case("mlp", gated=True)
class MaybeGated(MLP):
    def forward(self, x):
        if self.gated:  # noqa: SIM108
            hidden = self.act(self.gate(x)) * self.up(x)
        else:
            hidden = self.act(self.up(x))
        return self.down(hidden)


@case("gate")
class RawWeights(MLP):
    def forward(self, x):
        return self.down(F.silu(x @ self.gate.weight.T) * F.linear(x, self.up.weight))


@case()
class NotAGate(MLP):
    def forward(self, x):
        batch, tokens, _ = x.shape
        return self.down(self.act(self.up(x))) * (batch * tokens) * x.sigmoid()


@pytest.mark.parametrize("name", CASES)
def test_odd_forward(name):
    make, expected = CASES[name]
    stock, patched, report = twins(make())
    for _ in range(2):
        assert compare(stock, patched) == expected, report
    assert bool(report.patched) == bool(expected)


class Branches(MLP):
    def forward(self, x, mask=None):
        gate, up = self.gate(x), self.up(x)
        if mask is not None:
            up = up * mask
        if x.shape[0] > 2:
            return self.down(F.mish(gate) * up)
        if self.training:  # noqa: SIM108
            hidden = F.gelu(gate) * up
        else:
            hidden = F.silu(gate) * up
        return self.down(F.dropout(hidden, 0.5, self.training))


@pytest.mark.parametrize("patched_in_training", [False, True])
def test_branches_on_mode_shape_and_optional_argument(patched_in_training):
    stock, patched, _ = twins(Branches().train(patched_in_training))
    for training in (False, True):
        stock.train(training), patched.train(training)
        assert compare(stock, patched) == ["gate"]
        assert compare(stock, patched, wide_input(), mask=torch.rand(16)) == ["gate"]
        assert compare(stock, patched, wide_input(3, 4)) == []


class Dropping(MLP):
    def forward(self, x):
        return self.down(self.drop(self.act(self.gate(x)) * self.up(x)))


def test_dropout_is_fused_over_only_while_it_does_nothing():
    stock, patched, _ = twins(Dropping(drop=nn.Dropout(0.5)).eval(), recompute=True)
    assert compare(stock, patched) == ["mlp"]
    assert compare(stock.train(), patched.train()) == ["gate"]
    stock.drop.p = patched.drop.p = 0.0
    assert compare(stock, patched) == ["mlp"]


class Counting(MLP):
    def forward(self, x):
        self.calls += 1
        print("before")
        hidden = self.act(self.gate(x)) * self.up(x)
        self.log.append(hidden.shape)
        return self.down(hidden)


def test_side_effects_happen_once_per_call_and_not_while_patching(capsys):
    module = Counting(calls=0, log=[])
    assert glu_ext.patch(module).patched == [""]
    assert (module.calls, module.log, capsys.readouterr().out) == (0, [], "")
    module(torch.ones(3, 8))
    assert (module.calls, module.log, capsys.readouterr().out) == (1, [(3, 16)], "before\n")


class Limited(MLP):
    def forward(self, x):
        gate, up = self.gate(x), self.up(x)
        if self.limit is not None:
            gate = gate.clamp(max=self.limit)
            up = up.clamp(-self.limit, self.limit)
        return self.down(self.act(gate) * up)


def test_each_instance_gets_its_own_limits():
    stock, patched, report = twins(nn.Sequential(*(Limited(limit=x) for x in (None, 2.0, 5, 2.0))))
    assert [text.partition(", ")[2] for text in report.details.values()] == [
        repr(Gating(gate_limit=x, up_limit=x)) for x in (None, 2.0, 5, 2.0)
    ]
    assert type(patched[1]) is type(patched[3])
    assert compare(stock, patched) == ["mlp"] * 4


CHANGES = {
    "limit": lambda m: setattr(m, "limit", 1.0),
    "limit removed": lambda m: setattr(m, "limit", None),
    "limit learned": lambda m: setattr(m, "limit", nn.Parameter(torch.tensor(2.0).double())),
    "activation": lambda m: setattr(m, "act", nn.Tanh()),
    "activation's option": lambda m: setattr(m.act, "approximate", "tanh"),
    "activation's forward": lambda m: setattr(m.act, "forward", torch.tanh),
    "forward hook": lambda m: m.act.register_forward_hook(lambda _, __, out: out + 1),
    "pre-hook": lambda m: m.act.register_forward_pre_hook(lambda _, args: args[0] + 1),
    "backward hook": lambda m: m.act.register_full_backward_hook(lambda _, g, __: (2 * g[0],)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_change_after_patching_is_honoured(change):
    stock, patched, _ = twins(Limited(nn.GELU(), limit=2.0))
    assert compare(stock, patched) == ["mlp"]
    for module in (stock, patched):
        CHANGES[change](module)
    assert compare(stock, patched) == []


class ChangesItsLimitMidway(MLP):
    def forward(self, x):
        limit = self.limit
        self.limit = 2.0 if limit == 1 else 1.0
        return self.down(self.act(self.gate(x).clamp(max=limit)) * self.up(x).clamp(-limit, limit))


def test_limit_that_forward_itself_changes():
    stock, patched, report = twins(ChangesItsLimitMidway(limit=2.0))
    assert "limit" not in report.details[""]
    for _ in range(3):
        compare(stock, patched)


def test_patching_again_takes_up_a_change():
    stock, patched, _ = twins(Limited(limit=None))
    stock.limit = patched.limit = 1.0
    assert compare(stock, patched) == []
    glu_ext.patch(patched)
    assert compare(stock, patched) == ["mlp"]


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (F, "silu", lambda x, inplace=False: x.tanh()),
        (nn.SiLU, "forward", lambda self, x: x.tanh()),
        (MLP, "forward", lambda self, x: 2 * x),
        (nn.Linear, "forward", lambda self, x: 2 * F.linear(x, self.weight, self.bias)),
    ],
)
def test_code_replaced_after_patching_is_honoured(monkeypatch, owner, name, value):
    stock, patched, _ = twins(MLP())
    monkeypatch.setattr(owner, name, value)
    assert "mlp" not in compare(stock, patched)


def test_global_constant_changed_after_patching(monkeypatch):
    stock, patched, _ = twins(Formula(formula=lambda g, u: F.silu(g).clamp_max(LIMIT) * u))
    monkeypatch.setitem(globals(), "LIMIT", 1.0)
    assert compare(stock, patched) == []


def test_hooked_activation_is_skipped_and_not_called():
    module, calls = MLP(), []
    module.act.register_forward_hook(lambda *_: calls.append(1))
    report = glu_ext.patch(module)
    assert "SiLU has hooks" in report.skipped[""]
    assert calls == []


def test_linear_replaced_before_patching_is_named(monkeypatch):
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: F.linear(x, 2 * self.weight))
    assert "its forward has been replaced" in glu_ext.patch(MLP()).skipped[""]


def test_forward_replaced_on_the_instance_is_skipped():
    module = MLP()
    module.forward = torch.tanh
    assert "replaced on the instance" in glu_ext.patch(module).skipped[""]


@pytest.mark.parametrize("dtype", [torch.int64, torch.complex64])
def test_operands_that_the_kernels_do_not_take(dtype):
    module = OnlyAGate()
    assert glu_ext.patch(module).patched == [""]
    x = torch.arange(1, 9).to(dtype)
    assert torch.equal(module(x), x[:4].sigmoid() * x[4:])


class OnlyAGate(nn.Module):
    def forward(self, x):
        gate, up = x.chunk(2, -1)
        return gate.sigmoid() * up


def test_odd_width_that_broadcasts():
    stock, patched, _ = twins(OnlyAGate())
    assert compare(stock, patched, wide_input(width=3)) == []


def test_gate_of_one_channel_broadcasts():
    assert str(glu_ext.patch(MLP(gate=nn.Linear(8, 1)))) == "glu_ext found no gated MLP"
    stock, patched, _ = twins(MLP())
    stock.gate = nn.Linear(8, 1).double()
    patched.gate = copy.deepcopy(stock.gate)
    assert compare(stock, patched) == []


def test_gate_module_within_a_sequential():
    stock, patched, report = twins(nn.Sequential(nn.Linear(8, 32), OnlyAGate(), nn.Linear(16, 8)))
    assert (report.patched, report.skipped) == (["1"], {})
    assert compare(stock, patched) == ["gate"]


SOURCE = """
import torch.nn.functional as F
from patching import MLP, Packed

class Typed(MLP):
    def forward(self, x):
        gate, up = F.gelu(self.gate(x) * 0.5, approximate="tanh"), self.up(x)
        return self.down(gate * up.clamp(-3, 3))

class TypedPacked(Packed):
    def forward(self, x):
        gate, up = self.both(x).chunk(2, dim=-1)
        return self.down(F.silu(gate) * up)

class Branching(MLP):
    def forward(self, x):
        if x.ndim == 1:
            x = x[None]
        return self.down(F.silu(self.gate(x)) * self.up(x))
"""


def test_classes_typed_at_a_prompt():
    classes = {}
    exec(compile(SOURCE, "<stdin>", "exec"), classes)
    for name in ("Typed", "TypedPacked"):
        assert compare(*twins(classes[name]())[:2]) == ["mlp"]
    assert "source is missing" in glu_ext.patch(classes["Branching"]()).skipped[""]


def test_file_edited_since_it_was_imported(tmp_path, monkeypatch):
    file = tmp_path / "edited_mlp.py"
    file.write_text(SOURCE.replace("0.5", "0.25").replace("== 1", "<= 1"))
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("edited_mlp")
    file.write_text(SOURCE.replace("silu", "relu"))
    assert compare(*twins(module.Typed())[:2]) == ["mlp"]
    assert compare(*twins(module.Branching())[:2]) == []


def test_file_with_windows_line_ends_tabs_and_a_byte_order_mark(tmp_path, monkeypatch):
    text = SOURCE.replace("    ", "\t").replace("== 1:", "< 2:  # größer")
    (tmp_path / "windows_mlp.py").write_text(text, encoding="utf-8-sig", newline="\r\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert compare(*twins(importlib.import_module("windows_mlp").Branching())[:2]) == ["mlp"]

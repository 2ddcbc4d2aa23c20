"""`patch(skip=...)`."""

import pytest
from patching import MLP, compare, linear_calls, twins
from torch import nn

import glu_ext


def blocks():
    return nn.Sequential(nn.Sequential(MLP(), nn.Linear(8, 8)), nn.Sequential(MLP()))


@pytest.mark.parametrize("skip", ["0", ["0"], "0*", {"[!1]"}])
def test_a_match_and_all_within_it_stay_stock(skip):
    stock, patched, report = twins(blocks(), linears=True, skip=skip)
    assert type(patched[0][0]) is MLP and type(patched[0][0].up) is type(patched[0][1]) is nn.Linear
    assert (report.patched, list(report.skipped)) == (["1.0"], ["0"])
    assert report.linears == ["1.0.gate", "1.0.up", "1.0.down"]
    assert compare(stock, patched) == ["mlp"]


def test_the_report_gives_the_pattern():
    assert str(glu_ext.patch(blocks(), skip="*.down")).splitlines() == [
        "glu_ext patched 2 and skipped 2 modules",
        "  patched 0.0 and 1 more: MLP: gate only, Gating('silu')",
        "  skipped 0.0.down and 1 more: Linear: it matches skip='*.down'",
    ]


@pytest.mark.parametrize("name", ["gate", "up", "down"])
def test_skipped_projection_is_called_as_stock(name):
    stock, patched, _ = twins(nn.Sequential(MLP(), MLP()), linears=True, skip=f"0.{name}")
    with linear_calls(patched) as names:
        assert compare(stock, patched) == ["gate", "mlp"]
    assert names == [f"0.{other}" for other in ("gate", "up", "down") if other != name]


def test_skipped_activation_is_called():
    stock, patched, report = twins(MLP(), skip="act")
    assert report.skipped[""] == "MLP: its activation is to be skipped"
    assert compare(stock, patched, tolerance=0) == []


def test_shared_module_is_skipped_by_any_of_its_names():
    module = MLP()
    stock, patched, report = twins(nn.Sequential(module, module, MLP()), skip="1")
    assert (report.patched, compare(stock, patched)) == (["2"], ["mlp"])


def test_what_was_patched_before_becomes_stock():
    stock, patched, _ = twins(blocks(), linears=True)
    glu_ext.patch(patched, linears=True, skip="0")
    assert type(patched[0][1]) is nn.Linear
    assert compare(stock, patched) == ["mlp"]


@pytest.mark.parametrize("pattern", ["down", "*.DOWN"])
def test_pattern_that_matches_nothing_warns_at_the_call(pattern):
    with pytest.warns(UserWarning, match="matches no module") as caught:
        report = glu_ext.patch(blocks(), skip=["0.1", pattern])
    assert [(w.filename, repr(pattern) in str(w.message)) for w in caught] == [(__file__, True)]
    assert report.patched == ["0.0", "1.0"]


@pytest.mark.parametrize(
    "options", [{"skip": None}, {"skip": [0]}, {"skip": b"0"}, {"skip": [MLP]}, {"linears": 1}]
)
def test_bad_arguments_change_nothing(options):
    stock, patched, _ = twins(blocks())
    with pytest.raises(TypeError, match=f"{next(iter(options))} must be"):
        glu_ext.patch(patched, **options)
    assert compare(stock, patched) == ["mlp", "mlp"]

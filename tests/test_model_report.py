"""`python -m glu_ext --model NAME`."""

import sys

import pytest
from tiny_models import tiny

from glu_ext._measure import model_report
from glu_ext.nn import _projections


@pytest.fixture
def report_on(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(model_report, "SECONDS_PER_ROW", 0)
    monkeypatch.setattr(model_report, "NEW_TOKENS", 2)
    monkeypatch.setattr(model_report, "LONG_TOKENS", 16)

    def run(model):
        model.save_pretrained(tmp_path)
        return model_report.main(str(tmp_path)), capsys.readouterr().out

    return run


@pytest.mark.parametrize(("name", "generates"), [("llama", 1), ("t5", 1), ("modernbert", 0)])
def test_text_model(report_on, name, generates):
    status, text = report_on(tiny(name))
    assert status == 0
    assert "patched 2 and skipped 0" in text
    assert "the same at 16 of 16 positions" in text
    assert text.count("tokens/s") == 2 + 2 * generates
    ratios = [float(line.split()[-1][:-1]) for line in text.splitlines() if "kept for" in line]
    assert len(ratios) == 2
    assert all(0.3 < ratio < 1 for ratio in ratios)


def test_vision_model_is_only_reported(report_on):
    status, text = report_on(tiny("dinov2"))
    assert (status, "patched 2" in text, "tokens/s" in text) == (0, True, False)


def test_model_without_a_gate(report_on):
    status, text = report_on(tiny("t5", feed_forward_proj="relu"))
    assert (status, text.splitlines()[-1]) == (0, "glu_ext found no gated MLP")


def test_disagreement_fails(report_on, monkeypatch):
    right = _projections.run_layer

    def wrong_past_the_probe(layer, *options):
        return right(layer, *options) * (1 if layer.x.shape[-1] < 32 else 2)

    monkeypatch.setattr(_projections, "run_layer", wrong_past_the_probe)
    status, text = report_on(tiny("llama"))
    assert (status, "MISMATCH" in text) == (1, True)


def test_folder_without_a_model(tmp_path, capsys):
    assert model_report.main(str(tmp_path)) == 2
    assert f"cannot load {tmp_path}" in capsys.readouterr().err


def test_without_transformers(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert model_report.main(str(tmp_path)) == 2
    assert "`models` extra" in capsys.readouterr().err

"""`python -m glu_ext` and the demo."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import glu_ext
from glu_ext import __main__ as cli
from glu_ext._measure import self_check

DEMO = Path(__file__).parents[1] / "examples" / "demo.py"


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(cli, "GATE_SHAPES", dict.fromkeys(["cpu", "cuda"], ((2, 8),)))
    monkeypatch.setattr(cli, "MLP_SHAPES", dict.fromkeys(["cpu", "cuda"], ((2, 8, 16),)))
    monkeypatch.setattr(cli, "SECONDS_PER_CELL", 0)


def test_reports_the_build_the_check_and_speeds(brief, capsys):
    assert cli.main([]) == 0
    text, devices = capsys.readouterr().out, 1 + torch.cuda.device_count()
    assert f"CPU kernels:  {glu_ext.build_info().cpu_isa or 'not built'}" in text
    assert text.count("match the reference") == 2 * devices
    assert text.count("SwiGLU 2 x 8") == text.count("MLP 2 x 8 -> 16") == 2 * devices


def slightly_off(out):
    return out * (1 + 1e-4)


def one_nan(out):
    return out.index_fill(-1, torch.tensor([3], device=out.device), torch.nan)


def wrong_gradient(out):
    if out.requires_grad:
        out.register_hook(slightly_off)
    return out


@pytest.mark.parametrize("fault", [slightly_off, one_nan, wrong_gradient])
@pytest.mark.parametrize(("function", "label"), [("gated", "gate"), ("gated_mlp", "MLP")])
def test_fails_on_a_mismatch(brief, monkeypatch, capsys, function, label, fault):
    right = getattr(glu_ext, function)
    monkeypatch.setattr(self_check, function, lambda *args, **kw: fault(right(*args, **kw)))
    monkeypatch.setattr(cli, "DTYPES", ["float32"])
    assert cli.main([]) == 1
    assert f"{label}: MISMATCH" in capsys.readouterr().out


def test_model_option_goes_to_the_model_report(monkeypatch):
    report = SimpleNamespace(main={"some/model": 3}.get)
    monkeypatch.setattr(glu_ext._measure, "model_report", report, raising=False)
    assert cli.main(["--model", "some/model"]) == 3


@pytest.mark.slow
def test_demo_offline_says_so_and_uses_random_tensors(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path), "HF_HOME": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, DEMO, "three short words", "--seconds=0"],
        env=os.environ | offline | {"PYTHONPATH": str(Path(glu_ext.__file__).parents[1])},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("RANDOM tensors") == 2
    rows = [line for line in done.stdout.splitlines() if line.startswith(("gate f", "MLP f"))]
    assert len(rows) == 20
    for row in rows:
        assert 0 < float(row.split()[-1]) < (1e-2 if "bfloat16" in row else 1e-5), row

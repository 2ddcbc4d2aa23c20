"""The benchmarks' machinery. No test here depends on how long anything takes."""

import json
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from products import forced

import glu_ext
from glu_ext._measure.timing import format_seconds, sample

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT))

from bench import compare, report, results, tools  # noqa: E402
from bench.race import Race  # noqa: E402
from bench.results import Cell, Run  # noqa: E402

SETTINGS = {
    "cpu": "Z $5 $6",
    "threads": 2,
    "gpu": None,
    "torch": "2",
    "cpu_isa": "avx512",
    "aten_isa": "AVX512",
}


def gate_cell(case="8x4096-silu", mode="fwd", elements=32768, **values):
    return Cell("cpu gate", case, mode, values, facts={"elements": elements})


def save(path, cells, version=results.FORMAT):
    entries = [{"extra_info": asdict(cell)} for cell in cells]
    run = {
        results.FORMAT_KEY: version,
        "machine_info": {"glu_ext": SETTINGS},
        "benchmarks": entries,
    }
    path.write_text(json.dumps(run))
    return str(path)


def verdicts(cells, **settings):
    return [line for line in report.summary(Run(SETTINGS | settings, cells)) if line[0] != " "]


def test_sample_interleaves_and_gives_time_per_call():
    turns = []

    def clock(call, count):
        turns.append(call())
        return count * call()

    calls = {"quick": lambda: 1e-5, "slow": lambda: 0.5, "hopeless": lambda: 9.0}
    samples = sample(calls, clock, seconds=0, min_rounds=4, patience=5)
    assert samples == {"quick": pytest.approx([1e-5] * 4), "slow": [0.5] * 4, "hopeless": [9.0]}
    assert all(set(turns[i : i + 2]) == {1e-5, 0.5} for i in (3, 5, 7))


@pytest.mark.parametrize(
    ("seconds", "text"), [(4.521e-6, "4.52 us"), (0.0123, "12.3 ms"), (250, "250 s")]
)
def test_format_seconds(seconds, text):
    assert format_seconds(seconds) == text


def test_targets_use_the_best_peer_and_spare_tiny_training_calls():
    cells = [
        gate_cell(ours=1, eager=20, compile=8),
        gate_cell("1x2048-silu", "train", 2048, ours=1, eager=0.95, compile=3),
    ]
    mean, each, tiny = verdicts(cells)
    assert mean.startswith("ok") and "2.757, target >= 2.5" in mean
    assert each.startswith("ok") and "8.000" in each
    assert tiny.startswith("ok") and "0.950, target >= 0.9" in tiny
    cells[1].facts["elements"] = 16384
    assert verdicts(cells)[1].startswith("MISS")


def test_the_avx2_target_needs_both_sides_on_avx2():
    cells = [gate_cell(ours=1, eager=2.2)]
    assert verdicts(cells, cpu_isa="avx2")[0].startswith("MISS")
    assert verdicts(cells, cpu_isa="avx2", aten_isa="AVX2")[0].startswith("ok")


def test_an_upper_bound_is_judged_by_the_costliest_cell():
    cells = [Cell("cpu layouts", str(t), "fwd", {"ours": t, "plain": 1}) for t in (1, 1.3, 0.9)]
    (line,) = verdicts(cells)
    assert line.startswith("MISS") and "1.300, target <= 1.25" in line


@pytest.mark.parametrize(
    ("ours", "eager", "regression"),
    [
        ([1] * 8, 4, None),
        ([3] * 8, 12, None),  # a slower machine
        ([1.2] + [1] * 7, 4, None),
        ([1.5] + [1] * 7, 4, "REGRESSION cpu gate, 0-fwd"),
        ([1.2] * 8, 4, "REGRESSION cpu gate, mean"),
        ([0.5] * 8, 1, "REGRESSION"),  # faster, but by less than eager
    ],
)
def test_comparison_goes_by_ratios(tmp_path, capsys, ours, eager, regression):
    before = [gate_cell(str(i), ours=1, eager=4, compile=2) for i in range(8)]
    after = [gate_cell(str(i), ours=time, eager=eager) for i, time in enumerate(ours)]
    status = compare.main([save(tmp_path / "a", before), save(tmp_path / "b", after)])
    assert status == bool(regression)
    assert (regression or "no regression") in capsys.readouterr().out


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: save(path, [gate_cell("other", ours=1, eager=1)]), "no cell in common"),
        (lambda path: save(path, [], version=99), "has format 99"),
        (lambda path: path.write_text("[]"), "is not a run saved by"),
        (lambda path: path.write_text(""), "is not JSON"),
        (lambda path: None, "No such file"),
    ],
)
def test_comparison_refuses_what_it_cannot_compare(tmp_path, capsys, write, message):
    write(tmp_path / "b")
    with pytest.raises(SystemExit, match="2"):
        compare.main([save(tmp_path / "a", [gate_cell(ours=1, eager=4)]), str(tmp_path / "b")])
    assert message in capsys.readouterr().err


def test_chart_shows_mean_speedups(tmp_path):
    chart = pytest.importorskip("bench.chart", reason="needs matplotlib")
    cells = [
        gate_cell(ours=1, eager=2, compile=2),
        gate_cell("8x4096-gelu", ours=1, eager=8, compile=2),
    ]
    (axes,) = chart.draw([Run(SETTINGS, cells)]).axes
    heights = {bars.get_label(): bars[0].get_height() for bars in axes.containers}
    assert heights == pytest.approx({"eager": 1, "torch.compile": 2, "glu_ext": 4})
    chart.main([save(tmp_path / "run", cells), "-o", str(tmp_path / "chart.png")])
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="nothing to draw"):
        chart.draw([Run(SETTINGS, [gate_cell(ours=1)])])


def test_a_bad_peer_is_reported_and_the_cell_goes_on():
    benchmark = SimpleNamespace(pedantic=lambda run: run(), stats=None, extra_info={})
    race = Race(benchmark, [], "case", "fwd", ["eager", "compile", "liger"], 0, 1, False)
    x = torch.randn(100)
    builders = {"ours": lambda: x.exp, "eager": lambda: x.exp, "compile": lambda: x.sin}
    cell = race.time("cpu gate", builders | {"liger": lambda: 1 / 0, "quack": lambda: x.exp})
    assert set(cell.values) == {"ours", "eager"}
    text = "\n".join(report.report(Run(SETTINGS, [Cell(**vars(cell) | {"group": "g"})])))
    assert "compile did not run: ArithmeticError: its result differs" in text
    assert "liger did not run: ZeroDivisionError" in text
    assert "NO NATIVE KERNEL" in text


def test_a_cell_fails_if_a_fallback_runs_in_the_place_of_its_kernel():
    benchmark = SimpleNamespace(pedantic=lambda run: run(), stats=None, extra_info={})
    race, x = Race(benchmark, [], "case", "fwd", [], 0, 1, False), torch.randn(4, 4)
    builders = {"ours": lambda: lambda: glu_ext.gated_mlp(x, x, x, x)}
    assert race.time("cpu decode", builders, kernel="few_tokens").facts["native"]
    with forced("library"), pytest.raises(AssertionError, match="few_tokens"):
        race.time("cpu decode", builders, kernel="few_tokens")


def test_memory_counts(device):
    x = torch.randn(1 << 16, device=device)
    assert tools.allocated(device, lambda: x.exp().sin()) == (x.nbytes, 2 * x.nbytes)
    assert tools.kept_for_backward(device, lambda a: a.sin().sin(), [x]) == 2 * x.nbytes
    assert tools.kept_for_backward(device, lambda a: a + 1, [x]) == 0


@pytest.mark.slow
def test_a_real_run_is_saved_and_read_back(tmp_path):
    pytest.importorskip("pytest_benchmark")
    saved = tmp_path / "run.json"
    command = [sys.executable, "-m", "pytest", "bench", "-k", "cpu_grid and 1x2048-silu-bf16"]
    command += ["--peers=eager", "--seconds=0", "--rounds=2", f"--benchmark-json={saved}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    run = results.load(saved)
    assert [(cell.mode, set(cell.values)) for cell in run.cells] == [
        (mode, {"ours", "eager"}) for mode in ("fwd", "train")
    ]
    assert done.stdout.endswith("\n".join(report.report(run)) + "\n")
    assert compare.main([str(saved), str(saved)]) == 0

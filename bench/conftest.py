"""Options, the ``race`` fixture, the saved run's extras and the closing report."""

from __future__ import annotations

import argparse
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch

import glu_ext

from .race import Race
from .report import report
from .results import FORMAT, FORMAT_KEY, PEERS, Cell, Run

_ENVIRONMENT = (
    "GLU_EXT_CPU_ISA",
    "ATEN_CPU_CAPABILITY",
    "ONEDNN_MAX_CPU_ISA",
    "THP_MEM_ALLOC_ENABLE",
    "LD_PRELOAD",
)
_cells: list[Cell] = []


def _peers(text: str) -> list[str]:
    names = [] if text == "none" else text.split(",")
    if not set(names) <= set(PEERS):
        raise argparse.ArgumentTypeError(f"got {text!r}; use none, or some of {','.join(PEERS)}")
    return names


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("glu_ext benchmarks").addoption
    add("--peers", type=_peers, default=list(PEERS), help=f"none, or some of {','.join(PEERS)}")
    add("--seconds", type=float, help="time per cell (default 0.3 on the CPU, 0.1 on CUDA)")
    add("--rounds", type=int, default=5, help="least number of turns per contender (default 5)")
    add("--full", action="store_true", help="add the slowest cells, and compile peers for all")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("rounds") < 1:
        raise pytest.UsageError(f"--rounds must be at least 1, got {config.getoption('rounds')}")
    if isa := os.environ.get("ATEN_CPU_CAPABILITY"):
        # Inductor's cache does not tell instruction sets apart, and the wrong code gives garbage.
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(config.cache.mkdir(f"inductor-{isa}")))
    config.option.benchmark_quiet = True  # the report below takes the place of its tables


@pytest.fixture
def race(benchmark: Any, request: pytest.FixtureRequest) -> Iterator[Race]:
    """A test's parameters name its cell; one called ``mode`` picks the cell's columns."""
    option = request.config.getoption
    parameters = dict(request.node.callspec.params)
    mode = parameters.pop("mode", "fwd")
    parameters.pop("device", None)
    case = "-".join(map(str, parameters.values()))
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield Race(benchmark, _cells, case, mode, *map(option, ("peers", "seconds", "rounds", "full")))
    torch.set_num_threads(threads)
    torch.compiler.reset()  # so that no cell pays for another's guards, or nears a limit


def _settings() -> dict[str, Any]:
    def text(path: str) -> str:
        return Path(path).read_text() if Path(path).exists() else ""

    processor = text("/proc/cpuinfo").partition("model name")[2].partition("\n")[0].strip("\t :")
    pages = text("/sys/kernel/mm/transparent_hugepage/enabled").partition("[")[2].partition("]")[0]
    return {
        "cpu": processor or platform.machine(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "torch": str(torch.__version__),
        "cpu_isa": glu_ext.build_info().cpu_isa,
        "aten_isa": torch.backends.cpu.get_cpu_capability(),
        "huge_pages": pages or None,
        **{name: os.environ.get(name) for name in _ENVIRONMENT},
    }


def pytest_benchmark_update_machine_info(machine_info: dict[str, Any]) -> None:
    machine_info["glu_ext"] = _settings()


def pytest_benchmark_update_json(output_json: dict[str, Any]) -> None:
    output_json[FORMAT_KEY] = FORMAT
    # An interrupted cell has no figures.
    output_json["benchmarks"] = [b for b in output_json["benchmarks"] if b["extra_info"]]
    for entry in output_json["benchmarks"]:
        entry["stats"].pop("data", None)


def pytest_unconfigure() -> None:
    """The last hook, so that the report follows pytest's own summary."""
    if _cells:
        print("", *report(Run(_settings(), _cells)), sep="\n")

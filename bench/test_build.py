"""How long a clean CPU build takes on two cores."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from .race import Race
from .tools import grid

BUDGET_SECONDS = 240


@grid(build=["cpu"], mode=["build"])
def test_clean_build(race: Race, tmp_path: Path, build: str, mode: str) -> None:
    if not race.full:
        pytest.skip("slow; use --full")
    leftovers = shutil.ignore_patterns(".*", "build", "dist", "*.so", "*.egg-info")
    source = shutil.copytree(Path(__file__).parents[1], tmp_path / "source", True, leftovers)
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    command = ["taskset", "-c", cores, sys.executable, "-m", "pip", "wheel", "--no-deps"]
    command += ["--no-build-isolation", "--no-cache-dir", "-w", str(tmp_path), str(source)]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # for ninja
    settings = {"GLU_EXT_BUILD": build, "MAX_JOBS": "2", "CCACHE_DISABLE": "1", "PATH": path}

    def measure() -> dict[str, float]:
        start = time.perf_counter()
        subprocess.run(command, env=os.environ | settings, check=True)
        return {"ours": time.perf_counter() - start, "budget": BUDGET_SECONDS}

    race.count("cpu build", measure, unit="s")

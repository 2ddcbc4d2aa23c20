"""The CUDA gate with no card: its per-thread work runs on the host, for every thread of the grid.

The ordinary tests drive it, in a process where it takes the place of the CPU kernels and where
AddressSanitizer and UBSan watch each access for its bounds and its alignment.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
DRIVER = """
import ctypes, sys, pytest, glu_ext
library = ctypes.CDLL(sys.argv[1])
glu_ext._C.simulate_cuda(ctypes.cast(library.simulate, ctypes.c_void_p).value)
status = pytest.main(sys.argv[2:])
print("threads:", ctypes.c_int64.in_dll(library, "simulated_threads").value)
sys.exit(status)
"""


def runtime(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs CUDA's headers, which nvcc finds")
@pytest.mark.slow
def test_every_thread_of_the_grid_matches_the_reference(tmp_path):
    library = tmp_path / "simulation.so"
    flags = "-fPIC,-fsanitize=address,-fsanitize=alignment,-fno-sanitize-recover=all"
    build = ["nvcc", "-std=c++17", "-shared", "-cudart=none", f"-Xcompiler={flags}"]
    subprocess.run([*build, TESTS / "cuda_simulation.cpp", "-o", library], check=True)

    files = ["test_sanitize.py", "test_gate_properties.py", "test_gate_accuracy.py"]
    options = ["-q", "-x", "-p", "no:cacheprovider", "-k", "portable and not mlp"]
    preload = f"{runtime('libasan.so')} {runtime('libstdc++.so')}"
    done = subprocess.run(
        [sys.executable, "-c", DRIVER, library, *options, *(TESTS / name for name in files)],
        env=os.environ | {"LD_PRELOAD": preload, "ASAN_OPTIONS": "detect_leaks=0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    assert int(done.stdout.rpartition("threads:")[2]) > 1_000_000

"""Builds the extension: one set of CPU kernels per instruction set, and CUDA where nvcc is.

GLU_EXT_BUILD=cpu leaves CUDA out, and GLU_EXT_BUILD=none all compiled code.
"""

import hashlib
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pybind11
import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

# No contraction: a formula then gives the same bits in every loop that it is inlined into.
CXX = ["-std=c++17", "-O3", "-g0", "-fno-wrapv", "-ffp-contract=off", "-fvisibility=hidden"]
CXX += ["-fno-strict-aliasing"]  # registers are viewed as floats and as bits
CXX += [
    "-Wno-uninitialized",
    "-Wno-maybe-uninitialized",
]  # GCC 12 says this of its own AVX-512 headers
NVCC = [
    "-std=c++17",
    "-O3",
    "--fmad=false",
    "-Xcompiler=-fvisibility=hidden",
    "--threads=0",
    "-Xptxas=-v",
]
AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mbmi2"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
X86_ISAS = {"avx2": AVX2, "avx512": AVX512, "avx512_bf16": [*AVX512, "-mavx512bf16"]}
ISAS = {"portable": [], **(X86_ISAS if platform.machine() == "x86_64" else {})}
PER_ISA = [*sorted(map(str, Path("csrc/cpu").glob("*/*.cpp"))), "csrc/cpu/table.cpp"]
COMPILED_ONCE = sorted(
    str(path)
    for name in ("core", "cpu", "operators", "python")
    for path in Path("csrc", name).glob("*.cpp")
    if str(path) not in PER_ISA
)
# A cubin also runs on the later cards of its major version.
DEFAULT_ARCHS = ["80", "90", "100", "120"]
# Extra flags for the C++ compiler and the linker, which `make sanitize` sets.
EXTRA = os.environ.get("GLU_EXT_CXXFLAGS", "").split()


class Batch(NamedTuple):
    """Sources that are compiled with their own flags."""

    name: str
    sources: list[str]
    flags: list[str]


class Build(cpp_extension.BuildExtension):
    def build_extensions(self) -> None:
        self.pool = ThreadPoolExecutor(os.cpu_count())
        self.compiling: dict[str, list] = {}
        super().build_extensions()

    def build_extension(self, ext: Extension) -> None:
        if not self.compiling:
            for name, batches in BATCHES.items():
                self.compiling[name] = [self.pool.submit(self.compile, batch) for batch in batches]
        ext.extra_objects = [path for job in self.compiling[ext.name] for path in job.result()]
        super().build_extension(ext)

    def compile(self, batch: Batch) -> list[str]:
        folder = os.path.join(self.build_temp, batch.name)
        return self.compiler.compile(batch.sources, output_dir=folder, extra_postargs=batch.flags)


def find_nvcc() -> Path | None:
    """Found here, since PyTorch's CPU builds do not look."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = shutil.which("nvcc", path=f"{home}/bin" if home else None)
    if nvcc is None:
        return None
    # What is on the PATH may be a wrapper. A dry run names the real one's folder.
    command = [nvcc, "--dryrun", "-E", "-x", "cu", os.devnull]
    dry_run = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return Path(re.findall(r"_HERE_=(.+)", dry_run)[-1], "nvcc").resolve()


def cuda_archs(nvcc: Path) -> tuple[list[str], list[str]]:
    """The architectures to build machine code for, and those to keep PTX for."""
    wanted = os.environ.get("TORCH_CUDA_ARCH_LIST", "native")
    if wanted not in ("", "native"):
        found = [
            re.fullmatch(r"(\d+)\.(\d)a?(\+PTX)?", w) for w in re.split(r"[;,\s]+", wanted) if w
        ]
        if not all(found):
            sys.exit(f"TORCH_CUDA_ARCH_LIST must be like '8.0;9.0+PTX', got {wanted!r}")
        return sorted({m[1] + m[2] for m in found}, key=int), [m[1] + m[2] for m in found if m[3]]
    known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    cards = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    visible = sorted({f"{major}{minor}" for major, minor in cards}, key=int)
    archs = [a for a in visible if f"sm_{a}" in known]
    if archs and archs == visible:
        return archs, []
    archs = [a for a in DEFAULT_ARCHS if f"sm_{a}" in known]
    return archs, archs[-1:]


def find_cutlass() -> Path | None:
    if folder := os.environ.get("CUTLASS_PATH"):
        return Path(folder, "include").resolve()
    spec = importlib.util.find_spec("cutlass_library")
    return Path(spec.origin).parent / "source" / "include" if spec else None


def cpu_extension() -> tuple[Extension, list[Batch]]:
    extension = Extension(
        "glu_ext._C",
        COMPILED_ONCE,
        include_dirs=[pybind11.get_include(), *cpp_extension.include_paths()],
        library_dirs=cpp_extension.library_paths(),
        libraries=["torch_cpu"],
        extra_compile_args=[*CXX, "-O2", *EXTRA],
        extra_link_args=EXTRA,
    )
    return extension, [
        Batch(isa, PER_ISA, [*CXX, *flags, f"-DGLU_ISA={isa}", *EXTRA])
        for isa, flags in ISAS.items()
    ]


def with_headers(path: Path) -> str:
    text = path.read_text(encoding="utf-8")
    included = re.findall(r'^#include "(.+)"', text, re.MULTILINE)
    return text + "".join(with_headers(path.parent / name) for name in included)


def cuda_batch(name: str, folder: str, flags: list[str]) -> Batch:
    source = f"{folder}/{name}.cu"
    # Beside a CPU-only PyTorch, ninja is not told of headers. This makes a change in one rebuild.
    digest = hashlib.sha256(with_headers(Path(source)).encode()).hexdigest()
    return Batch(name, [source], [*NVCC, *flags, f"-DGLU_HEADERS=0x{digest[:15]}"])


def cuda_extension(nvcc: Path) -> tuple[Extension, list[Batch]]:
    """A library with the CUDA runtime inside, so that it needs no particular PyTorch or driver."""
    home = nvcc.parents[1]
    cpp_extension.CUDA_HOME = str(home)
    archs, ptx = cuda_archs(nvcc)
    targets = [f"-gencode=arch=compute_{a},code=sm_{a}" for a in archs]
    targets += [f"-gencode=arch=compute_{a},code=compute_{a}" for a in ptx]
    batches = [cuda_batch(name, "csrc/cuda", targets) for name in ("gate", "project")]
    macros = [("GLU_CUDA_ARCHS", '"' + " ".join(f"sm_{a}" for a in archs) + '"')]
    if "90" in archs and (cutlass := find_cutlass()):
        hopper = ["-gencode=arch=compute_90a,code=sm_90a", "-DNDEBUG", f"-I{cutlass}"]
        batches += [
            cuda_batch(name, "csrc/cuda/hopper", hopper) for name in ("forward", "backward")
        ]
        macros.append(("GLU_HOPPER_GEMM", "1"))
    extension = Extension(
        "glu_ext._cuda",
        ["csrc/cuda/library.cpp"],
        define_macros=macros,
        library_dirs=[str(home / "lib64"), str(home / "lib")],
        libraries=["cudart_static", "dl", "rt", "pthread"],
        extra_compile_args=list(CXX),
        extra_link_args=["-Wl,--exclude-libs,ALL"],
    )
    return extension, batches


def extensions() -> list[tuple[Extension, list[Batch]]]:
    mode = os.environ.get("GLU_EXT_BUILD", "")
    if mode not in ("", "cpu", "none"):
        sys.exit(f"GLU_EXT_BUILD must be 'cpu', 'none' or unset, got {mode!r}")
    # An earlier build in another mode may have left a library where the wheel would pick it up.
    for stale in Path("build").glob("lib*/glu_ext/*.so"):
        stale.unlink()
    if mode == "none":
        return []
    nvcc = None if mode == "cpu" else find_nvcc()
    return [cpu_extension(), *([cuda_extension(nvcc)] if nvcc else [])]


# ninja is installed beside the interpreter, which is not on the PATH in an unactivated environment.
os.environ["PATH"] += os.pathsep + os.path.dirname(sys.executable)
EXTENSIONS = extensions()
BATCHES = {extension.name: batches for extension, batches in EXTENSIONS}
setup(ext_modules=[extension for extension, _ in EXTENSIONS], cmdclass={"build_ext": Build})

"""Loads the compiled kernels, and says which devices they cover."""

import ctypes
import functools
import importlib
import importlib.util
import os
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from .torch_private import DTYPES_WITHOUT_GEMM, PROFILER_FLAG, constant_when_compiled

_REBUILD = "run `pip install --no-build-isolation .` in glu_ext's source folder"


def _load_kernels() -> Any:
    if importlib.util.find_spec("glu_ext._C") is None:
        warnings.warn(
            "glu_ext was installed without its compiled extension, so it uses the slower torch "
            f"back end. To get the kernels, unset GLU_EXT_BUILD and {_REBUILD}.",
            stacklevel=2,
        )
        return None
    module = importlib.import_module("glu_ext._C")
    if isa := os.environ.get("GLU_EXT_CPU_ISA"):
        module.set_cpu_isa(isa)
    for dtype in DTYPES_WITHOUT_GEMM:
        module.set_cpu_library_lacks(dtype)
    module.watch_profiler_flag(*PROFILER_FLAG)
    return module


kernels = _load_kernels()


def result_or_error(result: Any) -> Any:
    """A kernel's result, where there is no other way if it declines."""
    if result is None:
        raise ValueError(
            "the kernels cannot take these tensors: one has the wrong shape or device, "
            "or no memory behind it"
        )
    return result


@functools.cache
def _load_cuda() -> bool:
    """Hand the CUDA library, if it was built, to the extension. Neither needs a driver for it."""
    spec = importlib.util.find_spec("glu_ext._cuda")
    if kernels is None or spec is None:
        return False
    entry = ctypes.CDLL(spec.origin).glu_ext_cuda_library
    entry.restype = ctypes.c_void_p
    kernels.attach_cuda(entry())
    return True


@functools.cache
def _enable_card(index: int) -> bool:
    fault = kernels.enable_cuda_device(index) if _load_cuda() else "it was built without CUDA"
    if fault:
        major, minor = torch.cuda.get_device_capability(index)
        warnings.warn(
            f"glu_ext has no kernels for {torch.cuda.get_device_name(index)} ({fault}), so it uses "
            f"the slower torch back end there. To get them, put nvcc on the PATH, set "
            f"TORCH_CUDA_ARCH_LIST={major}.{minor} and {_REBUILD}.",
            stacklevel=2,
        )
    return not fault


@constant_when_compiled
def has_kernels(device: torch.device) -> bool:
    """Whether native kernels run on ``device``. The meta device stands for any."""
    if kernels is None:
        return False
    if device.type == "cuda":
        return torch.cuda.is_available() and _enable_card(device.index or 0)
    return device.type in ("cpu", "meta")


@dataclass(frozen=True)
class BuildInfo:
    """What was compiled. ``None`` and ``()`` stand for what was not."""

    cpu_isa: str | None = None
    cpu_isas: tuple[str, ...] = ()
    cuda_archs: tuple[str, ...] = ()
    cuda_routes: tuple[str, ...] = ()


def build_info() -> BuildInfo:
    """The instruction set in use, those this processor has, and the CUDA targets and routes."""
    if kernels is None:
        return BuildInfo()
    archs, routes = kernels.cuda_build() if _load_cuda() else ("", "")
    return BuildInfo(
        kernels.cpu_isa(), tuple(kernels.cpu_isas()), tuple(archs.split()), tuple(routes.split())
    )

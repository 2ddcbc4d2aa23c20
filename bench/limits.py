"""What the CPU can do at best: several ways to read memory, and to multiply matrices."""

from __future__ import annotations

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from glu_ext._measure.timing import Call

from .race import Builders
from .tools import randn

_GEMM_SIZE = 2048
GEMM_FLOPS = 2 * _GEMM_SIZE**3


@cache
def _reader() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("read.c"), f"{folder}/read.so"
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
        return ctypes.CDLL(library)


def _read_loop(tensors: Sequence[Tensor], streams: int) -> Call:
    count = len(tensors)
    pointers = (ctypes.c_void_p * count)(*(tensor.data_ptr() for tensor in tensors))
    lengths = (ctypes.c_size_t * count)(*(tensor.nbytes for tensor in tensors))
    return partial(_reader().read_all, pointers, lengths, count, streams, torch.get_num_threads())


def read_ways(tensors: Sequence[Tensor]) -> Builders:
    """Calls that each read all of ``tensors`` once."""
    words = [tensor.view(torch.int64) for tensor in tensors]
    return {
        "read:torch_sum": lambda: lambda: [tensor.sum() for tensor in words],
        **{f"read:{n}_streams": partial(_read_loop, tensors, n) for n in (1, 2, 4, 8)},
    }


def _gemm(dtype: str, way: str) -> Call:
    x, weight = (randn((_GEMM_SIZE, _GEMM_SIZE), dtype, "cpu") for _ in range(2))
    if way == "linear":
        return partial(F.linear, x, weight)
    if way == "onednn_packed":
        weight = torch.ops.mkldnn._reorder_linear_weight(weight, _GEMM_SIZE)
    return partial(torch.ops.mkldnn._linear_pointwise, x, weight, None, "none", [], "")


def gemm_ways(dtype: str) -> Builders:
    """Calls that each do `GEMM_FLOPS`. A 16-bit product may also be done in float32."""
    library = torch.backends.mkldnn.is_available()
    in_library = {
        "fp32": library,
        "bf16": library and torch.ops.mkldnn._is_mkldnn_bf16_supported(),
        "fp16": library and torch.ops.mkldnn._is_mkldnn_fp16_supported(),
    }
    return {
        f"gemm:{way}_{name}": partial(_gemm, name, way)
        for name in dict.fromkeys([dtype, "fp32"])
        for way in (["linear", "onednn", "onednn_packed"] if in_library[name] else ["linear"])
    }

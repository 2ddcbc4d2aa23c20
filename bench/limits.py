"""What the CPU can do at best: its read bandwidth, and its instructions' peak rate."""

from __future__ import annotations

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

import glu_ext
from glu_ext._measure.timing import Call

from .race import Builders


@cache
def _built(name: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name(f"{name}.c"), f"{folder}/{name}.so"
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        if glu_ext.build_info().cpu_isa == "avx2":
            flags.append("-mno-avx512f")
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
        return ctypes.CDLL(library)


def _read_loop(tensors: Sequence[Tensor], streams: int) -> Call:
    count = len(tensors)
    pointers = (ctypes.c_void_p * count)(*(tensor.data_ptr() for tensor in tensors))
    lengths = (ctypes.c_size_t * count)(*(tensor.nbytes for tensor in tensors))
    return partial(
        _built("read").read_all, pointers, lengths, count, streams, torch.get_num_threads()
    )


def read_ways(tensors: Sequence[Tensor]) -> Builders:
    """Calls that each read all of ``tensors`` once."""
    words = [tensor.view(torch.int64) for tensor in tensors]
    return {
        "read:torch_sum": lambda: lambda: [tensor.sum() for tensor in words],
        **{f"read:{n}_streams": partial(_read_loop, tensors, n) for n in (1, 2, 4, 8)},
    }


def peak(dtype: str, operations: float) -> Builders:
    """A call that does as many operations in registers alone."""
    arguments = ctypes.c_double(operations), dtype == "bf16", torch.get_num_threads()
    return {"peak": lambda: partial(_built("peak").multiply, *arguments)}

"""What the cases share: inputs, rotation, compilation, the device's clock and memory counts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor

from glu_ext import Gating, gated
from glu_ext._measure.baseline import Function
from glu_ext._measure.timing import Call

DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp64": torch.float64,
}
GPT_OSS = Gating("silu", beta=1.702, gate_limit=7.0, up_limit=7.0, up_offset=1.0)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]

# Drawing large tensors would take longer than timing them, so a block of this prime size repeats.
_BLOCK = 1_000_003
# The device idles for about this long per call, while Python queues the calls behind it.
_HEAD_START_CYCLES = 800_000


def grid(**axes: Sequence[Any]) -> Callable[[Any], Any]:
    """Parametrise a test over every combination, the last axis changing fastest."""

    def decorate(test: Any) -> Any:
        for name, values in axes.items():
            test = pytest.mark.parametrize(name, values)(test)
        return test

    return decorate


def sizes(text: str) -> tuple[int, ...]:
    """``"512x3072"`` as numbers."""
    return tuple(map(int, text.split("x")))


def randn(shape: Sequence[int], dtype: str, device: str, scale: float = 1.0) -> Tensor:
    count = math.prod(shape)
    block = (torch.randn(min(count, _BLOCK), device=device) * scale).to(DTYPES[dtype])
    result = block.new_empty(tuple(shape))
    for part in result.view(-1).split(_BLOCK):
        part.copy_(block[: len(part)])
    return result


def draw_weights(widths: Sequence[int], dtype: str, device: str) -> list[Tensor]:
    """Of gate, up and down, given d_model and d_ff."""
    d_model, d_ff = widths
    shapes = [(d_ff, d_model), (d_ff, d_model), (d_model, d_ff)]
    return [randn(shape, dtype, device, shape[1] ** -0.5) for shape in shapes]


def gated_by(gating: Gating | str) -> Function:
    # A plain function, as the baseline is: `partial` with keywords would cost more.
    return lambda gate, up: gated(gate, up, gating=gating)


@cache
def cache_bytes(device: str) -> int:
    """The size of the last-level cache."""
    if device == "cuda":
        return torch.cuda.get_device_properties(device).L2_cache_size
    levels = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    kib = (int(level.read_text().strip().removesuffix("K")) for level in levels)
    return 1024 * max(kib, default=64 * 1024)


def rotating(calls: Sequence[Call], turns: itertools.count | None = None) -> Call:
    """Make each of ``calls`` in turn. Contenders that read the same buffers share ``turns``."""
    if len(calls) == 1:
        return calls[0]
    turns = turns or itertools.count()
    return lambda: calls[next(turns) % len(calls)]()


def device_copy(moved: int) -> Call:
    """A CUDA copy that reads and writes ``moved`` bytes in all, none of them cached."""
    count = max(2, math.ceil(4 * cache_bytes("cuda") / moved))
    sources = [randn([moved // 4], "bf16", "cuda") for _ in range(count)]
    return rotating([partial(torch.empty_like(source).copy_, source) for source in sources])


def compiled(function: Function, **options: Any) -> Function:
    """Static shapes and one graph; with ``fullgraph``, passing the recompile limit raises."""
    return torch.compile(function, dynamic=False, fullgraph=True, **options)


def event_clock(call: Call, count: int) -> float:
    """Time on the CUDA device alone: the calls are already queued when the clock starts."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(_HEAD_START_CYCLES * (count + 1))
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def allocated(device: str, call: Call) -> tuple[int, int]:
    """The bytes that PyTorch's allocator still holds for ``call``'s result, and their peak."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        result = call()
        stats = torch.cuda.memory_stats()
        del result
        return (
            stats["requested_bytes.all.current"] - before,
            stats["requested_bytes.all.peak"] - before,
        )
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = call()
    del result
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    levels = list(itertools.accumulate((event.nbytes() for event in events), initial=0))
    return levels[-1], max(levels)


def kept_for_backward(device: str, function: Function, inputs: Sequence[Tensor]) -> int:
    """The bytes that the autograd graph alone keeps alive, inputs included, by whatever means."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    return allocated(device, lambda: function(*(leaf.clone() for leaf in leaves)).sum().grad_fn)[0]

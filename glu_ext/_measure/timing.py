"""Times several callables side by side, so that a noisy machine disturbs them all alike."""

from __future__ import annotations

import gc
import math
import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

Call = Callable[[], Any]
# Makes the given number of calls, and returns the seconds that they took.
Clock = Callable[[Call, int], float]

# Long enough to hide the cost of reading a clock, short enough for many turns per second.
_TURN_SECONDS = 1e-3


def wall_clock(device: torch.device | str = "cpu") -> Clock:
    """Time as the caller feels it: Python's share, and the wait for ``device`` to finish."""
    synchronize = torch.get_device_module(device).synchronize

    def clock(call: Call, count: int) -> float:
        synchronize(device)
        start = time.perf_counter()
        for _ in range(count):
            call()
        synchronize(device)
        return time.perf_counter() - start

    return clock


def sample(
    calls: Mapping[str, Call],
    clock: Clock,
    *,
    seconds: float = 0.3,
    min_rounds: int = 5,
    patience: float = math.inf,
    warm_up: bool = True,
) -> dict[str, list[float]]:
    """Return each callable's seconds per call, one figure per round.

    After an untimed call each, they take turns in shuffled order for about ``seconds`` in all,
    and for at least ``min_rounds`` rounds. Quick callables make many calls in a turn. One
    whose figures add up to more than ``patience`` seconds sits out the remaining rounds.
    """
    if warm_up:
        for call in calls.values():
            call()
    samples: dict[str, list[float]] = {name: [] for name in calls}
    counts = dict.fromkeys(calls, 1)
    order, shuffle = list(calls), random.Random(0).shuffle
    collecting = gc.isenabled()
    gc.disable()
    try:
        rounds, deadline = 0, time.perf_counter() + seconds
        while order and (rounds < min_rounds or time.perf_counter() < deadline):
            for name in order:
                if counts[name] > 1:
                    calls[name]()  # takes the caches back from the one before
                each = clock(calls[name], counts[name]) / counts[name]
                samples[name].append(each)
                counts[name] = max(1, round(_TURN_SECONDS / each))
            order = [name for name in order if sum(samples[name]) <= patience]
            shuffle(order)
            rounds += 1
    finally:
        if collecting:
            gc.enable()
    return samples


def medians(
    calls: Mapping[str, Call],
    *,
    device: torch.device | str = "cpu",
    seconds: float = 0.3,
    min_rounds: int = 5,
) -> dict[str, float]:
    """Return each callable's median seconds per call on the wall clock; see `sample`."""
    samples = sample(calls, wall_clock(device), seconds=seconds, min_rounds=min_rounds)
    return {name: statistics.median(times) for name, times in samples.items()}


def format_seconds(seconds: float) -> str:
    """Three figures and a unit, such as ``4.52 us``."""
    scale, unit = (1e6, "us") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    value = seconds * scale
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"

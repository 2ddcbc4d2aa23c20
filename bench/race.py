"""Runs one cell: builds its contenders, checks that they agree, and times them in turns."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from glu_ext._measure.timing import Call, sample, wall_clock
from glu_ext._runtime.extension import kernels

from .results import OURS, PEERS, Cell
from .tools import event_clock

Builders = Mapping[str, Callable[[], Call]]

_DEFAULT_SECONDS = {"cpu": 0.3, "cuda": 0.1}
# A contender that has used this many times a cell's seconds has shown enough.
_PATIENCE = 5
# Far above bfloat16's rounding, far below the error of a wrong formula or layout.
_AGREEMENT = 0.03
_COMPARED = 50_000  # elements of each result


def _launches(kernel: str | None) -> int:
    return kernels.launches(kernel) if kernels else 0


def _glimpse(result: Any) -> Tensor:
    """Elements from all over a call's first result."""
    flat = (result if isinstance(result, Tensor) else result[0]).detach().reshape(-1)
    return flat[:: len(flat) // _COMPARED | 1].to(torch.float64, copy=True)


def _check_agreement(ours: Tensor, theirs: Tensor) -> None:
    both = ours.isfinite() & theirs.isfinite()
    error, size = (ours - theirs)[both].norm(), ours[both].norm()
    if error > _AGREEMENT * size + 1e-25 or (ours.isnan() & ~theirs.isnan()).any():
        raise ArithmeticError(f"its result differs from ours by {error / size:.0%}")


@dataclass
class Race:
    """The ``race`` fixture."""

    benchmark: Any  # pytest-benchmark's fixture
    cells: list[Cell]
    case: str
    mode: str
    peers: list[str]
    seconds: float | None
    rounds: int
    full: bool

    def time(
        self,
        group: str,
        builders: Builders,
        *,
        device_time: bool = False,
        scale: Mapping[str, float] | None = None,
        length: float = 1.0,
        kernel: str | None = None,
        **facts: Any,
    ) -> Cell:
        """Time ours beside the chosen peers and any yardsticks, on the device that ``group`` names.

        ``scale`` converts a contender's time to ours' amount of work. Of contenders named
        ``family:way``, the fastest stands for the family. ``length`` stretches the cell's time.
        ``kernel`` names one that ours must launch, where a fallback would launch others.
        """
        device = group.split()[0]
        seconds = length * (_DEFAULT_SECONDS[device] if self.seconds is None else self.seconds)
        absent: dict[str, str] = {}

        def run() -> dict[str, list[float]]:
            calls, facts["native"] = self._warm_calls(builders, absent, kernel)
            return sample(
                calls,
                event_clock if device_time else wall_clock(device),
                seconds=seconds,
                min_rounds=self.rounds,
                patience=_PATIENCE * max(seconds, _DEFAULT_SECONDS[device]),
                warm_up=False,
            )

        samples = self.benchmark.pedantic(run)
        if self.benchmark.stats:  # which would otherwise describe the whole cell
            self.benchmark.stats.stats.data[:] = samples[OURS]
        values: dict[str, float] = {}
        for name, times in samples.items():
            family, value = (
                name.split(":")[0],
                statistics.median(times) * (scale or {}).get(name, 1),
            )
            if value < values.get(family, float("inf")):
                values[family] = value
                if family != name:
                    facts[f"best_{family}"] = name
        return self._record(Cell(group, self.case, self.mode, values, "s", facts, absent))

    def count(
        self, group: str, measure: Callable[[], dict[str, float]], unit: str = "B", **facts: Any
    ) -> Cell:
        """Record figures that ``measure`` finds by itself."""
        values = self.benchmark.pedantic(measure)
        return self._record(Cell(group, self.case, self.mode, values, unit, facts))

    def _warm_calls(
        self, builders: Builders, absent: dict[str, str], kernel: str | None
    ) -> tuple[dict[str, Call], bool]:
        launches = _launches(kernel)
        calls = {OURS: builders[OURS]()}
        ours = _glimpse(calls[OURS]())
        native = _launches(kernel) > launches or not len(ours)
        if kernel and kernels and not native:
            raise AssertionError(f"this cell is to time the kernel {kernel}, which did not run")
        for name, build in builders.items():
            if name == OURS or (name in PEERS and name not in self.peers):
                continue
            try:
                call = build()
                result = call()
                if name in PEERS:
                    _check_agreement(ours, _glimpse(result))
                del result
                calls[name] = call
            except Exception as error:
                if name == "eager" or name not in PEERS:
                    raise
                absent[name] = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        return calls, native

    def _record(self, cell: Cell) -> Cell:
        self.benchmark.group = cell.group
        self.cells.append(cell)
        self.benchmark.extra_info.update(vars(cell))
        print(cell.group, cell.name, {name: f"{v:.3g}" for name, v in cell.values.items()})
        return cell

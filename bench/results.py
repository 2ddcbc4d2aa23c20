"""What a run records, and how it is read back from pytest-benchmark's JSON."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

FORMAT_KEY, FORMAT = "glu_ext_format", 1
OURS = "ours"
PEERS = ("eager", "compile", "zentorch", "liger", "flashinfer", "quack")


@dataclass
class Cell:
    """One case. ``values`` holds each contender's median seconds, or bytes; less is better."""

    group: str
    case: str
    mode: str  # fwd, bwd or train (both), unless the group has others
    values: dict[str, float]
    unit: str = "s"
    facts: dict[str, Any] = field(default_factory=dict)  # bytes moved, flops, tokens, ...
    absent: dict[str, str] = field(default_factory=dict)  # peer -> why it did not run

    @property
    def name(self) -> str:
        return f"{self.case}-{self.mode}"

    def ratio(self, others: Iterable[str]) -> float | None:
        """The best of ``others`` over ours, so above 1 we win; None if none of them ran."""
        values = [self.values[name] for name in others if name in self.values]
        return min(values) / self.values[OURS] if values else None


@dataclass
class Run:
    settings: dict[str, Any]
    cells: list[Cell]


def load(path: str | Path) -> Run:
    """Read a file written by ``--benchmark-json`` or ``--benchmark-save``."""
    try:
        saved = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    found = saved.get(FORMAT_KEY) if isinstance(saved, dict) else None
    if found is None:
        raise ValueError(f"{path} is not a run saved by `pytest bench --benchmark-json=FILE`")
    if found != FORMAT:
        raise ValueError(f"{path} has format {found!r}, and this version reads format {FORMAT}")
    cells = [Cell(**entry["extra_info"]) for entry in saved["benchmarks"]]
    return Run(saved["machine_info"]["glu_ext"], cells)

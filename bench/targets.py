"""The speed and memory targets, as rules over a run's cells."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from .results import PEERS, Cell, Run

EAGER = ("eager",)
FUSED = PEERS[1:]
SMALL = 16_384  # elements, below which Python's autograd is the cost of a training call


@dataclass(frozen=True)
class Target:
    """A bound on our ratio to the best of ``against``, in the chosen cells of a group."""

    group: str
    what: str
    against: tuple[str, ...]
    bound: float
    where: Callable[[Cell], bool] = lambda cell: True
    mean: bool = False  # the bound is on the geometric mean, not on each cell
    cost: bool = False  # the figure is ours over theirs, and the bound an upper one
    ceiling: bool = False  # the bound is an upper one on the ratio itself

    def figures(self, cells: Iterable[Cell]) -> list[tuple[float, Cell]]:
        """The figure of each cell that the target covers, worst first."""
        chosen = (cell for cell in cells if cell.group == self.group and self.where(cell))
        pairs = [(ratio, cell) for cell in chosen if (ratio := cell.ratio(self.against))]
        pairs.sort(key=lambda pair: pair[0], reverse=self.ceiling)
        return [(1 / ratio if self.cost else ratio, cell) for ratio, cell in pairs]

    def measured(self, figures: list[float]) -> float:
        return statistics.geometric_mean(figures) if self.mean else figures[0]

    @property
    def at_most(self) -> bool:
        return self.cost or self.ceiling

    def holds(self, figure: float) -> bool:
        return figure <= self.bound if self.at_most else figure >= self.bound


def _small_training(cell: Cell) -> bool:
    return cell.mode == "train" and cell.facts["elements"] < SMALL


def _not_small_training(cell: Cell) -> bool:
    return not _small_training(cell)


def _mode(*modes: str) -> Callable[[Cell], bool]:
    return lambda cell: cell.mode in modes


def _tokens(least: int, most: float = float("inf"), d_model: int = 0) -> Callable[[Cell], bool]:
    return lambda c: least <= c.facts["tokens"] <= most and d_model in (0, c.facts["d_model"])


def _bfloat16(least: int, most: float = float("inf")) -> Callable[[Cell], bool]:
    return _both(_tokens(least, most), lambda cell: "bf16" in cell.case)


def _both(*rules: Callable[[Cell], bool]) -> Callable[[Cell], bool]:
    return lambda cell: all(rule(cell) for rule in rules)


def _never_slower(group: str, against: tuple[str, ...]) -> list[Target]:
    whom = "eager" if against == EAGER else "best peer"
    return [
        Target(group, f"any cell, x {whom}", against, 1.0, _not_small_training),
        Target(group, f"tiny training calls, x {whom}", against, 0.95, _small_training),
    ]


def _cpu(run: Run) -> list[Target]:
    avx2 = run.settings["cpu_isa"] == "avx2" and run.settings["aten_isa"] == "AVX2"
    return [
        Target("cpu gate", "mean, x best peer", PEERS, 2.0 if avx2 else 2.5, mean=True),
        *_never_slower("cpu gate", PEERS),
        Target("cpu limit", "with out=, of memory limit", ("limit",), 0.85, _mode("out")),
        Target("cpu limit", "allocating, of memory limit", ("limit",), 0.65, _mode("fwd")),
        Target("cpu layouts", "time, x plain case", ("plain",), 1.25, cost=True),
        Target("cpu mlp peak", "8,192 tokens, x eager", EAGER, 0.25, cost=True),
        Target("cpu decode", "1-16 tokens, mean, x eager", EAGER, 2.5, mean=True),
        Target("cpu decode", "1 token, of read bandwidth", ("read",), 0.9, _tokens(1, 1)),
        Target(
            "cpu decode",
            "4-16 tokens, mean, x best peer",
            PEERS,
            1.2,
            _both(_tokens(4, 16), _has_fused_peer),
            mean=True,
        ),
        *_never_slower("cpu decode", EAGER),
        Target("cpu decode", "x zentorch and compile", FUSED, 1.0),
        Target("cpu prefill", "x zentorch and compile", FUSED, 1.0),
        Target("cpu prefill", "bf16, 17-32 tokens, x eager", EAGER, 1.8, _bfloat16(17, 32)),
        Target("cpu prefill", "bf16, 33-128 tokens, x eager", EAGER, 1.35, _bfloat16(33, 128)),
        Target("cpu prefill", "bf16, 129+ tokens, x eager", EAGER, 1.1, _bfloat16(129)),
        Target("cpu prefill", "128+ tokens, of instruction peak", ("peak",), 0.9),
        Target("cpu varying", "new token count, x repeated", ("repeated",), 1.1, cost=True),
        Target("cpu linear", "1 token, of read bandwidth", ("read",), 0.85),
        *_never_slower("cpu linear", EAGER),
        *_never_slower("cpu prefill", EAGER),
        Target("cpu steps", "step up, beyond pro rata", ("pro_rata",), 1.25, cost=True),
        Target("cpu steps", "step down from fewer tokens", ("fewer",), 1.25, ceiling=True),
        *_never_slower("cpu steps", EAGER),
        Target("cpu training", "128+ tokens, of instruction peak", ("peak",), 0.8),
        *_never_slower("cpu training", EAGER),
        Target("cpu time growth", "at 10x, beyond pro rata", ("pro_rata",), 1.25, cost=True),
        Target("cpu memory growth", "at 10x, beyond pro rata", ("pro_rata",), 1.0, cost=True),
        Target("cpu build", "clean build, of 4 minutes", ("budget",), 1.0, cost=True),
    ]


def _has_fused_peer(cell: Cell) -> bool:
    return any(peer in cell.values for peer in FUSED)


def _cuda() -> list[Target]:
    forward, large = _mode("fwd"), _tokens(4096, d_model=4096)
    return [
        Target("cuda gate", "of a copy's bandwidth", ("copy",), 0.92),
        Target("cuda gate", "x best peer", PEERS, 0.97, _has_fused_peer),
        Target("cuda calls", "1-64 rows, x eager", EAGER, 1.3, forward),
        Target("cuda calls", "1-64 rows, x Liger", ("liger",), 2.0, forward),
        Target("cuda calls", "1-64 rows, x compile", ("compile",), 2.0, forward),
        Target("cuda layouts", "time, x plain case", ("plain",), 1.15, cost=True),
        Target(
            "cuda mlp",
            "768-3072 forward, x eager",
            EAGER,
            1.25,
            _both(forward, _tokens(8192, d_model=768)),
        ),
        Target("cuda mlp", "4096-14336, x eager", EAGER, 1.05, large),
        Target("cuda mlp", "4096-14336, x best peer", PEERS, 1.0, _both(large, _has_fused_peer)),
        Target(
            "cuda decode",
            "4096-14336, of a copy's bandwidth",
            ("copy",),
            0.85,
            _tokens(1, 16, 4096),
        ),
    ]


def _either(device: str) -> list[Target]:
    kept = f"{device} mlp kept"
    return [
        Target(f"{device} gate kept", "bytes, x the inputs'", ("inputs",), 1.0, cost=True),
        Target(kept, "bytes, x eager", EAGER, 0.55, _mode("train"), cost=True),
        Target(kept, "recompute, x eager", EAGER, 0.1, _recompute(autocast=False), cost=True),
        Target(
            kept, "recompute, autocast, x eager", EAGER, 0.12, _recompute(autocast=True), cost=True
        ),
        *_never_slower(f"{device} wide", EAGER),
        Target(f"{device} compiled wide", "mean, x plain code", PEERS, 1.3, mean=True),
        Target(f"{device} compiled wide", "any cell, x plain code", PEERS, 0.9),
    ]


def _recompute(*, autocast: bool) -> Callable[[Cell], bool]:
    return lambda cell: cell.mode == "recompute" and cell.facts["autocast"] == autocast


def targets(run: Run) -> list[Target]:
    return [*_cpu(run), *_either("cpu"), *_cuda(), *_either("cuda")]

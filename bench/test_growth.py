"""Time and memory at ten times a size that is beyond the caches already."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

import glu_ext
from glu_ext._measure.baseline import step
from glu_ext._measure.timing import Call

from .race import Race
from .tools import allocated, grid, randn
from .wide import OPTIONS, layer_inputs

ROWS, WIDTH, FACTOR = 2048, 4200, 10


def _training(function: Callable[..., torch.Tensor], *shapes: tuple[int, ...]) -> Call:
    inputs = [randn(shape, "fp32", "cpu") for shape in shapes]
    return step(function, inputs, function(*inputs))


def _option(name: str, rows: int, width: int) -> Call:
    (ours, _), further = OPTIONS[name]
    return _training(ours, (rows, width), (rows, width), *further(rows, width))


def _layer(tokens: int, d_ff: int, trains: bool) -> Call:
    inputs = layer_inputs((tokens, 256, d_ff), "bf16", "cpu")
    return step(glu_ext.gated_mlp, inputs, inputs[0] if trains else None)


def _monitored(tokens: int) -> Call:
    mlp, x = (
        glu_ext.nn.GatedMLP(128, 512).requires_grad_(False),
        randn((tokens, 128), "fp32", "cpu"),
    )

    def call() -> torch.Tensor:
        with glu_ext.monitor(mlp):
            return mlp(x)

    return call


# Each makes a call whose work is in proportion to its argument.
CASES: dict[str, Callable[[int], Call]] = {
    "rows": lambda n: _training(glu_ext.gated, *[(n * ROWS, WIDTH)] * 2),
    "width": lambda n: _training(glu_ext.gated, *[(ROWS, n * WIDTH)] * 2),
    "narrow_packed": lambda n: _training(glu_ext.silu_and_mul, (n * ROWS * WIDTH // 3, 6)),
    "gate_a_column": lambda n: _training(glu_ext.gated, (n * ROWS, 1), (n * ROWS, WIDTH)),
    "biases": lambda n: _option("biases", n * ROWS, WIDTH),
    "row_scale": lambda n: _option("row_scale", ROWS, n * WIDTH),
    "mlp_tokens": lambda n: _layer(n * 8192, 1024, trains=False),
    "mlp_tokens_training": lambda n: _layer(n * 16384, 1024, trains=True),
    "mlp_width": lambda n: _layer(4, n * 65536, trains=False),
    "monitor_tokens": lambda n: _monitored(n * 4096),
}


@grid(case=list(CASES))
def test_cpu_time_growth(race: Race, case: str) -> None:
    builders = {"ours": partial(CASES[case], FACTOR), "pro_rata": partial(CASES[case], 1)}
    race.time("cpu time growth", builders, scale={"pro_rata": FACTOR}, length=8)


@grid(case=list(CASES))
def test_cpu_memory_growth(race: Race, case: str) -> None:
    def peak(size: int) -> int:
        return allocated("cpu", CASES[case](size))[1]

    race.count("cpu memory growth", lambda: {"ours": peak(FACTOR), "pro_rata": FACTOR * peak(1)})

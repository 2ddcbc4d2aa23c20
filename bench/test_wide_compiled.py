"""Our functions inside ``torch.compile``, against the plain formula inside it."""

from __future__ import annotations

from functools import partial

import torch

import glu_ext
from glu_ext import gated
from glu_ext._measure.baseline import eager_mlp

from .race import Race
from .tools import DEVICES, compiled, grid, randn, sizes
from .wide import MODES, OPERANDS, OPTIONS, PACKED, SEPARATE, SHAPE, draw, layer_inputs, run, swiglu

COMPILERS = {"static": compiled, "dynamic": partial(torch.compile, dynamic=True, fullgraph=True)}
SIZES = ["2x500", "8x1000", "30x1000", "100x1000", "300x1000", "3000x1000"]


@grid(device=DEVICES, shapes=list(COMPILERS), shape=SIZES, dtype=["fp32", "bf16"], mode=MODES)
def test_size(race: Race, device: str, shapes: str, shape: str, dtype: str, mode: str) -> None:
    inputs = [randn(sizes(shape), dtype, device) for _ in range(2)]
    run(race, (gated, swiglu), inputs, compiler=COMPILERS[shapes])


@grid(device=DEVICES, function=[*SEPARATE, *PACKED], dtype=["bf16"], mode=MODES)
def test_function(race: Race, device: str, function: str, dtype: str, mode: str) -> None:
    inputs = [randn((256, 2048), dtype, device) for _ in range(1 if function in PACKED else 2)]
    run(race, (SEPARATE | PACKED)[function], inputs, compiler=compiled)


@grid(
    device=DEVICES, option=["biases", "row_scale", "beta_per_channel"], dtype=["bf16"], mode=MODES
)
def test_option(race: Race, device: str, option: str, dtype: str, mode: str) -> None:
    pair, further = OPTIONS[option]
    inputs = [randn(each, dtype, device) for each in (SHAPE, SHAPE, *further(*SHAPE))]
    run(race, pair, inputs, compiler=compiled)


@grid(device=DEVICES, operands=["channels_last", "gate_per_channel"], dtype=["fp32"], mode=MODES)
def test_operands(race: Race, device: str, operands: str, dtype: str, mode: str) -> None:
    run(race, (gated, swiglu), OPERANDS[operands](draw(device, dtype)), compiler=compiled)


@grid(
    device=DEVICES,
    function=["gated_mlp"],
    shape=["1x64x171", "7x300x1000", "200x256x700"],
    dtype=["fp32", "bf16"],
    mode=MODES,
)
def test_layer(race: Race, device: str, function: str, shape: str, dtype: str, mode: str) -> None:
    tokens, _, d_ff = sizes(shape)
    inputs = layer_inputs(sizes(shape), dtype, device)
    run(race, (glu_ext.gated_mlp, eager_mlp("silu")), inputs, tokens * d_ff, compiled)

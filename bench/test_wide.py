"""The gate against eager on what the other groups leave out, to find slow corners."""

from __future__ import annotations

import pytest
import torch

from glu_ext import gated

from .race import Race
from .tools import DEVICES, DTYPES, gated_by, grid, randn, sizes
from .wide import (
    ACTIVATIONS,
    IMAGES,
    MODES,
    ON_CHANNELS,
    OPERANDS,
    OPTIONS,
    PACKED,
    SEPARATE,
    SHAPE,
    channels_last,
    draw,
    run,
    swiglu,
)

SIZES = ["0x8", "1x1", "1x7", "3x33", "1x1000", "17x1000", "33x1000", "70x1000", "4x100000"]
SIZES += ["100000x1", "50000x3", "20000x17", "8x64x1000", "1000x10000"]


@grid(device=DEVICES, shape=SIZES, dtype=["fp32", "bf16", "fp64"], mode=MODES)
def test_size(race: Race, device: str, shape: str, dtype: str, mode: str) -> None:
    run(race, (gated, swiglu), [randn(sizes(shape), dtype, device) for _ in range(2)])


@grid(device=DEVICES, shape=["1000x100000", "10000x100000"], dtype=["bf16"])
def test_huge(race: Race, device: str, shape: str, dtype: str) -> None:
    if shape == "10000x100000" and not race.full:
        pytest.skip("needs 12 GB; use --full")
    run(race, (gated, swiglu), [randn(sizes(shape), dtype, device) for _ in range(2)])


@grid(
    threads=["1thread", "2threads"],
    shape=["8x4096", "32x4096", "1024x4096"],
    dtype=["fp32", "bf16"],
    mode=MODES,
)
def test_cpu_threads(race: Race, threads: str, shape: str, dtype: str, mode: str) -> None:
    torch.set_num_threads(int(threads[0]))
    run(race, (gated, swiglu), [randn(sizes(shape), dtype, "cpu") for _ in range(2)])


@grid(device=DEVICES, activation=list(ACTIVATIONS), dtype=list(DTYPES), mode=MODES)
def test_activation(race: Race, device: str, activation: str, dtype: str, mode: str) -> None:
    pair = gated_by(activation), ACTIVATIONS[activation]
    run(race, pair, [randn(SHAPE, dtype, device) for _ in range(2)])


@grid(device=DEVICES, operands=list(OPERANDS), dtype=["fp32", "bf16"], mode=MODES)
def test_operands(race: Race, device: str, operands: str, dtype: str, mode: str) -> None:
    run(race, (gated, swiglu), OPERANDS[operands](draw(device, dtype)))


SCALES = {"denormal": (1e-39, 1), "tiny": (1e-20, 1e-20), "wide": (60, 1), "huge": (1e30, 1)}


@grid(
    device=DEVICES,
    values=list(SCALES),
    activation=["silu", "gelu", "gelu_tanh"],
    dtype=["fp32", "bf16"],
    mode=MODES,
)
def test_values(
    race: Race, device: str, values: str, activation: str, dtype: str, mode: str
) -> None:
    pair = gated_by(activation), ACTIVATIONS[activation]
    run(race, pair, [randn(SHAPE, dtype, device, scale) for scale in SCALES[values]])


@grid(
    device=DEVICES,
    option=list(OPTIONS),
    shape=["1x1024", "256x1024", "30000x5"],
    dtype=["fp32", "bf16"],
    mode=MODES,
)
def test_option(race: Race, device: str, option: str, shape: str, dtype: str, mode: str) -> None:
    pair, further = OPTIONS[option]
    shapes = [sizes(shape), sizes(shape), *further(*sizes(shape))]
    run(race, pair, [randn(each, dtype, device) for each in shapes])


@grid(
    device=DEVICES,
    function=[*SEPARATE, *PACKED],
    shape=["1x2048", "256x2048"],
    dtype=["fp32", "bf16"],
    mode=MODES,
)
def test_function(
    race: Race, device: str, function: str, shape: str, dtype: str, mode: str
) -> None:
    inputs = [randn(sizes(shape), dtype, device) for _ in range(1 if function in PACKED else 2)]
    run(race, (SEPARATE | PACKED)[function], inputs)


@grid(device=DEVICES, images=["glu_nchw", "glu_nhwc"], dtype=["fp32", "bf16"], mode=MODES)
def test_packed_channels(race: Race, device: str, images: str, dtype: str, mode: str) -> None:
    x = randn(IMAGES, dtype, device)
    run(race, ON_CHANNELS, [channels_last(x) if images == "glu_nhwc" else x])

"""A wide, quick sweep against eager over what the other groups leave out, to find slow corners."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import glu_ext
from glu_ext import Gating, gated
from glu_ext._baseline import Function, eager_gate, eager_mlp, step
from glu_ext.reference.gating import ACTIVATIONS

from .race import Race
from .tools import DEVICES, DTYPES, GPT_OSS, grid, randn, sizes

MODES = ["fwd", "train"]
SHAPE, ROW = (256, 1024), (1, 1024)
IMAGES = (8, 64, 32, 32)
swiglu = eager_gate("silu")

Draw = Callable[..., Tensor]
Pair = tuple[Function, Function]  # ours, eager


def _run(race: Race, pair: Pair, inputs: Sequence[Tensor], elements: int | None = None) -> None:
    ours, eager = pair
    result = ours(*inputs).detach()
    grad = torch.randn_like(result) if race.mode == "train" else None
    race.time(
        f"{inputs[0].device.type} wide",
        {"ours": lambda: step(ours, inputs, grad), "eager": lambda: step(eager, inputs, grad)},
        length=0.1,
        elements=result.numel() if elements is None else elements,
    )


def _with(gating: Gating | str) -> Function:
    return lambda gate, up: gated(gate, up, gating=gating)


def _draw(device: str, dtype: str) -> Draw:
    return lambda *shape: randn(shape, dtype, device)


SIZES = ["0x8", "1x1", "1x7", "3x33", "1x1000", "17x1000", "33x1000", "70x1000", "4x100000"]
SIZES += ["100000x1", "50000x3", "20000x17", "8x64x1000", "1000x10000"]


@grid(device=DEVICES, shape=SIZES, dtype=["fp32", "bf16", "fp64"], mode=MODES)
def test_size(race: Race, device: str, shape: str, dtype: str, mode: str) -> None:
    _run(race, (gated, swiglu), [randn(sizes(shape), dtype, device) for _ in range(2)])


@grid(device=DEVICES, shape=["1000x100000", "10000x100000"], dtype=["bf16"])
def test_huge(race: Race, device: str, shape: str, dtype: str) -> None:
    if shape == "10000x100000" and not race.full:
        pytest.skip("needs 12 GB; use --full")
    _run(race, (gated, swiglu), [randn(sizes(shape), dtype, device) for _ in range(2)])


@grid(
    threads=["1thread", "2threads"],
    shape=["8x4096", "32x4096", "1024x4096"],
    dtype=["fp32", "bf16"],
    mode=MODES,
)
def test_cpu_threads(race: Race, threads: str, shape: str, dtype: str, mode: str) -> None:
    torch.set_num_threads(int(threads[0]))
    _run(race, (gated, swiglu), [randn(sizes(shape), dtype, "cpu") for _ in range(2)])


@grid(device=DEVICES, activation=ACTIVATIONS, dtype=list(DTYPES), mode=MODES)
def test_activation(race: Race, device: str, activation: str, dtype: str, mode: str) -> None:
    pair = _with(activation), eager_gate(activation)
    _run(race, pair, [randn(SHAPE, dtype, device) for _ in range(2)])


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


OPERANDS: dict[str, Callable[[Draw], Sequence[Tensor]]] = {
    "channels_last": lambda r: [_channels_last(r(*IMAGES)) for _ in range(2)],
    "mixed_formats": lambda r: [_channels_last(r(*IMAGES)), r(*IMAGES)],
    "transposed": lambda r: [r(*SHAPE).T, r(*SHAPE).T],
    "one_transposed": lambda r: [r(512, 512).T, r(512, 512)],
    "permuted_3d": lambda r: [r(16, 32, 512).transpose(0, 1) for _ in range(2)],
    "sliced_3d": lambda r: [r(16, 40, 600)[:, :32, :512] for _ in range(2)],
    "every_third": lambda r: [r(256, 3072)[:, ::3] for _ in range(2)],
    "narrow_halves": lambda r: r(50000, 8).chunk(2, -1),
    "unaligned": lambda r: [r(2**18 + 1)[1:] for _ in range(2)],
    "up_a_row": lambda r: [r(*SHAPE), r(*ROW)],
    "up_a_column": lambda r: [r(*SHAPE), r(256, 1)],
    "up_a_scalar": lambda r: [r(*SHAPE), r()],
    "gate_a_row": lambda r: [r(*ROW), r(*SHAPE)],
    "gate_a_column": lambda r: [r(256, 1), r(*SHAPE)],
    "gate_per_channel": lambda r: [r(8, 64, 1, 1), r(*IMAGES)],
    "outer": lambda r: [r(256, 1), r(*ROW)],
    "up_in_fp16": lambda r: [r(*SHAPE), r(*SHAPE).half()],
}


@grid(device=DEVICES, operands=list(OPERANDS), dtype=["fp32", "bf16"], mode=MODES)
def test_operands(race: Race, device: str, operands: str, dtype: str, mode: str) -> None:
    _run(race, (gated, swiglu), OPERANDS[operands](_draw(device, dtype)))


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
    pair = _with(activation), eager_gate(activation)
    _run(race, pair, [randn(SHAPE, dtype, device, scale) for scale in SCALES[values]])


def _swish(gate: Tensor, up: Tensor, beta: Tensor | float) -> Tensor:
    return gate * torch.sigmoid(beta * gate) * up


def _gpt_oss(gate: Tensor, up: Tensor) -> Tensor:
    return _swish(gate.clamp(max=7), up.clamp(-7, 7) + 1, 1.702)


def _softcaps(gate: Tensor, up: Tensor) -> Tensor:
    return 4 * torch.tanh(gate / 4) * torch.sigmoid(gate) * (4 * torch.tanh(up / 4))


_WITH_BETA: Pair = lambda g, u, beta: gated(g, u, beta=beta), _swish
# Each has the shapes of its further inputs, given rows and width.
OPTIONS: dict[str, tuple[Pair, Callable[[int, int], list[tuple[int, ...]]]]] = {
    "biases": (
        (
            lambda g, u, b, c: gated(g, u, gate_bias=b, up_bias=c),
            lambda g, u, b, c: swiglu(g + b, u + c),
        ),
        lambda rows, width: [(width,), (width,)],
    ),
    "row_scale": (
        (lambda g, u, s: gated(g, u, row_scale=s), lambda g, u, s: swiglu(g, u) * s),
        lambda rows, width: [(rows, 1)],
    ),
    "beta_per_channel": (_WITH_BETA, lambda rows, width: [(width,)]),
    "beta_scalar": (_WITH_BETA, lambda rows, width: [()]),
    "beta_number": ((partial(gated, beta=1.5), partial(_swish, beta=1.5)), lambda *_: []),
    "gpt_oss": ((_with(GPT_OSS), _gpt_oss), lambda *_: []),
    "softcaps": ((_with(Gating(gate_softcap=4, up_softcap=4)), _softcaps), lambda *_: []),
    "up_sigmoid": (
        (_with(Gating("relu", up_activation="sigmoid")), lambda g, u: g.relu() * u.sigmoid()),
        lambda *_: [],
    ),
}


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
    _run(race, pair, [randn(each, dtype, device) for each in shapes])


def _halves(activation: str) -> Function:
    eager = eager_gate(activation)
    return lambda x: eager(*x.chunk(2, -1))


_ON_CHANNELS: Pair = partial(glu_ext.glu, layout="gate_last", dim=1), partial(F.glu, dim=1)
PACKED: dict[str, Pair] = {
    "silu_and_mul": (glu_ext.silu_and_mul, _halves("silu")),
    "gelu_and_mul": (glu_ext.gelu_and_mul, _halves("gelu")),
    "gelu_tanh_and_mul": (glu_ext.gelu_tanh_and_mul, _halves("gelu_tanh")),
    "F.glu": (lambda x: glu_ext.glu(x, layout="gate_last"), F.glu),
    "interleaved": (
        lambda x: gated(x, layout="interleaved"),
        lambda x: swiglu(x[:, ::2], x[:, 1::2]),
    ),
}
SEPARATE: dict[str, Pair] = {
    "swiglu": (glu_ext.swiglu, swiglu),
    "geglu": (glu_ext.geglu, eager_gate("gelu")),
    "reglu": (glu_ext.reglu, eager_gate("relu")),
    "glu": (glu_ext.glu, eager_gate("sigmoid")),
    "bilinear": (glu_ext.bilinear, eager_gate("identity")),
}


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
    _run(race, (SEPARATE | PACKED)[function], inputs)


@grid(device=DEVICES, images=["glu_nchw", "glu_nhwc"], dtype=["fp32", "bf16"], mode=MODES)
def test_packed_channels(race: Race, device: str, images: str, dtype: str, mode: str) -> None:
    x = randn(IMAGES, dtype, device)
    _run(race, _ON_CHANNELS, [_channels_last(x) if images == "glu_nhwc" else x])


# Tokens x d_model x d_ff.
LAYERS = ["0x64x128", "1x8x16", "1x64x171", "7x100x333", "40x64x256", "4000x16x32", "100x256x700"]


@grid(device=DEVICES, function=["gated_mlp"], shape=LAYERS, dtype=list(DTYPES), mode=MODES)
def test_layer(race: Race, device: str, function: str, shape: str, dtype: str, mode: str) -> None:
    tokens, d_model, d_ff = sizes(shape)
    shapes = [(tokens, d_model), (d_ff, d_model), (d_ff, d_model), (d_model, d_ff)]
    inputs = [randn(each, dtype, device, each[1] ** -0.5) for each in shapes]
    _run(race, (glu_ext.gated_mlp, eager_mlp("silu")), inputs, tokens * d_ff)


class _EagerGate(torch.nn.Module):
    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return swiglu(gate, up)


class _EagerMLP(torch.nn.Module):
    def __init__(self, twin: Any) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = twin.gate_proj, twin.up_proj, twin.down_proj

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))


@grid(
    device=DEVICES,
    module=["nn.Gate", "nn.GatedMLP"],
    tokens=[1, 128],
    dtype=["fp32", "bf16"],
    mode=MODES,
)
def test_module(race: Race, device: str, module: str, tokens: int, dtype: str, mode: str) -> None:
    from glu_ext import nn

    if module == "nn.Gate":
        inputs = [randn((tokens, 1024), dtype, device) for _ in range(2)]
        pair: Pair = nn.Gate("silu"), _EagerGate()
    else:
        inputs = [randn((tokens, 256), dtype, device)]
        mlp = nn.GatedMLP(256, 1024, device=device, dtype=DTYPES[dtype])
        pair = mlp.requires_grad_(False), _EagerMLP(mlp)
    _run(race, pair, inputs, tokens * 1024)

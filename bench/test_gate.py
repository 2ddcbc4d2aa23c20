"""The gate alone, on the CPU and on CUDA."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pytest
import torch
import torch._functorch.config
from torch import Tensor

import glu_ext
from glu_ext._measure.baseline import Function, eager_gate, step
from glu_ext._measure.timing import Call
from glu_ext.reference.gating import ACTIVATIONS, LAYOUTS

from .peers import flashinfer_gate, liger_gate
from .race import Builders, Race
from .tools import (
    DEVICES,
    GPT_OSS,
    cache_bytes,
    compiled,
    device_copy,
    gated_by,
    grid,
    kept_for_backward,
    needs_cuda,
    randn,
    rotating,
    sizes,
)

MAIN = ["silu", "gelu", "gelu_tanh"]
CPU_DTYPES = ["fp32", "bf16", "fp16"]
CPU_SHAPES = ["1x2048", "1x11008", "16x4096", "128x4096", "512x3072", "2048x11008", "4096x14336"]
CUDA_SHAPE, CUDA_LARGER = "4096x11008", "16384x14336"
VARIANTS = [
    *LAYOUTS,
    "row_strided",
    "odd_width",
    "odd_gate_first",
    "gpt_oss",
    "gpt_oss_interleaved",
]
# Tensors of the result's size that each mode must read or write.
PASSES = {"fwd": 3, "out": 3, "bwd": 5, "train": 8}


def backward_alone(function: Function, inputs: Sequence[Tensor], grad: Tensor) -> Call:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    return partial(torch.autograd.grad, function(*leaves), leaves, grad, retain_graph=True)


class Case:
    """Operands of one shape, and the calls that a mode makes of them."""

    def __init__(self, device: str, shape: Sequence[int], dtype: str, mode: str) -> None:
        self.mode = mode
        self.gate, self.up = randn(shape, dtype, device), randn(shape, dtype, device)
        self.grad = randn(shape, dtype, device) if mode in ("bwd", "train") else None
        self.facts: dict[str, Any] = {
            "elements": self.gate.numel(),
            "bytes": PASSES[mode] * self.gate.nbytes,
        }
        # Large CUDA cases go round several copies, so that L2 serves none of them.
        large = device == "cuda" and self.facts["bytes"] > cache_bytes(device)
        self.copies = math.ceil(8 * cache_bytes(device) / self.facts["bytes"]) if large else 0

    def call(
        self, function: Function, arrange: Callable[..., Sequence[Tensor]] = lambda *both: both
    ) -> Call:
        """``function`` on what ``arrange`` makes of gate and up."""
        make: Callable[..., Call] = backward_alone if self.mode == "bwd" else step
        if not self.copies:
            return make(function, arrange(self.gate, self.up), self.grad)
        calls = []
        for _ in range(self.copies):
            grad = None if self.grad is None else self.grad.clone()
            calls.append(make(function, arrange(self.gate.clone(), self.up.clone()), grad))
        return rotating(calls)

    def contenders(self, activation: str, *, with_compile: bool = True) -> Builders:
        builders = {
            "ours": lambda: self.call(gated_by(activation)),
            "eager": lambda: self.call(eager_gate(activation)),
        }
        if with_compile:
            builders["compile"] = lambda: self.call(compiled(eager_gate(activation)))
        if self.gate.is_cuda and activation in ("silu", "gelu_tanh"):
            # Liger's backward overwrites its inputs, so it gets its own.
            builders["liger"] = lambda: self.call(
                liger_gate(activation), lambda gate, up: (gate.clone(), up.clone())
            )
        if self.gate.is_cuda and activation in MAIN and self.mode == "fwd":
            builders["flashinfer"] = lambda: self.call(
                flashinfer_gate(activation),
                partial(pack, "gate_first"),
            )
        return builders


def pack(layout: str, gate: Tensor, up: Tensor) -> list[Tensor]:
    if layout == "interleaved":
        return [torch.stack([gate, up], -1).flatten(-2)]
    return [torch.cat([gate, up] if layout == "gate_first" else [up, gate], -1)]


@grid(shape=CPU_SHAPES, activation=MAIN, dtype=CPU_DTYPES, mode=["fwd", "train"])
def test_cpu_grid(race: Race, shape: str, activation: str, dtype: str, mode: str) -> None:
    case = Case("cpu", sizes(shape), dtype, mode)
    race.time("cpu gate", case.contenders(activation), **case.facts)


@grid(shape=CPU_SHAPES[-2:], activation=MAIN, dtype=CPU_DTYPES, mode=["out", "fwd"])
def test_cpu_limit(race: Race, shape: str, activation: str, dtype: str, mode: str) -> None:
    case = Case("cpu", sizes(shape), dtype, mode)
    out = torch.zeros_like(case.gate)
    options: dict[str, Any] = {"out": out} if mode == "out" else {}
    # As float32 too, where PyTorch spends nothing on conversion.
    a, b, c = (tensor.view(torch.float32) for tensor in (case.gate, case.up, out))
    builders = {
        "ours": lambda: case.call(partial(glu_ext.gated, gating=activation, **options)),
        "limit:as_stored": lambda: case.call(partial(torch.mul, out=out)),
    }
    if dtype != "fp32":
        builders["limit:as_float32"] = lambda: partial(torch.mul, a, b, out=c)
    race.time("cpu limit", builders, **case.facts)


def _layouts(race: Race, device: str, shape: str, variant: str, dtype: str, mode: str) -> None:
    rows, width = sizes(shape)
    plain = case = Case(device, (rows, width), dtype, mode)
    gated, gating = glu_ext.gated, GPT_OSS if variant.startswith("gpt_oss") else "silu"
    layout = variant.removeprefix("gpt_oss_").removeprefix("odd_")
    if variant.startswith("odd_"):
        case = Case(device, (rows, width - 1), dtype, mode)

    def build() -> Call:
        if layout in LAYOUTS:
            return case.call(
                lambda x: gated(x, gating=gating, layout=layout), partial(pack, layout)
            )
        if variant == "row_strided":
            return case.call(gated_by(gating), lambda *both: torch.cat(both, -1).chunk(2, -1))
        return case.call(gated_by(gating))

    race.time(
        f"{device} layouts",
        {"ours": build, "plain": lambda: plain.call(gated_by("silu"))},
        device_time=device == "cuda",
        scale={"plain": case.gate.numel() / plain.gate.numel()},
        length=0.5,
        **case.facts,
    )


@grid(
    shape=["1x11008", "512x3072", "2048x11008"],
    variant=VARIANTS,
    dtype=CPU_DTYPES,
    mode=["fwd", "train"],
)
def test_cpu_layouts(race: Race, shape: str, variant: str, dtype: str, mode: str) -> None:
    _layouts(race, "cpu", shape, variant, dtype, mode)


@needs_cuda
@pytest.mark.parametrize(
    ("shape", "activation", "dtype", "mode"),
    [
        *itertools.product([CUDA_SHAPE], ACTIVATIONS, ["bf16", "fp16"], ["fwd", "bwd"]),
        *itertools.product([CUDA_LARGER], MAIN, ["bf16"], ["fwd", "bwd"]),
    ],
)
def test_cuda_bandwidth(race: Race, shape: str, activation: str, dtype: str, mode: str) -> None:
    case = Case("cuda", sizes(shape), dtype, mode)
    with_compile = race.full or (shape == CUDA_SHAPE and dtype == "bf16" and activation in MAIN)
    builders = {
        **case.contenders(activation, with_compile=with_compile),
        "copy": lambda: device_copy(case.facts["bytes"]),
    }
    # Donated buffers would forbid a second backward through a compiled graph.
    with torch._functorch.config.patch(donated_buffer=False):
        race.time("cuda gate", builders, device_time=True, **case.facts)


@needs_cuda
@grid(
    shape=["1x11008", "8x11008", "64x11008"],
    activation=["silu", "gelu_tanh"],
    mode=["fwd", "train"],
)
def test_cuda_calls(race: Race, shape: str, activation: str, mode: str) -> None:
    case = Case("cuda", sizes(shape), "bf16", mode)
    with_compile = race.full or (activation == "silu" and mode == "fwd")
    builders = case.contenders(activation, with_compile=with_compile)
    race.time("cuda calls", builders, length=2, elements=case.gate.numel())


@needs_cuda
@grid(shape=[CUDA_SHAPE], variant=VARIANTS, dtype=["bf16", "fp16"], mode=["fwd", "bwd"])
def test_cuda_layouts(race: Race, shape: str, variant: str, dtype: str, mode: str) -> None:
    _layouts(race, "cuda", shape, variant, dtype, mode)


@grid(device=DEVICES, activation=MAIN, dtype=["fp32", "bf16"], mode=["train"])
def test_kept(race: Race, device: str, activation: str, dtype: str, mode: str) -> None:
    inputs = [randn((512, 3072), dtype, device) for _ in range(2)]
    race.count(
        f"{device} gate kept",
        lambda: {
            "ours": kept_for_backward(device, gated_by(activation), inputs),
            "eager": kept_for_backward(device, eager_gate(activation), inputs),
            "inputs": sum(tensor.nbytes for tensor in inputs),
        },
    )

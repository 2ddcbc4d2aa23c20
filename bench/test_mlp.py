"""The whole feed-forward layer, on the CPU and on CUDA. ``layer`` is d_model x d_ff."""

from __future__ import annotations

import copy
import itertools
import math
import random
import statistics
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import pytest
import torch
from torch import Tensor

import glu_ext
from glu_ext._measure.baseline import Function, eager_mlp, step
from glu_ext._measure.model_report import twin_of
from glu_ext._measure.timing import Call, wall_clock

from . import peers
from .limits import peak, read_ways
from .race import Builders, Race
from .tools import (
    DEVICES,
    DTYPES,
    allocated,
    cache_bytes,
    compiled,
    device_copy,
    draw_weights,
    grid,
    kept_for_backward,
    needs_cuda,
    randn,
    rotating,
    sizes,
)

SMALL, MEDIUM, LARGE = "576x1536", "2048x8192", "4096x14336"
NARROW = "768x3072"
CPU_DTYPES = ["fp32", "bf16", "fp16"]
STEPS = [1, 2, 3, 4, 5, 6, 8, 9, 12, 13, 16, 17, 20, 24, 25, 32, 33, 48, 49, 64, 65, 96, 128, 129]
STEPS += [192, 256, 257, 384, 512]
# The rotating layers hold this many times the last-level cache.
CACHES = 8


Arrange = Callable[..., Sequence[Tensor]]


def _as_stored(*weights: Tensor) -> Sequence[Tensor]:
    return weights


@lru_cache(maxsize=1)
def draw_layers(device: str, layer: str, dtype: str) -> list[list[Tensor]]:
    """Layers whose hidden units are the same but in another order: any one gives the result."""
    first = w_gate, w_up, w_down = draw_weights(sizes(layer), dtype, device)
    count = math.ceil(CACHES * cache_bytes(device) / (3 * w_gate.nbytes))
    return [
        first,
        *([w_gate.roll(i, 0), w_up.roll(i, 0), w_down.roll(i, 1)] for i in range(1, count)),
    ]


class Case:
    """Tokens and a stack of layers."""

    def __init__(self, device: str, layer: str, dtype: str, tokens: int) -> None:
        d_model, d_ff = sizes(layer)
        self.layers = draw_layers(device, layer, dtype)
        self.x = randn((tokens, d_model), dtype, device)
        self.weight_bytes = sum(weight.nbytes for weight in self.layers[0])
        self.flops = 6 * tokens * d_model * d_ff
        self.facts: dict[str, Any] = {
            "tokens": tokens,
            "d_model": d_model,
            "elements": tokens * d_ff,
        }
        self._turns = itertools.count()

    def inference(
        self, function: Function, arrange: Arrange = _as_stored, tokens: int | None = None
    ) -> Call:
        """One layer a call, and always the one that has waited longest."""
        calls = [step(function, [self.x[:tokens], *arrange(*weights)]) for weights in self.layers]
        return rotating(calls, self._turns)

    def training(self, function: Function, arrange: Arrange = _as_stored) -> Call:
        grad = self.x.flip(1)
        calls = [step(function, [self.x, *arrange(*weights)], grad) for weights in self.layers]
        return rotating(calls, self._turns)

    def per_layer(self, builders: Builders) -> dict[str, float]:
        """The scale of contenders that go through the whole stack in one call."""
        return dict.fromkeys(builders, 1 / len(self.layers))

    def frozen_peers(self) -> Builders:
        return {
            name: partial(peers.frozen_stack, name, self.x, self.layers)
            for name in ("compile", "zentorch")
        }


def _cpu_inference(race: Race, group: str, case: Case, whole: Builders, **facts: Any) -> None:
    builders = {
        "ours": lambda: case.inference(glu_ext.gated_mlp),
        "eager": lambda: case.inference(eager_mlp("silu")),
        **whole,
    }
    with torch.no_grad():
        race.time(group, builders, scale=case.per_layer(whole), length=2, **case.facts, **facts)


@grid(layer=[SMALL, MEDIUM, LARGE], dtype=CPU_DTYPES, tokens=[1, 2, 4, 8, 16])
def test_cpu_decode(race: Race, layer: str, dtype: str, tokens: int) -> None:
    case = Case("cpu", layer, dtype, tokens)
    whole = dict(read_ways(list(itertools.chain(*case.layers))) if tokens == 1 else {})
    if race.full or (layer == MEDIUM and tokens in (1, 4, 16)):
        whole |= case.frozen_peers()
    _cpu_inference(
        race,
        "cpu decode",
        case,
        whole,
        kernel="few_tokens" if tokens <= 8 else None,
        bytes=case.weight_bytes,
    )


@grid(
    layer=[SMALL, MEDIUM, LARGE],
    dtype=CPU_DTYPES,
    tokens=[17, 24, 32, 33, 64, 100, 128, 129, 512, 2048],
)
def test_cpu_prefill(race: Race, layer: str, dtype: str, tokens: int) -> None:
    if tokens > {SMALL: 2048, MEDIUM: 512, LARGE: 128}[layer] and not race.full:
        pytest.skip("slow; use --full")
    case = Case("cpu", layer, dtype, tokens)
    with_peers = race.full or (layer == MEDIUM and tokens in (32, 128))
    whole = case.frozen_peers() if with_peers else {}
    limit = peak(dtype, case.flops * len(case.layers)) if tokens >= 128 else {}
    _cpu_inference(race, "cpu prefill", case, {**whole, **limit}, flops=case.flops)


@grid(layer=["128x352", SMALL], dtype=["fp32", "bf16"], mode=["fwd", "train"])
def test_cpu_varying(race: Race, layer: str, dtype: str, mode: str) -> None:
    """A token count that no call has had, against the same count again straight after."""
    case = Case("cpu", layer, dtype, 1200)
    counts = random.Random(0).sample(range(25, 1200), 200)

    def timed(tokens: int) -> float:
        x, weights = case.x[:tokens], case.layers[next(turns) % len(case.layers)]
        call = step(glu_ext.gated_mlp, [x, *weights], x if mode == "train" else None)
        return wall_clock("cpu")(call, 1) / tokens

    def times() -> dict[str, float]:
        first, again = zip(*((timed(tokens), timed(tokens)) for tokens in counts), strict=True)
        return {"ours": statistics.median(first), "repeated": statistics.median(again)}

    turns = itertools.count()
    race.count("cpu varying", times, unit="s")


# Attention's projections and the head, in SmolLM2-360M and in Llama-3.2-1B.
LINEARS = ["960x320", "960x960", "960x49152", "2048x512", "2048x2048", "2048x128256"]


@grid(layer=LINEARS, dtype=["fp32", "bf16"], tokens=[1, 32, 512])
def test_cpu_linear(race: Race, layer: str, dtype: str, tokens: int) -> None:
    """A stack of `nn.Linear`s with ``linears=True``. ``layer`` is inputs x outputs."""
    inputs, outputs = sizes(layer)
    if tokens * outputs > 1 << 22 and not race.full:
        pytest.skip("slow; use --full")
    first = torch.nn.Linear(inputs, outputs, bias=False, dtype=DTYPES[dtype])
    count = math.ceil(CACHES * cache_bytes("cpu") / first.weight.nbytes)
    stock = torch.nn.ModuleList(copy.deepcopy(first) for _ in range(count))
    patched, x = twin_of(stock), randn((tokens, inputs), dtype, "cpu")
    glu_ext.patch(patched, linears=True)

    def through(modules: torch.nn.ModuleList) -> Call:
        def call() -> Tensor:
            for module in modules:
                y = module(x)
            return y

        return call

    builders = {"ours": lambda: through(patched), "eager": lambda: through(stock)}
    reads = read_ways([module.weight.data for module in stock]) if tokens == 1 else {}
    whole = {**builders, **reads}
    with torch.no_grad():
        race.time(
            "cpu linear",
            whole,
            scale=dict.fromkeys(whole, 1 / count),
            kernel="few_tokens" if tokens == 1 else None,
            tokens=tokens,
            d_model=inputs,
            bytes=first.weight.nbytes,
        )


@grid(layer=["1024x2816"], dtype=CPU_DTYPES, tokens=STEPS[1:])
def test_cpu_steps(race: Race, layer: str, dtype: str, tokens: int) -> None:
    """Each size beside the one before, to find steps where routes or tiles change."""
    case, fewer = Case("cpu", layer, dtype, tokens), STEPS[STEPS.index(tokens) - 1]
    builders = {
        "ours": lambda: case.inference(glu_ext.gated_mlp),
        "eager": lambda: case.inference(eager_mlp("silu")),
        "fewer": lambda: case.inference(glu_ext.gated_mlp, tokens=fewer),
    }
    with torch.no_grad():
        cell = race.time("cpu steps", builders, length=0.5, flops=case.flops, **case.facts)
    cell.values["pro_rata"] = cell.values["fewer"] * tokens / fewer


@grid(layer=[SMALL, MEDIUM, LARGE], dtype=CPU_DTYPES, tokens=[1, 16, 128, 2048], mode=["train"])
def test_cpu_training(race: Race, layer: str, dtype: str, tokens: int, mode: str) -> None:
    if not race.full and (layer == LARGE or (layer == MEDIUM and tokens not in (16, 2048))):
        pytest.skip("slow; use --full")
    case = Case("cpu", layer, dtype, tokens)
    builders = {"ours": lambda: case.training(glu_ext.gated_mlp)}
    # Without a library GEMM, eager's float16 backward takes minutes on the larger cases.
    if dtype != "fp16" or case.flops < (2e10 if race.full else 2e9):
        builders["eager"] = lambda: case.training(eager_mlp("silu"))
    if tokens >= 128:
        builders |= peak(dtype, 3 * case.flops)
    race.time("cpu training", builders, flops=3 * case.flops, **case.facts)


@grid(
    device=DEVICES,
    activation=["silu", "gelu"],
    dtype=["fp32", "bf16", "autocast"],
    mode=["train", "recompute"],
)
def test_kept(race: Race, device: str, activation: str, dtype: str, mode: str) -> None:
    """The growth from 256 tokens to 512, which leaves out weights and their autocast copies."""
    autocast = dtype == "autocast"
    stored = "fp32" if autocast else dtype
    weights = [weight.requires_grad_() for weight in draw_weights((256, 1024), stored, device)]

    def kept(function: Function) -> int:
        def layer(x: Tensor) -> Tensor:
            with torch.autocast(device, torch.bfloat16, enabled=autocast):
                return function(x, *weights)

        # The first is a warm-up, in which libraries make their workspaces.
        inputs = [randn((tokens, 256), stored, device) for tokens in (256, 256, 512)]
        _, less, more = (kept_for_backward(device, layer, [x]) for x in inputs)
        return more - less

    ours = partial(glu_ext.gated_mlp, gating=activation, recompute=mode == "recompute")
    race.count(
        f"{device} mlp kept",
        lambda: {"ours": kept(ours), "eager": kept(eager_mlp(activation))},
        autocast=autocast,
    )


@grid(device=DEVICES, layer=[SMALL, NARROW, MEDIUM], dtype=CPU_DTYPES)
def test_peak(race: Race, device: str, layer: str, dtype: str) -> None:
    if layer == MEDIUM and device == "cpu" and not race.full:
        pytest.skip("slow; use --full")
    weights, x = (
        draw_weights(sizes(layer), dtype, device),
        randn((8192, sizes(layer)[0]), dtype, device),
    )

    def most(function: Function) -> int:
        function(x[:64], *weights)  # libraries make their workspaces
        return allocated(device, partial(function, x, *weights))[1]

    with torch.no_grad():
        race.count(
            f"{device} mlp peak",
            lambda: {"ours": most(glu_ext.gated_mlp), "eager": most(eager_mlp("silu"))},
        )


@needs_cuda
@pytest.mark.parametrize(
    ("layer", "tokens", "mode"),
    [
        *itertools.product([NARROW], [1024, 8192, 32768], ["fwd", "train"]),
        *itertools.product([LARGE], [64, 256, 1024, 4096, 16384], ["fwd", "train"]),
    ],
)
def test_cuda_layer(race: Race, layer: str, tokens: int, mode: str) -> None:
    case = Case("cuda", layer, "bf16", tokens)
    call = case.training if mode == "train" else case.inference
    builders = {
        "ours": lambda: call(glu_ext.gated_mlp),
        "eager": lambda: call(eager_mlp("silu")),
        "liger": lambda: call(peers.liger_mlp()),
    }
    if race.full or (layer, tokens) == (LARGE, 4096):  # both of these tune for a long time
        tuned = partial(compiled, eager_mlp("silu"), mode="max-autotune-no-cudagraphs")
        builders["compile"] = lambda: call(tuned())
        builders["quack"] = lambda: call(peers.quack_mlp(), arrange=peers.quack_weights)
    flops = case.flops * (3 if mode == "train" else 1)
    with torch.set_grad_enabled(mode == "train"):
        length = 5 if tokens >= 4096 else 2
        race.time("cuda mlp", builders, device_time=True, length=length, flops=flops, **case.facts)


def _graph_of_stack(case: Case, function: Function) -> Call:
    def stack() -> list[Tensor]:
        return [function(case.x, *weights) for weights in case.layers]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        stack()
    stream.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        results = stack()

    def replay() -> list[Tensor]:
        graph.replay()
        return results

    return replay


@needs_cuda
@grid(layer=[MEDIUM, LARGE], tokens=[1, 2, 4, 8, 16, 32])
def test_cuda_graph_decode(race: Race, layer: str, tokens: int) -> None:
    case = Case("cuda", layer, "bf16", tokens)
    builders = {
        "ours": lambda: _graph_of_stack(case, glu_ext.gated_mlp),
        "eager": lambda: _graph_of_stack(case, eager_mlp("silu")),
        "liger": lambda: _graph_of_stack(case, peers.liger_mlp()),
        "copy": lambda: device_copy(case.weight_bytes * len(case.layers)),
    }
    scale = case.per_layer(builders)
    with torch.no_grad():
        race.time(
            "cuda decode",
            builders,
            device_time=True,
            scale=scale,
            kernel="few_tokens" if tokens <= 16 else None,
            bytes=case.weight_bytes,
            **case.facts,
        )

"""Runs a module's own statements and their replacement on the same values, and compares them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..analysis.grid import TOLERANCE, Grid, float64_tensor
from .runtime import FusedGate, FusedMLP


class _StandIn:
    """Has the module's attributes, but for some. A copy of the module would run its ``__del__``."""

    def __init__(self, module: nn.Module, others: dict[str, nn.Module]) -> None:
        vars(self).update(others, _glu_ext_module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._glu_ext_module, name)


def gate_agrees(module: nn.Module, fused: FusedGate, marks: Iterable[float]) -> bool:
    """Run the module's own statements and their replacement on the same gates and ups."""

    def through(function: Callable[..., Tensor], gate: Tensor, up: Tensor) -> Tensor:
        if fused.layout is None:
            return function(module, gate, up)
        pair = (up, gate) if fused.layout == "gate_last" else (gate, up)
        packed = torch.stack(pair, -1 if fused.layout == "interleaved" else 0)
        shape = (1,) * fused.dim + (-1,) + (1,) * (-fused.dim - 1)
        return function(module, packed.view(shape), None).reshape(gate.shape)

    grid = Grid(marks)
    return grid.agree(
        grid.results(lambda gate, up: through(fused.written, gate, up)),
        grid.results(lambda gate, up: through(fused.fuse, gate, up)),
    )


def _irregular(seed: int, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")


def _linear(seed: int, inputs: int, outputs: int) -> nn.Linear:
    linear = nn.Linear(inputs, outputs, device="meta")
    linear.weight = nn.Parameter(_irregular(seed, outputs, inputs))
    linear.bias = nn.Parameter(_irregular(seed, outputs))
    return linear


def mlp_agrees(module: nn.Module, fused: FusedMLP, written: Callable[..., Tensor]) -> bool:
    """The same for a whole MLP, on a stand-in for the module that has small projections."""
    parts: dict[str, nn.Module] = dict.fromkeys(fused.between, nn.Identity())
    parts[fused.gate] = _linear(1, 3, 5 if fused.up else 10)
    parts[fused.down] = _linear(2, 5, 4)
    if fused.up:
        parts[fused.up] = _linear(3, 3, 5)
    twin = _StandIn(module, parts)
    x = _irregular(4, 4, 3) * float64_tensor([0.1, 1.0, 3.0, 30.0]).unsqueeze(1)
    with torch.no_grad():
        got = fused.fuse(twin, x)
        if got is None:
            raise RuntimeError("nn.Linear has a global hook, or its forward has been replaced")
        expected = written(twin, x)
    return bool(((got - expected).abs() <= 100 * TOLERANCE * expected.abs().max()).all())

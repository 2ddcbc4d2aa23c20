"""Numerical comparison of two ways to compute a gate or an MLP, in float64 on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..._runtime.torch_private import with_children, without_dispatch_modes
from .runtime import FusedGate, FusedMLP

# Far below the 5e-4 between the two GELUs, and above what a 9-digit sqrt(2/pi) causes.
_TOLERANCE = 1e-9
# Not round, since a gradient exactly at a limit is a matter of convention.
_SIZES = (1.1e-6, 1.3e-3, 0.113, 0.517, 0.971, 1.63, 2.71, 4.3, 6.7, 13.1, 117.0, 1.3e4, 1.1e12)


@contextmanager
def probing() -> Iterator[None]:
    with without_dispatch_modes(), torch.inference_mode(False), torch.enable_grad():
        yield


class Grid:
    """Every pair of a gate and an up value: tiny, huge, and either side of each of ``marks``."""

    def __init__(self, marks: Iterable[float]) -> None:
        near = (abs(mark) * factor for mark in marks for factor in (0.999, 1.001, 3.01))
        sizes = sorted({*_SIZES, *(size for size in near if 0 < size < 1e40)})
        self.points = _tensor([0.0, *sizes, *(-size for size in sizes)])
        self.gate, self.up = torch.meshgrid(self.points, self.points, indexing="ij")

    def results(self, function: Callable[[Tensor, Tensor], Tensor]) -> Sequence[Tensor]:
        """The output, and the gradients of gate and up."""
        inputs = [branch.contiguous().requires_grad_() for branch in (self.gate, self.up)]
        out = function(*(branch.clone() for branch in inputs))  # it may work in place
        return out.detach(), *torch.autograd.grad(out.sum(), inputs)

    def agree(self, first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
        moderate = self.points.abs() < 1
        for a, b in zip(first, second, strict=True):
            # In the tails, eager's 1 + erf(x) is only as exact as the values near the middle.
            size = b.abs()
            scale = size + size[moderate].amax(0) + size[:, moderate].amax(1, keepdim=True)
            if not (((a - b).abs() <= _TOLERANCE * scale) & scale.isfinite()).all():
                return False
        return torch.equal(first[0][0] == 0, second[0][0] == 0)  # shows even a tiny epsilon


def _tensor(values: Sequence[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")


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
    """The same for a whole MLP, on a twin of the module that has small projections."""
    parts: dict[str, nn.Module] = dict.fromkeys(fused.between, nn.Identity())
    parts[fused.gate] = _linear(1, 3, 5 if fused.up else 10)
    parts[fused.down] = _linear(2, 5, 4)
    if fused.up:
        parts[fused.up] = _linear(3, 3, 5)
    twin = with_children(module, parts)
    x = _irregular(4, 4, 3) * _tensor([0.1, 1.0, 3.0, 30.0]).unsqueeze(1)
    with torch.no_grad():
        got = fused.run(twin, x)
        if got is None:
            raise RuntimeError("nn.Linear has a global hook, or its forward has been replaced")
        expected = written(twin, x)
    return bool(((got - expected).abs() <= 100 * _TOLERANCE * expected.abs().max()).all())

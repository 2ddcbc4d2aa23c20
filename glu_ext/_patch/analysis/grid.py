"""The points at which two gates are compared, in float64 on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ..._runtime.torch_private import without_dispatch_modes

# Far below the 5e-4 between the two GELUs, and above what a 9-digit sqrt(2/pi) causes.
TOLERANCE = 1e-9
# Not round, since a gradient exactly at a limit is a matter of convention.
_SIZES = (1.1e-6, 1.3e-3, 0.113, 0.517, 0.971, 1.63, 2.71, 4.3, 6.7, 13.1, 117.0, 1.3e4, 1.1e12)


@contextmanager
def probing() -> Iterator[None]:
    # The hooks keep what a probe saves from any checkpoint that the caller is in.
    own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with without_dispatch_modes(), torch.inference_mode(False), torch.enable_grad(), own_hooks:
        yield


class Grid:
    """Every pair of a gate and an up value: tiny, huge, and either side of each of ``marks``."""

    def __init__(self, marks: Iterable[float]) -> None:
        near = (abs(mark) * factor for mark in marks for factor in (0.999, 1.001, 3.01))
        sizes = sorted({*_SIZES, *(size for size in near if 0 < size < 1e40)})
        self.points = float64_tensor([0.0, *sizes, *(-size for size in sizes)])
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
            if not (((a - b).abs() <= TOLERANCE * scale) & scale.isfinite()).all():
                return False
        return torch.equal(first[0][0] == 0, second[0][0] == 0)  # shows even a tiny epsilon


def float64_tensor(values: Sequence[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")

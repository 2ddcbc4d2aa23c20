"""The NumPy reference behind tensors and autograd, for debugging."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .. import reference
from ..gating import Gating
from .operands import Operands, empty_result


def _arrays(tensors: tuple[Tensor | None, ...]) -> dict[str, Any]:
    return {
        name: tensor.cpu().double().numpy(force=True)
        for name, tensor in zip(Operands._fields, tensors, strict=True)
        if tensor is not None
    }


def _tensor(array: Any) -> Tensor:
    return torch.tensor(array, device="cpu")


class _Reference(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: dict[str, Any], *tensors: Any) -> Tensor:
        ctx.options = options
        ctx.save_for_backward(*tensors)
        result = empty_result(Operands(*tensors), options["layout"], options["dim"])
        return result.copy_(_tensor(reference.gated(**_arrays(tensors), **options)))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        incoming = grad.cpu().double().numpy(force=True)
        found = iter(reference.gated_backward(incoming, **_arrays(tensors), **ctx.options))
        return None, *(None if t is None else _tensor(next(found)).to(t) for t in tensors)


def gated(operands: Operands, gating: Gating, layout: str | None, dim: int) -> Tensor:
    options = {"gating": gating, "layout": layout, "dim": dim}
    return _Reference.apply(options, *operands)

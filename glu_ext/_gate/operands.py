"""The tensors of one `gated` call, and how they line up."""

from typing import NamedTuple

import torch
from torch import Tensor


class Operands(NamedTuple):
    """In the order that the operators, the kernels and the gradients share."""

    gate: Tensor
    up: Tensor | None = None
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    beta: Tensor | None = None
    row_scale: Tensor | None = None


def branches(operands: Operands, layout: str | None, dim: int) -> tuple[Tensor, Tensor]:
    """``gate`` and ``up``, as views where they come packed."""
    gate = operands.gate
    if operands.up is not None:
        return gate, operands.up
    dim %= gate.ndim
    width = gate.shape[dim] // 2
    if layout == "interleaved":
        before = (slice(None),) * dim
        return gate[(*before, slice(0, None, 2))], gate[(*before, slice(1, None, 2))]
    first, last = gate.narrow(dim, 0, width), gate.narrow(dim, width, width)
    return (first, last) if layout == "gate_first" else (last, first)


def along(values: Tensor, dim: int, ndim: int) -> Tensor:
    """One value per channel, shaped to broadcast along ``dim`` of an ``ndim``-d tensor."""
    return values.reshape(values.shape + (1,) * (ndim - 1 - dim % ndim)) if values.ndim else values


def result_dtype(gate: Tensor, up: Tensor) -> torch.dtype:
    """``torch.result_type``, which Dynamo cannot trace."""
    if (gate.ndim == 0) != (up.ndim == 0):
        return gate.dtype if gate.ndim else up.dtype
    return torch.promote_types(gate.dtype, up.dtype)


def empty_result(operands: Operands, layout: str | None, dim: int) -> Tensor:
    """An empty result, in the memory format of the first branch that is not broadcast."""
    pair = branches(operands, layout, dim)
    dtype = result_dtype(*pair)
    gate, up = torch.broadcast_tensors(*pair)
    for branch in (gate, up):
        if not _is_expanded(branch):
            return torch.empty_like(branch, dtype=dtype)
    return gate.new_empty(gate.shape, dtype=dtype)


def _is_expanded(tensor: Tensor) -> bool:
    return any(s == 0 and n > 1 for s, n in zip(tensor.stride(), tensor.shape, strict=True))

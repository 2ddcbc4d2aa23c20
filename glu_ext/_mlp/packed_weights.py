"""Gate and up weights as the halves of one matrix, whose gradient is then written once.

Autograd would join the halves' gradients by copying both. Here the backward pass writes them side
by side, and they are handed on as they lie.
"""

from typing import Any

import torch
from torch import Tensor

from .._runtime.extension import kernels
from .._runtime.torch_private import are_addressable, are_plain_gradients, bare_apply


def halves(weight: Tensor) -> tuple[Tensor, ...]:
    """``weight.chunk(2)``."""
    if weight.requires_grad and torch.is_grad_enabled() and are_addressable([weight]):
        return _split(weight)
    return weight.chunk(2)


def room_for_gradients(w_gate: Tensor, w_up: Tensor) -> tuple[Any, Any]:
    """Two matrices that lie as the weights do, if those are halves. Otherwise two Nones."""
    if not (w_gate.is_leaf or w_up.is_leaf):  # a parameter's gradient gets memory of its own
        gate_first = _are_adjacent(w_gate, w_up)
        if gate_first or _are_adjacent(w_up, w_gate):
            first, last = kernels.new_matrix(w_gate, 2 * len(w_gate), w_gate.shape[1]).chunk(2)
            return (first, last) if gate_first else (last, first)
    return None, None


def _are_adjacent(first: Tensor, last: Tensor) -> bool:
    return (
        last.storage_offset() == first.storage_offset() + first.numel() > 0
        and last.data_ptr() == first.data_ptr() + first.nbytes
        and first.is_contiguous()
        and last.is_contiguous()
    )


class _Halves(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> tuple[Tensor, ...]:
        return weight.chunk(2)

    @staticmethod
    def backward(ctx: Any, first: Tensor, last: Tensor) -> Tensor:
        if are_plain_gradients([first, last]) and _are_adjacent(first, last):
            return first.as_strided((2 * len(first), first.shape[1]), (first.shape[1], 1))
        return torch.cat([first, last])


_split = bare_apply(_Halves)

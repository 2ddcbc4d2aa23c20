"""The tensors of one call of the MLP."""

import math
from typing import NamedTuple

from torch import Tensor


class Layer(NamedTuple):
    """In the order that the extension, the operators and the gradients share.

    With a ``layout``, ``w_gate`` and ``b_gate`` hold both projections, as one packed `nn.Linear`
    does, and there is no ``w_up`` or ``b_up``.
    """

    x: Tensor
    w_gate: Tensor
    w_up: Tensor | None
    w_down: Tensor
    b_gate: Tensor | None = None
    b_up: Tensor | None = None
    b_down: Tensor | None = None
    layout: str | None = None


def tensors_of(layer: Layer) -> tuple[Tensor | None, ...]:
    return layer.x, layer.w_gate, layer.w_up, layer.w_down, layer.b_gate, layer.b_up, layer.b_down


def gate_learns(layer: Layer) -> bool:
    """Otherwise gate and up are more than the backward pass needs, and more than PyTorch keeps."""
    bias = layer.b_gate
    return (
        layer.x.requires_grad
        or layer.w_gate.requires_grad
        or (bias is not None and bias.requires_grad)
    )


def as_rows(tensor: Tensor) -> Tensor:
    """A matrix with a row for each token."""
    if tensor.ndim == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])

"""The layer and its steps as PyTorch's products around `gated`, which every mode sees, every
transform takes and autograd differentiates. `native` says what each step does.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .._gate.native import gradients
from ..functional import gated
from ..gating import Gating
from .layer import Layer


def whole_layer(layer: Layer, gating: Gating) -> Tensor:
    _, _, result = hidden(layer.x, layer, gating)
    return linear(result, layer.w_down, layer.b_down)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias)


def branches(x: Tensor, layer: Layer) -> tuple[Tensor, Any]:
    gate = linear(x, layer.w_gate, layer.b_gate)
    return gate, None if layer.w_up is None else linear(x, layer.w_up, layer.b_up)


def gate_of(gate: Tensor, up: Any, layout: str | None, gating: Gating) -> Tensor:
    return gated(gate, up, gating=gating, layout=layout)


def hidden(x: Tensor, layer: Layer, gating: Gating) -> tuple[Tensor, Any, Tensor]:
    gate, up = branches(x, layer)
    return gate, up, gate_of(gate, up, layer.layout, gating)


def hidden_backward(
    grad_output: Tensor,
    w_down: Tensor,
    gate: Tensor,
    up: Any,
    layout: str | None,
    gating: Gating,
    rebuild: bool,
) -> tuple[Any, Any, Any]:
    d_hidden = input_gradient(grad_output, w_down).to(gate.dtype)  # autocast may be on by now
    d_gate, d_up = gradients(d_hidden, (True, layout is None), (gate, up), gating, layout, 1)
    return d_gate, d_up, gate_of(gate, up, layout, gating) if rebuild else None


def input_gradient(grad_output: Tensor, weight: Tensor, so_far: Tensor | None = None) -> Tensor:
    gradient = grad_output.mm(weight)
    return gradient if so_far is None else so_far + gradient


def weight_gradient(grad_output: Tensor, x: Tensor) -> Tensor:
    return grad_output.t().mm(x)

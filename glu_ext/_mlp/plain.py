"""The layer's passes as PyTorch's products around `gated`, which every mode sees, every transform
takes and autograd differentiates. `backward` says what the backward passes take and give.
"""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .._gate.native import gradients
from ..functional import gated
from ..gating import Gating
from .layer import Layer, as_rows


def whole_layer(layer: Layer, gating: Gating | str) -> Tensor:
    gate, up = branches(layer.x, layer)
    return F.linear(gated(gate, up, gating=gating, layout=layer.layout), layer.w_down, layer.b_down)


def branches(x: Tensor, layer: Layer) -> tuple[Tensor, Any]:
    """``gate`` and ``up``, or for a packed layer both in one and None."""
    gate = F.linear(x, layer.w_gate, layer.b_gate)
    return gate, None if layer.w_up is None else F.linear(x, layer.w_up, layer.b_up)


def gate_of(gate: Tensor, up: Any, layout: str | None, gating: Gating) -> Tensor:
    return gated(gate, up, gating=gating, layout=layout)


def hidden(x: Tensor, layer: Layer, gating: Gating) -> tuple[Tensor, Any, Tensor]:
    gate, up = branches(x, layer)
    return gate, up, gate_of(gate, up, layer.layout, gating)


def _input_gradient(grad_output: Tensor, weight: Tensor) -> Tensor:
    return as_rows(grad_output).mm(weight).view(*grad_output.shape[:-1], weight.shape[1])


def _weight_gradient(grad_output: Tensor, x: Tensor) -> Tensor:
    return as_rows(grad_output).t().mm(as_rows(x))


def _bias_gradient(grad_output: Tensor) -> Tensor:
    return as_rows(grad_output).sum(0)


def down_backward(
    grad_output: Tensor,
    gate: Tensor,
    up: Any,
    w_down: Tensor,
    layout: str | None,
    gating: Gating,
    needs: Sequence[bool],
) -> tuple[Any, Any, Any, Any]:
    need_branches, need_weight, need_bias = needs
    d_gate = d_up = d_weight = None
    if need_branches:
        d_hidden = _input_gradient(grad_output, w_down).to(gate.dtype)  # autocast may be on by now
        d_gate, d_up = gradients(d_hidden, (True, layout is None), (gate, up), gating, layout, -1)
    if need_weight:
        d_weight = _weight_gradient(grad_output, gate_of(gate, up, layout, gating))
    return d_gate, d_up, d_weight, _bias_gradient(grad_output) if need_bias else None


def branches_backward(
    d_gate: Any, d_up: Any, x: Any, w_gate: Any, w_up: Any, needs: Sequence[bool]
) -> tuple[Any, ...]:
    need_x, need_w_gate, need_w_up, _, need_b_gate, need_b_up, _ = needs
    d_x = d_w_gate = d_w_up = d_b_gate = d_b_up = None
    if d_gate is not None:
        d_x = _input_gradient(d_gate, w_gate) if need_x else None
        d_w_gate = _weight_gradient(d_gate, x) if need_w_gate else None
        d_b_gate = _bias_gradient(d_gate) if need_b_gate else None
    if d_up is not None:
        if need_x:
            through_up = _input_gradient(d_up, w_up)
            d_x = through_up if d_x is None else d_x + through_up
        d_w_up = _weight_gradient(d_up, x) if need_w_up else None
        d_b_up = _bias_gradient(d_up) if need_b_up else None
    return d_x, d_w_gate, d_w_up, None, d_b_gate, d_b_up, None


def layer_backward(
    grad_output: Tensor, layer: Layer, gating: Gating, needs: Sequence[bool]
) -> tuple[Any, ...]:
    need_x, need_w_gate, need_w_up, need_w_down, need_b_gate, need_b_up, need_b_down = needs
    need_branches = need_x or need_w_gate or need_w_up or need_b_gate or need_b_up
    d_gate, d_up, d_w_down, d_b_down = down_backward(
        grad_output,
        *branches(layer.x, layer),
        layer.w_down,
        layer.layout,
        gating,
        (need_branches, need_w_down, need_b_down),
    )
    d_x, d_w_gate, d_w_up, _, d_b_gate, d_b_up, _ = branches_backward(
        d_gate, d_up, layer.x, layer.w_gate, layer.w_up, needs
    )
    return d_x, d_w_gate, d_w_up, d_w_down, d_b_gate, d_b_up, d_b_down

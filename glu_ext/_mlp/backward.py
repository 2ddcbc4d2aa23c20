"""The backward pass of each node: one native call, or `plain` where that can't serve.

Unless it says otherwise, each takes ``needs``, and gives gradients, for a Layer's seven tensors.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, is_grad_enabled

from .._runtime.extension import kernels
from .._runtime.interception import has_product_override
from .._runtime.torch_private import is_plain_eager
from ..gating import Gating
from . import plain
from .layer import Layer


def _is_direct() -> bool:
    """Not so a pass that is differentiated, watched or overridden."""
    return not is_grad_enabled() and is_plain_eager() and not has_product_override()


def of_down(
    grad_output: Tensor,
    gate: Tensor,
    up: Tensor | None,
    w_down: Tensor,
    layout: str | None,
    gating: Gating,
    needs: Sequence[bool],
) -> Sequence[Any]:
    """The gradients of gate, up, w_down and b_down. In ``needs``, gate and up count as one."""
    arguments = grad_output, gate, up, w_down, layout, gating
    found = _is_direct() and kernels.down_backward(*arguments, *needs)
    return found or plain.down_backward(*arguments, needs)


def of_branches(
    d_gate: Any, d_up: Any, x: Any, w_gate: Any, w_up: Any, needs: tuple[bool, ...]
) -> Sequence[Any]:
    """A tensor that no gradient in ``needs`` depends on may be None."""
    arguments = d_gate, d_up, x, w_gate, w_up, needs
    found = _is_direct() and kernels.branches_backward(*arguments)
    return found or plain.branches_backward(*arguments)


def of_linear(
    grad_output: Tensor, x: Any, weight: Any, needs: Sequence[bool]
) -> tuple[Any, Any, Any]:
    """The gradients of x, the weight and the bias: those of a gate's projection by itself."""
    need_x, need_weight, need_bias = needs
    of_gate = need_x, need_weight, False, False, need_bias, False, False
    d_x, d_weight, _, _, d_bias, _, _ = of_branches(grad_output, None, x, weight, None, of_gate)
    return d_x, d_weight, d_bias


def of_layer(
    grad_output: Tensor, layer: Layer, gating: Gating, needs: tuple[bool, ...]
) -> Sequence[Any]:
    """It computes gate and up again."""
    arguments = grad_output, layer, gating, needs
    found = _is_direct() and kernels.layer_backward(*arguments)
    return found or plain.layer_backward(*arguments)

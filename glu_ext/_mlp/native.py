"""The layer's steps on our kernels and the fastest library, each by the route that the extension
chooses for it. They take matrices, are not differentiable, and are not touched by autocast.

`plain` has the same steps in PyTorch's operators.
"""

from typing import Any

import torch
from torch import Tensor

from .._runtime.autocast import may_autocast
from .._runtime.extension import kernels, result_or_error
from ..gating import Gating
from . import onednn
from .layer import Layer

# Elements of a result from which huge pages come into it.
_HUGE = 1 << 22


def _product(
    route: str, a: Tensor, b: Tensor, addend: Tensor | None, sums_tokens: bool = False
) -> Tensor:
    """``a @ b + addend``. A matrix as ``addend`` is given up to become the result."""
    if route == "onednn" and torch.backends.mkldnn.enabled:
        return onednn.product(a, b, addend, sums_tokens=sums_tokens)
    if addend is not None and addend.ndim == 2:
        return torch.addmm(addend, a, b, out=addend)
    m, n = a.shape[0], b.shape[1]
    if may_autocast() or (m * n >= _HUGE and a.is_cpu):  # autocast leaves `out=` alone
        out = kernels.new_matrix(a, m, n)
        return torch.mm(a, b, out=out) if addend is None else torch.addmm(addend, a, b, out=out)
    return torch.mm(a, b) if addend is None else torch.addmm(addend, a, b)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    found = kernels.linears(x, weight, bias, None, None)
    return _product(found, x, weight.t(), bias) if type(found) is str else found[0]


def branches(x: Tensor, layer: Layer) -> tuple[Tensor, Any]:
    """``gate`` and ``up``, or for a packed layer both in one and None."""
    found = kernels.linears(x, layer.w_gate, layer.b_gate, layer.w_up, layer.b_up)
    if type(found) is not str:
        return found
    gate = _product(found, x, layer.w_gate.t(), layer.b_gate)
    return gate, None if layer.w_up is None else _product(found, x, layer.w_up.t(), layer.b_up)


def gate_of(gate: Tensor, up: Any, layout: str | None, gating: Gating, out: Any = None) -> Tensor:
    return result_or_error(
        kernels.gated(gate, up, None, None, None, None, gating, layout, 1, out, False)
    )


def hidden(x: Tensor, layer: Layer, gating: Gating, keep: bool = True) -> tuple[Any, Any, Tensor]:
    """The `branches` if they are to be kept, and the hidden matrix."""
    _, w_gate, w_up, _, b_gate, b_up, _, layout = layer
    found = kernels.hidden(x, w_gate, w_up, b_gate, b_up, layout, gating, keep)
    if type(found) is not str:
        return found
    gate, up = branches(x, layer)
    if keep:
        return gate, up, gate_of(gate, up, layout, gating)
    return None, None, gate_of(gate, up, layout, gating, out=None if layout else gate)


def hidden_backward(
    grad_output: Tensor,
    w_down: Tensor,
    gate: Tensor,
    up: Any,
    layout: str | None,
    gating: Gating,
    rebuild: bool,
) -> tuple[Tensor, Any, Any]:
    """The gradients of the `branches`, and the hidden matrix if it is to be rebuilt."""
    if grad_output.is_cuda:
        found = kernels.hidden_backward(grad_output, w_down, gate, up, gating, rebuild)
        if type(found) is not str:
            return found
    d_hidden = input_gradient(grad_output, w_down)
    rebuilt = d_hidden if rebuild else None  # it takes the place of its own gradient
    found = kernels.gated_backward(
        d_hidden, (True, layout is None), (gate, up), gating, layout, 1, rebuilt
    )
    d_gate, d_up = result_or_error(found)
    return d_gate, d_up, rebuilt


def input_gradient(grad_output: Tensor, weight: Tensor, so_far: Tensor | None = None) -> Tensor:
    """``so_far`` is added, and is given up."""
    return _product(kernels.input_gradient_route(grad_output, weight), grad_output, weight, so_far)


def weight_gradient(grad_output: Tensor, x: Tensor) -> Tensor:
    return _product(kernels.weight_gradient_route(grad_output, x), grad_output.t(), x, None, True)

"""The MLP's forward and backward passes on native kernels and library GEMMs, outside autograd."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.extension import accepted, kernels
from ..gating import Gating
from .products import even_share, linear, product

# A tile of inference has this many tokens, or this many hidden elements if that is more. A CPU's
# GEMM is at its full rate from there on, and a GPU's has many waves of blocks per launch.
_CPU_TILE, _CUDA_TILE = (512, 1 << 19), (8192, 1 << 27)


class Layer(NamedTuple):
    """In the order that the operators and the gradients share."""

    x: Tensor
    w_gate: Tensor
    w_up: Tensor
    w_down: Tensor
    b_gate: Tensor | None = None
    b_up: Tensor | None = None
    b_down: Tensor | None = None


def autocast_dtype(x: Any) -> torch.dtype | None:
    """What autocast would make of ``x`` and the weights in ``F.linear``, if it is on."""
    if not isinstance(x, Tensor) or x.dtype == torch.float64 or x.is_meta:
        return None
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def as_rows(tensor: Tensor) -> Tensor:
    return (
        tensor
        if tensor.ndim == 2
        else tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])
    )


def _like(rows: Tensor, leading: Tensor) -> Tensor:
    """``rows`` with the leading dimensions back, and not as a view, which could not be changed."""
    return rows if leading.ndim == 2 else rows.view(*leading.shape[:-1], rows.shape[1]).detach()


def _hidden(x: Tensor, layer: Layer, gating: Gating, keep: bool) -> tuple[Tensor, Any, Any]:
    """The hidden tensor, and ``gate`` and ``up`` if they are to be kept."""
    found = kernels.hidden(
        x, layer.w_gate, layer.w_up, layer.b_gate, layer.b_up, None, gating, keep
    )
    if found != "unfused":
        gate, up, hidden = found
        return hidden, gate, up
    gate, up = linear(x, layer.w_gate, layer.b_gate), linear(x, layer.w_up, layer.b_up)
    out = None if keep else gate
    hidden = accepted(kernels.gated(gate, up, None, None, None, None, gating, None, 1, out, False))
    return (hidden, gate, up) if keep else (hidden, None, None)


def infer(layer: Layer, gating: Gating) -> Tensor:
    """The result alone."""
    result = kernels.mlp(*layer, None, gating)
    return result if isinstance(result, Tensor) else infer_in_tiles(layer, gating)


def infer_in_tiles(layer: Layer, gating: Gating) -> Tensor:
    """In tiles of tokens, so that the hidden tensor never exists whole."""
    x = as_rows(layer.x)
    tokens, (d_out, d_ff) = x.shape[0], layer.w_down.shape
    least, elements = _CPU_TILE if x.is_cpu else _CUDA_TILE
    most = max(least, elements // max(d_ff, 1))

    def through(rows: Tensor) -> Tensor:
        return linear(_hidden(rows, layer, gating, False)[0], layer.w_down, layer.b_down)

    if tokens <= most:
        return _like(through(x), layer.x)
    result, tile = kernels.new_matrix(x, tokens, d_out), even_share(tokens, most)
    for top in range(0, tokens, tile):
        result[top : top + tile] = through(x[top : top + tile])
    return _like(result, layer.x)


def forward(layer: Layer, gating: Gating, keep: bool) -> tuple[Tensor, Any, Any]:
    """The result, and ``gate`` and ``up`` as matrices if they are to be kept."""
    if not keep:
        return infer(layer, gating), None, None
    hidden, gate, up = _hidden(as_rows(layer.x), layer, gating, True)
    return _like(linear(hidden, layer.w_down, layer.b_down), layer.x), gate, up


def backward(
    grad: Tensor,
    needs: Sequence[bool],
    layer: Layer,
    gate: Any,
    up: Any,
    gating: Gating,
    room: Sequence[Any] = (None, None),
) -> list[Tensor | None]:
    """The gradients of the layer's tensors. Without ``gate`` and ``up``, it computes them again.

    ``room`` may say where those of ``w_gate`` and ``w_up`` go.
    """
    need_w_down, need_b_down = needs[3], needs[6]
    rows = as_rows(grad).contiguous()
    if gate is None:
        x = as_rows(layer.x)
        gate, up = linear(x, layer.w_gate, layer.b_gate), linear(x, layer.w_up, layer.b_up)

    found = kernels.hidden_backward(rows, layer.w_down, gate, up, gating, need_w_down)
    if found == "unfused":
        # The hidden tensor takes the place of its own gradient.
        d_hidden = product(rows, layer.w_down)
        hidden = d_hidden if need_w_down else None
        found = kernels.gated_backward(d_hidden, (True, True), (gate, up), gating, None, 1, hidden)
        found = (*accepted(found), hidden)
        del d_hidden
    d_gate, d_up, hidden = found
    d_w_down = product(rows.t(), hidden) if need_w_down else None
    del found, hidden, gate, up
    of_down = d_w_down, rows.sum(0) if need_b_down else None
    return all_gradients(d_gate, d_up, of_down, needs, layer, grad.shape[:-1], product, room)


def all_gradients(
    d_gate: Tensor,
    d_up: Tensor,
    of_down: Sequence[Tensor | None],
    needs: Sequence[bool],
    layer: Layer,
    leading: Sequence[int],
    multiply: Callable[..., Tensor],
    room: Sequence[Any] = (None, None),
) -> list[Tensor | None]:
    """A Layer's gradients, from those of ``gate``, ``up`` and the down projection's parameters."""
    need_x, need_w_gate, need_w_up, _, need_b_gate, need_b_up, _ = needs
    d_x = None
    if need_x:
        d_x = multiply(d_up, layer.w_up, multiply(d_gate, layer.w_gate))
        d_x = d_x if len(leading) == 1 else d_x.view(*leading, d_x.shape[1])
    x = as_rows(layer.x) if need_w_gate or need_w_up else None
    return [
        d_x,
        multiply(d_gate.t(), x, out=room[0]) if need_w_gate else None,
        multiply(d_up.t(), x, out=room[1]) if need_w_up else None,
        of_down[0],
        d_gate.sum(0) if need_b_gate else None,
        d_up.sum(0) if need_b_up else None,
        of_down[1],
    ]

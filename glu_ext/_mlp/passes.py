"""The layer's passes, outside autograd. ``steps`` is the module `native` or the module `plain`."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

from torch import Tensor, is_grad_enabled

from .._runtime.extension import kernels
from .._runtime.interception import has_product_override
from .._runtime.operators import are_addressable
from ..gating import Gating
from . import native, onednn, plain
from .layer import Layer, as_rows, from_rows

# A tile of inference has this many tokens, or this many hidden elements if that is more. A CPU's
# GEMM is at its full rate from there on, and a GPU's has many waves of blocks per launch.
_CPU_TILE, _CUDA_TILE = (512, 1 << 19), (8192, 1 << 27)


def backward_steps(*tensors: Tensor | None) -> ModuleType:
    """`native`, unless the backward pass is differentiated, batched, watched or overridden."""
    is_direct = not is_grad_enabled() and are_addressable(tensors) and not has_product_override()
    return native if is_direct else plain


def infer(layer: Layer, gating: Gating) -> Tensor:
    """The result alone, by native steps."""
    found = kernels.mlp(*layer, gating)
    return found if isinstance(found, Tensor) else infer_in_tiles(layer, gating, route=found)


def infer_in_tiles(layer: Layer, gating: Gating, route: str | None) -> Tensor:
    """In tiles of tokens, so that the hidden tensor never exists whole.

    ``route`` is that of the first products, if it is known.
    """
    x, leading = as_rows(layer.x), layer.x.shape[:-1]
    tokens, (d_out, d_ff) = x.shape[0], layer.w_down.shape
    least, elements = _CPU_TILE if x.is_cpu else _CUDA_TILE
    most = max(least, elements // max(d_ff, 1))

    # oneDNN pads its tokens. Doing that here, once, saves copies of the wider tensors in between.
    pads = route == "onednn" and d_ff > max(d_out, x.shape[1])

    def whole_layer(rows: Tensor) -> Tensor:
        _, _, hidden = native.hidden(rows, layer, gating, keep=False)
        return native.linear(hidden, layer.w_down, layer.b_down)

    def through(rows: Tensor) -> Tensor:
        return onednn.on_padded_rows(whole_layer, rows) if pads else whole_layer(rows)

    if tokens <= most:
        return from_rows(through(x), leading)
    result, tile = kernels.new_matrix(x, tokens, d_out), onednn.even_share(tokens, most)
    for top in range(0, tokens, tile):
        result[top : top + tile] = through(x[top : top + tile])
    return from_rows(result, leading)


def down_backward(
    steps: ModuleType,
    grad_output: Tensor,
    w_down: Tensor,
    gate: Tensor,
    up: Tensor | None,
    layout: str | None,
    gating: Gating,
    needs: Sequence[bool],
) -> tuple[Any, Any, Any, Any]:
    """The gradients of gate, up, w_down and b_down. In ``needs``, gate and up count as one."""
    need_branches, need_weight, need_bias = needs
    rows = as_rows(grad_output).contiguous()
    if need_branches:
        d_gate, d_up, hidden = steps.hidden_backward(
            rows, w_down, gate, up, layout, gating, need_weight
        )
    else:
        d_gate = d_up = None
        hidden = steps.gate_of(gate, up, layout, gating) if need_weight else None
    d_weight = steps.weight_gradient(rows, hidden) if need_weight else None
    return d_gate, d_up, d_weight, rows.sum(0) if need_bias else None


def branches_backward(
    steps: ModuleType,
    d_gate: Tensor | None,
    d_up: Tensor | None,
    x: Any,
    w_gate: Any,
    w_up: Any,
    leading: Sequence[int],
    needs: Sequence[bool],
) -> tuple[Any, Any, Any, Any, Any]:
    """The gradients of x, w_gate, w_up, b_gate and b_up. One that none needs may be None."""
    need_x, need_w_gate, need_w_up, need_b_gate, need_b_up = needs
    rows = as_rows(x) if need_w_gate or need_w_up else None
    d_x = d_w_gate = d_w_up = d_b_gate = d_b_up = None
    if d_gate is not None:
        d_x = steps.input_gradient(d_gate, w_gate) if need_x else None
        d_w_gate = steps.weight_gradient(d_gate, rows) if need_w_gate else None
        d_b_gate = d_gate.sum(0) if need_b_gate else None
    if d_up is not None:
        d_x = steps.input_gradient(d_up, w_up, d_x) if need_x else None
        d_w_up = steps.weight_gradient(d_up, rows) if need_w_up else None
        d_b_up = d_up.sum(0) if need_b_up else None
    if d_x is not None and len(leading) != 1:
        d_x = d_x.view(*leading, d_x.shape[1])
    return d_x, d_w_gate, d_w_up, d_b_gate, d_b_up


def layer_backward(
    steps: ModuleType,
    grad_output: Tensor,
    needs: Sequence[bool],
    layer: Layer,
    gating: Gating,
    gate: Any = None,
    up: Any = None,
) -> list[Tensor | None]:
    """The gradients of the layer's tensors. Without ``gate``, it computes the branches again."""
    need_x, need_w_gate, need_w_up, need_w_down, need_b_gate, need_b_up, need_b_down = needs
    of_branches = need_x, need_w_gate, need_w_up, need_b_gate, need_b_up
    if gate is None:
        gate, up = steps.branches(as_rows(layer.x), layer)
    d_gate, d_up, d_w_down, d_b_down = down_backward(
        steps,
        grad_output,
        layer.w_down,
        gate,
        up,
        layer.layout,
        gating,
        (any(of_branches), need_w_down, need_b_down),
    )
    del gate, up
    d_x, d_w_gate, d_w_up, d_b_gate, d_b_up = branches_backward(
        steps, d_gate, d_up, layer.x, layer.w_gate, layer.w_up, grad_output.shape[:-1], of_branches
    )
    return [d_x, d_w_gate, d_w_up, d_w_down, d_b_gate, d_b_up, d_b_down]

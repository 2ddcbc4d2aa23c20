"""`gated_mlp`: the whole feed-forward layer."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.utils.checkpoint import checkpoint

from ._mlp import native as _mlp_passes
from ._mlp import operators as _mlp_ops
from ._mlp.checks import check_layer
from ._mlp.native import Layer, autocast_dtype
from ._runtime import backend as _backend
from ._runtime.extension import kernels
from ._runtime.operators import needs_gradients
from ._runtime.torch_private import (
    are_addressable,
    is_any_autocast_enabled,
    is_plain_eager,
    needs_standard_operators,
)
from .gating import Gating, as_gating, encode

# Autocast keeps its casts of the weights from call to call. With fewer tokens than this, casting
# them again would cost more than fusing gains.
_WORTH_CASTING = 1024


def gated_mlp(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    *,
    gating: Gating | str = "silu",
    b_gate: Tensor | None = None,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    recompute: bool = False,
) -> Tensor:
    """``down(activation(gate(x)) * up(x))``, with weights as `torch.nn.Linear` stores them.

    Args:
        x: ``(..., d_model)``.
        w_gate: ``(d_ff, d_model)``. It and ``w_up`` may be the halves of one tensor.
        w_up: ``(d_ff, d_model)``.
        w_down: ``(d_out, d_ff)``.
        gating: A `Gating`, or an activation's name.
        b_gate: ``(d_ff,)``.
        b_up: ``(d_ff,)``.
        b_down: ``(d_out,)``.
        recompute: Keep only ``x`` for the backward pass, which then repeats two of the products.
    """
    given = x, w_gate, w_up, w_down, b_gate, b_up, b_down
    # The extension accepts an ordinary layer in a tenth of the time that the checks below take.
    if _backend.prefers_native and is_plain_eager() and not is_any_autocast_enabled():
        if not (is_grad_enabled() and kernels.any_requires_grad(*given)):
            result = kernels.mlp(*given, None, gating)
            if isinstance(result, Tensor):
                return result
            if result is not None:
                return _mlp_passes.infer_in_tiles(Layer(*given), as_gating(gating))
        elif kernels.any_requires_grad(x, w_gate, w_up) and kernels.is_ordinary_layer(*given, None):
            return _mlp_ops.train(*given, as_gating(gating), not recompute, _mlp_passes.forward)[0]

    gating, layer = as_gating(gating), Layer(*given)
    cast_to = autocast_dtype(x)
    check_layer(layer._asdict(), same_dtype=cast_to is None)
    tensors = [tensor for tensor in layer if tensor is not None]
    trains = needs_gradients(tensors)

    if not _fuses(layer, tensors, cast_to, trains):
        if trains and recompute and not needs_standard_operators():
            return checkpoint(
                _unfused, gating, *layer, use_reentrant=False, preserve_rng_state=False
            )
        return _mlp_ops.unfused(layer, gating)
    if cast_to is not None:
        cast: list[Any] = [None if tensor is None else tensor.to(cast_to) for tensor in layer]
        layer = Layer(*cast)
    keep = trains and not recompute
    if is_dynamo_compiling():
        return torch.ops.glu_ext.gated_mlp(*layer, *encode(gating), keep)[0]
    if trains:
        return _mlp_ops.train(*layer, gating, keep, _mlp_passes.forward)[0]
    return _mlp_passes.infer(layer, gating)


def _unfused(gating: Gating, *layer: Any) -> Tensor:
    return _mlp_ops.unfused(Layer(*layer), gating)


def _fuses(layer: Layer, tensors: list[Tensor], cast_to: torch.dtype | None, trains: bool) -> bool:
    """Whether the fused passes apply. Dispatch modes, such as FLOP counters, see the products."""
    if _backend.backend_for(tensors) != "native":
        return False
    if trains and not any(t is not None and t.requires_grad for t in (*layer[:3], *layer[4:6])):
        return False  # only the down projection learns, and the hidden tensor is all that it needs
    if cast_to is not None and any(tensor.dtype == torch.float64 for tensor in tensors):
        return False  # autocast leaves those, and F.linear says so
    if is_dynamo_compiling():
        return True
    if cast_to not in (None, layer.w_gate.dtype) and not trains and layer.w_gate.requires_grad:
        return layer.x.shape[:-1].numel() >= _WORTH_CASTING and are_addressable(tensors)
    return are_addressable(tensors)

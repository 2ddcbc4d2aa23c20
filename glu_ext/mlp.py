"""`gated_mlp`, the whole feed-forward layer, and `linear`, the product that it is made of."""

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._mlp.checks import check_layer
from ._mlp.dispatch import composite, run, run_if_ordinary
from ._mlp.layer import Layer
from ._mlp.linear import linear
from ._runtime.autocast import autocast_dtype, may_autocast
from ._runtime.interception import takes_operator
from .gating import Gating, as_gating, encode

__all__ = ["gated_mlp", "linear"]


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
    fields = x, w_gate, w_up, w_down, b_gate, b_up, b_down, None
    if is_dynamo_compiling() and takes_operator(*fields) and not may_autocast():
        return composite(*fields, *encode(gating), recompute)
    result = run_if_ordinary(fields, gating, recompute)
    if result is not None:
        return result
    layer, gating, cast_to = Layer(*fields), as_gating(gating), autocast_dtype(x)
    check_layer(layer, is_autocast=cast_to is not None)
    return run(layer, gating, recompute, cast_to)

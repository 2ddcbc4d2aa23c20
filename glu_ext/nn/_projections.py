"""Runs a module's projections from their weights, where that is the same as calling them."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .._runtime.torch_private import PLAIN_TYPES, parameters_if_unhooked
from ..gating import Gating
from ..mlp import gated_mlp
from . import _watch

Weights = tuple[Tensor, Tensor | None]  # with the bias

# Some programs add LoRA by replacing ``nn.Linear.forward`` itself, before this import or after.
_IS_STOCK = getattr(nn.Linear.forward, "__globals__", None) is vars(nn.modules.linear)
_STOCK_FORWARD = nn.Linear.forward if _IS_STOCK else None


def plain_weights(module: nn.Module) -> Weights | None:
    """Return ``(weight, bias)`` if calling ``module`` would do nothing but ``F.linear`` on them.

    Hooks, adapters and offloading come and go during a model's life, so ask on every call.
    """
    # A parametrization changes the class; accelerate sets ``forward`` on the instance.
    kind = type(module)
    if kind is not nn.Linear or kind.forward is not _STOCK_FORWARD or "forward" in module.__dict__:
        return None
    parameters = parameters_if_unhooked(module)
    if parameters is None or "weight" not in parameters or "bias" not in parameters:
        return None
    weight, bias = parameters["weight"], parameters["bias"]
    if weight is None or type(weight) not in PLAIN_TYPES or weight.layout is not torch.strided:
        return None
    return (weight, bias) if bias is None or type(bias) in PLAIN_TYPES else None


def fused_mlp(
    module: nn.Module,
    x: Tensor,
    weights: tuple[Weights, Weights, Weights],
    gating: Gating,
    recompute: bool,
) -> Tensor:
    """`gated_mlp` on the weights of gate, up and down, in sight of any monitor of ``module``."""
    (w_gate, b_gate), (w_up, b_up), (w_down, b_down) = weights
    y = gated_mlp(
        x,
        w_gate,
        w_up,
        w_down,
        gating=gating,
        b_gate=b_gate,
        b_up=b_up,
        b_down=b_down,
        recompute=recompute,
    )
    if _watch.watchers:
        _watch.see_mlp(module, x, w_gate, w_up, gating=gating, b_gate=b_gate, b_up=b_up)
    return y

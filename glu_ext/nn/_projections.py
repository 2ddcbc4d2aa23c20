"""When a projection's weights may be used in place of calling it."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .._torch_private import PLAIN_TYPES, parameters_if_unhooked

# Some programs add LoRA by replacing ``nn.Linear.forward`` itself, before this import or after.
_IS_STOCK = getattr(nn.Linear.forward, "__globals__", None) is vars(nn.modules.linear)
_STOCK_FORWARD = nn.Linear.forward if _IS_STOCK else None


def plain_weights(module: nn.Module) -> tuple[Tensor, Tensor | None] | None:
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

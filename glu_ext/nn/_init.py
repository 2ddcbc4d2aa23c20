"""Initial weights."""

from __future__ import annotations

from torch import nn

from . import _checks
from ._block import TransformerBlock
from ._mlp import GatedMLP

# Their own parameters are factors, which start at a constant.
_FACTORS = (nn.LayerNorm, nn.RMSNorm, GatedMLP, TransformerBlock)


def init_weights(module: nn.Module, std: float = 0.02) -> None:
    """Draw the weight matrices in ``module`` from N(0, std²), and zero its biases.

    It reaches every submodule, so ``init_weights(model)`` does what ``model.apply(init_weights)``
    does, in one pass. LayerNorm, RMSNorm, LayerScale and a learnable beta go back to their first
    values, and an embedding's padding row to zero. Other parameters are left alone.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, got {type(module).__name__}")
    std = _checks.number("std", std)
    for part in module.modules():
        if isinstance(part, _FACTORS):
            part.reset_parameters()
            continue
        for name, parameter in part.named_parameters(recurse=False):
            if name.endswith("weight") and parameter.ndim > 1:
                nn.init.normal_(parameter, std=std)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)
        if isinstance(part, nn.Embedding) and part.padding_idx is not None:
            nn.init.zeros_(part.weight[part.padding_idx])

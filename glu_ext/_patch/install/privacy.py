"""Whether anyone but a patched method can get at a tensor that the method holds."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..._runtime.torch_private import PLAIN_TYPES, count_holders
from ...nn._projections import is_stock


def is_stock_projection(module: Any) -> bool:
    """Whether calling ``module`` would make a new tensor, and neither keep nor change any."""
    return is_stock(module, nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def can_count_holders(tensor: Any) -> bool:
    return not is_dynamo_compiling() and type(tensor) in PLAIN_TYPES


def _counts_when_private(is_view: bool) -> tuple[int, ...] | None:
    """Measured, since they differ between releases of Python and of PyTorch."""
    with torch.inference_mode(False):
        variable = torch.empty(1, device="cpu")
        if is_view:
            variable = variable.view(1)
    return count_holders([variable])


_PRIVATE = {_counts_when_private(is_view) for is_view in (False, True)} - {None}


def is_private(box: list[Tensor]) -> bool:
    """Whether the tensor and its memory are held by ``box`` and one variable alone."""
    return count_holders(box) in _PRIVATE

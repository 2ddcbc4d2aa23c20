"""The gate in compiled graphs: a bare operator, or plain operators where Inductor does better."""

import os
from typing import Any

import torch
from torch import Tensor

from .._runtime.operators import define_composite, drop_none, is_transformed, needs_gradients
from .._runtime.torch_private import size_hint
from . import native, torch_form


def _native_gate(*arguments: Any) -> Tensor:
    operands, gating, layout, dim = native.unpack(*arguments)
    if is_transformed(operands):
        return torch_form.gated(operands, gating, layout, dim)
    with torch.no_grad():
        result = native.bare_forward(*native.pack(operands, gating, layout, dim))
    if not needs_gradients(operands):
        return result
    return native.attach_to_graph((result, (gating, layout, dim, native.bare_backward)), *operands)


def _best_gate(*arguments: Any) -> Tensor:
    operands, gating, layout, dim = native.unpack(*arguments)
    elements = max(size_hint(tensor.numel()) for tensor in drop_none(operands))
    if elements <= int(os.environ.get("LEAVE", 4096)):
        return torch_form.gated(operands, gating, layout, dim)
    return _native_gate(*arguments)


native_gate = define_composite(f"native_gate({native.SCHEMA}) -> Tensor", _native_gate)
best_gate = define_composite(f"best_gate({native.SCHEMA}) -> Tensor", _best_gate)

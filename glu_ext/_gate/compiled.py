"""The gate in compiled graphs: a bare operator, or plain operators where Inductor does better."""

from typing import Any

import torch
from torch import Tensor

from .._runtime.operators import (
    define_bare,
    define_composite,
    drop_none,
    is_transformed,
    needs_gradients,
    optional_tensors,
)
from .._runtime.torch_private import size_hint
from ..gating import Gating, encode
from . import native, torch_form
from .native import BACKWARD_SCHEMA, SCHEMA, backward_fake, forward_fake
from .operands import Operands

# Inductor's loops start 2 µs earlier than an operator, which our kernels make up for from these
# numbers of elements on. The others are slower, being written for their derivatives' sake.
_SMALL_SWIGLU, _SMALL_SWIGLU_IN_16_BITS, _SMALL = 1 << 16, 1 << 14, 1 << 12
# A gate with next to no arithmetic gains only where it has fresh pages, and makes them huge ones.
_HUGE_PAGE_BYTES = 32 << 20
# So it is where each value of a broadcast gate serves this many.
_SHARED = 64

# Each argument adds 0.2 µs to a call, so the usual gate has operators that take only these.
_SHORT = "Tensor gate, Tensor? up, str activation"
_LEFT_OUT: tuple[Any, ...] = [], None, -1, None, None, None, None

_forward = define_bare(f"_gated({SCHEMA}) -> Tensor", kernel="gate_forward", fake=forward_fake)
_backward = define_bare(
    f"_gated_backward{BACKWARD_SCHEMA}", kernel="gate_backward", fake=backward_fake
)
_short_forward = define_bare(
    f"_gated_pair({_SHORT}) -> Tensor",
    kernel="gate_forward",
    fake=lambda *given: forward_fake(*given, *_LEFT_OUT),
)
_short_backward = define_bare(
    f"_gated_pair_backward(Tensor grad_output, int needs, {_SHORT}) -> {optional_tensors(2)}",
    kernel="gate_backward",
    fake=lambda *given: backward_fake(*given, *_LEFT_OUT)[:2],
)


def _backward_of_pair(*arguments: Any) -> Any:
    return _short_backward(*arguments[: -len(_LEFT_OUT)])


def _native_gate(*given: Any) -> Tensor:
    operands, gating, layout, dim = native.unpack(*given)
    if is_transformed(operands):
        return torch_form.gated(operands, gating, layout, dim)
    arguments = native.pack(operands, gating, layout, dim)
    is_pair = layout is None and len(drop_none(operands)) == 2 and not encode(gating)[1]
    with torch.no_grad():
        result = _short_forward(*arguments[: -len(_LEFT_OUT)]) if is_pair else _forward(*arguments)
    if not needs_gradients(operands):
        return result
    options = gating, layout, dim, _backward_of_pair if is_pair else _backward
    return native.attach_to_graph((result, options), *(operands[:2] if is_pair else operands))


def _inductor_is_faster(operands: Operands, gating: Gating, is_final: bool) -> bool:
    sizes = [tensor.numel() for tensor in drop_none(operands)]
    gate, itemsize = operands.gate, operands.gate.itemsize
    hint = max(map(size_hint, sizes))
    is_swiglu = is_final and operands.beta is None and gating == Gating("silu")
    if (
        gating == Gating("identity")
        or (is_final and gating == Gating("relu"))
        or (is_swiglu and size_hint(gate.numel()) * _SHARED <= hint)
    ):
        # Its code is the plain formula's, so a wrong guess at a dynamic size costs nothing.
        return hint * itemsize < _HUGE_PAGE_BYTES
    if not all(isinstance(size, int) for size in sizes):
        return False
    if is_swiglu:
        return hint <= (_SMALL_SWIGLU_IN_16_BITS if itemsize == 2 else _SMALL_SWIGLU)
    return hint <= _SMALL


def _best_gate(*given: Any) -> Tensor:
    operands, gating, layout, dim = native.unpack(*given)
    is_final = not needs_gradients(operands) and not is_transformed(operands)
    if _inductor_is_faster(operands, gating, is_final):
        return torch_form.gated(operands, gating, layout, dim, is_final)
    return _native_gate(*given)


native_gate = define_composite(f"native_gate({SCHEMA}) -> Tensor", _native_gate)
best_gate = define_composite(f"best_gate({SCHEMA}) -> Tensor", _best_gate)

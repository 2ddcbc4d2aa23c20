"""The layer in compiled graphs: one bare operator in each direction, since each call of one costs
more than a small product.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._gate.compiled import native_gate
from .._gate.native import pack
from .._gate.operands import Operands
from .._runtime.operators import (
    as_bits,
    as_dense,
    define_bare,
    from_bits,
    is_in_compiled_checkpoint,
    is_transformed,
    needs_gradients,
    optional_tensors,
    wants_torch_form,
)
from .._runtime.torch_private import bare_apply
from ..gating import GATING_SCHEMA, Gating, decode, encode
from . import plain
from .layer import Layer, gate_learns, tensors_of
from .linear_operators import trace as linear

SCHEMA = (
    "Tensor? x, Tensor? w_gate, Tensor? w_up, Tensor? w_down, Tensor? b_gate, Tensor? b_up, "
    f"Tensor? b_down, str? layout, {GATING_SCHEMA}"
)


def unpack(arguments: Sequence[Any]) -> tuple[Layer, Gating]:
    *fields, activation, constants = arguments
    return Layer(*fields), decode(activation, constants)


def _forward_fake(*arguments: Any) -> tuple[Any, ...]:
    *call, keep = arguments
    layer, _ = unpack(call)
    weights = layer.w_down, *((layer.w_gate, layer.w_up) if keep else (None, None))
    leading = layer.x.shape[:-1]
    return tuple(None if w is None else w.new_empty((*leading, w.shape[0])) for w in weights)


def _backward_fake(
    grad_output: Tensor, needs: int, gate: Any, up: Any, *call: Any
) -> tuple[Any, ...]:
    layer, _ = unpack(call)
    x = grad_output.new_empty((*grad_output.shape[:-1], layer.w_gate.shape[1]))
    tensors: Any = tensors_of(layer._replace(x=x))
    pairs = zip(tensors, from_bits(needs, len(tensors)), strict=True)
    return tuple(x.new_empty(tensor.shape) if need else None for tensor, need in pairs)


_forward = define_bare(
    f"_gated_mlp({SCHEMA}, bool keep) -> (Tensor result, Tensor? gate, Tensor? up)",
    kernel="mlp_forward",
    fake=_forward_fake,
)
_backward = define_bare(
    f"_gated_mlp_backward(Tensor grad_output, int needs, Tensor? gate, Tensor? up, {SCHEMA}) "
    f"-> {optional_tensors(7)}",
    kernel="mlp_backward",
    fake=_backward_fake,
)


class TracedFunction(torch.autograd.Function):
    """The whole layer as one node. The arguments are a Layer's, the Gating and ``recompute``."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *fields, gating, recompute = arguments
        layer = Layer(*fields)
        result, gate, up = _forward(*layer, *encode(gating), not recompute)
        ctx.layout, ctx.gating = layer.layout, gating
        ctx.save_for_backward(*tensors_of(layer), gate, up)
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        *needs, _, _, _ = ctx.needs_input_grad
        if grad_output is None:
            return (None,) * len(ctx.needs_input_grad)
        x, w_gate, w_up, w_down, b_gate, b_up, b_down, gate, up = ctx.saved_tensors
        layer = Layer(x, w_gate, w_up, w_down, b_gate, b_up, b_down, ctx.layout)
        grad_output = as_dense(grad_output)
        if wants_torch_form(grad_output):
            found = plain.layer_backward(grad_output, layer, ctx.gating, needs)
            return *found, None, None, None
        gradients = _backward(grad_output, as_bits(needs), gate, up, *layer, *encode(ctx.gating))
        return *gradients, None, None, None


_traced = bare_apply(TracedFunction)


def trace(layer: Layer, gating: Gating, recompute: bool) -> Tensor:
    """The layer, in the operators that a compiled graph is to hold."""
    trains = needs_gradients(layer)
    keeps_x = recompute or (gate_learns(layer) and needs_gradients((layer.w_gate, layer.w_up)))
    # As one node, it would keep an x that PyTorch doesn't, or hide its products from a checkpoint's
    # policy. With separate operators the compiler also repeats only those that it needs.
    if (trains and not keeps_x) or is_transformed(layer) or is_in_compiled_checkpoint():
        gate = linear(layer.x, layer.w_gate, layer.b_gate)
        up = None if layer.w_up is None else linear(layer.x, layer.w_up, layer.b_up)
        hidden = native_gate(*pack(Operands(gate, up), gating, layer.layout, -1))
        return linear(hidden, layer.w_down, layer.b_down)
    if trains:
        return _traced(*layer, gating, recompute)
    return _forward(*layer, *encode(gating), False)[0]

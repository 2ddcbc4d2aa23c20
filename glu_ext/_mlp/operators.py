"""The MLP's passes as PyTorch operators, and their place in autograd.

``gate`` and ``up`` are outputs that callers never see. Saved as outputs they stay in the graph, so
higher derivatives work even where ``x`` is not kept.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from .._gate.torch_form import differentiable_gradients
from .._runtime.checks import check_tensor
from .._runtime.extension import kernels
from .._runtime.operators import define, present, spread, untracked, wants_torch_form
from .._runtime.torch_private import (
    are_addressable,
    are_plain_gradients,
    bare_apply,
    needs_standard_operators,
)
from ..functional import gated
from ..gating import GATING_SCHEMA, Gating, decode, encode
from . import native as _mlp_passes
from .checks import check_layer
from .native import Layer, as_rows
from .packed_weights import room_for_gradients

_WEIGHTS = "Tensor w_gate, Tensor w_up, Tensor w_down, Tensor? b_gate, Tensor? b_up, Tensor? b_down"


def unfused(layer: Layer, gating: Gating) -> Tensor:
    """The layer as three ``F.linear`` calls around `gated`, which any tensor or transform takes."""
    return _unfused_with_branches(layer, gating)[0]


def _unfused_with_branches(layer: Layer, gating: Gating) -> tuple[Tensor, Tensor, Tensor]:
    gate, up = linear(layer.x, layer.w_gate, layer.b_gate), linear(layer.x, layer.w_up, layer.b_up)
    return linear(gated(gate, up, gating=gating), layer.w_down, layer.b_down), gate, up


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    layer, gating, keep = Layer(*arguments[:7]), decode(*arguments[7:10]), arguments[10]
    results = _mlp_passes.forward(layer, gating, keep)
    return results if keep else (results[0], layer.x.new_empty(0), layer.x.new_empty(0))


def _forward_kernel(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    check_layer(Layer(*arguments[:7])._asdict())
    return _forward(*arguments)


def _forward_fake(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    x, (d_out, d_ff) = arguments[0], arguments[3].shape
    kept = (as_rows(x).shape[0], d_ff) if arguments[10] else (0,)
    return x.new_empty((*x.shape[:-1], d_out)), x.new_empty(kept), x.new_empty(kept)


def _forward_differentiable(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    layer, gating, keep = Layer(*arguments[:7]), decode(*arguments[7:10]), arguments[10]
    if not needs_standard_operators():
        return train(*layer, gating, keep, lambda *_: untracked("gated_mlp", *arguments))
    result, *kept = _unfused_with_branches(layer, gating)
    gate, up = (as_rows(branch) if keep else branch.new_empty(0) for branch in kept)
    return result, gate, up


define(
    f"gated_mlp(Tensor x, {_WEIGHTS}, {GATING_SCHEMA}, bool keep) -> (Tensor, Tensor, Tensor)",
    kernel=_forward_kernel,
    fake=_forward_fake,
    attempt=lambda *given: (
        _forward(*given) if kernels.is_ordinary_layer(*given[:7], None) else None
    ),
    differentiable=_forward_differentiable,
)


def _backward_kernel(
    grad: Tensor, needs: list[bool], gate: Any, up: Any, *rest: Any
) -> list[Tensor]:
    layer = Layer(*rest[:7])
    _check_backward(grad, needs, layer, gate, up)
    return present(_mlp_passes.backward(grad, needs, layer, gate, up, decode(*rest[7:])))


def _backward_attempt(*arguments: Any) -> list[Tensor] | None:
    tensors = [value for value in arguments if isinstance(value, Tensor)]
    return _backward_kernel(*arguments) if are_addressable(tensors) else None


def _check_backward(grad: Tensor, needs: list[bool], layer: Layer, gate: Any, up: Any) -> None:
    """The tensors must be what the forward pass would have saved for these needs."""
    check_tensor("grad", grad)
    check_tensor("w_gate", layer.w_gate)
    if len(needs) != len(layer) or any(
        n and t is None for n, t in zip(needs[1:], layer[1:], strict=True)
    ):
        raise ValueError(f"needs must say which of the given {Layer._fields} get a gradient")
    if layer.x is None and gate is not None and not (needs[1] or needs[2]):
        layer = layer._replace(
            x=grad.new_empty(()).expand(*grad.shape[:-1], *layer.w_gate.shape[1:])
        )
    check_layer(layer._asdict())
    hidden = (math.prod(layer.x.shape[:-1]), len(layer.w_gate))
    wanted = [(grad, (*layer.x.shape[:-1], len(layer.w_down)))]
    wanted += [] if gate is None and up is None else [(gate, hidden), (up, hidden)]
    kind = layer.x.dtype, layer.x.device
    if any(t is None or (t.shape, t.dtype, t.device) != (shape, *kind) for t, shape in wanted):
        raise ValueError("grad, gate and up must match the forward pass in shape, dtype and device")


def _backward_fake(grad: Tensor, needs: list[bool], gate: Any, up: Any, *rest: Any) -> list[Tensor]:
    shapes = [(*grad.shape[:-1], rest[1].shape[1]), *(t is not None and t.shape for t in rest[1:7])]
    return [grad.new_empty(shape) for shape, need in zip(shapes, needs, strict=True) if need]


def _backward_differentiable(
    grad: Tensor, needs: list[bool], gate: Any, up: Any, *rest: Any
) -> list[Tensor]:
    layer, gating = Layer(*rest[:7]), decode(*rest[7:])
    if layer.x is not None:
        gate = up = None  # a trace has detached them, as it does every saved output
    return present(_gradients_in_torch(grad, needs, layer, gate, up, gating))


define(
    "gated_mlp_backward(Tensor grad, bool[] needs, Tensor? gate, Tensor? up, Tensor? x, "
    f"{_WEIGHTS}, {GATING_SCHEMA}) -> Tensor[]",
    kernel=_backward_kernel,
    fake=_backward_fake,
    attempt=_backward_attempt,
    differentiable=_backward_differentiable,
)


def _save(ctx: Any, layer: Sequence[Any], gating: Gating, gate: Any, up: Any) -> None:
    """Keeps ``gate`` and ``up`` if given, and ``x`` only for them or for a weight's gradient."""
    needs = ctx.needs_input_grad
    x = layer[0] if gate is None or needs[1] or needs[2] else None
    ctx.gating, ctx.leading = gating, layer[0].shape[:-1]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(gate, up, x, *layer[1:])


def _gradients(ctx: Any, grad: Any, *of_kept: Any) -> Sequence[Tensor | None]:
    gate, up, *tensors = ctx.saved_tensors
    layer, needs, gating = Layer(*tensors), ctx.needs_input_grad[:7], ctx.gating
    if gate is not None and not (of_kept[0] is of_kept[1] is None):
        if grad is None:
            grad = gate.new_zeros((*ctx.leading, len(layer.w_down)))
        return _gradients_in_torch(grad, needs, layer, gate, up, gating, of_kept)
    if grad is None:
        return [None] * len(layer)
    if are_plain_gradients([grad]):
        room = room_for_gradients(layer.w_gate, layer.w_up)
        return _mlp_passes.backward(grad, needs, layer, gate, up, gating, room)
    if wants_torch_form(grad):
        return _gradients_in_torch(grad, needs, layer, gate, up, gating)
    found = torch.ops.glu_ext.gated_mlp_backward(grad, needs, gate, up, *layer, *encode(gating))
    return spread(found, needs)


def _gradients_in_torch(
    grad: Tensor,
    needs: Sequence[bool],
    layer: Layer,
    gate: Any,
    up: Any,
    gating: Gating,
    of_kept: Sequence[Any] = (None, None),
) -> list[Tensor | None]:
    """The gradients in PyTorch's operators. ``of_kept`` reach the saved ``gate`` and ``up``."""
    if gate is None:
        return differentiable_gradients(lambda *t: unfused(Layer(*t), gating), layer, needs, grad)
    d_gate: Any
    d_up: Any
    d_gate, d_up, *of_down = differentiable_gradients(
        lambda g, u, weight, bias: linear(gated(g, u, gating=gating), weight, bias),
        (gate, up, layer.w_down, layer.b_down),
        (True, True, needs[3], needs[6]),
        as_rows(grad),
    )
    d_gate, d_up = (d if e is None else d + e for d, e in zip((d_gate, d_up), of_kept, strict=True))
    return _mlp_passes.all_gradients(
        d_gate, d_up, of_down, needs, layer, grad.shape[:-1], lambda a, b, c=0, out=None: a @ b + c
    )


class GatedMLPFunction(torch.autograd.Function):
    """The arguments are a Layer's, the Gating, ``keep`` and the function that computes them."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Any, Any, Any]:
        layer, (gating, keep, compute) = Layer(*arguments[:7]), arguments[7:]
        result, gate, up = compute(layer, gating, keep)
        _save(ctx, layer, gating, *((gate, up) if keep else (None, None)))
        return result, gate, up

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, *grads), None, None, None


train = bare_apply(GatedMLPFunction)

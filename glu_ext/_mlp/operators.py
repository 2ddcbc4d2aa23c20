"""The layer as operators, for compiled graphs.

Dynamo records ``gated_mlp``. Where that needs gradients, tracing it leaves one operator in the
forward graph and one in the backward graph, since each call of one costs more than a small product.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.traceback import get_current_meta

from .._runtime.checks import check_tensor
from .._runtime.extension import kernels
from .._runtime.interception import has_product_override
from .._runtime.operators import (
    are_addressable,
    as_dense,
    call_below_autograd,
    define,
    drop_none,
    is_transformed,
    restore_none,
    wants_torch_form,
)
from .._runtime.torch_private import bare_apply, dispatch_modes
from ..gating import GATING_SCHEMA, Gating, decode, encode
from . import native, passes, plain
from .checks import check_layer
from .layer import Layer, as_rows, from_rows, tensors_of

_WEIGHTS = (
    "Tensor w_gate, Tensor? w_up, Tensor w_down, Tensor? b_gate, Tensor? b_up, Tensor? b_down, "
    f"str? layout, {GATING_SCHEMA}"
)


def _unpack(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor | None,
    w_down: Tensor,
    b_gate: Tensor | None,
    b_up: Tensor | None,
    b_down: Tensor | None,
    layout: str | None,
    activation: str,
    up_activation: str,
    constants: Sequence[float],
    *rest: Any,
) -> tuple[Any, ...]:
    layer = Layer(x, w_gate, w_up, w_down, b_gate, b_up, b_down, layout)
    return layer, decode(activation, up_activation, constants), *rest


def _forward(layer: Layer, gating: Gating, keep: bool) -> list[Tensor]:
    """The result, and then the branches if they are to be kept."""
    steps = plain if has_product_override() else native
    if steps is native and not keep:
        return [passes.infer(layer, gating)]
    gate, up, hidden = steps.hidden(as_rows(layer.x), layer, gating)
    result = from_rows(steps.linear(hidden, layer.w_down, layer.b_down), layer.x.shape[:-1])
    return drop_none([result, gate, up]) if keep else [result]


def _forward_shortcut(layer: Layer, gating: Gating, keep: bool) -> list[Tensor] | None:
    return _forward(layer, gating, keep) if kernels.is_ordinary_layer(*layer) else None


def _forward_kernel(layer: Layer, gating: Gating, keep: bool) -> list[Tensor]:
    check_layer(layer)
    return _forward(layer, gating, keep)


def _forward_fake(layer: Layer, gating: Gating, keep: bool) -> list[Tensor]:
    x, tokens = layer.x, math.prod(layer.x.shape[:-1])
    kept = drop_none([layer.w_gate, layer.w_up]) if keep else []
    result = x.new_empty((*x.shape[:-1], layer.w_down.shape[0]))
    return [result, *(x.new_empty((tokens, weight.shape[0])) for weight in kept)]


def _is_in_compiled_checkpoint() -> bool:
    """It is a dispatch mode, or without a policy in PyTorch 2.10, a tag on the graph's node."""
    return bool(dispatch_modes()) or "recompute" in get_current_meta()


def _forward_differentiable(layer: Layer, gating: Gating, keep: bool) -> list[Tensor]:
    # A checkpoint's policy knows products as `aten.mm`, and with separate operators the compiler
    # repeats only those that the backward pass needs.
    if not is_transformed(layer) and not _is_in_compiled_checkpoint():
        return list(_traced(*layer, gating, keep))
    gate, up, hidden = plain.hidden(layer.x, layer, gating)
    kept = drop_none([gate, up]) if keep else []
    return [plain.linear(hidden, layer.w_down, layer.b_down), *(as_rows(t).detach() for t in kept)]


define(
    f"gated_mlp(Tensor x, {_WEIGHTS}, bool keep) -> Tensor[]",
    unpack=_unpack,
    kernel=_forward_kernel,
    fake=_forward_fake,
    shortcut=_forward_shortcut,
    differentiable=_forward_differentiable,
)


def _unpack_backward(
    grad_output: Tensor, needs: list[bool], gate: Any, up: Any, *forward: Any
) -> tuple[Any, ...]:
    return grad_output, needs, *_unpack(*forward), gate, up


def _check_backward(
    grad_output: Tensor, needs: list[bool], layer: Layer, gate: Any, up: Any
) -> None:
    """The tensors must be what the forward pass would have saved for these needs."""
    check_tensor("grad_output", grad_output)
    check_tensor("w_gate", layer.w_gate)
    if len(needs) != len(tensors_of(layer)):
        raise ValueError("needs must have an entry for x and for each weight and bias")
    _, need_w_gate, need_w_up, *_ = needs
    if layer.x is None and gate is not None and not (need_w_gate or need_w_up):
        shape = (*grad_output.shape[:-1], *layer.w_gate.shape[1:])
        layer = layer._replace(x=grad_output.new_empty(()).expand(shape))
    if any(need and tensor is None for need, tensor in zip(needs, tensors_of(layer), strict=True)):
        raise ValueError("needs asks for the gradient of a tensor that is not given")
    check_layer(layer)
    branch = (math.prod(layer.x.shape[:-1]), len(layer.w_gate))
    wanted = [(grad_output, (*layer.x.shape[:-1], len(layer.w_down)))]
    if gate is not None or up is not None:
        wanted += (
            [(gate, branch)] if layer.layout and up is None else [(gate, branch), (up, branch)]
        )
    kind = layer.x.dtype, layer.x.device
    if any(t is None or (t.shape, t.dtype, t.device) != (shape, *kind) for t, shape in wanted):
        raise ValueError(
            "grad_output, gate and up must match the forward pass in shape, dtype and device"
        )


def _backward_kernel(
    grad_output: Tensor, needs: list[bool], layer: Layer, gating: Gating, gate: Any, up: Any
) -> list[Tensor]:
    _check_backward(grad_output, needs, layer, gate, up)
    steps = plain if has_product_override() else native
    return drop_none(passes.layer_backward(steps, grad_output, needs, layer, gating, gate, up))


def _backward_shortcut(
    grad_output: Tensor, needs: list[bool], layer: Layer, gating: Gating, gate: Any, up: Any
) -> list[Tensor] | None:
    if not are_addressable([grad_output, gate, up, *tensors_of(layer)]):
        return None
    return _backward_kernel(grad_output, needs, layer, gating, gate, up)


def _backward_fake(
    grad_output: Tensor, needs: list[bool], layer: Layer, gating: Gating, gate: Any, up: Any
) -> list[Tensor]:
    x = grad_output.new_empty((*grad_output.shape[:-1], layer.w_gate.shape[1]))
    tensors: Any = tensors_of(layer._replace(x=x))
    return [x.new_empty(t.shape) for t, need in zip(tensors, needs, strict=True) if need]


def _backward_differentiable(
    grad_output: Tensor, needs: list[bool], layer: Layer, gating: Gating, gate: Any, up: Any
) -> list[Tensor]:
    if layer.x is not None:
        gate = up = None  # they were kept outside the graph
    return drop_none(passes.layer_backward(plain, grad_output, needs, layer, gating, gate, up))


define(
    "gated_mlp_backward(Tensor grad_output, bool[] needs, Tensor? gate, Tensor? up, Tensor? x, "
    f"{_WEIGHTS}) -> Tensor[]",
    unpack=_unpack_backward,
    kernel=_backward_kernel,
    fake=_backward_fake,
    shortcut=_backward_shortcut,
    differentiable=_backward_differentiable,
)


class TracedFunction(torch.autograd.Function):
    """The whole layer as one node. The arguments are a Layer's, the Gating and ``keep``."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        *fields, gating, keep = arguments
        layer = Layer(*fields)
        result, *kept = call_below_autograd("gated_mlp", *layer, *encode(gating), keep)
        ctx.layout, ctx.gating = layer.layout, gating
        ctx.save_for_backward(*tensors_of(layer), *kept)
        ctx.mark_non_differentiable(*kept)
        ctx.set_materialize_grads(False)
        return result, *kept

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        *needs, _, _, _ = ctx.needs_input_grad
        if grad_output is None:
            return (None,) * len(ctx.needs_input_grad)
        x, w_gate, w_up, w_down, b_gate, b_up, b_down, *kept = ctx.saved_tensors
        layer = Layer(x, w_gate, w_up, w_down, b_gate, b_up, b_down, ctx.layout)
        grad_output = as_dense(grad_output)
        if wants_torch_form(grad_output):
            found = passes.layer_backward(plain, grad_output, needs, layer, ctx.gating)
            return *found, None, None, None
        gate, up = [*kept, None, None][:2]
        _, need_w_gate, need_w_up, *_ = needs
        if kept and not (need_w_gate or need_w_up):
            layer = layer._replace(x=None)  # type: ignore[arg-type]
        gradients = torch.ops.glu_ext.gated_mlp_backward(
            grad_output, needs, gate, up, *layer, *encode(ctx.gating)
        )
        return *restore_none(gradients, needs), None, None, None


_traced = bare_apply(TracedFunction)

"""The layer in eager autograd.

    x, w_gate, w_up --> BranchesFunction --> gate, up --> DownFunction --> y
                                                w_down -->

The hidden tensor is not kept: the backward pass rebuilds it. There are two nodes so that the graph
costs no product that PyTorch's own would not:

- The engine runs a node if any of its inputs' gradients is wanted, so each node asks which are. A
  pipeline that comes back for the weights' gradients later starts at the node that holds them.
- A checkpoint's repeat stops at the last tensor that is saved, so it saves before it computes.

With ``recompute``, RecomputedFunction is the whole layer, and keeps ``x`` alone.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._runtime.checkpointing import marker
from .._runtime.extension import kernels, result_or_error
from .._runtime.operators import as_dense
from .._runtime.torch_private import bare_apply, is_gradient_wanted
from ..gating import Gating
from . import backward, plain
from .layer import Layer, as_rows


def train(
    layer: Layer, gating: Gating, recompute: bool, is_native: bool = True, is_repeat: bool = False
) -> Tensor:
    """The layer's result, in the graph. Unless ``is_native``, PyTorch does the products."""
    x, w_gate, w_up, w_down, b_gate, b_up, b_down, layout = layer
    x = _as_linear_keeps(x)

    if recompute:

        def compute() -> Tensor:
            if is_native:
                return result_or_error(kernels.mlp(layer, gating))
            return plain.whole_layer(layer, gating).detach()

        node = _recomputed
        inputs: Any = *map(_off_leaf, (x, w_gate, w_down, w_up)), b_gate, b_up, b_down
    else:
        tensors = *map(_off_leaf, (x, w_gate, w_up)), b_gate, b_up
        gate, up, (hidden,) = _branches(*tensors, layer, gating, is_native)

        def compute() -> Tensor:
            return _product(hidden, w_down, b_down, is_native)

        node, inputs = _down, (gate, _off_leaf(w_down), up, b_down)

    if is_repeat:
        return _save_then_compute(node, (*inputs, layout, gating), compute, x, w_down)
    return node(*inputs, layout, gating, compute)


def train_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, is_native: bool, is_repeat: bool
) -> Tensor:
    """The same for one projection."""
    x = _as_linear_keeps(x)
    inputs = _off_leaf(x), _off_leaf(weight), bias

    def compute() -> Tensor:
        return _product(x, weight, bias, is_native)

    if is_repeat:
        return _save_then_compute(_linear, inputs, compute, x, weight)
    return _linear(*inputs, compute)


def _as_linear_keeps(x: Tensor) -> Tensor:
    """Where it has to copy ``x``, `F.linear` too keeps the copy in its place."""
    return as_rows(x).view(x.shape) if x.ndim > 2 and not x.is_contiguous() else x


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, is_native: bool) -> Tensor:
    if is_native:
        return result_or_error(kernels.linear(x, weight, bias, False))
    return F.linear(x, weight, bias).detach()  # no view, since a node's may not be changed


def _save_then_compute(
    node: Any, inputs: tuple[Any, ...], compute: Callable[[], Tensor], x: Tensor, weight: Tensor
) -> Tensor:
    result = node(*inputs, lambda: x.new_empty((*x.shape[:-1], len(weight))))
    with torch.no_grad():  # not reached if the repeat has all that it came for
        return result.copy_(compute())


def _off_leaf(tensor: Tensor | None) -> Tensor | None:
    """Asking about a leaf that `autograd.grad` wants raises, at four times the cost of an alias."""
    is_leaf = tensor is not None and tensor.requires_grad and tensor.is_leaf
    return tensor[...] if is_leaf else tensor  # type: ignore[index]


def _wanted(ctx: Any, count: int) -> list[bool]:
    """Which inputs' gradients this pass is after.

    The first ``count`` cost a product each, and are asked about; of those, only the last may be
    None, since None has no edge. The others count if they require a gradient.
    """
    needs = list(ctx.needs_input_grad)
    if not is_dynamo_compiling():
        edges = ctx.next_functions
        for index in range(count):
            needs[index] = needs[index] and is_gradient_wanted(edges[index][0])
    return needs


class BranchesFunction(torch.autograd.Function):
    """Gives gate, up and, in a tuple that autograd doesn't look into, the hidden matrix."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        w_gate: Tensor,
        w_up: Any,
        b_gate: Any,
        b_up: Any,
        layer: Layer,
        gating: Gating,
        is_native: bool,
    ) -> tuple[Tensor, Any, tuple[Tensor]]:
        need_x, need_w_gate, need_w_up, *_ = ctx.needs_input_grad
        weights = (w_gate, w_up) if need_x else (None, None)
        ctx.save_for_backward(x if need_w_gate or need_w_up else None, *weights)
        ctx.set_materialize_grads(False)
        if is_native:
            gate, up, hidden = result_or_error(kernels.hidden(layer, gating))
        else:
            gate, up, hidden = plain.hidden(x, layer, gating)
        return gate, up, (hidden,)

    @staticmethod
    def backward(ctx: Any, d_gate: Any, d_up: Any, _hidden: None) -> tuple[Any, ...]:
        x, w_gate, w_up = ctx.saved_tensors
        need_x, need_w_gate, need_w_up, need_b_gate, need_b_up, *_ = _wanted(ctx, 3)
        needs = need_x, need_w_gate, need_w_up, False, need_b_gate, need_b_up, False
        d_x, d_w_gate, d_w_up, _, d_b_gate, d_b_up, _ = backward.of_branches(
            d_gate, d_up, x, w_gate, w_up, needs
        )
        return d_x, d_w_gate, d_w_up, d_b_gate, d_b_up, None, None, None


class DownFunction(torch.autograd.Function):
    """The gate and the down projection, whose result ``compute`` gives."""

    @staticmethod
    def forward(
        ctx: Any,
        gate: Tensor,
        w_down: Tensor,
        up: Any,
        b_down: Any,
        layout: str | None,
        gating: Gating,
        compute: Any,
    ) -> Tensor:
        ctx.save_for_backward(marker(), gate, up, w_down)
        ctx.layout, ctx.gating = layout, gating
        ctx.set_materialize_grads(False)
        return compute()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Any, ...]:
        if grad_output is None:
            return (None,) * len(ctx.needs_input_grad)
        _, gate, up, w_down = ctx.saved_tensors
        grad_output = as_dense(grad_output)
        need_gate, need_weight, need_up, need_bias, *_ = _wanted(ctx, 3)
        needs = need_gate or need_up, need_weight, need_bias
        d_gate, d_up, d_weight, d_bias = backward.of_down(
            grad_output, gate, up, w_down, ctx.layout, ctx.gating, needs
        )
        return d_gate, d_weight, d_up, d_bias, None, None, None


class RecomputedFunction(torch.autograd.Function):
    """The whole layer, whose result ``compute`` gives."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        w_gate: Tensor,
        w_down: Tensor,
        w_up: Any,
        b_gate: Any,
        b_up: Any,
        b_down: Any,
        layout: str | None,
        gating: Gating,
        compute: Any,
    ) -> Tensor:
        ctx.save_for_backward(marker(), x, w_gate, w_up, w_down, b_gate, b_up)
        ctx.layout, ctx.gating = layout, gating
        ctx.set_materialize_grads(False)
        return compute()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Any, ...]:
        if grad_output is None:
            return (None,) * len(ctx.needs_input_grad)
        layer = Layer(*ctx.saved_tensors[1:])._replace(layout=ctx.layout)
        grad_output = as_dense(grad_output)
        need_x, need_w_gate, need_w_down, need_w_up, *need_biases = _wanted(ctx, 4)[:7]
        needs = need_x, need_w_gate, need_w_up, need_w_down, *need_biases
        d_x, d_w_gate, d_w_up, d_w_down, *d_biases = backward.of_layer(
            grad_output, layer, ctx.gating, needs
        )
        return d_x, d_w_gate, d_w_down, d_w_up, *d_biases, None, None, None


class LinearFunction(torch.autograd.Function):
    """One projection, whose result ``compute`` gives."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, compute: Any) -> Tensor:
        need_x, need_weight, *_ = ctx.needs_input_grad
        ctx.save_for_backward(marker(), x if need_weight else None, weight if need_x else None)
        ctx.set_materialize_grads(False)
        return compute()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Any, ...]:
        if grad_output is None:
            return (None,) * len(ctx.needs_input_grad)
        _, x, weight = ctx.saved_tensors
        return *backward.of_linear(as_dense(grad_output), x, weight, _wanted(ctx, 2)[:3]), None


_linear = bare_apply(LinearFunction)
_branches = bare_apply(BranchesFunction)
_down = bare_apply(DownFunction)
_recomputed = bare_apply(RecomputedFunction)

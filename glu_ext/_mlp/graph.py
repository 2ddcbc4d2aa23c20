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

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._runtime.checkpointing import marker
from .._runtime.operators import as_dense
from .._runtime.torch_private import bare_apply, is_gradient_wanted
from ..gating import Gating
from . import native, passes, plain
from .layer import Layer, as_rows, from_rows

# Below this many multiplications in a product, a node in Python takes longer than it can save.
_TINY = 1 << 15


def train(
    steps: ModuleType, layer: Layer, gating: Gating, recompute: bool, is_repeat: bool = False
) -> Tensor:
    """The layer's result, in the graph."""
    x, w_gate, w_up, w_down, b_gate, b_up, b_down, layout = layer
    if x.ndim > 2 and not x.is_contiguous():
        x = as_rows(x).view(x.shape)  # where that copies, F.linear too keeps the copy and not x
    leading = x.shape[:-1]

    if recompute:

        def compute() -> Tensor:
            if steps is native:
                return passes.infer(layer, gating)
            return plain.whole_layer(layer, gating).detach()

        node = _recomputed
        inputs: Any = *map(_off_leaf, (x, w_gate, w_down, w_up)), b_gate, b_up, b_down
    else:
        hidden = None
        if x.numel() * w_gate.shape[0] < _TINY:
            gate, up = plain.branches(as_rows(x), layer)
        else:
            tensors = *map(_off_leaf, (x, w_gate, w_up)), b_gate, b_up
            gate, up, (hidden,) = _branches(*tensors, steps, layer, gating)

        def compute() -> Tensor:
            rows = steps.gate_of(gate, up, layout, gating) if hidden is None else hidden
            return from_rows(steps.linear(rows, w_down, b_down), leading)

        node, inputs = _down, (gate, _off_leaf(w_down), up, b_down)

    if not is_repeat:
        return node(*inputs, layout, gating, compute)
    result = node(*inputs, layout, gating, lambda: x.new_empty((*leading, len(w_down))))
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
        steps: ModuleType,
        layer: Layer,
        gating: Gating,
    ) -> tuple[Tensor, Any, tuple[Tensor]]:
        need_x, need_w_gate, need_w_up, *_ = ctx.needs_input_grad
        weights = (w_gate, w_up) if need_x else (None, None)
        ctx.save_for_backward(x if need_w_gate or need_w_up else None, *weights)
        ctx.leading = x.shape[:-1]
        ctx.set_materialize_grads(False)
        gate, up, hidden = steps.hidden(as_rows(x), layer, gating)
        return gate, up, (hidden,)

    @staticmethod
    def backward(ctx: Any, d_gate: Any, d_up: Any, _: None) -> tuple[Any, ...]:
        x, w_gate, w_up = ctx.saved_tensors
        steps = passes.backward_steps(d_gate, d_up)
        needs = _wanted(ctx, 3)[:5]
        found = passes.branches_backward(steps, d_gate, d_up, x, w_gate, w_up, ctx.leading, needs)
        return *found, None, None, None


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
        d_gate, d_up, d_weight, d_bias = passes.down_backward(
            passes.backward_steps(grad_output),
            grad_output,
            w_down,
            gate,
            up,
            ctx.layout,
            ctx.gating,
            (need_gate or need_up, need_weight, need_bias),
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
        d_x, d_w_gate, d_w_up, d_w_down, *d_biases = passes.layer_backward(
            passes.backward_steps(grad_output), grad_output, needs, layer, ctx.gating
        )
        return d_x, d_w_gate, d_w_down, d_w_up, *d_biases, None, None, None


_branches = bare_apply(BranchesFunction)
_down = bare_apply(DownFunction)
_recomputed = bare_apply(RecomputedFunction)

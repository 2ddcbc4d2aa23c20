"""The gate's kernels in autograd, and as operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .._runtime.checkpointing import marker
from .._runtime.extension import kernels, result_or_error
from .._runtime.operators import (
    as_bits,
    as_dense,
    define_differentiable,
    from_bits,
    is_transformed,
    optional_tensors,
    wants_torch_form,
)
from .._runtime.torch_private import bare_apply, below_autograd, is_plain_eager
from ..gating import GATING_SCHEMA, Gating, as_gating, decode, encode
from . import torch_form
from .checks import checked_operands
from .operands import Operands, empty_result

# With no defaults: Inductor would pass those by name, which takes two microseconds longer.
SCHEMA = (
    f"Tensor gate, Tensor? up, {GATING_SCHEMA}, str? layout, int dim, "
    "Tensor? gate_bias, Tensor? up_bias, Tensor? beta, Tensor? row_scale"
)
BACKWARD_SCHEMA = f"(Tensor grad_output, int needs, {SCHEMA}) -> {optional_tensors(6)}"


def pack(operands: Operands, gating: Gating, layout: str | None, dim: int) -> tuple[Any, ...]:
    """A call as the arguments of `SCHEMA`."""
    gate, up, *others = operands
    return gate, up, *encode(gating), layout, dim, *others


def unpack(
    gate: Tensor,
    up: Tensor | None,
    activation: str,
    constants: Sequence[float],
    layout: str | None,
    dim: int,
    *others: Tensor | None,
) -> tuple[Operands, Gating, str | None, int]:
    """The reverse, with the checks."""
    gating = decode(activation, constants)
    return checked_operands(Operands(gate, up, *others), gating, layout, dim), gating, layout, dim


def run_forward(
    operands: Operands, gating: Gating, layout: str | None, dim: int, out: Tensor | None = None
) -> Tensor:
    """The result, outside autograd, given arguments that passed the checks."""
    return result_or_error(kernels.gated(*operands, gating, layout, dim, out, True))


def forward_fake(*arguments: Any) -> Tensor:
    operands, _, layout, dim = unpack(*arguments)
    return empty_result(operands, layout, dim)


def _forward_differentiable(*arguments: Any) -> Tensor:
    operands, gating, layout, dim = unpack(*arguments)
    if is_transformed(operands):
        return torch_form.gated(operands, gating, layout, dim)
    with below_autograd():
        result = forward_operator(*arguments)
    return attach_to_graph((result, (gating, layout, dim)), *operands)


def backward_fake(grad_output: Tensor, needs: int, *arguments: Any) -> tuple[Any, ...]:
    operands: Any = unpack(*arguments)[0]
    wanted = from_bits(needs, len(operands))
    pairs = zip(operands, wanted, strict=True)
    return tuple(torch.empty_like(tensor) if need else None for tensor, need in pairs)


def _backward_differentiable(grad_output: Tensor, needs: int, *arguments: Any) -> tuple[Any, ...]:
    wanted = from_bits(needs, len(Operands._fields))
    return tuple(torch_form.gradients(grad_output, wanted, *unpack(*arguments)))


# For modes and `make_fx`, whose graphs may be differentiated later.
forward_operator = define_differentiable(
    f"gated({SCHEMA}) -> Tensor",
    kernel="gate_forward",
    fake=forward_fake,
    differentiable=_forward_differentiable,
)
backward_operator = define_differentiable(
    f"gated_backward{BACKWARD_SCHEMA}",
    kernel="gate_backward",
    fake=backward_fake,
    differentiable=_backward_differentiable,
)


def gradients(
    grad_output: Tensor,
    needs: tuple[bool, ...],
    tensors: tuple[Any, ...],
    gating: Gating | str,
    layout: str | None,
    dim: int,
    operator: Any = backward_operator,
) -> Sequence[Tensor | None]:
    """The gradients of ``tensors``, the first few Operands, in whatever state PyTorch is."""
    if not is_grad_enabled() and is_plain_eager():
        found = kernels.gated_backward(grad_output, needs, tensors, gating, layout, dim, None)
        if found is not None:
            return found
    operands, gating = Operands(*tensors), as_gating(gating)
    all_needs = [*needs, *[False] * (len(operands) - len(needs))]
    grad_output = as_dense(grad_output)
    if wants_torch_form(grad_output):
        found = torch_form.gradients(grad_output, all_needs, operands, gating, layout, dim)
    else:
        found = operator(grad_output, as_bits(all_needs), *pack(operands, gating, layout, dim))
    return found[: len(tensors)]


def _can_do_without_up(gate: Tensor, up: Tensor, gating: Gating | str) -> bool:
    """Whether ``gate`` can stand in for ``up`` in the backward pass for up's gradient alone."""
    gating = as_gating(gating)
    is_linear = (
        gating.up_activation == "identity" and gating.up_limit is None and gating.up_softcap is None
    )
    return is_linear and (gate.shape, gate.stride(), gate.dtype) == (
        up.shape,
        up.stride(),
        up.dtype,
    )


class GatedFunction(torch.autograd.Function):
    """Puts a result that the kernel has computed into the graph.

    The first argument is the result and a tuple of the arguments of `gradients` from
    ``gating`` on. Then come ``gate`` and ``up``
    or all operands.
    """

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], gate: Tensor, up: Any, *others: Any) -> Tensor:
        result, ctx.options = call
        needs = ctx.needs_input_grad
        if not needs[1] and not any(needs[3:]) and _can_do_without_up(gate, up, ctx.options[0]):
            up = gate
        ctx.save_for_backward(marker(), gate, up, *others)
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[1:]
        if grad_output is None:
            return None, *[None] * len(needs)
        return None, *gradients(grad_output, needs, ctx.saved_tensors[1:], *ctx.options)


attach_to_graph = bare_apply(GatedFunction)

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
    define_bare,
    define_differentiable,
    drop_none,
    from_bits,
    is_transformed,
    restore_none,
    wants_torch_form,
)
from .._runtime.torch_private import bare_apply, below_autograd, is_plain_eager
from ..gating import GATING_SCHEMA, Gating, as_gating, decode, encode
from . import torch_form
from .checks import checked_operands
from .operands import Operands, empty_result

# What is seldom given comes last: a call takes longer for each argument that Python passes.
SCHEMA = (
    f"Tensor gate, Tensor? up, {GATING_SCHEMA}, str? layout=None, int dim=-1, "
    "Tensor? gate_bias=None, Tensor? up_bias=None, Tensor? beta=None, Tensor? row_scale=None"
)
_BACKWARD = f"(Tensor grad_output, int needs, {SCHEMA}) -> Tensor[]"


def pack(operands: Operands, gating: Gating, layout: str | None, dim: int) -> tuple[Any, ...]:
    """A call as the arguments of `SCHEMA`."""
    gate, up, *others = operands
    return gate, up, *encode(gating), layout, dim, *others


def unpack(
    gate: Tensor,
    up: Tensor | None,
    activation: str,
    constants: Sequence[float],
    layout: str | None = None,
    dim: int = -1,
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


def _forward_fake(*arguments: Any) -> Tensor:
    operands, _, layout, dim = unpack(*arguments)
    return empty_result(operands, layout, dim)


def _forward_differentiable(*arguments: Any) -> Tensor:
    operands, gating, layout, dim = unpack(*arguments)
    if is_transformed(operands):
        return torch_form.gated(operands, gating, layout, dim)
    with below_autograd():
        result = forward_operator(*arguments)
    return attach_to_graph((result, (gating, layout, dim)), *operands)


def _backward_fake(grad_output: Tensor, needs: int, *arguments: Any) -> list[Tensor]:
    operands: Any = unpack(*arguments)[0]
    wanted = from_bits(needs, len(operands))
    return [torch.empty_like(t) for t, need in zip(operands, wanted, strict=True) if need]


def _backward_differentiable(grad_output: Tensor, needs: int, *arguments: Any) -> list[Tensor]:
    wanted = from_bits(needs, len(Operands._fields))
    return drop_none(torch_form.gradients(grad_output, wanted, *unpack(*arguments)))


# For modes and `make_fx`, whose graphs may be differentiated later.
forward_operator = define_differentiable(
    f"gated({SCHEMA}) -> Tensor",
    kernel="gate_forward",
    fake=_forward_fake,
    differentiable=_forward_differentiable,
)
backward_operator = define_differentiable(
    f"gated_backward{_BACKWARD}",
    kernel="gate_backward",
    fake=_backward_fake,
    differentiable=_backward_differentiable,
)
bare_forward = define_bare(f"_gated({SCHEMA}) -> Tensor", kernel="gate_forward", fake=_forward_fake)
bare_backward = define_bare(
    f"_gated_backward{_BACKWARD}", kernel="gate_backward", fake=_backward_fake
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
        found = restore_none(found, all_needs)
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

"""The gate's kernels as PyTorch operators, and their place in autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .._runtime.checkpointing import marker
from .._runtime.extension import has_kernels, kernels, result_or_error
from .._runtime.operators import (
    as_dense,
    call_below_autograd,
    define,
    drop_none,
    is_transformed,
    restore_none,
    wants_torch_form,
)
from .._runtime.torch_private import bare_apply, is_plain_eager
from ..gating import GATING_SCHEMA, Gating, as_gating, decode, encode
from . import torch_form
from .checks import checked_operands
from .operands import Operands, empty_result

_SCHEMA = (
    "Tensor gate, Tensor? up, Tensor? gate_bias, Tensor? up_bias, Tensor? beta, "
    f"Tensor? row_scale, {GATING_SCHEMA}, str? layout, int dim"
)
_Call = tuple[Operands, Gating, str | None, int]


def _unpack(
    gate: Tensor,
    up: Tensor | None,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    beta: Tensor | None,
    row_scale: Tensor | None,
    activation: str,
    up_activation: str,
    constants: Sequence[float],
    layout: str | None,
    dim: int,
) -> _Call:
    operands = Operands(gate, up, gate_bias, up_bias, beta, row_scale)
    return operands, decode(activation, up_activation, constants), layout, dim


def _checked(operands: Operands, gating: Gating, layout: str | None, dim: int) -> Operands:
    operands = checked_operands(operands, gating, layout, dim)
    if not has_kernels(operands.gate.device):
        raise RuntimeError(f"glu_ext was built with no kernels for {operands.gate.device}")
    return operands


def run_forward(
    operands: Operands, gating: Gating, layout: str | None, dim: int, out: Tensor | None = None
) -> Tensor:
    """The result, outside autograd, given arguments that passed the checks."""
    if out is None:
        out = empty_result(operands, layout, dim)
    return result_or_error(kernels.gated(*operands, gating, layout, dim, out, True))


def _forward_shortcut(
    operands: Operands, gating: Gating, layout: str | None, dim: int
) -> Tensor | None:
    return kernels.gated(*operands, gating, layout, dim, None, False)


def _forward_kernel(operands: Operands, gating: Gating, layout: str | None, dim: int) -> Tensor:
    if kernels and (result := _forward_shortcut(operands, gating, layout, dim)) is not None:
        return result
    return run_forward(_checked(operands, gating, layout, dim), gating, layout, dim)


def _forward_differentiable(
    operands: Operands, gating: Gating, layout: str | None, dim: int
) -> Tensor:
    if is_transformed(operands):
        return torch_form.gated(_checked(operands, gating, layout, dim), gating, layout, dim)
    result = call_below_autograd("gated", *operands, *encode(gating), layout, dim)
    return attach_to_graph((result, gating, layout, dim), *operands)


define(
    f"gated({_SCHEMA}) -> Tensor",
    unpack=_unpack,
    kernel=_forward_kernel,
    fake=lambda operands, gating, layout, dim: empty_result(operands, layout, dim),
    shortcut=_forward_shortcut,
    differentiable=_forward_differentiable,
)


def _backward_shortcut(grad_output: Tensor, needs: list[bool], call: _Call) -> list[Tensor] | None:
    found = kernels.gated_backward(grad_output, tuple(needs), *call, None)
    return None if found is None else drop_none(found)


def _backward_kernel(grad_output: Tensor, needs: list[bool], call: _Call) -> list[Tensor]:
    if kernels and (found := _backward_shortcut(grad_output, needs, call)) is not None:
        return found
    _, gating, layout, dim = call
    return result_or_error(
        _backward_shortcut(grad_output, needs, (_checked(*call), gating, layout, dim))
    )


def _backward_fake(grad_output: Tensor, needs: list[bool], call: _Call) -> list[Tensor]:
    operands: Any = call[0]
    return [torch.empty_like(t) for t, need in zip(operands, needs, strict=True) if need]


def _backward_differentiable(grad_output: Tensor, needs: list[bool], call: _Call) -> list[Tensor]:
    _, gating, layout, dim = call
    return drop_none(torch_form.gradients(grad_output, needs, _checked(*call), gating, layout, dim))


define(
    f"gated_backward(Tensor grad_output, bool[] needs, {_SCHEMA}) -> Tensor[]",
    unpack=lambda grad_output, needs, *forward: (grad_output, needs, _unpack(*forward)),
    kernel=_backward_kernel,
    fake=_backward_fake,
    shortcut=_backward_shortcut,
    differentiable=_backward_differentiable,
)


def gradients(
    grad_output: Tensor,
    needs: tuple[bool, ...],
    tensors: tuple[Any, ...],
    gating: Gating | str,
    layout: str | None,
    dim: int,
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
        found = torch.ops.glu_ext.gated_backward(
            grad_output, all_needs, *operands, *encode(gating), layout, dim
        )
        found = restore_none(found, all_needs)
    return found[: len(tensors)]


def _can_do_without_up(gate: Tensor, up: Tensor, gating: Gating) -> bool:
    """Whether ``gate`` can stand in for ``up`` in the backward pass for up's gradient alone."""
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

    The arguments are ``(result, gating, layout, dim)``, then ``gate`` and ``up`` or all operands.
    """

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], gate: Tensor, up: Any, *others: Any) -> Tensor:
        result, ctx.gating, ctx.layout, ctx.dim = call
        _, need_gate, need_up, *need_others = ctx.needs_input_grad
        if (
            need_up
            and not need_gate
            and not any(need_others)
            and _can_do_without_up(gate, up, as_gating(ctx.gating))
        ):
            up = gate
        ctx.save_for_backward(marker(), gate, up, *others)
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[1:]
        if grad_output is None:
            return None, *[None] * len(needs)
        return None, *gradients(
            grad_output, needs, ctx.saved_tensors[1:], ctx.gating, ctx.layout, ctx.dim
        )


attach_to_graph = bare_apply(GatedFunction)

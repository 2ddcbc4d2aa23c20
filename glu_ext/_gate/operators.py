"""The gate's kernels as PyTorch operators, and their place in autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .._runtime.extension import accepted, has_kernels, kernels
from .._runtime.operators import define, present, spread, untracked, wants_torch_form
from .._runtime.torch_private import bare_apply, is_plain_eager, needs_standard_operators
from ..gating import GATING_SCHEMA, Gating, as_gating, decode, encode
from . import torch_form as _torch_form
from .checks import checked_operands
from .operands import Operands, empty_result

_SCHEMA = (
    "Tensor gate, Tensor? up, Tensor? gate_bias, Tensor? up_bias, Tensor? beta, "
    f"Tensor? row_scale, {GATING_SCHEMA}, str? layout, int dim"
)


def run_forward(
    operands: Operands, gating: Gating, layout: str | None, dim: int, out: Tensor
) -> Tensor:
    """Fill ``out``, given arguments that passed the checks."""
    return accepted(kernels.gated(*operands, gating, layout, dim, out, True))


def _checked(arguments: Sequence[Any]) -> tuple[Operands, Gating, str | None, int]:
    gating, (layout, dim) = decode(*arguments[6:9]), arguments[9:]
    operands = checked_operands(Operands(*arguments[:6]), gating, layout, dim)
    if not has_kernels(operands.gate.device):
        raise RuntimeError(f"glu_ext was built with no kernels for {operands.gate.device}")
    return operands, gating, layout, dim


def _forward_attempt(*arguments: Any) -> Tensor | None:
    return kernels.gated(*arguments[:6], decode(*arguments[6:9]), *arguments[9:], None, False)


def _forward_kernel(*arguments: Any) -> Tensor:
    if kernels and (result := _forward_attempt(*arguments)) is not None:
        return result
    operands, gating, layout, dim = _checked(arguments)
    return run_forward(operands, gating, layout, dim, empty_result(operands, layout, dim))


def _forward_differentiable(*arguments: Any) -> Tensor:
    if needs_standard_operators():
        return _torch_form.gated(*_checked(arguments))
    result = untracked("gated", *arguments)
    return track((result, decode(*arguments[6:9]), *arguments[9:]), *arguments[:6])


define(
    f"gated({_SCHEMA}) -> Tensor",
    kernel=_forward_kernel,
    fake=lambda *arguments: empty_result(Operands(*arguments[:6]), *arguments[9:]),
    attempt=_forward_attempt,
    differentiable=_forward_differentiable,
)


def _backward_attempt(grad: Tensor, needs: list[bool], *arguments: Any) -> list[Tensor] | None:
    gating = decode(*arguments[6:9])
    found = kernels.gated_backward(grad, tuple(needs), arguments[:6], gating, *arguments[9:], None)
    return found and present(found)


def _backward_kernel(grad: Tensor, needs: list[bool], *arguments: Any) -> list[Tensor]:
    if kernels and (found := _backward_attempt(grad, needs, *arguments)) is not None:
        return found
    checked = _checked(arguments)
    return present(accepted(kernels.gated_backward(grad, tuple(needs), *checked, None)))


def _backward_fake(grad: Tensor, needs: list[bool], *arguments: Any) -> list[Tensor]:
    return [torch.empty_like(t) for t, need in zip(arguments[:6], needs, strict=True) if need]


def _gradients_in_torch(
    grad: Tensor, needs: Sequence[bool], operands: Operands, *options: Any
) -> list[Tensor | None]:
    return _torch_form.differentiable_gradients(
        lambda *tensors: _torch_form.gated(Operands(*tensors), *options), operands, needs, grad
    )


define(
    f"gated_backward(Tensor grad, bool[] needs, {_SCHEMA}) -> Tensor[]",
    kernel=_backward_kernel,
    fake=_backward_fake,
    attempt=_backward_attempt,
    differentiable=lambda grad, needs, *rest: present(
        _gradients_in_torch(grad, needs, *_checked(rest))
    ),
)


def _gradients(
    grad: Tensor,
    needs: Sequence[bool],
    operands: Operands,
    gating: Gating,
    layout: str | None,
    dim: int,
) -> list[Tensor | None]:
    if wants_torch_form(grad):
        return _gradients_in_torch(grad, needs, operands, gating, layout, dim)
    found = torch.ops.glu_ext.gated_backward(grad, needs, *operands, *encode(gating), layout, dim)
    return spread(found, needs)


class GatedFunction(torch.autograd.Function):
    """Puts a result that the kernel has computed into the graph.

    The arguments are ``(result, gating, layout, dim)``, then ``gate`` and ``up`` or all operands.
    """

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *operands: Any) -> Tensor:
        ctx.options = call[1:]
        ctx.save_for_backward(*operands)
        return call[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors, needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        gating, layout, dim = ctx.options
        found = None
        if not is_grad_enabled() and is_plain_eager():
            found = kernels.gated_backward(grad, needs, tensors, gating, layout, dim, None)
        if found is None:
            all_needs = (*needs, False, False, False, False)[:6]
            found = _gradients(grad, all_needs, Operands(*tensors), as_gating(gating), layout, dim)
            del found[len(tensors) :]
        return None, *found


track = bare_apply(GatedFunction)

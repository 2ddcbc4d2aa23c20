"""The gate's kernels as PyTorch operators, and their place in autograd."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from . import _torch_form
from ._checks import checked_operands
from ._extension import has_kernels, kernels
from ._operands import Operands, empty_result
from ._torch_private import (
    OPERATOR_TYPES,
    bare_apply,
    below_autograd,
    has_storage,
    is_plain_eager,
    needs_standard_operators,
)
from .reference.gating import Gating, as_gating

# A schema cannot hold a Gating, so operators take its two names and these numbers, inf for None.
_NUMBERS = (
    "beta",
    "negative_slope",
    "gate_scale",
    "gate_limit",
    "up_limit",
    "activation_limit",
    "up_offset",
    "gate_softcap",
    "up_softcap",
)
GATING_SCHEMA = "str activation, str up_activation, float[] constants"
_SCHEMA = (
    "Tensor gate, Tensor? up, Tensor? gate_bias, Tensor? up_bias, Tensor? beta, "
    f"Tensor? row_scale, {GATING_SCHEMA}, str? layout, int dim"
)

library = torch.library.Library("glu_ext", "DEF")
library.define(f"gated({_SCHEMA}) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
library.define(
    f"gated_backward(Tensor grad, bool[] needs, {_SCHEMA}) -> Tensor[]",
    tags=torch.Tag.pt2_compliant_tag,
)


def register(name: str, kernel: Any, fake: Any, autograd: Any = None) -> None:
    """Implements an operator. ``autograd`` calls the kernel itself when nothing else is in the way.

    A compiled graph then crosses the dispatcher once per call, where `register_autograd` would
    cross it twice, at 5 µs each.
    """
    library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"glu_ext::{name}", fake, lib=library)
    if autograd is not None:
        library.impl(name, autograd, "Autograd")


def needs_gradients(tensors: Sequence[Tensor | None]) -> bool:
    return is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def encode(gating: Gating) -> tuple[str, str, list[float]]:
    numbers = [getattr(gating, name) for name in _NUMBERS]
    return gating.activation, gating.up_activation, [math.inf if n is None else n for n in numbers]


def decode(activation: str, up_activation: str, constants: Sequence[float]) -> Gating:
    return _decode(activation, up_activation, *constants)


@functools.lru_cache
def _decode(activation: str, up_activation: str, *constants: float) -> Gating:
    if len(constants) != len(_NUMBERS):
        raise ValueError(f"constants must hold {', '.join(_NUMBERS)}; got {len(constants)} values")
    numbers: dict[str, Any] = {
        name: value for name, value in zip(_NUMBERS, constants, strict=True) if value != math.inf
    }
    return Gating(activation, up_activation=up_activation, **numbers)


def spread(found: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    """The gradients that an operator returned, with None in the place of the others."""
    rest = iter(found)
    return [next(rest) if need else None for need in needs]


def run_forward(
    operands: Operands, gating: Gating, layout: str | None, dim: int, out: Tensor
) -> Tensor:
    """Fill ``out``, given arguments that passed the checks."""
    return accepted(kernels.gated(*operands, gating, layout, dim, out, True))


def accepted(result: Any) -> Any:
    """A kernel's result, where there is no other way if it declines."""
    if result is None:
        raise ValueError(
            "the kernels cannot take these tensors: one has the wrong shape or device, "
            "or no memory behind it"
        )
    return result


def _checked(arguments: Sequence[Any]) -> tuple[Operands, Gating, str | None, int]:
    gating, (layout, dim) = decode(*arguments[6:9]), arguments[9:]
    operands = checked_operands(Operands(*arguments[:6]), gating, layout, dim)
    if not has_kernels(operands.gate.device):
        raise RuntimeError(f"glu_ext was built with no kernels for {operands.gate.device}")
    return operands, gating, layout, dim


def _attempt(arguments: Sequence[Any]) -> Tensor | None:
    gating = decode(*arguments[6:9])
    return kernels and kernels.gated(*arguments[:6], gating, *arguments[9:], None, False)


def _gated_kernel(*arguments: Any) -> Tensor:
    if (result := _attempt(arguments)) is not None:
        return result
    operands, gating, layout, dim = _checked(arguments)
    return run_forward(operands, gating, layout, dim, empty_result(operands, layout, dim))


def _gated_fake(*arguments: Any) -> Tensor:
    return empty_result(Operands(*arguments[:6]), *arguments[9:])


def _backward_kernel(grad: Tensor, needs: list[bool], *arguments: Any) -> list[Tensor]:
    found = kernels and kernels.gated_backward(
        grad, tuple(needs), arguments[:6], decode(*arguments[6:9]), *arguments[9:], None
    )
    if found is None:
        checked = _checked(arguments)
        found = accepted(kernels.gated_backward(grad, tuple(needs), *checked, None))
    return [gradient for gradient in found if gradient is not None]


def _backward_fake(grad: Tensor, needs: list[bool], *arguments: Any) -> list[Tensor]:
    return [torch.empty_like(t) for t, need in zip(arguments[:6], needs, strict=True) if need]


def wants_torch_form(grad: Tensor) -> bool:
    """Whether a backward pass is being differentiated or batched, which kernels do not serve."""
    return (
        torch.is_grad_enabled()
        or needs_standard_operators()
        or type(grad) not in OPERATOR_TYPES
        or not has_storage(grad)
    )


def _gradients(
    grad: Tensor,
    needs: Sequence[bool],
    tensors: Sequence[Tensor | None],
    gating: Gating,
    layout: str | None,
    dim: int,
) -> list[Tensor | None]:
    if wants_torch_form(grad):
        return _torch_form.differentiable_gradients(
            lambda *t: _torch_form.gated(Operands(*t), gating, layout, dim), tensors, needs, grad
        )
    found = torch.ops.glu_ext.gated_backward(grad, needs, *tensors, *encode(gating), layout, dim)
    return spread(found, needs)


def _gated_autograd(*arguments: Any) -> Tensor:
    result = _attempt(arguments) if is_plain_eager() else None
    if result is None:
        with below_autograd():
            result = torch.ops.glu_ext.gated.default(*arguments)
    if needs_gradients(arguments[:6]):
        return track((result, decode(*arguments[6:9]), *arguments[9:]), *arguments[:6])
    return result


register("gated", _gated_kernel, _gated_fake, _gated_autograd)
register("gated_backward", _backward_kernel, _backward_fake)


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

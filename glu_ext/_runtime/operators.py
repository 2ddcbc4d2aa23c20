"""The operators' namespace, ``torch.ops.glu_ext``, and what all of them share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from .extension import kernels
from .torch_private import (
    OPERATOR_TYPES,
    below_autograd,
    has_storage,
    is_plain_eager,
    needs_standard_operators,
)

_library = torch.library.Library("glu_ext", "DEF")
_Function = Callable[..., Any]


def define(
    schema: str,
    *,
    kernel: _Function,
    fake: _Function,
    attempt: _Function,
    differentiable: _Function,
) -> None:
    """Adds an operator. Each function takes its arguments.

    ``differentiable`` serves where autograd or a transform is to follow the call. Otherwise
    ``attempt`` may answer straight from the autograd key, or give None. A compiled graph then
    crosses the dispatcher once per call, where `register_autograd` crosses it twice, at 5 µs each.
    """
    name = _library.define(schema, tags=torch.Tag.pt2_compliant_tag)

    def autograd(*arguments: Any) -> Any:
        direct = kernels and is_plain_eager()
        if direct and not (is_grad_enabled() and kernels.any_requires_grad(*arguments)):
            result = attempt(*arguments)
            if result is not None:
                return result
        if needs_standard_operators() or needs_gradients(arguments):
            return differentiable(*arguments)
        return untracked(name, *arguments)

    _library.impl(name, kernel, "CompositeExplicitAutograd")
    _library.impl(name, autograd, "Autograd")
    torch.library.register_fake(f"glu_ext::{name}", fake, lib=_library)


def untracked(name: str, *arguments: Any) -> Any:
    """Calls an operator past autograd."""
    with below_autograd():
        return getattr(torch.ops.glu_ext, name).default(*arguments)


def needs_gradients(values: Sequence[Any]) -> bool:
    return is_grad_enabled() and any(isinstance(v, Tensor) and v.requires_grad for v in values)


def present(found: Sequence[Tensor | None]) -> list[Tensor]:
    """Gradients as an operator returns them."""
    return [gradient for gradient in found if gradient is not None]


def spread(found: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    """The gradients that an operator returned, with None in the place of the others."""
    rest = iter(found)
    return [next(rest) if need else None for need in needs]


def wants_torch_form(grad: Tensor) -> bool:
    """Whether a backward pass is being differentiated or batched, which kernels do not serve."""
    return (
        torch.is_grad_enabled()
        or needs_standard_operators()
        or type(grad) not in OPERATOR_TYPES
        or not (is_dynamo_compiling() or has_storage(grad))
    )

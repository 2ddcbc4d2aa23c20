"""The operators' namespace, ``torch.ops.glu_ext``, and what all of them share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_dynamo_compiling

from .extension import kernels
from .torch_private import (
    OPERATOR_TYPES,
    PLAIN_TYPES,
    below_autograd,
    is_plain_eager,
    is_transforming,
    needs_standard_operators,
)

_library = torch.library.Library("glu_ext", "DEF")
_Function = Callable[..., Any]


def define(
    schema: str,
    *,
    unpack: _Function,
    kernel: _Function,
    fake: _Function,
    shortcut: _Function,
    differentiable: _Function,
) -> None:
    """Adds an operator. ``unpack`` turns its arguments into those of the other functions.

    ``differentiable`` serves where autograd or a transform is to follow the call. Otherwise
    ``shortcut`` may answer straight from the autograd key, or give None. A compiled graph then
    crosses the dispatcher once per call, where `register_autograd` crosses it twice, at 5 µs each.
    """
    name = _library.define(schema, tags=torch.Tag.pt2_compliant_tag)

    def autograd(*arguments: Any) -> Any:
        direct = kernels and is_plain_eager()
        if direct and not (is_grad_enabled() and kernels.any_requires_grad(*arguments)):
            result = shortcut(*unpack(*arguments))
            if result is not None:
                return result
        if is_transformed(arguments) or needs_gradients(arguments):
            return differentiable(*unpack(*arguments))
        return call_below_autograd(name, *arguments)

    _library.impl(name, lambda *given: kernel(*unpack(*given)), "CompositeExplicitAutograd")
    _library.impl(name, autograd, "Autograd")
    torch.library.register_fake(
        f"glu_ext::{name}", lambda *given: fake(*unpack(*given)), lib=_library
    )


def call_below_autograd(name: str, *arguments: Any) -> Any:
    with below_autograd():
        return getattr(torch.ops.glu_ext, name).default(*arguments)


def needs_gradients(values: Sequence[Any]) -> bool:
    return is_grad_enabled() and any(isinstance(v, Tensor) and v.requires_grad for v in values)


def is_transformed(values: Sequence[Any]) -> bool:
    """Whether a transform follows these values that knows only PyTorch's own operators."""
    if not needs_standard_operators():
        return False
    tensors = (value for value in values if isinstance(value, Tensor))
    return is_transforming() or any(unpack_dual(t).tangent is not None for t in tensors)


def are_addressable(tensors: Sequence[Tensor | None]) -> bool:
    """Whether a kernel can be called directly on the tensors' memory."""
    return kernels is not None and is_plain_eager() and kernels.are_readable(*tensors)


def drop_none(gradients: Sequence[Tensor | None]) -> list[Tensor]:
    """Gradients as an operator returns them."""
    return [gradient for gradient in gradients if gradient is not None]


def restore_none(gradients: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    """The gradients that an operator returned, with None in the place of the others."""
    rest = iter(gradients)
    return [next(rest) if need else None for need in needs]


def as_dense(grad_output: Tensor) -> Tensor:
    """An incoming gradient is sparse after, for example, an embedding with ``sparse=True``."""
    return grad_output if grad_output.layout is torch.strided else grad_output.to_dense()


def wants_torch_form(grad_output: Tensor) -> bool:
    """Whether a backward pass is differentiated, or has a gradient that no kernel can read."""
    if is_grad_enabled() or needs_standard_operators() or type(grad_output) not in OPERATOR_TYPES:
        return True
    if is_dynamo_compiling() or type(grad_output) not in PLAIN_TYPES or grad_output.is_meta:
        return False
    return not kernels.are_readable(grad_output)  # it is batched, say, or a ZeroTensor

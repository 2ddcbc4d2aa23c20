"""The operators' namespace, ``torch.ops.glu_ext``, and what all of them share.

Dynamo records one composite for each call, so it guards little of our code. Compilation traces the
composite and its autograd away, and leaves bare operators, which go from the dispatcher to C++.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_dynamo_compiling
from torch.fx.traceback import get_current_meta

from .extension import kernels
from .torch_private import (
    OPERATOR_TYPES,
    PLAIN_TYPES,
    below_autograd,
    dispatch_modes,
    is_plain_eager,
    is_transforming,
    needs_standard_operators,
)

_library = torch.library.Library("glu_ext", "DEF")
_Function = Callable[..., Any]


def define_bare(schema: str, *, kernel: str, fake: _Function) -> Any:
    """An operator that has no derivative, on the extension's ``kernel``."""
    name = _library.define(schema, tags=torch.Tag.pt2_compliant_tag)
    torch.library.register_fake(f"glu_ext::{name}", fake, lib=_library)
    if kernels:
        kernels.register_kernel(name, kernel)
    return getattr(torch.ops.glu_ext, name).default


def define_differentiable(
    schema: str, *, kernel: str, fake: _Function, differentiable: _Function
) -> Any:
    """The same with ``differentiable``, which serves where autograd or a transform follows."""
    operator = define_bare(schema, kernel=kernel, fake=fake)

    def autograd(*arguments: Any) -> Any:
        if is_transformed(arguments) or needs_gradients(arguments):
            return differentiable(*arguments)
        with below_autograd():
            return operator(*arguments)

    _library.impl(operator, autograd, "Autograd")
    return operator


def define_composite(schema: str, function: _Function) -> Any:
    """An operator that stands for those that ``function`` calls."""
    name = _library.define(schema, tags=torch.Tag.pt2_compliant_tag)
    _library.impl(name, function, "CompositeImplicitAutograd")
    return getattr(torch.ops.glu_ext, name).default


def optional_tensors(count: int) -> str:
    """Results in a schema. A list of tensors would never be freed: see csrc/operators/stack.h."""
    return f"({', '.join(['Tensor?'] * count)})"


def as_bits(needs: Sequence[bool]) -> int:
    """As operators take them, since a list takes longer to pass. The first is the lowest bit."""
    return sum(1 << index for index, need in enumerate(needs) if need)


def from_bits(bits: int, count: int) -> list[bool]:
    return [bool(bits >> index & 1) for index in range(count)]


def is_in_compiled_checkpoint() -> bool:
    """It is a dispatch mode, or without a policy in PyTorch 2.10, a tag on the graph's node."""
    return bool(dispatch_modes()) or "recompute" in get_current_meta()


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


def drop_none(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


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

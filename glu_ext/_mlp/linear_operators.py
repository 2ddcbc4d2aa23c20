"""`linear` in compiled graphs."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime.checks import DTYPES
from .._runtime.extension import kernels
from .._runtime.operators import (
    as_bits,
    as_dense,
    define_bare,
    drop_none,
    from_bits,
    is_in_compiled_checkpoint,
    is_transformed,
    needs_gradients,
    optional_tensors,
    wants_torch_form,
)
from .._runtime.torch_private import bare_apply, size_hint
from . import backward

_CPU = -1  # to the extension
# With fewer multiplications, Inductor's call of the library is through before our operator is.
_WORTH_AN_OPERATOR = 1 << 17


def _forward_fake(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _backward_fake(grad_output: Tensor, needs: int, x: Any, weight: Any) -> tuple[Any, ...]:
    *leading, outputs = grad_output.shape
    inputs = [tensor.shape[-1] for tensor in drop_none([x, weight])][:1]
    shapes = (*leading, *inputs), (outputs, *inputs), (outputs,)
    wanted = zip(shapes, from_bits(needs, len(shapes)), strict=True)
    return tuple(grad_output.new_empty(shape) if need else None for shape, need in wanted)


_forward = define_bare(
    "_linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    kernel="linear_forward",
    fake=_forward_fake,
)
_backward = define_bare(
    "_linear_backward(Tensor grad_output, int needs, Tensor? x, Tensor? weight) "
    f"-> {optional_tensors(3)}",
    kernel="linear_backward",
    fake=_backward_fake,
)


class TracedFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        need_x, need_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if need_weight else None, weight if need_x else None)
        return _forward(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        grad_output, needs = as_dense(grad_output), ctx.needs_input_grad
        x, weight = ctx.saved_tensors
        if wants_torch_form(grad_output):
            return backward.of_linear(grad_output, x, weight, needs)
        return _backward(grad_output, as_bits(needs), x, weight)


_traced = bare_apply(TracedFunction)


def _fits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    alike = all(
        t.is_cpu and t.dtype == x.dtype and t.layout is torch.strided
        for t in drop_none([x, weight, bias])
    )
    return (
        alike
        and x.dtype in DTYPES
        and x.ndim > 0
        and weight.shape[1:] == x.shape[-1:]
        and (bias is None or bias.shape == weight.shape[:1])
    )


def _gains(x: Tensor, weight: Tensor) -> bool:
    """By the sizes that the graph is first compiled for."""
    sizes = [size_hint(size) for size in (math.prod(x.shape[:-1]), *weight.shape)]
    dtype = str(x.dtype).removeprefix("torch.")
    product, machine = kernels.Product("linear", dtype, *sizes), kernels.machine_for(_CPU, dtype)
    is_large = math.prod(sizes) >= _WORTH_AN_OPERATOR
    return is_large and kernels.choose_route(product, machine) != "library"


def trace(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The product, as the operator that a compiled graph is to hold."""
    # A checkpoint's policy knows products as `aten.mm`.
    is_wanted_as_mm = is_transformed((x, weight, bias)) or is_in_compiled_checkpoint()
    if is_wanted_as_mm or not (_fits(x, weight, bias) and _gains(x, weight)):
        return F.linear(x, weight, bias)
    return (_traced if needs_gradients((x, weight, bias)) else _forward)(x, weight, bias)

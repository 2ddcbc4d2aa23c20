"""Every private PyTorch name that the package uses. tests/test_torch_private.py checks each."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# The types that can be given to a custom operator: other subclasses would not know it.
OPERATOR_TYPES = (*PLAIN_TYPES, FakeTensor, FunctionalTensor)

any_requires_grad: Callable[..., bool] = torch._C._any_requires_grad  # type: ignore[attr-defined]
has_storage = torch._C._has_storage
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_mode = torch._C._is_torch_function_mode_enabled
_in_functorch = torch._C._are_functorch_transforms_active
_in_jit_trace = torch._C._is_tracing


def is_plain_eager() -> bool:
    """Whether nothing watches or transforms operators, so that a kernel can be called directly."""
    return not (
        is_dynamo_compiling()
        or _dispatch_modes()
        or _in_functorch()
        or forward_ad._current_level >= 0
        or _in_jit_trace()
        or (_has_function_mode() and not _only_sets_default_device())
    )


def _only_sets_default_device() -> bool:
    return all(type(mode) is DeviceContext for mode in _get_current_function_mode_stack())


def needs_standard_operators() -> bool:
    """Whether a transform or an exporter is at work that knows only PyTorch's own operators."""
    return (
        _in_functorch()
        or forward_ad._current_level >= 0
        or torch.compiler.is_exporting()
        or torch.jit.is_tracing()
    )


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """``function.apply`` less its Python wrapper, which serves functorch and costs 3 µs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]

"""Every private PyTorch name that the package uses. tests/test_torch_private.py checks each."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes

_F = TypeVar("_F", bound=Callable[..., Any])

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# The types that can be given to a custom operator: other subclasses would not know it.
OPERATOR_TYPES = (*PLAIN_TYPES, FakeTensor, FunctionalTensor)

below_autograd = torch._C._AutoDispatchBelowAutograd
has_storage = torch._C._has_storage
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
without_dispatch_modes = _disable_current_modes
_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_mode = torch._C._is_torch_function_mode_enabled
_in_functorch = torch._C._are_functorch_transforms_active
_in_jit_trace = torch._C._is_tracing


def constant_when_compiled(function: _F) -> _F:
    """``torch.compiler.assume_constant_result``, without the second it takes to import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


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


def are_addressable(tensors: list[Tensor]) -> bool:
    """Whether a kernel can be called directly on the tensors' memory."""
    return is_plain_eager() and all(
        type(t) in PLAIN_TYPES and not (t.is_meta or t.is_neg()) for t in tensors
    )


def are_plain_gradients(gradients: list[Tensor]) -> bool:
    """Whether they are addressable, in a backward pass that is not differentiated or batched."""
    return (
        not torch.is_grad_enabled()
        and are_addressable(gradients)
        and all(map(has_storage, gradients))
    )


def _only_sets_default_device() -> bool:
    return all(type(mode) is DeviceContext for mode in _get_current_function_mode_stack())


@constant_when_compiled
def _is_exporting() -> bool:
    """Kept from Dynamo, which before PyTorch 2.12 takes ``is_exporting()`` to be always true."""
    return torch.compiler.is_exporting()


def needs_standard_operators() -> bool:
    """Whether a transform or an exporter is at work that knows only PyTorch's own operators."""
    return (
        _in_functorch()
        or forward_ad._current_level >= 0
        or _is_exporting()
        or torch.jit.is_tracing()
    )


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """``function.apply`` less its Python wrapper, which serves functorch and costs 3 µs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def with_children(module: torch.nn.Module, others: dict[str, torch.nn.Module]) -> torch.nn.Module:
    """A shallow copy of ``module`` in which ``others`` take the place of those submodules."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _modules=module._modules | others)
    return twin


def parameters_if_unhooked(module: torch.nn.Module) -> dict[str, torch.nn.Parameter | None] | None:
    """The module's own parameters, or None if calling it would run a hook of any kind."""
    hooks = torch.nn.modules.module
    if (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
    ):
        return None
    return module._parameters


def children(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """The live table of submodules; reading one as an attribute takes ten times as long."""
    return module._modules  # type: ignore[return-value]


def may_mutate_saved_tensors() -> bool:
    """Inside ``allow_mutation_on_saved_tensors``, which misses a saved view that has an offset."""
    return torch.autograd.graph._allow_mutation_on_saved_tensors_enabled


def in_backward() -> bool:
    """Whether the autograd engine is running, as it is when a checkpoint repeats a forward."""
    return torch._C._current_graph_task_id() != -1


def _has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and torch._C._get_mkldnn_enabled()


@functools.cache
def _stock_gemm_dtypes() -> set[torch.dtype]:
    fast = {
        torch.float64: True,
        # MKL, the stock choice on x86, reaches under half of oneDNN's rate on AMD.
        torch.float32: not torch.backends.mkl.is_available(),
        torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported(),
        torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported(),
    }
    return {dtype for dtype in fast if fast[dtype]}


def cpu_has_fast_gemm(dtype: torch.dtype) -> bool:
    """Whether ``torch.mm`` is as good as oneDNN in float32 would be, or there is no oneDNN."""
    return not _has_onednn() or dtype in _stock_gemm_dtypes()


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``F.linear`` by oneDNN, in float32, with a dense weight and no empty dimension."""
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")

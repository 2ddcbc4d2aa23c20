"""`linear`: one projection by itself, on our kernels wherever they beat `F.linear`."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.jit import is_tracing

from .._runtime import backend
from .._runtime.autocast import as_autocast_would, may_autocast
from .._runtime.checkpointing import as_in_first_pass, is_repeating
from .._runtime.extension import kernels
from .._runtime.interception import are_products_replaced, takes_operator
from .._runtime.operators import are_addressable, define_composite, needs_gradients
from .._runtime.torch_private import is_plain_eager
from . import graph, linear_operators

# With fewer multiplications, a node in Python takes longer than our products save.
_WORTH_A_NODE = 1 << 24


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, with its results and its errors, on our kernels where they gain.

    Args:
        x: ``(..., in_features)``.
        weight: ``(out_features, in_features)``. It may be the transpose of a tensor that is stored
            the other way round.
        bias: ``(out_features,)``.
    """
    if is_dynamo_compiling():
        return _record(x, weight, bias)
    is_direct = backend.prefers_native and is_plain_eager() and not are_products_replaced()
    if (
        is_direct
        and not may_autocast()
        and not (is_grad_enabled() and kernels.any_requires_grad(x, weight, bias))
    ):
        return _infer(x, weight, bias)
    return F.linear(x, weight, bias) if is_tracing() else _run((x, weight, bias), is_direct)


def _record(*given: Any) -> Tensor:
    """For Dynamo. Autocast's casts come first: a composite may be traced with autocast off."""
    if given[1] is None or not takes_operator(*given):
        return F.linear(*given)
    if not may_autocast():
        return _composite(*given)
    tensors = as_autocast_would(given)
    return F.linear(*given) if tensors is given else _composite(*tensors)


def _decompose(*tensors: Any) -> Tensor:
    is_real = are_addressable(tensors)  # with a back end that runs Dynamo's graph as it is
    return linear(*tensors) if is_real else linear_operators.trace(*tensors)


_composite = define_composite("linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor", _decompose)


def _infer(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result = kernels.linear(x, weight, bias, True)
    return F.linear(x, weight, bias) if result is None else result


def _run(given: Sequence[Any], is_direct: bool) -> Tensor:
    tensors = as_autocast_would(given) if is_direct else given
    if not needs_gradients(given):
        return _infer(*tensors) if is_direct else F.linear(*given)
    x, weight, bias = tensors
    is_native = (
        is_direct
        and kernels.is_own_linear(*tensors)
        and x.is_cpu
        and x.numel() * weight.shape[0] >= _WORTH_A_NODE
    )
    if not as_in_first_pass(linear, is_native, unfused=False):
        return F.linear(*tensors)
    if not is_direct:  # a checkpoint's repeat, under a mode that its first pass lacked
        x, weight, bias = as_autocast_would(given)
    return graph.train_linear(x, weight, bias, is_native, is_repeating())

"""Whether someone has put code of their own in the way of PyTorch's operators.

A kernel of ours would go past that code, so the callers then use the operators.
"""

from collections.abc import Iterable
from types import BuiltinFunctionType
from typing import Any

import torch.nn.functional as F
from torch.compiler import is_dynamo_compiling

from .backend import is_usual_when_compiled
from .torch_private import (
    IS_STATE_KNOWN,
    constant_when_compiled,
    dispatch_modes,
    has_function_mode,
    has_python_kernel,
)

_DISPATCH_KEYS = (
    *("", "Autograd", "CompositeImplicitAutograd", "CompositeExplicitAutograd"),
    *(f"{layer}{device}" for layer in ("", "Autograd", "Autocast") for device in ("CPU", "CUDA")),
)
# None, if it had been replaced before this import.
_STOCK_LINEAR = F.linear if isinstance(F.linear, BuiltinFunctionType) else None


def kernel_keys(operators: Iterable[str]) -> frozenset[str]:
    """The names under which `torch.library` would override these operators of ATen."""
    return frozenset(f"aten/{name}/{key}" for name in operators for key in _DISPATCH_KEYS)


# Not `bmm`, for which PyTorch itself registers a kernel in this way from 2.14 on.
_PRODUCTS = kernel_keys(["mm", "addmm", "matmul", "linear"])


@constant_when_compiled
def has_product_override() -> bool:
    return has_python_kernel(_PRODUCTS)


def are_products_replaced() -> bool:
    """Whether ``F.linear`` or the kernel of a matrix product is not PyTorch's own."""
    return F.linear is not _STOCK_LINEAR or has_product_override()


def has_foreign_mode() -> bool:
    """Whether a mode is on that may change what an operator does.

    Those of selective checkpointing only store and replay results, ours as well as any.
    """
    if not IS_STATE_KNOWN or has_function_mode():
        return True
    if is_dynamo_compiling():  # which leaves code under a dispatch mode uncompiled
        return False
    return any(type(mode).__module__ != "torch.utils.checkpoint" for mode in dispatch_modes())


def takes_operator(*tensors: Any) -> bool:
    """Whether Dynamo may record an operator of ours for the products of these arguments."""
    return (
        is_usual_when_compiled(*tensors) and not are_products_replaced() and not has_function_mode()
    )

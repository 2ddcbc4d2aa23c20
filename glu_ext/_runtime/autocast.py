"""Casts the operands of a matrix product as autocast does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_autocast_enabled

from .torch_private import OPERATOR_TYPES, constant_when_compiled, is_plain_eager


def may_autocast() -> bool:
    """Whether autocast is on for any device that has kernels."""
    return is_autocast_enabled("cpu") or is_autocast_enabled("cuda")


@constant_when_compiled  # which some releases of Dynamo can't trace
def _has_autocast(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type)


def autocast_dtype(x: Any) -> torch.dtype | None:
    """What autocast would make of ``x`` and the weights in ``F.linear``, if it is on."""
    if not isinstance(x, Tensor) or x.dtype == torch.float64:
        return None
    device = x.device.type
    if _has_autocast(device) and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


class _Catcher(Tensor):
    """An operand that stops an operator after autocast, and hands out the first argument."""

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result: Any = torch.empty(0, device="cpu")
        result.caught = args[0]
        return result


_CATCHER = torch.empty(0, 0, 0, dtype=torch.int8, device="cpu").as_subclass(_Catcher)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """``tensor`` in autocast's ``dtype``.

    Autocast casts a parameter once in its region, and every product shares that copy. Nothing but
    an operator can ask for it, so this starts one that saves nothing and stops it before it runs.
    """
    if (
        tensor.dtype is torch.float32
        and tensor.requires_grad
        and is_plain_eager()
        and tensor.is_leaf
    ):
        return torch.addbmm(tensor, _CATCHER, _CATCHER).caught  # type: ignore[attr-defined]
    return tensor.to(dtype)


def as_autocast_would(operands: Sequence[Any]) -> Sequence[Any]:
    """The operands of `F.linear`, cast. If one is unusual, all are left for autocast to see to."""
    first = operands[0]
    dtype = autocast_dtype(first)
    if dtype is None or not all(t is None or _is_castable(t, first.device) for t in operands):
        return operands
    return [None if tensor is None else cast(tensor, dtype) for tensor in operands]


def _is_castable(tensor: Any, device: torch.device) -> bool:
    return (
        type(tensor) in OPERATOR_TYPES
        and tensor.is_floating_point()
        and tensor.dtype is not torch.float64
        and tensor.layout is torch.strided
        and tensor.device == device
    )

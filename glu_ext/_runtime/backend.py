"""Chooses what computes a call."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .extension import has_kernels, kernels
from .torch_private import (
    OPERATOR_TYPES,
    PLAIN_TYPES,
    constant_when_compiled,
    needs_standard_operators,
)

_BACKENDS = ("native", "torch", "reference")

_lock = threading.Lock()
_open_blocks: dict[object, str] = {}

chosen: str | None = None
prefers_native = kernels is not None


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Compute with ``"native"``, ``"torch"`` or ``"reference"`` inside the block, in all threads.

    By default, native kernels run where there are some. With ``"native"`` it is an error if the
    device has none.
    """
    if name not in _BACKENDS:
        raise ValueError(f"unknown back end {name!r}; use one of {', '.join(_BACKENDS)}")
    block = object()
    _update(block, name)
    try:
        yield
    finally:
        _update(block, None)


def _update(block: object, name: str | None) -> None:
    """Opens or closes a block. The newest open one counts: threads close theirs in any order."""
    global chosen, prefers_native
    with _lock:
        if name is None:
            del _open_blocks[block]
        else:
            _open_blocks[block] = name
        chosen = next(reversed(_open_blocks.values()), None)
        prefers_native = kernels is not None and chosen in (None, "native")


def backend_for(tensors: Sequence[Tensor]) -> str:
    """The back end for a call on ``tensors``, which are on one device."""
    if chosen == "torch" or needs_standard_operators():
        return "torch"
    if any(type(tensor) not in OPERATOR_TYPES for tensor in tensors):
        return "torch"
    if chosen == "reference":
        return "reference"
    if has_kernels(tensors[0].device):
        return "native"
    if chosen == "native":
        raise RuntimeError(
            f"use_backend('native'): glu_ext was built with no kernels for {tensors[0].device}"
        )
    return "torch"


def is_usual_when_compiled(first: Any, *others: Any) -> bool:
    """Whether Dynamo may record our operator for these arguments without a closer look."""
    kinds = [type(other) for other in others if other is not None]
    return chosen is None and _are_plain(type(first), *kinds) and _takes_operators(first.device)


@constant_when_compiled
def _are_plain(*kinds: type) -> bool:
    return all(kind in PLAIN_TYPES for kind in kinds)


@constant_when_compiled
def _takes_operators(device: torch.device) -> bool:
    return has_kernels(device) and not needs_standard_operators()

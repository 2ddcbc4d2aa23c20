"""Makes a gradient checkpoint's repeat take the routes of its first pass.

A non-reentrant checkpoint matches what the repeat saves to what the first pass saved by position
alone. Routes save different tensors, and a hook or a mode may be on in one pass only.
"""

from collections import Counter, defaultdict
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .torch_private import UnknownCheckpoint, checkpoint_in_progress

_Route = TypeVar("_Route")


# For each checkpoint, the routes by the identity of the function or module that chose them.
_first_passes: WeakKeyDictionary[Any, dict[int, list[Any]]] = WeakKeyDictionary()
# For each repeat, how many of those it has taken.
_replayed: WeakKeyDictionary[Any, Counter[int]] = WeakKeyDictionary()

with torch.inference_mode(False):
    _MARKER = torch.empty(0, 1, 0, device="cpu")


def as_in_first_pass(chooser: object, route: _Route, unfused: _Route) -> _Route:
    """``route``, or in a repeat what ``chooser`` chose at this point of the first pass.

    ``unfused`` is the route that saves what plain PyTorch does, and serves where that is unknown.
    """
    if is_dynamo_compiling() or not torch.is_grad_enabled():
        return route
    try:
        found = checkpoint_in_progress()
    except UnknownCheckpoint:
        return unfused
    if found is None:
        return route
    checkpoint, repeat = found
    key = id(chooser)
    routes = _first_passes.setdefault(checkpoint, defaultdict(list))[key]
    if repeat is None:
        routes.append(route)
        return route
    replayed = _replayed.setdefault(repeat, Counter())
    replayed[key] += 1
    return routes[replayed[key] - 1] if replayed[key] <= len(routes) else unfused


def is_repeating() -> bool:
    """For a fused route, which is never taken in a checkpoint that is unknown."""
    found = checkpoint_in_progress()
    return found is not None and found[1] is not None


def marker() -> Tensor | None:
    """For a fused node to save: in a checkpoint, a tensor of a shape that no model has.

    If the repeat runs other code altogether, as after `unpatch`, the checkpoint then raises an
    error where it might have mixed tensors up.
    """
    try:
        return None if checkpoint_in_progress() is None else _MARKER
    except UnknownCheckpoint:
        return None

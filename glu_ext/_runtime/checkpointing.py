"""Makes a gradient checkpoint's repeat take the routes of its first pass.

A non-reentrant checkpoint matches what the repeat saves to what the first pass saved by position
alone. Routes save different tensors, and a hook or a mode may be on in one pass only.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .torch_private import UnknownCheckpoint, checkpoint_in_progress

_Route = TypeVar("_Route")


@dataclass
class _FirstPass:
    # By the identity of the function or the module that chose them.
    routes: dict[int, list[Any]] = field(default_factory=lambda: defaultdict(list))
    markers: list[Tensor] = field(default_factory=list)


_first_passes: WeakKeyDictionary[Any, _FirstPass] = WeakKeyDictionary()
_replayed: WeakKeyDictionary[Any, Counter[int]] = WeakKeyDictionary()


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
    routes = _first_passes.setdefault(checkpoint, _FirstPass()).routes[key]
    if repeat is None:
        routes.append(route)
        return route
    replayed = _replayed.setdefault(repeat, Counter())
    replayed[key] += 1
    return routes[replayed[key] - 1] if replayed[key] <= len(routes) else unfused


def mark_fused_route() -> bool:
    """Call it before a fused route saves its tensors. Returns whether this is a repeat.

    It saves a tensor of a shape that no model has. If the repeat then runs other code altogether,
    as after `unpatch`, the checkpoint raises an error where it might have mixed tensors up.
    """
    found = checkpoint_in_progress()
    if found is None:
        return False
    checkpoint, repeat = found
    marker = torch.empty((0, 1, 0), device="cpu", requires_grad=True).sin()
    if repeat is None:  # a saved tensor is compared only while its node lives
        _first_passes.setdefault(checkpoint, _FirstPass()).markers.append(marker)
    return repeat is not None

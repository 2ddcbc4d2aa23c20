"""Describes an MLP whose gate is in a child, and whose down projection is in the parent."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class SplitMLP:
    """It is known by the code of both forwards, so a release that changes either is not taken.

    Each is given as the `fingerprint` of _patch/install/joined.py. Given one argument, the parent
    must only call its ``parts`` in turn, and the child only gate its ``projections`` of that.
    """

    parent: str
    child: str
    # From the parent: the child, a dropout or None, the down projection, and any modules that are
    # called after that. None if it has no such parts.
    parts: Callable[[Any], Sequence[Any] | None]
    projections: tuple[str, ...]  # the child's gate and up, or the one that holds both
    unless: str | None = None  # a global function of the child's, which must answer False

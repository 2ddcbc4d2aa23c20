"""The modules that `patch` is told to leave alone."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn


def as_patterns(skip: object) -> tuple[str, ...]:
    """A string is one pattern."""
    given = tuple(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else (skip,)
    for pattern in given:
        if not isinstance(pattern, str):
            raise TypeError(
                "skip must be a glob over module names, such as '*.down_proj', or a list of them; "
                f"got {type(pattern).__name__}"
            )
    return given


class Skipped:
    """The modules that match a pattern under any of their names, and all within them."""

    def __init__(self, model: nn.Module, patterns: tuple[str, ...] = ()) -> None:
        named = list(model.named_modules(remove_duplicate=False)) if patterns else []
        self._patterns: dict[int, str] = {}
        for pattern in patterns:
            matches = [module for name, module in named if fnmatchcase(name, pattern)]
            for module in matches:
                self._patterns.setdefault(id(module), pattern)
            if not matches:
                warnings.warn(
                    f"skip pattern {pattern!r} matches no module. It must match a whole name of "
                    "model.named_modules(), so a name at any depth needs '*.' before it",
                    stacklevel=3,
                )
        matched = (module for _, module in named if id(module) in self._patterns)
        self._within = {id(part) for m in matched for part in m.modules() if part is not m}

    def pattern_of(self, module: nn.Module) -> str | None:
        """The first pattern that names the module, unless it is within another that matches."""
        return None if id(module) in self._within else self._patterns.get(id(module))

    def __contains__(self, module: nn.Module) -> bool:
        return id(module) in self._patterns or id(module) in self._within

    def names_within(self, module: nn.Module) -> tuple[str, ...]:
        named = module.named_modules(remove_duplicate=False) if self._patterns else ()
        return tuple(name for name, part in named if part in self)

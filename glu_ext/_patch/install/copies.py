"""Restores a copy or a pickle of a patched module, which holds no generated code."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from . import classes
from .modules import PICKLED_AS, patch_one
from .runtime import Mode


def _blank(base: Any, recompute: bool | None, *options: Any) -> nn.Module:
    """An empty module that patches itself once it has its state."""
    if not (isinstance(base, type) and issubclass(base, nn.Module)):
        raise TypeError(f"a patched module's class must be a torch.nn.Module, got {base!r}")
    module = base.__new__(base)
    if recompute is None:
        return module
    return _patched_once_it_has_state(module, Mode.restored(recompute, *options))


def _built(
    build: Any, arguments: tuple[Any, ...], recompute: bool, has_state: bool, *options: Any
) -> Any:
    """The same for a class that says itself how it is to be built."""
    module, mode = build(*arguments), Mode.restored(recompute, *options)
    if not isinstance(module, nn.Module) or hasattr(module, classes.PLAN):
        return module
    if has_state:
        return _patched_once_it_has_state(module, mode)
    patch_one(module, mode, set())
    return module


def _patched_once_it_has_state(module: nn.Module, mode: Mode) -> nn.Module:
    base, allowance = type(module), ExitStack()

    def set_state(self: nn.Module, state: Any) -> None:
        allowance.close()
        classes.set_class(self, base)
        self.__setstate__(state)
        patch_one(self, mode, set())

    waiting = classes.subclass(base, {"__setstate__": set_state})
    # With `weights_only`, torch.load gives state only to classes that are allowed, as `base` was.
    allowance.enter_context(
        torch.serialization.safe_globals([(waiting, f"{__name__}.{id(waiting)}")])
    )
    classes.set_class(module, waiting)
    return module


# As both names are in `sys.modules` from the start, a pickle's import of the second never hides
# the function `glu_ext.patch`.
sys.modules["glu_ext.patch"] = sys.modules[PICKLED_AS] = sys.modules[__name__]
_blank.__module__ = _built.__module__ = PICKLED_AS
# Not `_built`, which calls whatever it is given.
torch.serialization.add_safe_globals([_blank])

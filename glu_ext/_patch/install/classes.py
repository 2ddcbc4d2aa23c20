"""Puts rewritten methods on a module, by giving it a subclass of the same name.

Methods set on the instance would be simpler, but a shallow copy, such as `nn.DataParallel` makes,
would then run on the weights of the module that it was copied from.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType
from typing import Any

from torch import nn

MARK = "_glu_ext_plan"  # the attribute of our subclasses that holds their plan


class _Unannounced:
    """Keeps our subclasses out of the registries that ``__init_subclass__`` fills."""

    def __init_subclass__(cls) -> None:
        pass


def subclass(base: type, members: Mapping[str, Any]) -> Any:
    names = {key: getattr(base, key) for key in ("__module__", "__qualname__", "__doc__")}
    return type(base)(base.__name__, (_Unannounced, base), {**names, **members})


def overriding(base: type, name: str, fused: FunctionType) -> Callable[..., Any]:
    """A method that runs ``fused``, until the module is unpatched or the original is replaced."""
    original = getattr(base, name)

    @functools.wraps(original)
    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        current = getattr(base, name)
        valid = current is original and hasattr(type(self), MARK)
        return (fused if valid else current)(self, *args, **kwargs)

    return method


def without_patch(kind: type) -> type:
    """``kind`` less our subclass, which another library may have subclassed in turn (FSDP does)."""
    if MARK in vars(kind):
        return kind.__bases__[-1]
    if not hasattr(kind, MARK):
        return kind
    return rebased(kind, *map(without_patch, kind.__bases__))


def rebased(kind: type, *bases: type) -> type:
    members = {key: v for key, v in vars(kind).items() if key not in ("__dict__", "__weakref__")}
    return type(kind)(kind.__name__, bases, members)


def _original(function: Any) -> Any:
    is_override = getattr(function, "__globals__", None) is globals()
    return function.__wrapped__ if is_override else function


def _kept_methods(module: nn.Module, name: str) -> list[str]:
    """The attributes that hold the module's own method ``name``, as accelerate's hooks keep it."""
    function = _original(getattr(type(module), name, None))
    return [
        key
        for key, value in vars(module).items()
        if type(value) is MethodType
        and value.__self__ is module
        and _original(value.__func__) is function
    ]


def is_bypassed(module: nn.Module, name: str) -> bool:
    """Whether the instance has a method ``name`` that would not lead to its class's."""
    return name in vars(module) and not _kept_methods(module, name)


def set_class(module: nn.Module, kind: type, methods: Mapping[str, Any]) -> None:
    kept = {key: name for name in methods for key in _kept_methods(module, name)}
    object.__setattr__(module, "__class__", kind)
    for key, name in kept.items():
        vars(module)[key] = MethodType(getattr(kind, name), module)

"""Puts rewritten methods on a module, by giving it an overlay: a subclass that passes for its base.

Methods set on the instance would be simpler, but a shallow copy, such as `nn.DataParallel` makes,
would then run on the weights of the module that it was copied from.
"""

from __future__ import annotations

import ast
import functools
import inspect
import re
from collections.abc import Iterable, Mapping
from types import CodeType, FunctionType, MethodType
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from ..._runtime.torch_private import constant_when_compiled
from ..source.decorators import layers_of
from ..source.functions import PREFIX, body_of, build, parse_at

PLAN = "_glu_ext_plan"  # the attribute of an overlay that holds its plan
_BASE = "_glu_ext_base"
_set_type = vars(object)["__class__"].__set__
_overrides: WeakSet[FunctionType] = WeakSet()


def _base_of(kind: Any) -> Any:
    """The class that ``kind`` passes for, which for all but an overlay is itself."""
    return kind.__dict__.get(_BASE, kind)


class _OverlayType(type):
    """Makes ``type(module)`` do whatever the base does, except that it `is` not the base."""

    def __eq__(cls, other: object) -> bool:
        return isinstance(other, type) and _base_of(cls) is _base_of(other)

    def __ne__(cls, other: object) -> bool:
        return not cls == other

    def __hash__(cls) -> int:
        return object.__hash__(_base_of(cls))

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if _BASE in vars(cls):
            return _base_of(cls)(*args, **kwargs)
        return super().__call__(*args, **kwargs)

    def __setattr__(cls, name: str, value: Any) -> None:
        if _BASE in vars(cls) and name not in vars(cls):
            setattr(_base_of(cls), name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(cls, name: str) -> None:
        if _BASE in vars(cls) and name not in vars(cls):
            delattr(_base_of(cls), name)
        else:
            super().__delattr__(name)

    def __instancecheck__(cls, instance: Any) -> bool:
        if _BASE in vars(cls):
            return type.__instancecheck__(_base_of(cls), instance)
        return super().__instancecheck__(instance)

    def __subclasscheck__(cls, other: type) -> bool:
        if _BASE in vars(cls):
            return type.__subclasscheck__(_base_of(cls), other)  # an ABC's own would ask us back
        return super().__subclasscheck__(other)


@functools.cache
def _overlay_type(metaclass: type) -> type:
    if issubclass(_OverlayType, metaclass):
        return _OverlayType
    if issubclass(metaclass, _OverlayType):
        return metaclass
    return type(metaclass.__name__, (_OverlayType, metaclass), {})


class _Unannounced:
    """Keeps our subclasses out of the registries that ``__init_subclass__`` fills."""

    def __init_subclass__(cls) -> None:
        pass


def subclass(base: type, members: Mapping[str, Any], metaclass: Any = None) -> Any:
    """A subclass with the name of its base."""
    copied = ("__module__", "__qualname__", "__doc__", "__firstlineno__")
    names = {key: getattr(base, key) for key in copied if hasattr(base, key)}
    return (metaclass or type(base))(base.__name__, (_Unannounced, base), {**names, **members})


def _visible_class(module: nn.Module) -> type:
    """Dynamo looks for methods in this class, and has to find the overlay's."""
    return type(module) if torch.compiler.is_compiling() else _base_of(type(module))


def overlay(base: type, members: Mapping[str, Any], on_new_class: Any) -> Any:
    """Its instances' ``__class__`` is ``base``, and setting that calls ``on_new_class``."""
    visible = property(_visible_class, on_new_class)
    kind = subclass(base, {**members, "__class__": visible}, _overlay_type(type(base)))
    type.__setattr__(kind, _BASE, base)  # last, so that a metaclass has set up the overlay itself
    return kind


def overriding(base: type, name: str, fused: FunctionType) -> FunctionType:
    """A method that runs ``fused``, until the module is unpatched or the original is changed.

    To `inspect` it has the original's source and globals.
    """
    original = getattr(base, name)
    layers = layers_of(original)
    codes = [(function, function.__code__) for function in layers]
    defaults = [(f, f.__defaults__, f.__kwdefaults__) for f in layers]

    @constant_when_compiled  # Dynamo can't tell whether two tuples are the same object
    def has_same_defaults() -> bool:
        return all(
            f.__defaults__ is given and f.__kwdefaults__ is named for f, given, named in defaults
        )

    def choose(module: nn.Module) -> Any:
        current = getattr(base, name)
        if current is not original or not hasattr(type(module), PLAN):
            return current
        for function, code in codes:  # IPython's autoreload changes it in place
            if function.__code__ is not code:
                return current
        return fused if has_same_defaults() else current

    line = original.__code__.co_firstlineno
    place = ast.Pass(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)
    body = parse_at(f"return {PREFIX}choose(self)(self, *args, **kwargs)", place)
    method = build("self, /, *args, **kwargs", body, original, {f"{PREFIX}choose": choose})
    _overrides.add(method)
    functools.update_wrapper(method, original)
    return method


def without_patch(kind: type) -> type:
    """``kind`` less our overlay, which someone may have subclassed in turn."""
    if _BASE in vars(kind):
        return without_patch(_base_of(kind))
    if not hasattr(kind, PLAN):
        return kind
    members = {key: v for key, v in vars(kind).items() if key not in ("__dict__", "__weakref__")}
    return type(kind)(kind.__name__, tuple(map(without_patch, kind.__bases__)), members)


def _original(function: Any) -> Any:
    is_override = isinstance(function, FunctionType) and function in _overrides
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


def set_class(module: nn.Module, kind: type, methods: Iterable[str] = ()) -> None:
    kept = {key: name for name in methods for key in _kept_methods(module, name)}
    _set_type(module, kind)
    for key, name in kept.items():
        if getattr(kind, name, None) in _overrides or vars(module)[key].__func__ in _overrides:
            vars(module)[key] = MethodType(getattr(kind, name), module)


def method_that_needs_exact_type(kind: type, rewritten: Iterable[str]) -> str | None:
    """The name of a method that could tell an overlay from ``kind``, if there is one.

    In a rewritten method, any use of its own class but for the name counts. ``self.__class__``
    counts too, as it is the overlay in compiled code.
    """
    for owner in kind.__mro__[: kind.__mro__.index(nn.Module)]:
        for name, member in vars(owner).items():
            function = member.fget if isinstance(member, property) else member
            if name != "__init__" and isinstance(function, FunctionType):
                code = getattr(inspect.unwrap(function), "__code__", function.__code__)
                if _needs_exact_type(code, name in rewritten):
                    return name
    return None


@functools.lru_cache(maxsize=4096)
def _needs_exact_type(code: CodeType, is_rewritten: bool) -> bool:
    if not {"type", "__class__"} & set(code.co_names) or not code.co_argcount:
        return False
    body = body_of(code)
    if body is None:
        return "super" in code.co_names
    name = code.co_varnames[0]
    own = rf"(\btype\({name}\)|\b{name}\.__class__\b)"
    pattern = (
        rf"{own}(?!\.__(qual)?name__)"
        if is_rewritten
        else rf"(super\(| is | is not ){own}|{own} is "
    )
    return re.search(pattern, "\n".join(map(ast.unparse, body))) is not None

"""Puts rewritten methods on a module, by giving it an overlay: a subclass that passes for its base.

Methods set on the instance would be simpler, but a shallow copy, such as `nn.DataParallel` makes,
would then run on the weights of the module that it was copied from.
"""

from __future__ import annotations

import ast
import copyreg
import functools
import inspect
import operator
import threading
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from ..._runtime.torch_private import constant_when_compiled
from ..source.decorators import layers_of
from ..source.functions import PREFIX, build, parse_at

PLAN = "_glu_ext_plan"  # the attribute of an overlay that holds its plan
_BASE = "_glu_ext_base"
_REPLACED = "_glu_ext_replaced"  # what the base had under each name that was set through it
_set_type = vars(object)["__class__"].__set__
_overrides: WeakKeyDictionary[Any, FunctionType] = WeakKeyDictionary()  # to their originals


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

    @property
    def __signature__(cls) -> inspect.Signature | None:
        return inspect.signature(_base_of(cls)) if _BASE in vars(cls) else None

    def __setattr__(cls, name: str, value: Any) -> None:
        if _BASE not in vars(cls):
            return super().__setattr__(name, value)
        base = _base_of(cls)
        if name in vars(base):
            vars(cls)[_REPLACED].setdefault(name, vars(base)[name])
        setattr(base, name, _original(value))

    def __delattr__(cls, name: str) -> None:
        if _BASE not in vars(cls):
            super().__delattr__(name)
        elif name in vars(cls)[_REPLACED]:  # `unittest.mock` undoes its change in this way
            setattr(_base_of(cls), name, vars(cls)[_REPLACED].pop(name))
        else:
            delattr(_base_of(cls), name)

    def __instancecheck__(cls, instance: Any) -> bool:
        if _BASE in vars(cls):
            return type.__instancecheck__(_base_of(cls), instance)
        return super().__instancecheck__(instance)

    def __subclasscheck__(cls, other: type) -> bool:
        if _BASE in vars(cls):
            return type.__subclasscheck__(_base_of(cls), other)  # an ABC's own would ask us back
        return super().__subclasscheck__(other)


def _reduce_class(kind: type) -> Any:
    return (operator.getitem, ([_base_of(kind)], 0)) if _BASE in vars(kind) else kind.__qualname__


@functools.cache
def _overlay_type(metaclass: type) -> type:
    if issubclass(metaclass, _OverlayType):
        return metaclass
    combined: type = _OverlayType
    if metaclass is not type:
        combined = type(metaclass.__name__, (_OverlayType, metaclass), {})
    copyreg.pickle(combined, _reduce_class)
    return combined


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
    kind = subclass(
        base, {**members, "__class__": visible, _REPLACED: {}}, _overlay_type(type(base))
    )
    type.__setattr__(kind, _BASE, base)  # last, so that a metaclass has set up the overlay itself
    return kind


def overriding(base: type, name: str, fused: Callable[..., Any]) -> FunctionType:
    """A method that runs ``fused``, until the module is unpatched or the original is changed.

    To `inspect` it has the original's source and globals.
    """
    original = getattr(base, name)
    replaced_calls: set[tuple[int, int]] = set()
    layers = layers_of(original)
    codes = [(function, function.__code__) for function in layers]
    defaults = [(f, f.__defaults__, f.__kwdefaults__) for f in layers]

    @constant_when_compiled  # Dynamo can't tell whether two tuples are the same object
    def has_same_defaults() -> bool:
        for function, given, named in defaults:  # `all` would take three times as long
            if function.__defaults__ is not given or function.__kwdefaults__ is not named:
                return False
        return True

    def run_replacement(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """The class's new method may wrap this one, which it took for the original."""
        call = id(module), threading.get_ident()
        if call in replaced_calls:
            return original(module, *args, **kwargs)
        replaced_calls.add(call)
        try:
            return getattr(base, name)(module, *args, **kwargs)
        finally:
            replaced_calls.remove(call)

    def choose(module: nn.Module) -> Any:
        current = getattr(base, name)
        if current is not original:
            return current if is_dynamo_compiling() else run_replacement
        if not hasattr(type(module), PLAN):
            return current
        for function, code in codes:  # IPython's autoreload changes it in place
            if function.__code__ is not code:
                return current
        return fused if has_same_defaults() else current

    line = original.__code__.co_firstlineno
    place = ast.Pass(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)
    body = parse_at(f"return {PREFIX}choose(self)(self, *args, **kwargs)", place)
    method = build("self, /, *args, **kwargs", body, original, {f"{PREFIX}choose": choose})
    _overrides[method] = original
    functools.update_wrapper(method, original)
    if len(layers) > 1:  # a decorator may keep state in its wrapper's attributes
        method.__dict__ = original.__dict__
    else:
        vars(method)["__signature__"] = inspect.signature(original)  # for `getfullargspec`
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
    return _overrides.get(function, function) if isinstance(function, FunctionType) else function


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
        function = getattr(kind, name, None)
        if function not in _overrides:
            function = _original(vars(module)[key].__func__)
        vars(module)[key] = MethodType(function, module)  # type: ignore[arg-type]

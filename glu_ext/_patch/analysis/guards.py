"""What the analysis takes for granted, as data. A patched method tests it on every call."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..._runtime.interception import kernel_keys
from ..._runtime.torch_private import constant_when_compiled, has_python_kernel
from ...nn._projections import is_stock

# The ways to an object at run time.


@dataclass(frozen=True)
class Name:
    """As the method sees it."""

    name: str


@dataclass(frozen=True)
class Attribute:
    owner: Path
    name: str


@dataclass(frozen=True)
class Item:
    owner: Path
    key: int | str


@dataclass(frozen=True, eq=False)
class Literal:
    value: Any

    def __eq__(self, other: object) -> bool:  # 1, 1.0 and True all differ
        return isinstance(other, Literal) and repr(self.value) == repr(other.value)

    def __hash__(self) -> int:
        return hash(repr(self.value))


@dataclass(frozen=True, eq=False)
class Held:
    """An object that the patched method keeps."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Held) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


@dataclass(frozen=True)
class Contents:
    """What a closure's cell holds."""

    cell: Held


Path = Name | Attribute | Item | Literal | Held | Contents


@dataclass(frozen=True)
class Guard:
    """Holds while ``test`` is true of the objects at ``arguments``."""

    test: Callable[..., bool]
    arguments: tuple[Path, ...]

    def through(self, shortcuts: Mapping[Path, Path]) -> Guard:
        """The same guard, with some beginnings of paths replaced."""

        def moved(path: Path) -> Path:
            if path in shortcuts:
                return shortcuts[path]
            return (
                replace(path, owner=moved(path.owner))
                if isinstance(path, (Attribute, Item))
                else path
            )

        return Guard(self.test, tuple(map(moved, self.arguments)))


def path_of(node: ast.expr) -> Path:
    """For an expression like ``a`` or ``a.b.c``."""
    if isinstance(node, ast.Attribute):
        return Attribute(path_of(node.value), node.attr)
    assert isinstance(node, ast.Name)
    return Name(node.id)


def expression_of(part: Guard | Path, name_of: Callable[[Any], str]) -> ast.expr:
    """``name_of`` gives the name by which the code will know an object."""
    written = functools.partial(expression_of, name_of=name_of)
    match part:
        case Name(name):
            return ast.Name(name, ast.Load())
        case Attribute(owner, name):
            return ast.Attribute(written(owner), name, ast.Load())
        case Item(owner, key):
            return ast.Subscript(written(owner), ast.Constant(key), ast.Load())
        case Literal(value):
            return ast.Constant(value)
        case Held(value):
            return ast.Name(name_of(value), ast.Load())
        case Contents(Held(cell)):
            return ast.Call(written(Held(_reader_of(cell))), [], [])
        case Guard(operator.is_ | operator.is_not as test, (left, right)):
            sign = ast.Is() if test is operator.is_ else ast.IsNot()
            return ast.Compare(written(left), [sign], [written(right)])
    return ast.Call(written(Held(part.test)), list(map(written, part.arguments)), [])


def _reader_of(cell: Any) -> FunctionType:
    """Dynamo can't run a function once it has seen one of its cells as an object."""
    return FunctionType((lambda: cell).__code__, globals(), closure=(cell,))


# The tests.

_TENSOR_METHODS = {name: getattr(Tensor, name) for name in dir(Tensor)}
_MAY_BE_IDLE = (nn.Dropout, nn.Identity)


def equals(value: Any, expected: Any) -> bool:
    return type(value) is type(expected) and value == expected


def is_uncompiled() -> bool:
    return not is_dynamo_compiling()


def is_method(value: Any) -> bool:
    return type(value) is MethodType


def is_partial(value: Any, keywords: tuple[str, ...]) -> bool:
    return type(value) is functools.partial and not value.args and tuple(value.keywords) == keywords


def has_code(value: Any, code: CodeType) -> bool:
    return type(value) is FunctionType and value.__code__ is code


@constant_when_compiled
def is_stock_operation(operation: str, *methods: str) -> bool:
    """Whether its kernels, and these methods of `Tensor` that lead to it, are PyTorch's own."""
    for name in methods:
        if getattr(Tensor, name, None) is not _TENSOR_METHODS.get(name):
            return False
    return not has_python_kernel(_keys_of(operation))


@functools.cache
def _keys_of(operation: str) -> frozenset[str]:
    overloads = [operation, f"{operation}_", f"{operation}.Tensor", f"{operation}_backward"]
    return kernel_keys(name for name in overloads if _is_operator(name))


def _is_operator(name: str) -> bool:
    packet, _, overload = name.partition(".")
    return hasattr(getattr(torch.ops.aten, packet, None), overload or "default")


def can_be_idle(module: Any) -> bool:
    return type(module) in _MAY_BE_IDLE


def is_idle(module: Any) -> bool:
    """Whether calling ``module`` would only hand its input back."""
    if not is_stock(module, *_MAY_BE_IDLE):
        return False
    return type(module) is nn.Identity or not module.training or module.p == 0

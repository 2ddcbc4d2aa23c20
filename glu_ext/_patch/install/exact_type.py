"""Finds methods that could tell a module's overlay from its class.

In compiled code even ``self.__class__`` is the overlay, and tables of classes go by identity.
"""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Iterator
from types import CodeType

from torch import nn

from ..source.functions import body_of

_OF_THE_OVERLAY = {"__dict__", "__bases__", "__base__", "__mro__", "mro", "__subclasses__"}


def method_that_needs_exact_type(kind: type, rewritten: str) -> str | None:
    """The name of such a method of ``kind``, if there is one.

    Any doubtful use of the class counts in ``rewritten`` and the methods that it leads to. In the
    others, only ``super(type(self), self)`` does.
    """
    methods = list(_methods_of(kind))
    reached = [rewritten]
    for name in reached:
        named = (n for own, code, _ in methods if own == name for n in code.co_names)
        reached += [n for n in dict.fromkeys(named) if n not in reached]
    for name, code, takes_class in methods:
        uses = _doubtful_uses(code, takes_class)
        if "super" in uses or (uses and name in reached):
            return name
    return None


def _methods_of(kind: type) -> Iterator[tuple[str, CodeType, bool]]:
    """Each one's name and code, and whether it is a class method."""
    for owner in kind.__mro__[: kind.__mro__.index(nn.Module)]:
        for name, member in vars(owner).items():
            takes_class = isinstance(member, classmethod)
            function = member.fget if isinstance(member, property) else member
            function = member.__func__ if takes_class else function
            if name != "__init__" and inspect.isfunction(function):
                code = getattr(inspect.unwrap(function), "__code__", None)
                if code and code.co_argcount:
                    yield name, code, takes_class


@functools.lru_cache(maxsize=4096)
def _doubtful_uses(code: CodeType, takes_class: bool) -> frozenset[str]:
    """Has "super" if the method hands its own class to that, and "other" for any other doubt."""
    if not takes_class and not {"type", "__class__"} & set(code.co_names):
        return frozenset()
    first, body = code.co_varnames[0], body_of(code)
    if body is None:
        return frozenset(["super" if "super" in code.co_names and not takes_class else "other"])
    spellings = [first] if takes_class else [f"type({first})", f"{first}.__class__"]
    uses = set()
    for parent in (node for statement in body for node in ast.walk(statement)):
        for child in ast.iter_child_nodes(parent):
            if (
                isinstance(child, (ast.Name, ast.Call, ast.Attribute))
                and ast.unparse(child) in spellings
            ):
                uses.add(_kind_of_use(parent, child))
    return frozenset(uses - {"harmless"})


def _kind_of_use(parent: ast.AST, own_class: ast.AST) -> str:
    match parent:
        case ast.Call(ast.Name("super"), [first, *_]):
            return "super" if first is own_class else "harmless"
        case ast.Call(function) if function is own_class:
            return "harmless"
        case ast.Call(ast.Name("isinstance" | "issubclass" | "getattr" | "hasattr")):
            return "harmless"
        case ast.Attribute(attr=name) if name not in _OF_THE_OVERLAY:
            return "harmless"
    return "other"

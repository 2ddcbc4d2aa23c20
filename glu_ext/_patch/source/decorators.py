"""Gets a method out of its decorators, and puts another in its place."""

from __future__ import annotations

import ast
from types import CellType, FunctionType

from .functions import body_of, closure_of

# These go by the identity or the code of their first argument.
_TELL_A_COPY = {"id", "hash", "get", "setdefault", "pop", "index", "add", "getsource"}
_METADATA = ("__name__", "__qualname__", "__module__", "__doc__", "__annotations__")


def _wrapped_variable(function: FunctionType) -> str | None:
    """The name by which a decorator's wrapper knows the function that it wraps."""
    wrapped = getattr(function, "__wrapped__", None)
    if isinstance(wrapped, FunctionType):
        for name, cell in closure_of(function).items():
            if cell != CellType() and cell.cell_contents is wrapped:
                return name
    return None


def layers_of(function: FunctionType) -> list[FunctionType]:
    """``function`` and those that it wraps, for as long as each holds the next in its closure."""
    if _wrapped_variable(function) is None:
        return [function]
    return [function, *layers_of(function.__wrapped__)]  # type: ignore[attr-defined]


def would_notice_a_copy(wrapper: FunctionType) -> bool:
    """Whether ``wrapper`` compares the function inside it, looks it up or reads its code."""
    telling: list[ast.expr] = []
    for statement in body_of(wrapper.__code__) or ():
        for node in ast.walk(statement):
            match node:
                case ast.Attribute(owner, "__code__" | "__closure__"):
                    telling.append(owner)
                case ast.Compare(left, _, others):
                    telling += [left, *others]
                case ast.Subscript(_, key):
                    telling += getattr(key, "elts", [key])
                case ast.Call(ast.Name(name) | ast.Attribute(_, name), [first, *_]):
                    telling += [first] if name in _TELL_A_COPY else []
    variable = _wrapped_variable(wrapper)
    return any(isinstance(node, ast.Name) and node.id == variable for node in telling)


def redecorated(function: FunctionType, core: FunctionType) -> FunctionType:
    """A copy of ``function`` with ``core`` in the place of its innermost layer."""
    name = _wrapped_variable(function)
    if name is not None:
        cells = closure_of(function)
        cells[name] = CellType(redecorated(cells[name].cell_contents, core))
        core = FunctionType(function.__code__, function.__globals__, closure=tuple(cells.values()))
    for key in (*_METADATA, "__defaults__", "__kwdefaults__"):
        setattr(core, key, getattr(function, key))
    core.__dict__ = function.__dict__  # the same one, so that both see a change
    return core

"""Gets a method out of its decorators, and puts another in its place."""

from __future__ import annotations

import ast
from types import CellType, FunctionType

from .functions import body_of, closure_of

# These get as much from a copy of a function as from the function.
_SATISFIED_BY_A_COPY = {
    *("signature", "getfullargspec", "get_type_hints", "get_annotations", "getdoc"),
    *("getattr", "hasattr", "setattr", "callable", "partial"),
}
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
    """Whether ``wrapper`` may do more with the function inside it than run it and read about it."""
    nodes = [node for statement in body_of(wrapper.__code__) or () for node in ast.walk(statement)]
    harmless: list[ast.expr] = []
    for node in nodes:
        if isinstance(node, ast.Attribute) and node.attr not in ("__code__", "__closure__"):
            harmless.append(node.value)
        elif isinstance(node, ast.Call):
            # As a first argument it may be a key, unless the arguments to run it on follow.
            is_run = any(isinstance(a, ast.Starred) or ast.unparse(a) == "self" for a in node.args)
            is_read = ast.unparse(node.func).rpartition(".")[2] in _SATISFIED_BY_A_COPY
            harmless += [node.func, *(node.args if is_run or is_read else node.args[1:])]
    variable = _wrapped_variable(wrapper)
    return any(isinstance(n, ast.Name) and n.id == variable and n not in harmless for n in nodes)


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

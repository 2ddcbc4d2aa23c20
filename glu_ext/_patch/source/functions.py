"""From a function to its syntax tree, and back."""

from __future__ import annotations
import __future__

import ast
import inspect
import tokenize
from collections.abc import Iterable, Mapping
from functools import lru_cache
from types import CellType, CodeType, FunctionType
from typing import Any

from .bytecode import fingerprint
from .decompile import decompile

PREFIX = "_glu_"  # of every name that generated code introduces
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_SEES_VARIABLES = {"locals", "vars", "eval", "exec", "currentframe", "_getframe"}


def parameters(code: CodeType) -> str:
    """The parameter list of ``code``, without defaults."""
    names = iter(code.co_varnames)
    listed = [next(names) for _ in range(code.co_argcount)]
    keywords = [next(names) for _ in range(code.co_kwonlyargcount)]
    if code.co_posonlyargcount:
        listed.insert(code.co_posonlyargcount, "/")
    if code.co_flags & inspect.CO_VARARGS:
        listed.append(f"*{next(names)}")
    elif keywords:
        listed.append("*")
    if code.co_flags & inspect.CO_VARKEYWORDS:
        keywords.append(f"**{next(names)}")
    return ", ".join(listed + keywords)


@lru_cache(maxsize=1024)
def body_of(code: CodeType) -> list[ast.stmt] | None:
    """The statements of a function, or None if they can't be had. Don't change them.

    A file may have been edited since it was imported, so statements count only if they compile
    to the bytecode that is running.
    """
    if code.co_flags & _SUSPENDS or _SEES_VARIABLES.intersection(code.co_names):
        return None
    for guess in (_from_file, _from_bytecode):
        body = guess(code)
        if body and _compiles_to(body, code):
            return body
    return None


def _from_file(code: CodeType) -> list[ast.stmt] | None:
    try:
        lines, first = inspect.getsourcelines(code)
    except (OSError, SyntaxError, tokenize.TokenError):  # no file, or one that has been edited
        return None
    text = "".join(lines)
    is_indented = text[:1].isspace()
    if is_indented:
        text, first = "if 1:\n" + text, first - 1
    statements = _parse("\n" * (first - 1) + text)
    if statements and is_indented:
        statements = statements[0].body
    return statements[0].body if statements and isinstance(statements[0], ast.FunctionDef) else None


def _from_bytecode(code: CodeType) -> list[ast.stmt]:
    try:
        text = decompile(code) or ""
    except IndexError:  # it has lost count of the stack, at an instruction that it took for another
        return []
    return [ast.increment_lineno(node, code.co_firstlineno) for node in _parse(text)]


def _parse(text: str) -> list[Any]:
    try:
        return ast.parse(text).body
    except SyntaxError:
        return []


def _compiles_to(body: list[ast.stmt], code: CodeType) -> bool:
    try:
        return fingerprint(_compile(parameters(code), body, code)) == fingerprint(code)
    except SyntaxError:  # such as a `nonlocal` that the running code doesn't have
        return False


def _compile(
    signature: str, body: list[ast.stmt], like: CodeType, constants: Iterable[str] = ()
) -> CodeType:
    free = ", ".join((*like.co_freevars, *constants))
    head = f"def outer({free}):\n def {PREFIX}function({signature}): pass"
    tree: Any = ast.parse("\n" * (like.co_firstlineno - 2) + head)
    tree.body[0].body[0].body = body
    flags = like.co_flags & __future__.annotations.compiler_flag
    code = compile(tree, like.co_filename, "exec", flags, dont_inherit=True)
    for _ in range(2):
        code = next(inner for inner in code.co_consts if isinstance(inner, CodeType))
    return code.replace(co_name=like.co_name)


def build(
    signature: str, body: list[ast.stmt], like: FunctionType, constants: Mapping[str, Any]
) -> FunctionType:
    """A function that shares the globals and closure of ``like``, and also sees ``constants``."""
    code = _compile(signature, body, like.__code__, constants)
    cells = closure_of(like) | {name: CellType(value) for name, value in constants.items()}
    closure = tuple(cells[name] for name in code.co_freevars)
    return FunctionType(code, like.__globals__, closure=closure)


def closure_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def parse_at(text: str, place: ast.AST) -> list[ast.stmt]:
    """Statements that tracebacks will blame on the line of ``place``."""
    return placed_at(ast.parse(text), place).body


def placed_at(tree: Any, place: ast.AST) -> Any:
    for node in ast.walk(tree):
        ast.copy_location(node, place)
    return tree

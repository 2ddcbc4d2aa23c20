"""Reads bytecode, to check source against it."""

from __future__ import annotations

import dis
from bisect import bisect_left
from types import CodeType
from typing import Any

# These depend on line breaks, or on whether the compiler saw that a name is an import.
_IGNORED = {"CACHE", "COPY_FREE_VARS", "EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL", "RESUME"}
_RENAMED = {"LOAD_METHOD": "LOAD_ATTR", "CALL_METHOD": "CALL", "CALL_FUNCTION": "CALL"}
_PAIRS = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
_OPERATORS = {
    "BINARY_ADD": "+",
    "BINARY_SUBTRACT": "-",
    "BINARY_MULTIPLY": "*",
    "BINARY_TRUE_DIVIDE": "/",
    "BINARY_FLOOR_DIVIDE": "//",
    "BINARY_POWER": "**",
    "BINARY_MATRIX_MULTIPLY": "@",
    "BINARY_SUBSCR": "[]",
}


def instructions(code: CodeType) -> list[tuple[str, Any]]:
    """What ``code`` does, less what varies between compilations of the same function."""
    rows: list[tuple[dis.Instruction, str, Any]] = []
    for at in dis.get_instructions(code):
        name = _RENAMED.get(at.opname, at.opname).replace("_BORROW", "")
        if name in _PAIRS:
            rows += [(at, *half) for half in zip(_PAIRS[name], at.argval, strict=True)]
        elif name == "BINARY_OP" or name in _OPERATORS:
            rows.append((at, "BINARY_OP", _OPERATORS.get(name, at.argrepr)))
        elif name == "KW_NAMES":
            rows.append((at, name, code.co_consts[at.arg or 0]))
        elif name not in _IGNORED:
            rows.append((at, name, at.argval))
    offsets = [at.offset for at, _, _ in rows]
    return [
        (name, bisect_left(offsets, value) if at.opcode in dis.hasjrel + dis.hasjabs else value)
        for at, name, value in rows
    ]


def fingerprint(value: Any) -> Any:
    """Equal for two code objects if they do the same."""
    if isinstance(value, CodeType):
        return [(name, fingerprint(argument)) for name, argument in instructions(value)]
    if isinstance(value, str):
        return repr(value.rpartition(".<locals>.")[2])  # Python 3.10 loads qualified names
    return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)

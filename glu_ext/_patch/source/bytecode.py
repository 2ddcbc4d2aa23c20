"""Reads bytecode: to check source against it, and to stand in for source that is missing."""

from __future__ import annotations

import ast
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


def decompile(code: CodeType) -> str | None:
    """Guess the body of a function that has no branches. The caller must check the guess."""
    stack: list[str] = []
    lines: list[str] = []
    keywords: tuple[str, ...] = ()
    targets: list[str] = []
    unpacking, swapped = 0, False

    def pop(count: int) -> list[str]:
        return [stack.pop() for _ in range(count)][::-1]

    for name, value in instructions(code):
        if name in ("LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF"):
            stack.append(value)
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(f"({ast.unparse(ast.Constant(value))})")
        elif name == "LOAD_ATTR":
            stack.append(f"{stack.pop()}.{value}")
        elif name == "UNARY_NEGATIVE":
            stack.append(f"(-{stack.pop()})")
        elif name == "BINARY_OP":
            left, right = pop(2)
            if value == "[]":
                stack.append(f"{left}[{right[1:-1] if ':' in right else right}]")
            else:
                stack.append(f"({left} {value} {right})")
        elif name == "BUILD_SLICE":
            stack.append(f"({':'.join(pop(value))})")
        elif name == "BUILD_TUPLE":
            items = [item[1:-1] if ":" in item else item for item in pop(value)]
            stack.append(f"({', '.join(items)},)")
        elif name == "KW_NAMES":
            keywords = value
        elif name in ("CALL", "CALL_KW", "CALL_FUNCTION_KW"):
            if name != "CALL":
                keywords = ast.literal_eval(stack.pop())
            labels = [""] * (value - len(keywords)) + [f"{word}=" for word in keywords]
            arguments = ", ".join(map(str.__add__, labels, pop(value)))
            stack.append(f"{stack.pop()}({arguments})")
            keywords = ()
        elif name == "UNPACK_SEQUENCE" and not unpacking:
            unpacking = value
        elif name in ("ROT_TWO", "SWAP"):
            swapped = True
        elif name == "STORE_FAST":
            targets.append(value + "," * bool(unpacking or len(stack) > 1))
            if len(targets) >= (unpacking or len(stack)):
                order = targets if unpacking or swapped else targets[::-1]
                lines.append(f"{' '.join(order)} = {', '.join(pop(len(stack)))}")
                targets, unpacking, swapped = [], 0, False
        elif name in ("POP_TOP", "RETURN_VALUE"):
            lines.append("return " * (name == "RETURN_VALUE") + stack.pop())
        else:
            return None
    return "\n".join(lines)

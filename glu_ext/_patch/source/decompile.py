"""Stands in for source that is missing, as it is for a class typed at a prompt, and for lambdas."""

from __future__ import annotations

import ast
from types import CodeType

from .bytecode import instructions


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
            targets.append(f"{value}," if unpacking or len(stack) > 1 else value)
            if len(targets) >= (unpacking or len(stack)):
                order = targets if unpacking or swapped else targets[::-1]
                lines.append(f"{' '.join(order)} = {', '.join(pop(len(stack)))}")
                targets, unpacking, swapped = [], 0, False
        elif name in ("POP_TOP", "RETURN_VALUE"):
            lines.append(f"return {stack.pop()}" if name == "RETURN_VALUE" else stack.pop())
        else:
            return None
    return "\n".join(lines)

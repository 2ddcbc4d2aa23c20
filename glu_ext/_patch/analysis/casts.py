"""Recognises the casts around a gate, which at most round while the MLP is all of one dtype."""

from __future__ import annotations

import ast
from collections.abc import Collection
from typing import NamedTuple

from .steps import Step, Value


class Cast(NamedTuple):
    steps: list[Step]  # the cast, and the step that reads the dtype for it, if there is one
    source: Value
    result: Value
    like: Value | str | None  # the variable or the path whose dtype it gives; None for `.float()`


def cast_by(step: Step) -> Cast | None:
    """If ``step`` is ``b = a.float()`` or ``b = a.to(c.dtype)``, perhaps in an `if` on dtypes."""
    match step.node:
        case ast.Assign([ast.Name(b)], ast.Call(ast.Attribute(ast.Name(a), "float"), [], [])) if (
            a in step.reads and b in step.writes
        ):
            return Cast([step], step.reads[a], step.writes[b], None)
        case ast.Assign(
            [ast.Name(b)], ast.Call(ast.Attribute(ast.Name(a), "to"), [ast.Name(dtype)], [])
        ) if {a, dtype} <= step.reads.keys() and b in step.writes:
            match reading := step.reads[dtype].step:
                case Step(node=ast.Assign([ast.Name()], ast.Attribute(owner, "dtype"))):
                    c = ast.unparse(owner)
                    like = reading.reads.get(c, c)
                    return Cast([step, reading], step.reads[a], step.writes[b], like)
        case ast.If():
            return _conditional_cast(step)
    return None


def _conditional_cast(step: Step) -> Cast | None:
    match step.node.origin:
        case ast.If(
            test, [ast.Assign([ast.Name(a)], ast.Call(_, [ast.Attribute(owner)])) as line], []
        ) if a in step.reads:
            c = ast.unparse(owner)
            if ast.unparse(line) == f"{a} = {a}.to({c}.dtype)" and _only_looks_at(test, (a, c)):
                return Cast([step], step.reads[a], step.writes[a], step.reads.get(c, c))
    return None


def _only_looks_at(test: ast.expr, tensors: Collection[str]) -> bool:
    """Whether ``test`` does no more than ask for the types and dtypes of ``tensors``."""
    match test:
        case ast.BoolOp(_, parts) | ast.Call(ast.Name("isinstance"), parts, []):
            return all(_only_looks_at(part, tensors) for part in parts)
        case ast.Compare(left, _, others):
            return all(_only_looks_at(part, tensors) for part in (left, *others))
        case ast.Attribute(ast.Name("torch")):
            return True
    return ast.unparse(test).removesuffix(".dtype") in tensors

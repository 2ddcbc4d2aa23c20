"""Elementwise formulas, in the only operations that a gate may be written in."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

# Three times the tanh GELU in plain arithmetic, with every limit and on packed halves.
_LONGEST = 128


class Term(NamedTuple):
    """``operation(*arguments)``; each argument is a term or a constant."""

    operation: str
    arguments: tuple[Any, ...] = ()


def unknown() -> Term:
    """A value that equals no other."""
    return Term("unknown", (object(),))


class Operation(NamedTuple):
    """``compute`` takes a tensor and then ``parameters``, which are given with their defaults."""

    compute: Any
    parameters: Mapping[str, Any] = {}


OPERATIONS = {
    "mul": Operation(lambda a, b: a * b, {"other": None}),
    "add": Operation(lambda a, b: a + b, {"other": None}),
    "sub": Operation(lambda a, b: a - b, {"other": None}),
    "div": Operation(torch.div, {"other": None}),
    "pow": Operation(torch.pow, {"exponent": None}),
    "square": Operation(torch.square),
    "sigmoid": Operation(torch.sigmoid),
    "tanh": Operation(torch.tanh),
    "erf": Operation(torch.erf),
    "silu": Operation(F.silu),
    "gelu": Operation(lambda x, form: F.gelu(x, approximate=form), {"approximate": "none"}),
    "relu": Operation(torch.relu),
    "relu6": Operation(F.relu6),
    "leaky_relu": Operation(F.leaky_relu, {"negative_slope": 0.01}),
    "hardtanh": Operation(F.hardtanh, {"min_val": -1.0, "max_val": 1.0}),
    "clamp": Operation(torch.clamp, {"min": None, "max": None}),
}


def half(packed: Term, index: int, dim: int, interleaved: bool = False) -> Term:
    return Term("half", (packed, index, dim, interleaved))


def walk(term: Any) -> Iterator[Term]:
    """``term`` and every term within it, outermost first."""
    if isinstance(term, Term):
        yield term
        for argument in term.arguments:
            yield from walk(argument)


def is_short(term: Term) -> bool:
    """Whether ``term``, written out, is small enough to be part of a gate.

    A value that is used twice appears twice, so without a bound a term could double with each line.
    """
    return next(islice(walk(term), _LONGEST, None), None) is None


def substitute(term: Any, replacements: Mapping[Term, Term]) -> Any:
    if not isinstance(term, Term):
        return term
    if term in replacements:
        return replacements[term]
    return Term(term.operation, tuple(substitute(a, replacements) for a in term.arguments))


def evaluate(term: Any, values: Mapping[Term, torch.Tensor]) -> Any:
    if not isinstance(term, Term):
        return term
    if term in values:
        return values[term]
    return OPERATIONS[term.operation].compute(*(evaluate(a, values) for a in term.arguments))

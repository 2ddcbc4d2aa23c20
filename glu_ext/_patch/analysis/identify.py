"""Finds the `Gating` that a formula equals.

The formula suggests the constants. The activation is then found by comparing values and gradients
with the reference, so it doesn't matter how the formula is spelt.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import reference
from ...reference.gating import ACTIVATIONS, Gating
from .grid import Grid, float64_tensor, probing
from .terms import OPERATIONS, Term, evaluate, walk

GATE, UP = Term("gate"), Term("up")


def marks_of(formula: Term, gating: Gating | None = None) -> frozenset[float]:
    """The inputs at which ``formula`` or ``gating`` may bend."""
    bends = [term for term in walk(formula) if term.operation in ("clamp", "hardtanh")]
    marks = {bound for term in bends for bound in term.arguments[1:] if bound}
    scale = _before_activation(formula)[0] if gating is None else gating.gate_scale
    return frozenset(marks | {mark / (scale or 1) for mark in marks})


@lru_cache(maxsize=1024)
def identify(formula: Term) -> Gating | None:
    """The `Gating` that computes ``formula``, a term in `GATE` and `UP`, if there is one."""
    terms = set(walk(formula))
    if {term for term in terms if term.operation not in OPERATIONS} != {GATE, UP}:
        return None
    with probing():
        grid = Grid(marks_of(formula))
        expected = grid.results(lambda gate, up: evaluate(formula, {GATE: gate, UP: up}))
        gate, up = grid.gate.numpy(), grid.up.numpy()
        for gating in _candidates(formula):
            out = reference.gated(gate, up, gating=gating)
            gradients = reference.gated_backward(np.ones_like(out), gate, up, gating=gating)
            if grid.agree(expected, [torch.from_numpy(array) for array in (out, *gradients)]):
                return gating
    return None


@lru_cache(maxsize=1024)
def saved_branches(formula: Term) -> tuple[bool, bool]:
    """Whether PyTorch keeps the gate, and up, for the backward pass of ``formula``."""
    saved: list[int] = []
    with probing():
        gate, up = (float64_tensor([1.0]).requires_grad_() for _ in range(2))
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: saved.append(t.data_ptr()), Tensor.detach
        ):
            evaluate(formula, {GATE: gate, UP: up})
    return gate.data_ptr() in saved, up.data_ptr() in saved


def _factor(term: Term) -> tuple[float, Term]:
    """``term`` as a number times a term."""
    match term:
        case Term("mul", (Term() as inner, int() | float() as number)):
            return number, inner
        case Term("mul", (int() | float() as number, Term() as inner)):
            return number, inner
        case Term("div", (Term() as inner, int() | float() as number)) if number:
            return 1 / number, inner
    return 1.0, term


def _limit(term: Term) -> float | None:
    bound = term.arguments[2] if term.operation in ("clamp", "hardtanh") else None
    return None if bound == math.inf else bound


def _before_activation(formula: Term) -> tuple[float, float | None, Term]:
    """The scale and limit that all uses of the gate go through, and the term after them."""
    scale, limit, g = 1.0, None, GATE
    while True:
        users = {term for term in walk(formula) if g in term.arguments}
        if len(users) != 1:
            return scale, limit, g
        (user,) = users
        number, inner = _factor(user)
        if inner == g:
            scale, limit = scale * number, None if limit is None else limit * number
        elif user.operation == "clamp" and user.arguments[1] is None and limit is None:
            limit = _limit(user)
        else:
            return scale, limit, g
        g = user


def _candidates(formula: Term) -> Iterator[Gating]:
    scale, limit, g = _before_activation(formula)
    terms = list(dict.fromkeys(walk(formula)))
    of_gate = [t for t in terms if UP not in walk(t) and t not in walk(g)]
    of_up = [t for t in terms if GATE not in walk(t)]

    def slopes(side: list[Term], operation: str) -> list[float]:
        return [_factor(t.arguments[0])[0] for t in side if t.operation == operation]

    def caps(side: list[Term]) -> list[float | None]:
        return [None, *(1 / slope for slope in slopes(side, "tanh") if slope > 0)]

    def first_limit(side: list[Term]) -> float | None:
        return next((bound for bound in map(_limit, side) if bound is not None), None)

    offset = 0.0
    for term in of_up:
        if term.operation in ("add", "sub"):
            sign = 1 if term.operation == "add" else -1
            offset += sign * sum(a for a in term.arguments if not isinstance(a, Term))
    common: dict[str, Any] = {
        "gate_scale": scale,
        "gate_limit": limit,
        "up_limit": first_limit(of_up),
        "up_offset": offset,
        "up_activation": "sigmoid" if slopes(of_up, "sigmoid") else "identity",
    }
    shapes: list[dict[str, Any]] = [{"activation": name} for name in ACTIVATIONS]
    for beta, cap in product(slopes(of_gate, "sigmoid"), caps(of_gate)):
        shapes.append({"activation": "silu", "beta": beta, "gate_softcap": cap})
    for term in of_gate:
        if term.operation == "leaky_relu":
            shapes.append({"activation": "leaky_relu", "negative_slope": term.arguments[1]})
    # The simplest first: a limit that never binds is no limit.
    for top, cap, shape in product(
        dict.fromkeys([None, first_limit(of_gate)]), caps(of_up), shapes
    ):
        with suppress(ValueError):  # a constant that Gating refuses
            yield Gating(**shape, **common, activation_limit=top, up_softcap=cap)

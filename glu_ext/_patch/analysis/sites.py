"""Finds the runs of steps that are a gate or a whole MLP, and that can be replaced unnoticed."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

from ...gating import Gating
from ..source.flatten import is_lookup
from .casts import Cast, cast_by
from .guards import can_be_idle
from .identify import GATE, UP, identify, marks_of, saved_branches
from .regions import (
    Branch,
    Refusal,
    Region,
    branch_of,
    check_order,
    is_constant,
    is_private_to,
    region_of,
    result_of,
)
from .steps import Block, Kind, Method, Step, Value
from .terms import Term, substitute, walk

# How many casts, views and the like may lie between a projection and the gate. More would take
# in attention's output gates, which are no MLPs.
_DETOUR = 3
# How many values back from a product its gate and up are looked for. The longest gate has 20.
_REACH = 32
_TRANSPOSITIONS = {"transpose", "permute", "movedim", "swapaxes", "t", "T", "mT"}
_RESHAPINGS = {"flatten", "unflatten", "squeeze", "unsqueeze", "view", "reshape"}


@dataclass
class Site:
    block: Block
    gate: Region
    gating: Gating
    layout: str | None
    dim: int
    marks: frozenset[float]
    branches: tuple[Branch, ...]
    channel_dim: int | None  # None for the innermost in memory
    mlp: Region | None = None
    parts: tuple[Any, ...] = ()  # the names of the MLP's gate, up, those between, and down
    casts: Sequence[Cast] = ()  # within the MLP

    @property
    def outer(self) -> Region:
        return self.mlp or self.gate


def find_sites(method: Method) -> tuple[list[Site], list[str]]:
    """The sites of ``method``, and the reasons why other likely ones were refused."""
    sites: list[Site] = []
    reasons: list[str] = []
    for block in method.blocks:
        taken = len(block.statements)  # going backwards, so that the widest product comes first
        for step in reversed(block.steps):
            if step.position >= taken or not _is_product(step):
                continue
            for inputs, members in _cuts(block, step):
                try:
                    site = _gate_site(method, block, inputs, members)
                except Refusal as refusal:
                    reasons.append(str(refusal))
                    continue
                if site:
                    _widen(method, site, taken)
                    sites.append(site)
                    taken = site.outer.first
                    break
    return sites, reasons


def _is_product(step: Step) -> bool:
    if step.kind is not Kind.UNDERSTOOD or len(step.writes) != 1:
        return False
    term = result_of(step).meaning
    return (
        isinstance(term, Term)
        and term.operation == "mul"
        and all(term != value.meaning for value in step.reads.values())
        and len({part for part in walk(term) if part.operation in ("unknown", "half")}) > 1
    )


def _cuts(block: Block, product: Step) -> Iterator[tuple[tuple[Value, ...], list[Step]]]:
    """Each one or two values that alone decide ``product``, with the steps from them to it."""
    order = {step: index for index, step in enumerate(block.steps) if step.kind is Kind.UNDERSTOOD}

    def upstream(stop: Sequence[Value]) -> tuple[list[Value], set[Step], set[Value]]:
        """The values and steps met on the way back, and the values where the way ends."""
        values, steps, ends = list(product.reads.values()), {product}, set()
        for value in values:
            if value in stop or value.step not in order:
                ends.add(value)
            elif value.step and value.step not in steps:
                steps.add(value.step)
                values += value.step.reads.values()
        return values, steps, ends

    tensors = [value for value in dict.fromkeys(upstream(())[0]) if isinstance(value.meaning, Term)]
    del tensors[_REACH:]
    cuts = []
    for inputs in (*combinations(tensors, 1), *combinations(tensors, 2)):
        _, steps, ends = upstream(inputs)
        if ends == set(inputs):
            cuts.append((inputs, sorted(steps, key=order.__getitem__)))
    yield from sorted(cuts, key=lambda cut: -len(cut[1]))


def _ancestry(value: Value | None) -> list[Value]:
    """``value``, the value that it was made from, and so on back, for a short way."""
    line: list[Value] = []
    detours = 0
    while value and detours <= _DETOUR + 1:
        line.append(value)
        detours += not value.step or value.step.kind is not Kind.UNDERSTOOD
        value = value.step.source if value.step else None
    return line


def _is_projected(value: Value) -> bool:
    return value.step is not None and value.step.kind is Kind.PROJECTION


def _is_piece(value: Value, root: Value) -> bool:
    """Whether ``value`` is a slice or a chunk of ``root``."""
    match value.step and value.step.node, root.step and root.step.node:
        case ast.Assign(value=ast.Subscript()), _:
            return True
        case ast.Assign([ast.Tuple()]), ast.Assign(value=ast.Call(ast.Attribute(attr=name))):
            return name in ("chunk", "split", "tensor_split", "unbind")
    return False


def _branches(inputs: Sequence[Value]) -> list[list[Value]] | None:
    """Each input's own ancestors, if the two are projections or pieces of the same tensor."""
    lines = [_ancestry(value) for value in inputs]
    root = next((value for value in lines[0] if value in lines[1]), None)
    if root is None:
        return None
    lines = [line[: line.index(root)] for line in lines]
    projected = all(any(map(_is_projected, line)) for line in lines)
    return lines if projected or all(line and _is_piece(line[-1], root) for line in lines) else None


def _is_only_a_gate(method: Method, members: list[Step]) -> bool:
    """Whether the method does no more than apply a gate to its arguments."""
    others = (step for block in method.blocks for step in block.steps if step not in members)
    return all(
        isinstance(step.node, ast.Return)
        or is_lookup(step.node)
        or isinstance(getattr(step.node, "value", None), (ast.Constant, ast.Name))
        or (step.kind is Kind.HARMLESS and not isinstance(step.node.value, ast.BinOp))
        for step in others
    )


class _Reading(NamedTuple):
    """A way to take some values for gate and up."""

    inputs: Sequence[Value]  # the gate first
    gate: Any
    up: Any
    layout: str | None = None
    dim: int = -1


def _readings(inputs: Sequence[Value], output: Term) -> Iterator[_Reading]:
    if len(inputs) == 2:
        for gate, up in (inputs, inputs[::-1]):
            yield _Reading((gate, up), gate.meaning, up.meaning)
        return
    halves = {
        t for t in walk(output) if t.operation == "half" and t.arguments[0] == inputs[0].meaning
    }
    if len(halves) == 2 and len({term.arguments[2:] for term in halves}) == 1:
        first, last = sorted(halves, key=lambda term: term.arguments[1])
        dim, interleaved = first.arguments[2:]
        yield _Reading(inputs, first, last, "interleaved" if interleaved else "gate_first", dim)
        if not interleaved:
            yield _Reading(inputs, last, first, "gate_last", dim)


def _gate_site(
    method: Method, block: Block, inputs: Sequence[Value], members: list[Step]
) -> Site | None:
    """None if this is some other product than an MLP's gate."""
    output: Any = result_of(members[-1]).meaning
    readings = list(_readings(inputs, output))
    lines = _branches(inputs) if len(inputs) == 2 else [list(inputs)]
    if not readings or not (lines or _is_only_a_gate(method, members)):
        return None
    if any(value.step and value.step.width == 1 for line in lines or () for value in line):
        return None  # one weight for each token, such as a shared expert gets
    found = []
    for reading in readings:
        formula = substitute(output, {reading.gate: GATE, reading.up: UP})
        if gating := identify(formula):
            found.append((reading, formula, gating))
    # sigmoid(a) * b is also identity(b) * sigmoid(a), and so is anything at all times b.
    fresh = all(_is_projected(value) and set(value.users) <= set(members) for value in inputs)
    activated = [each for each in found if each[-1].activation != "identity"]
    if activated or (found and fresh):
        reading, formula, gating = (activated or found)[0]
        region = region_of(method, block, reading.inputs, members)
        check_order(method, block, region, lines or [])
        if any(step.in_place for step in members) and not (
            fresh and all(is_private_to(method, block, region, value) for value in inputs)
        ):
            raise Refusal("the gate overwrites a tensor that may be used elsewhere")
        saved = [any(saved_branches(formula))] if reading.layout else saved_branches(formula)
        branches = tuple(
            branch_of(method, block, region, value, is_saved)
            for value, is_saved in zip(reading.inputs, saved, strict=True)
        )
        channel_dim = reading.dim if reading.layout else _channel_dim(reading.inputs[0])
        marks = marks_of(formula, gating)
        return Site(
            block, region, gating, reading.layout, reading.dim, marks, branches, channel_dim
        )
    projected = all(any(map(_is_projected, _ancestry(value))) for value in inputs)
    if lines and projected and all(isinstance(factor, Term) for factor in output.arguments):
        strange = [v.step for v in inputs if v.step and v.step.kind in (Kind.MODULE, Kind.BARRIER)]
        detail = f": {strange[0].mystery}" if strange and strange[0].mystery else ""
        raise Refusal(f"no Gating is known to compute its gate{detail}")
    return None


def _channel_dim(gate: Value) -> int | None:
    """Where the projection that made ``gate`` has put its channels."""
    methods: set[Any] = set()
    for step in (value.step for value in _ancestry(gate) if value.step):
        if step.spatial_dims and methods & _TRANSPOSITIONS:
            return -1
        if step.spatial_dims:
            return 1 if methods & _RESHAPINGS else -1 - step.spatial_dims
        if step.kind is Kind.PROJECTION:
            break
        methods |= {getattr(part, "attr", None) for part in ast.walk(step.node)}
    return None if methods & _TRANSPOSITIONS else -1


def _widen(method: Method, site: Site, taken: int) -> None:
    """Extend ``site`` to the whole MLP, if there is one that nothing else looks into."""
    block, gate = site.block, site.gate
    casts = [cast for value in gate.inputs if value.step and (cast := cast_by(value.step))]
    uncast = {cast.result: cast.source for cast in casts}
    sources = [uncast.get(value, value) for value in gate.inputs]
    aliases = [v for source in sources for v in _ancestry(source) if v.meaning == source.meaning]
    projected = filter(_is_projected, aliases)
    projections = [value.step for value in projected if value.step in block.steps and value.step]
    if (
        len(projections) != len(gate.inputs)
        or not all(step.child for step in projections)
        or len({step.source for step in projections}) != 1
        or site.layout == "interleaved"
        or site.dim != -1
    ):
        return
    tail: list[Step] = []
    between, value = [], gate.output
    is_widened = any(cast.like is None for cast in casts)
    while not (tail and tail[-1].kind is Kind.PROJECTION):
        if len(value.users) != 1:
            return
        (step,) = value.users
        if (cast := cast_by(step)) and cast.source is value:
            casts.append(cast)
            value, is_widened = cast.result, cast.like is None
            continue
        if len(step.writes) != 1:
            return
        renames = step.kind is Kind.UNDERSTOOD and result_of(step).meaning == value.meaning
        if step.child and can_be_idle(getattr(method.module, step.child)):
            between.append(step.child)
        elif not (renames or (step.child and step.kind is Kind.PROJECTION)):
            return
        tail.append(step)
        value = result_of(step)
    x: Any = projections[0].source
    # A cast may go to float32 or to the MLP's own dtype, and the last has to come back to that.
    own = [x, *aliases, f"{method.self_name}.{tail[-1].child}.weight"]
    if is_widened or any(cast.like not in (None, *own) for cast in casts):
        return
    chosen = {*gate.members, *tail, *(value.step for value in aliases)}
    chosen |= {step for cast in casts for step in cast.steps}
    if not chosen <= set(block.steps):  # a dtype was read in an outer block
        return
    try:
        region = region_of(method, block, [x], [step for step in block.steps if step in chosen])
    except Refusal:
        return
    before = region.steps[: region.steps.index(tail[-1])]
    names = [step.child for step in (*projections, tail[-1])]
    if (
        region.last < taken
        and len(set(names)) == len(names)
        and x.step not in region.steps
        and not any(step.in_place for step in tail)
        and all(step in chosen or is_constant(step) for step in before)
    ):
        site.mlp, site.casts = region, casts
        site.parts = (names[0], names[1] if len(names) == 3 else None, tuple(between), names[-1])

"""Writes a method again with its sites fused. Everything else in it stays the author's code::

if (y := mlp.run(self, <guards>, x)) is not None:
    out = y
else:
    gate = self.gate_proj(x)
    if fused.goes_on(self, <guards>):
        up = self.up_proj(x)
        hidden = fused.run(self, gate, up)
    else:
        <the gate as it was written>
    out = self.down_proj(hidden)

A module that is called in the middle of the gate might change what the later steps depend on, so
their guards are tested again after it. If they fail, the steps that were put off are made up for,
and the rest run as written.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

from torch import Tensor

from ..analysis.casts import Cast
from ..analysis.guards import Guard, Name, expression_of, is_stock_operation, path_of
from ..analysis.regions import Region, calls_module, is_constant
from ..analysis.sites import Site
from ..analysis.steps import Method, Step, Value
from ..analysis.terms import Term, evaluate
from ..source.flatten import (
    COMPOUND,
    TEMPORARY,
    callee_of,
    is_lookup,
    release_temporaries,
    replaced,
    with_arms,
    with_callees,
)
from ..source.functions import PREFIX, build, parameters, parse_at, placed_at
from .runtime import FusedGate, FusedMLP, Mode


@dataclass(frozen=True)
class Fusion:
    """One site's replacement, with what it takes to prove that on an instance."""

    guards_hold: Callable[..., bool]
    marks: frozenset[float]
    gate: FusedGate
    mlp: FusedMLP | None
    written_mlp: Callable[..., Tensor] | None


def signature_of(site: Site) -> tuple[Any, ...]:
    """Equal for two modules' sites if the same code can stand for both."""
    regions = [region for region in (site.gate, site.mlp) if region]
    nodes = [tuple(s.node for s in steps) for r in regions for steps in (r.steps, r.members)]
    guards = [tuple(region.guards) for region in regions]
    inputs = [value.name for value in site.gate.inputs]
    facts = site.gating, site.layout, site.dim, site.channel_dim, site.branches, site.parts
    return (*facts, *nodes, *guards, *inputs)


def rewrite(method: Method, sites: list[Site], mode: Mode) -> tuple[FunctionType, list[Fusion]]:
    writer = _Writer(method)
    fusions = [writer.fusion(site, mode) for site in sites]
    body = writer.block(method.body, list(zip(sites, fusions, strict=True)))
    body = release_temporaries(with_callees(body), frozenset())
    return writer.build(parameters(method.function.__code__), body), fusions


class _Writer:
    def __init__(self, method: Method) -> None:
        self.method = method
        self.constants: dict[str, Any] = {}

    def name_of(self, value: Any) -> str:
        """The name by which the new code knows ``value``."""
        name = f"{PREFIX}{id(value):x}"
        self.constants[name] = value
        return name

    def build(self, signature: str, body: list[ast.stmt]) -> FunctionType:
        return build(signature, body, self.method.function, self.constants)

    def all_of(self, guards: Sequence[Guard], *more: ast.expr) -> ast.expr:
        tests = [*(expression_of(guard, self.name_of) for guard in guards), *more]
        if len(tests) > 1:
            return ast.BoolOp(ast.And(), tests)
        return tests[0] if tests else ast.Constant(True)

    def call(self, owner: Any, name: str, *arguments: ast.expr) -> ast.Call:
        """``owner.name(self, *arguments)``."""
        function = ast.Attribute(_load(self.name_of(owner)), name, ast.Load())
        return ast.Call(function, [_load(self.method.self_name), *arguments], [])

    def fusion(self, site: Site, mode: Mode) -> Fusion:
        test = placed_at(ast.Return(self.all_of(site.outer.guards)), site.gate.members[-1].node)
        guards_hold = self.build(self.method.self_name, [test])
        written = _replay(self.method, site.gate)
        gate = FusedGate(
            site.gating,
            site.layout,
            site.dim,
            site.channel_dim,
            site.branches,
            written,
            mode.only_watch,
        )
        if site.mlp is None or mode.only_watch:
            return Fusion(guards_hold, site.marks, gate, None, None)
        gate_name, up_name, between, down_name = site.parts
        if not {gate_name, up_name, *between, down_name}.isdisjoint(mode.skipped):
            return Fusion(guards_hold, site.marks, gate, None, None)
        mlp = FusedMLP(
            site.gating,
            site.layout,
            gate_name,
            up_name,
            between,
            down_name,
            mode.recompute,
            has_casts=bool(site.casts),
        )
        written_mlp = _replay(self.method, site.mlp, site.casts)
        return Fusion(guards_hold, site.marks, gate, mlp, written_mlp)

    def block(self, flat: list[Any], found: list[tuple[Site, Fusion]]) -> list[ast.stmt]:
        """The flattened statements with their sites fused, or where there is none, as they were."""
        lines = [
            with_arms(node, partial(self.block, found=found))
            if isinstance(node, COMPOUND)
            else node
            for node in flat
        ]
        own = [(site, fusion) for site, fusion in found if site.block.statements is flat]
        changed = {
            node.origin for site, _ in own for node in flat[site.outer.first : site.outer.last + 1]
        }
        changed |= {node.origin for node in flat if any(_holds(node, site) for site, _ in found)}
        for site, fusion in own:  # they are last first
            gate, mlp = site.gate, site.mlp
            fused = self.gate_from(0, gate, fusion.gate, lines)
            if mlp and fusion.mlp:
                parts = lines[mlp.first : gate.first] + fused + lines[gate.last + 1 : mlp.last + 1]
                lines[mlp.first : mlp.last + 1] = [self.mlp(mlp, fusion.mlp, parts)]
            else:
                lines[gate.first : gate.last + 1] = fused
        origins = [getattr(node, "origin", None) for node in lines]
        restored = (
            node if origin is None or origin in changed else origin
            for node, origin in zip(lines, origins, strict=True)
        )
        return list(dict.fromkeys(restored))

    def mlp(self, region: Region, fused: FusedMLP, parts: list[ast.stmt]) -> ast.stmt:
        down, result = region.members[-1], f"{TEMPORARY}_{region.first}_output"
        body = []
        for step in region.steps:
            if step is down:
                body.append(_assign(region.output.name, _load(result), step))
            elif step not in region.members or is_constant(step):
                body.append(step.node)
        call = self.call(
            fused, "run", self.all_of(_guards_from(0, region)), _load(region.inputs[0].name)
        )
        named = ast.NamedExpr(ast.Name(result, ast.Store()), call)
        return _branch(ast.Compare(named, [ast.IsNot()], [ast.Constant(None)]), body, parts, down)

    def gate_from(
        self, start: int, region: Region, fused: FusedGate, lines: list[ast.stmt]
    ) -> list[ast.stmt]:
        """The code for ``region.steps[start:]``, given that the fused route has got that far."""
        steps, product = region.steps, region.members[-1]
        # An input's variable may have been given another value by the time of the product.
        held = {value: f"{TEMPORARY}_{region.first}_{i}" for i, value in enumerate(region.inputs)}
        body: list[ast.stmt] = []
        tests = []
        for index, (value, branch) in enumerate(zip(region.inputs, fused.branches, strict=True)):
            if start == (steps.index(value.step) + 1 if value.step in steps else 0):
                given = ast.Constant(index), ast.List([_load(value.name)], ast.Load())
                body.append(_assign(held[value], self.call(fused, "hold", *given), product))
                if branch.calls_meanwhile or branch.is_overwritten:
                    tests.append(self.call(fused, "can_put_off", *given))

        for at in range(start, len(steps)):
            step = steps[at]
            if step is product:
                call = self.call(fused, "run", *map(_load, held.values()))
                body.append(_assign(region.output.name, call, step))
            elif step not in region.members or is_constant(step):
                body.append(step.node)
                makes_input = any(value.step is step for value in region.inputs)
                if (makes_input or calls_module(step)) and at < steps.index(product):
                    body += self.gate_from(at + 1, region, fused, lines)
                    break

        guards = _guards_from(start, region)
        if start == 0:
            otherwise = lines[region.first : region.last + 1]
        elif guards or tests:
            position = steps[start - 1].position
            otherwise = self.make_up_for(steps[:start], region, held)
            otherwise += [step.node for step in steps[start:] if step.position == position]
            otherwise += lines[position + 1 : region.last + 1]
        else:
            return body
        return [
            _branch(
                self.call(fused, "goes_on", self.all_of(guards, *tests)), body, otherwise, product
            )
        ]

    def make_up_for(
        self, done: list[Step], region: Region, held: dict[Value, str]
    ) -> list[ast.stmt]:
        """Gives variables the values that members among ``done`` would have, had they been run."""
        current = {name: value for step in done for name, value in step.writes.items()}
        inputs = [value for value in region.inputs if value.step is not done[-1]]
        inputs = [value for value in inputs if value.step in done or value.step not in region.steps]
        lines = []
        for name, value in current.items():
            if value.step and value.step in region.members and not is_constant(value.step):
                function = partial(_evaluate, value.meaning, [each.meaning for each in inputs])
                call = ast.Call(_load(self.name_of(function)), [_load(held[v]) for v in inputs], [])
                lines.append(_assign(name, call, value.step))
        return lines


def _evaluate(meaning: Any, inputs: list[Any], *tensors: Tensor) -> Any:
    if isinstance(meaning, list):
        return tuple(_evaluate(part, inputs, *tensors) for part in meaning)
    if isinstance(meaning, Term):
        return evaluate(meaning, dict(zip(inputs, tensors, strict=True)))
    return meaning.value


def _guards_from(start: int, region: Region) -> list[Guard]:
    """The guards of ``region.steps[start:]``, on the callees that have been looked up by then."""
    to_come = {step.node.targets[0].id for step in region.steps[start:] if is_lookup(step.node)}

    def guards_of(step: Step) -> list[Guard]:
        guards = [
            guard for guard in step.guards if start == 0 or guard.test is not is_stock_operation
        ]
        callee = callee_of(step.node)
        if callee is None or callee in to_come:
            return guards
        return [guard.through({path_of(step.node.value.func): Name(callee)}) for guard in guards]

    return region.guards_from(start, guards_of)


def _holds(node: ast.stmt, site: Site) -> bool:
    """Whether the site is in a block within ``node``."""
    first = site.block.statements[0]
    return first is not node and any(part is first for part in ast.walk(node))


def _load(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def _assign(name: str, value: ast.expr, step: Step) -> ast.stmt:
    return placed_at(ast.Assign([ast.Name(name, ast.Store())], value), step.node)


def _branch(test: ast.expr, body: list[ast.stmt], orelse: list[ast.stmt], step: Step) -> ast.stmt:
    return replaced(placed_at(ast.If(test, [], []), step.node), body=body, orelse=orelse)


def _replay(method: Method, region: Region, casts: Sequence[Cast] = ()) -> FunctionType:
    """The members alone, less ``casts``, as a function of the module and the inputs."""
    names: dict[Value, str] = {}
    uncast = {cast.result: cast.source for cast in casts}

    def name_of(value: Value) -> str:
        if value in uncast:
            return name_of(uncast[value])
        return names.setdefault(value, f"{PREFIX}v{len(names)}")

    signature = [method.self_name, *map(name_of, region.inputs)]
    body = []
    for step in region.members:
        if any(step in cast.steps for cast in casts):
            continue
        node = copy.deepcopy(replaced(step.node, origin=None))
        if isinstance(node, ast.AugAssign):
            before, after = (name_of(v[step.node.target.id]) for v in (step.reads, step.writes))
            body += parse_at(f"{after} = {before}", node)
        for part in ast.walk(node):
            if isinstance(part, ast.Name):
                values = step.reads if isinstance(part.ctx, ast.Load) else step.writes
                part.id = name_of(values[part.id]) if part.id in values else part.id
        body.append(node)
    body += parse_at(f"return {name_of(region.output)}", body[-1])
    return build(", ".join([*signature, f"*{PREFIX}none"]), body, method.function, {})

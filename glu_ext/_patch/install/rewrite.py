"""Writes a method again with its sites fused. Everything else in it stays the author's code::

if <guards> and (y := mlp.run(self, x)) is not None:
    out = y
else:
    gate = self.gate_proj(x)
    if <guards>:
        up = self.up_proj(x)
        hidden = fused.run(self, gate, up)
    else:
        <the gate as it was written>
    out = self.down_proj(hidden)
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from torch import Tensor

from ..analysis.sites import Region, Site, is_constant
from ..analysis.steps import Method, Value
from ..source.flatten import ARMS, COMPOUND, TEMPORARY, release_temporaries, replaced
from ..source.functions import PREFIX, build, parameters, parse_at
from .runtime import FusedGate, FusedMLP


@dataclass(frozen=True)
class Mode:
    recompute: bool = False
    only_watch: bool = False  # show the gate's tensors to a monitor, and fuse nothing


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
    return (site.gating, site.layout, site.dim, site.parts, *nodes, *guards, *inputs)


def rewrite(method: Method, sites: list[Site], mode: Mode) -> tuple[FunctionType, list[Fusion]]:
    constants = dict(method.reader.constants)
    fusions = [_fusion(method, site, mode) for site in sites]

    def name_of(value: Any) -> str:
        name = f"{PREFIX}fused{len(constants)}"
        constants[name] = value
        return name

    def rewritten(block: list[ast.stmt]) -> list[ast.stmt]:
        lines = [
            replaced(node, **{a: rewritten(getattr(node, a)) for a in ARMS if hasattr(node, a)})
            if isinstance(node, COMPOUND)
            else node
            for node in block
        ]
        for site, fusion in zip(sites, fusions, strict=True):  # each block's are last first
            if site.block.statements is block:
                gate, mlp = site.gate, site.mlp
                call = f"{name_of(fusion.gate)}.run({method.self_name}, "
                fused = [_guarded_gate(gate, call, lines[gate.first : gate.last + 1])]
                if mlp and fusion.mlp:
                    parts = (
                        lines[mlp.first : gate.first] + fused + lines[gate.last + 1 : mlp.last + 1]
                    )
                    call = f"{name_of(fusion.mlp)}.run({method.self_name}, "
                    lines[mlp.first : mlp.last + 1] = [_guarded_mlp(mlp, call, parts)]
                else:
                    lines[gate.first : gate.last + 1] = fused
        return lines

    body = release_temporaries(rewritten(method.body), frozenset())
    return build(parameters(method.function.__code__), body, method.function, constants), fusions


def _fusion(method: Method, site: Site, mode: Mode) -> Fusion:
    test = parse_at(f"return {_all(site.outer.guards)}", site.gate.members[-1].node)
    guards_hold = build(method.self_name, test, method.function, method.reader.constants)
    written = _replay(method, site.gate)
    gate = FusedGate(site.gating, site.layout, site.dim, written, mode.only_watch)
    if site.mlp is None or mode.only_watch:
        return Fusion(guards_hold, site.marks, gate, None, None)
    gate_name, up_name, between, down_name = site.parts
    mlp = FusedMLP(site.gating, site.layout, gate_name, up_name, between, down_name, mode.recompute)
    return Fusion(guards_hold, site.marks, gate, mlp, _replay(method, site.mlp))


def _all(guards: list[str]) -> str:
    return " and ".join(guards) or "True"


def _replay(method: Method, region: Region) -> FunctionType:
    """The members alone, as a function of the module and the inputs."""
    names: dict[Value, str] = {}

    def name_of(value: Value) -> str:
        return names.setdefault(value, f"{PREFIX}v{len(names)}")

    signature = [method.self_name, *map(name_of, region.inputs)]
    body = []
    for step in region.members:
        node = copy.deepcopy(step.node)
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


def _branch(test: str, body: list[ast.stmt], orelse: list[ast.stmt]) -> ast.stmt:
    (node,) = parse_at(f"if {test}: pass", body[-1])
    return replaced(node, body=body, orelse=orelse)


def _guarded_gate(region: Region, call: str, written: list[ast.stmt]) -> ast.stmt:
    product = region.members[-1]
    # An input's variable may have been given another value by the time of the product.
    held = {
        value: f"{TEMPORARY}_{region.first}_{index}" for index, value in enumerate(region.inputs)
    }

    def hold(values: list[Value]) -> list[ast.stmt]:
        return parse_at("\n".join(f"{held[v]} = {v.name}" for v in values), product.node)

    body = hold([value for value in held if value.step not in region.steps])
    for step in region.steps:
        if step is product:
            body += parse_at(f"{region.output.name} = {call}{', '.join(held.values())})", step.node)
        elif step not in region.members or is_constant(step):
            body += [step.node, *hold([value for value in held if value.step is step])]
    return _branch(_all(region.guards), body, written)


def _guarded_mlp(region: Region, call: str, parts: list[ast.stmt]) -> ast.stmt:
    result = f"{TEMPORARY}_{region.first}_output"
    body = []
    for step in region.steps:
        if step is region.members[-1]:
            body += parse_at(f"{region.output.name} = {result}", step.node)
        elif step not in region.members or is_constant(step):
            body.append(step.node)
    attempt = f"({result} := {call}{region.inputs[0].name})) is not None"
    return _branch(_all([*region.guards, attempt]), body, parts)

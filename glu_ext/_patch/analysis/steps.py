"""Turns a block of flattened statements into steps, joined by the values that they pass on."""

from __future__ import annotations

import ast
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from itertools import chain
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ..source.flatten import (
    COMPOUND,
    TEMPORARY,
    contains,
    is_lookup,
    is_path,
    names_in,
    own_variables,
)
from .guards import Guard, Name
from .meaning import Known, Meaning, Opaque, Reader, bindings
from .terms import unknown

_PRODUCTS = ("linear", "matmul", "mm", "bmm")
_PRODUCT_FUNCTIONS = (F.linear, torch.matmul, torch.mm, torch.bmm)
_HARMLESS_METHODS = {
    *("view", "reshape", "flatten", "unflatten", "transpose", "permute", "t", "contiguous"),
    *("squeeze", "unsqueeze", "split", "chunk", "unbind", "size", "float", "to", "type_as"),
}


class Kind(Enum):
    UNDERSTOOD = auto()  # its meaning is known exactly, while its guards hold
    PROJECTION = auto()  # a matrix product, or a call of a submodule that has weights
    MODULE = auto()  # a call of another submodule
    HARMLESS = auto()  # a view, a cast or an operator: it changes nothing
    BARRIER = auto()  # it could do anything


@dataclass(eq=False)
class Value:
    """What a variable holds from one assignment to the next."""

    name: str
    meaning: Meaning = field(default_factory=unknown)
    step: Step | None = None
    users: list[Step] = field(default_factory=list)


@dataclass(eq=False)
class Step:
    node: Any
    position: int  # in the block, of the statement that it is or lies within
    reads: dict[str, Value]
    writes: dict[str, Value] = field(default_factory=dict)
    kind: Kind = Kind.BARRIER
    guards: list[Guard] = field(default_factory=list)
    followed: list[Any] = field(default_factory=list)  # the modules and functions it was read into
    in_place: bool = False
    source: Value | None = None  # the tensor that it mainly works on
    child: str | None = None  # if the step is `self.child(source)`
    width: int | None = None  # of a projection's output, where it says
    spatial_dims: int = 0  # of a convolution
    mystery: str = ""  # why it is not understood


@dataclass(eq=False)
class Block:
    """``steps`` has the live arm of each `if` on constants in place of the `if` itself."""

    statements: list[ast.stmt]
    may_be_cut_short: bool  # by an exception that a `with` suppresses
    steps: list[Step] = field(default_factory=list)
    branch_guards: dict[int, list[Guard]] = field(default_factory=dict)  # by position


@lru_cache(maxsize=16384)
def reads_of(node: ast.AST) -> tuple[str, ...]:
    """The names whose present value ``node`` may depend on."""
    updated = [p.target for p in ast.walk(node) if isinstance(p, ast.AugAssign)]
    return (*names_in(updated, ast.Store), *names_in([node], ast.Load, ast.Del))


@lru_cache(maxsize=16384)
def _writes_of(node: ast.AST) -> tuple[str, ...]:
    bound = names_in([node], ast.Store, ast.Del)
    for part in ast.walk(node):  # definitions, imports, handlers and patterns bind names too
        bound += [getattr(part, key, None) or "" for key in ("name", "asname", "rest")]
    return tuple(name.partition(".")[0] for name in bound if name)


class Method:
    """A method of one module, read into ``blocks``."""

    def __init__(
        self, module: nn.Module, function: FunctionType, body: list[ast.stmt], reader: Reader
    ) -> None:
        self.module, self.function, self.body, self.reader = module, function, body, reader
        self.variables = own_variables(function.__code__)
        self.self_name = function.__code__.co_varnames[0]
        self.blocks: list[Block] = []
        if not any(self.self_name in _writes_of(node) for node in body):
            self._read_block(body, {}, may_be_cut_short=False)

    def _is_variable(self, name: str) -> bool:
        return name != self.self_name and (name in self.variables or name.startswith(TEMPORARY))

    def _scope(self, values: dict[str, Value]) -> Any:
        def scope(name: str) -> Meaning:
            if name == self.self_name:
                return Known(self.module, Name(name))
            if self._is_variable(name):
                return values.setdefault(name, Value(name)).meaning
            if name in self.function.__code__.co_cellvars:
                raise Opaque(f"{name} is shared with an inner function")
            return self.reader.outer_name(self.function, name)

        return scope

    def _read_block(
        self, statements: list[ast.stmt], values: dict[str, Value], may_be_cut_short: bool
    ) -> None:
        block = Block(statements, may_be_cut_short)
        self.blocks.append(block)
        for position, node in enumerate(statements):
            arms = [getattr(node, "body", []), getattr(node, "orelse", [])]
            if isinstance(node, ast.If):
                trial, guards = dict(values), list[Guard]()
                with suppress(Opaque):
                    steps = self._inline(node, position, trial, guards)
                    self._record(block, steps)
                    block.branch_guards[position], values = guards, trial
                    continue
                with suppress(Opaque):
                    arms = [self._live_arm(node, values, [])]
            if isinstance(node, COMPOUND):
                suppresses = may_be_cut_short or self._may_suppress(node, values)
                for arm in arms:
                    self._read_block(arm, self._inherited(node, values), suppresses)
            self._record(block, [self._step(node, position, values)])
            if len(arms) == 1 and arms[0] and isinstance(arms[0][-1], ast.Return):
                break  # the rest is not run by this module, as it is configured

    def _may_suppress(self, node: ast.stmt, values: dict[str, Value]) -> bool:
        """PyTorch's own contexts let exceptions through. Of others, nothing is known."""
        for item in getattr(node, "items", ()):
            context: Any = None
            if isinstance(item.context_expr, ast.Call):
                self.reader.guards = []
                with suppress(Opaque):
                    context = self.reader.read(item.context_expr.func, self._scope(dict(values)))
            maker = context.value if isinstance(context, Known) else None
            if maker is not nullcontext and not str(getattr(maker, "__module__", "")).startswith(
                "torch."
            ):
                return True
        return False

    @staticmethod
    def _inherited(node: ast.stmt, values: dict[str, Value]) -> dict[str, Value]:
        """An inner block gets to know where its tensors came from, but not what they are."""
        if not isinstance(node, (ast.If, ast.With)):
            return {}
        return {name: Value(name, step=value.step) for name, value in values.items()}

    @staticmethod
    def _record(block: Block, steps: list[Step]) -> None:
        block.steps += steps
        for step in steps:
            for value in step.reads.values():
                value.users.append(step)

    def _live_arm(self, node: ast.If, values: dict[str, Value], guards: list[Guard]) -> Any:
        if any(getattr(part, "attr", None) == "training" for part in ast.walk(node.test)):
            raise Opaque("both arms will be needed")
        if any(map(self._is_variable, reads_of(node.test))):
            raise Opaque("it depends on a variable")
        self.reader.guards = guards
        return node.body if self.reader.holds(node.test, self._scope(values)) else node.orelse

    def _inline(
        self, node: ast.If, position: int, values: dict[str, Value], guards: list[Guard]
    ) -> list[Step]:
        steps = []
        for inner in self._live_arm(node, values, guards):
            if isinstance(inner, ast.If):
                steps += self._inline(inner, position, values, guards)
            else:
                steps.append(self._step(inner, position, values))
        if any(step.kind is Kind.BARRIER for step in steps):
            raise Opaque("the arm does more than compute")
        return steps

    def _step(self, node: ast.stmt, position: int, values: dict[str, Value]) -> Step:
        if is_lookup(node):
            return Step(node, position, {}, kind=Kind.UNDERSTOOD)
        read = filter(self._is_variable, reads_of(node))
        step = Step(node, position, {name: values.setdefault(name, Value(name)) for name in read})
        written = _writes_of(node)
        reader, scope = self.reader, self._scope(values)
        reader.guards, reader.followed, reader.in_place = step.guards, step.followed, False
        meanings: dict[str, Meaning] = {}
        target, value = _assignment(node)
        tensors = [v for v in step.reads.values() if not isinstance(v.meaning, Known)]
        if target and value and all(map(self._is_variable, written)):
            step.source = tensors[0] if tensors and not _measures(value) else None
            try:
                meanings = bindings(target, reader.read(value, scope))
                step.kind = Kind.UNDERSTOOD
                step.in_place = reader.in_place or isinstance(node, ast.AugAssign)
            except Opaque as error:
                step.mystery = str(error)
            reader.guards, reader.followed = [], []
            self._classify(step, value, scope)
        elif isinstance(node, ast.If):  # such as `if self.sparse: gate = self.top_k(gate)`
            kept = [values[name] for name in written if name in values and name in step.reads]
            step.source = next((v for v in kept or tensors if v in tensors), None)
        for name in filter(self._is_variable, written):
            step.writes[name] = values[name] = Value(name, meanings.get(name) or unknown(), step)
        return step

    def _classify(self, step: Step, value: ast.expr, scope: Any) -> None:
        callee, method = None, None
        if isinstance(value, ast.Call) and is_path(value.func):
            with suppress(Opaque):
                callee = getattr(self.reader.read(value.func, scope), "value", None)
            match value:
                case ast.Call(ast.Attribute(ast.Name(owner), name), arguments, keywords):
                    if owner != self.self_name:
                        if owner in step.reads and callee is None:
                            method, step.source = name, step.source and step.reads[owner]
                    elif isinstance(callee, nn.Module) and step.source and not keywords:
                        step.child = name if list(map(type, arguments)) == [ast.Name] else None
        if step.kind is Kind.UNDERSTOOD or isinstance(step.node, ast.AugAssign):
            return
        calls = sum(isinstance(part, ast.Call) for part in ast.walk(value))
        if calls > isinstance(value, ast.Call) or contains(value, ast.NamedExpr):
            return
        step.spatial_dims = _spatial_dims(callee)
        if isinstance(callee, nn.Module):
            weighted = any(t.ndim > 1 for t in chain(callee.parameters(), callee.buffers()))
            step.width = getattr(callee, "out_features", None)  # quantized layers have it too
            step.kind = Kind.PROJECTION if weighted or step.width else Kind.MODULE
        elif (
            method in _PRODUCTS
            or any(callee is function for function in _PRODUCT_FUNCTIONS)
            or isinstance(getattr(value, "op", None), ast.MatMult)
        ):
            step.kind = Kind.PROJECTION
        elif method in _HARMLESS_METHODS or not calls:
            step.kind = Kind.HARMLESS

    def is_read_after(self, block: Block, position: int, name: str) -> bool:
        """Whether some statement may read what ``name`` holds after the one at ``position``."""
        rest = block.statements[position + 1 :]
        jumps = any(contains(node, ast.Break, ast.Continue) for node in rest)
        read = _is_read_first(rest, name)
        if read or (read is False and not jumps) or block.statements is self.body:
            return bool(read)
        return self.is_read_elsewhere(block, name)

    def is_read_elsewhere(self, block: Block, name: str) -> bool:
        """Whether code outside the block may read ``name``, or the block's start in a loop."""
        everywhere = sum(reads_of(node).count(name) for node in self.body)
        inside = sum(reads_of(node).count(name) for node in block.statements)
        return everywhere > inside or bool(_is_read_first(block.statements, name))


def _assignment(node: ast.stmt) -> tuple[ast.expr | None, ast.expr | None]:
    """The target and the value of an assignment to names alone."""
    match node:
        case ast.Assign([target], value) if not contains(target, ast.Attribute, ast.Subscript):
            return target, value
        case ast.AugAssign(ast.Name(name) as target, sign, value):
            return target, ast.BinOp(ast.Name(name, ast.Load()), sign, value)
    return None, None


def _spatial_dims(callee: Any) -> int:
    """How many dimensions follow the channels in its result, if it is a convolution."""
    for count, function in enumerate((F.conv1d, F.conv2d, F.conv3d), start=1):
        if callee is function:
            return count
    parts = list(callee.modules()) if isinstance(callee, nn.Module) else []
    weighted = [
        part for part in parts if hasattr(part, "out_channels") or hasattr(part, "out_features")
    ]
    size = getattr(weighted[-1], "kernel_size", ()) if weighted else ()
    return len(size) if isinstance(size, tuple) else 0


def _measures(value: ast.expr) -> bool:
    """Whether ``value`` is a tensor's shape, so that products of its parts are no gates."""
    return getattr(getattr(value, "func", value), "attr", None) in ("shape", "size")


def _is_read_first(statements: list[ast.stmt], name: str) -> bool | None:
    """True if ``name`` may be read, False if it is set or the method ends first, else None."""
    for node in statements:
        if name in reads_of(node):
            return True
        if isinstance(node, ast.Return):
            return False
        if isinstance(node, ast.Assign) and name in names_in(node.targets, ast.Store):
            return False
    return None

"""Fuses an MLP that is split between a parent and a child, once the child's gate is proved."""

from __future__ import annotations

import ast
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor, nn

from ...integrations import SPLIT_MLPS
from ...integrations.split_mlp import SplitMLP
from ...nn._projections import fused_mlp, runs_only
from ..analysis.guards import has_code, is_idle
from ..source.functions import body_of, parameters
from .rewrite import Fusion
from .runtime import are_fusable, can_fuse_mlp

# Bytes of bytecode. The known forwards have under 400, and long code may be too deep to walk.
_LONGEST = 1200


def splits_of(parent: nn.Module) -> list[SplitMLP]:
    """Those whose parent has this module's code."""
    forward = getattr(type(parent), "forward", None)
    return [split for split in SPLIT_MLPS if is_written_as(forward, split.parent)]


def is_written_as(function: Any, known: str) -> bool:
    try:
        return type(function) is FunctionType and fingerprint(function.__code__) == known
    except Exception:  # the search for gates reads the same code next, and reports the fault
        return False


@lru_cache(maxsize=4096)
def fingerprint(code: CodeType) -> str | None:
    """A digest of the parameters and statements, the same under every release of Python."""
    if len(code.co_code) > _LONGEST:
        return None
    statements = [
        node
        for node in body_of(code) or ()
        if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
    ]
    return hashlib.sha256(repr((parameters(code), _outline(statements))).encode()).hexdigest()[:32]


def _outline(part: Any) -> Any:
    if isinstance(part, list):
        return list(map(_outline, part))
    if isinstance(part, ast.AST):
        fields = [(name, value) for name, value in ast.iter_fields(part) if value not in (None, [])]
        return type(part).__name__, [(name, _outline(value)) for name, value in fields]
    return "a message" if isinstance(part, str) and " " in part else part


@dataclass(frozen=True, eq=False)
class JoinedMLP:
    """Stands for the parent's forward, ``written``."""

    split: SplitMLP
    written: Callable[..., Any]
    child_overlay: Any
    child_base: Any
    child_code: CodeType
    fusion: Fusion  # of the child's gate
    recompute: bool

    def projections(self, child: Any, down: Any) -> tuple[Any, Any, Any]:
        names = self.split.projections
        return getattr(child, names[0]), getattr(child, names[1]) if names[1:] else None, down

    def child_of(self, parent: nn.Module) -> nn.Module | None:
        """The child, if as things stand neither it nor a projection has to be called."""
        parts = self.split.parts(parent)
        if parts is None or not self._are_known(parts):
            return None
        return parts[0] if are_fusable(self.projections(parts[0], parts[2])) else None

    def _are_known(self, parts: Sequence[Any]) -> bool:
        """Whether calling the child and the dropout would compute the gate, and do no more."""
        child, dropout, forward = parts[0], parts[1], self.child_base.forward
        return (
            runs_only(child, self.child_overlay, self.child_overlay.forward.__code__)
            and has_code(forward, self.child_code)
            and not (self.split.unless and forward.__globals__[self.split.unless]())
            and self.fusion.guards_hold(child)
            and (dropout is None or is_idle(dropout))
        )

    def fuse(self, parent: nn.Module, x: Any) -> Tensor | None:
        """The parent's output, or None, with nothing done, if it can't be fused just now."""
        parts = self.split.parts(parent)
        if parts is None or type(parts[0]) is not self.child_overlay:
            return None
        child, _, down, *after = parts
        allowed = can_fuse_mlp(x, self.recompute) and self._are_known(parts)
        gate, projections = self.fusion.gate, self.projections(child, down)
        y = fused_mlp(child, x, projections, gate.layout, gate.gating, self.recompute, allowed)
        for module in () if y is None else after:
            y = module(y)
        return y

    def __call__(self, parent: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and (y := self.fuse(parent, args[0])) is not None:
            return y
        return self.written(parent, *args, **kwargs)

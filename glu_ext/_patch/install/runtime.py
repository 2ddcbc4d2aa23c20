"""What a patched method calls. All of this runs on every call, so it is kept short."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..._mlp.packed_weights import halves
from ..._runtime.checks import DTYPES
from ..._runtime.torch_private import children, may_mutate_saved_tensors, parameters_if_unhooked
from ...functional import gated
from ...gating import Gating
from ...nn import _watch
from ...nn._projections import fused_mlp, plain_weights

_IDLE_FORWARDS: dict[type, Any] = {nn.Dropout: nn.Dropout.forward, nn.Identity: nn.Identity.forward}


def same(value: Any, expected: Any) -> bool:
    return type(value) is type(expected) and value == expected


def is_partial(value: Any, keywords: int) -> bool:
    return type(value) is functools.partial and not value.args and len(value.keywords) == keywords


def is_stock(module: Any, kind: type[nn.Module], forward: Callable[..., Any]) -> bool:
    """Whether calling ``module`` would run ``forward`` and nothing else."""
    return (
        type(module) is kind
        and kind.forward is forward
        and "forward" not in module.__dict__
        and parameters_if_unhooked(module) is not None
    )


def can_be_idle(module: Any) -> bool:
    return type(module) in _IDLE_FORWARDS


def is_idle(module: Any) -> bool:
    """Whether calling ``module`` would only hand its input back."""
    kind = type(module)
    return (
        kind in _IDLE_FORWARDS
        and is_stock(module, kind, _IDLE_FORWARDS[kind])
        and (kind is nn.Identity or not module.training or module.p == 0)
    )


def _is_ordinary(x: Any) -> bool:
    return (
        isinstance(x, Tensor)
        and x.dtype in DTYPES
        and x.layout is torch.strided
        and not x.is_nested
        and x.ndim > 0
    )


@dataclass(frozen=True)
class FusedGate:
    """Stands for a gate's statements; ``written`` runs them as the model's author wrote them."""

    gating: Gating
    layout: str | None
    dim: int
    written: Callable[..., Tensor]
    only_watch: bool

    def run(self, module: nn.Module, gate: Any, up: Any = None) -> Tensor:
        if self.layout is None:
            # With unlike strides, eager's result is laid out as its first factor happens to be.
            alike = _is_ordinary(gate) and _is_ordinary(up)
            fits = alike and gate.dtype == up.dtype and gate.stride() == up.stride()
        else:
            fits = _is_ordinary(gate) and gate.shape[self.dim] % 2 == 0
        if fits and _watch.watchers:
            _watch.see_gate(module, gate, up, gating=self.gating, layout=self.layout, dim=self.dim)
        return (self.fuse if fits and not self.only_watch else self.written)(module, gate, up)

    def fuse(self, module: nn.Module, gate: Tensor, up: Tensor | None) -> Tensor:
        return gated(gate, up, gating=self.gating, layout=self.layout, dim=self.dim)


@dataclass(frozen=True)
class FusedMLP:
    """Stands for a whole MLP. Its parts are children, by name; a packed ``gate`` has no ``up``."""

    gating: Gating
    layout: str | None
    gate: str
    up: str | None
    between: tuple[str, ...]
    down: str
    recompute: bool

    def weights(self, module: nn.Module) -> tuple[Any, Any, Any] | None:
        """Weight and bias of gate, up and down, or None if some part has to be called."""
        parts: Any = children(module)
        gate = plain_weights(parts.get(self.gate))
        down = plain_weights(parts.get(self.down))
        if gate is None or down is None:
            return None
        for name in self.between:
            if not is_idle(parts.get(name)):
                return None
        if self.up is not None:
            up = plain_weights(parts.get(self.up))
            return None if up is None or up[0].shape != gate[0].shape else (gate, up, down)
        weight, bias = gate
        if weight.shape[0] != 2 * down[0].shape[-1] or may_mutate_saved_tensors():
            return None
        w, b = halves(weight), (None, None) if bias is None else bias.chunk(2)
        first, last = (w[0], b[0]), (w[1], b[1])
        return (first, last, down) if self.layout == "gate_first" else (last, first, down)

    def run(self, module: nn.Module, x: Any) -> Tensor | None:
        """The MLP's output, or None, with nothing done, if it can't be fused just now."""
        weights = self.weights(module) if _is_ordinary(x) else None
        return weights and fused_mlp(module, x, weights, self.gating, self.recompute)

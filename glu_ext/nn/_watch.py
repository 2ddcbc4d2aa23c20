"""How gated layers show their tensors to a monitor.

Hooks can't do it: a fused layer never calls its projections, and hooking them would send it
down another route, with other roundings. A layer tests ``if watchers:`` and then calls one of the
two functions here, with what it gives to ``gated`` or to ``gated_mlp``.
"""

from __future__ import annotations

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from .._mlp.layer import Layer
from ..gating import Gating


class Watcher(Protocol):
    def see_gate(
        self, module: nn.Module, gate: Tensor, up: Tensor | None, **options: Any
    ) -> None: ...

    def see_mlp(self, module: nn.Module, layer: Layer, gating: Gating) -> None: ...


watchers: list[Watcher] = []


def see_gate(module: nn.Module, gate: Tensor, up: Tensor | None = None, **options: Any) -> None:
    """``options`` are those of ``gated``."""
    if not torch.compiler.is_compiling():
        for watcher in watchers:
            watcher.see_gate(module, gate, up, **options)


def see_mlp(module: nn.Module, layer: Layer, gating: Gating) -> None:
    if not torch.compiler.is_compiling():
        for watcher in watchers:
            watcher.see_mlp(module, layer, gating)

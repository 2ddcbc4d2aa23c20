"""How gated layers show their tensors to a monitor.

Hooks can't do it: a fused layer never calls its projections, and hooking them would send it
down another route, with other roundings. A layer tests ``if watchers:`` and then calls one of the
two functions here, with what it gives to ``gated`` or to ``gated_mlp``.
"""

from __future__ import annotations

from typing import Any, Protocol

import torch
from torch import Tensor, nn


class Watcher(Protocol):
    def see_gate(
        self, layer: nn.Module, gate: Tensor, up: Tensor | None, **options: Any
    ) -> None: ...

    def see_mlp(
        self, layer: nn.Module, x: Tensor, w_gate: Tensor, w_up: Tensor, **options: Any
    ) -> None: ...


watchers: list[Watcher] = []


def see_gate(layer: nn.Module, gate: Tensor, up: Tensor | None = None, **options: Any) -> None:
    """``options`` are those of ``gated``."""
    if not torch.compiler.is_compiling():
        for watcher in watchers:
            watcher.see_gate(layer, gate, up, **options)


def see_mlp(layer: nn.Module, x: Tensor, w_gate: Tensor, w_up: Tensor, **options: Any) -> None:
    """``options`` are ``gating``, ``b_gate`` and ``b_up``."""
    if not torch.compiler.is_compiling():
        for watcher in watchers:
            watcher.see_mlp(layer, x, w_gate, w_up, **options)

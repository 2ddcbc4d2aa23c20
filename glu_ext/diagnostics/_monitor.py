"""`monitor`, and the watcher that feeds it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from .._gate.dtensor import is_dtensor
from .._gate.operands import Operands, branches
from .._mlp.layer import Layer, as_rows
from .._mlp.linear import linear
from .._patch.apply import watched
from .._patch.install.modules import has_fused_gate
from .._runtime.autocast import autocast_dtype
from .._runtime.torch_private import PLAIN_TYPES, needs_standard_operators, without_dispatch_modes
from ..functional import gated
from ..gating import Gating, as_gating
from ..nn import Gate, GatedMLP, _watch
from ._layer import LayerStats
from ._report import Diagnostics

# Tokens projected at a time: enough for a full-speed GEMM, and a bound on the extra memory.
_TOKENS = 1024


@contextmanager
def monitor(model: nn.Module) -> Iterator[Diagnostics]:
    """Gather statistics of the gated layers in ``model`` while it runs inside the block.

    It sees this package's modules, patched layers and those that `patch` would take. Their
    outputs and gradients keep every bit. The `Diagnostics` stays readable after the block.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    with watched(model):
        layers = {
            name: module
            for name, module in model.named_modules()
            if isinstance(module, (Gate, GatedMLP)) or has_fused_gate(module)
        }
        if not layers:
            raise ValueError(
                f"model, a {type(model).__name__}, has no gated layer to monitor; "
                "print(glu_ext.patch(model)) says why any candidates are not recognised"
            )
        report = Diagnostics(layers)
        watcher = _Watcher({id(layers[name]): stats for name, stats in report.layers.items()})
        _watch.watchers.append(watcher)
        try:
            yield report
        finally:
            _watch.watchers.remove(watcher)


class _Watcher:
    def __init__(self, stats: dict[int, LayerStats]) -> None:
        self._stats = stats

    def _wants(self, module: nn.Module, tensor: Tensor) -> bool:
        has_values = (type(tensor) in PLAIN_TYPES or is_dtensor(tensor)) and not tensor.is_meta
        # A forward that runs during backward is a checkpoint's repeat of one already counted.
        skip = ModuleTracker().is_bw or needs_standard_operators() or tensor.is_nested
        return id(module) in self._stats and has_values and not skip

    def see_gate(self, module: nn.Module, gate: Tensor, up: Tensor | None, **options: Any) -> None:
        if self._wants(module, gate):
            with _unobserved():
                _add(self._stats[id(module)], gate, up, **options)

    def see_mlp(self, module: nn.Module, layer: Layer, gating: Gating) -> None:
        """A fused layer hands out neither branch, so they are computed again."""
        if not self._wants(module, layer.x):
            return
        with _unobserved():
            dtype = autocast_dtype(layer.x) or layer.x.dtype
            # Detached, so that autocast caches no cast that the model's gradients can't go through.
            inputs = {
                name: tensor.detach().to(dtype)
                for name in ("x", "w_gate", "w_up", "b_gate", "b_up")
                if (tensor := getattr(layer, name)) is not None
            }
            layer = layer._replace(**inputs)
            for rows in as_rows(layer.x).split(_TOKENS):
                gate = linear(rows, layer.w_gate, layer.b_gate)
                up = None if layer.w_up is None else linear(rows, layer.w_up, layer.b_up)
                _add(self._stats[id(module)], gate, up, gating=gating, layout=layer.layout)


@contextmanager
def _unobserved() -> Iterator[None]:
    """Selective checkpointing replays operators by their order, so it must not see ours."""
    with without_dispatch_modes(), torch.no_grad():
        yield


def _add(
    stats: LayerStats,
    gate: Tensor,
    up: Tensor | None,
    *,
    gating: Gating | str | None,
    layout: str | None = None,
    dim: int = -1,
    output: Tensor | None = None,
) -> None:
    gating = None if gating is None else as_gating(gating)
    gate, up = branches(Operands(gate, up, None, None, None, None), layout, dim)
    if output is None:
        assert gating is not None
        output = gated(gate, up, gating=gating)
    gate, up, output = (torch.atleast_1d(_local(tensor)) for tensor in (gate, up, output))
    gate, up = gate[(None,) * (output.ndim - gate.ndim)], up.expand_as(output)
    stats.add(gate.movedim(dim, -1), up.movedim(dim, -1), output.movedim(dim, -1), gating)


def _local(tensor: Any) -> Tensor:
    return tensor.detach().to_local() if is_dtensor(tensor) else tensor.detach()

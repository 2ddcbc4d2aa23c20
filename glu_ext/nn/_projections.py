"""Runs a module's projections from their weights, where that is the same as calling them."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import CodeType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .._mlp.checks import check_layer
from .._mlp.dispatch import run, run_if_ordinary
from .._mlp.layer import Layer
from .._runtime.autocast import autocast_dtype
from .._runtime.checkpointing import as_in_first_pass
from .._runtime.torch_private import PLAIN_TYPES, has_hooks, own_parameters
from ..gating import Gating
from . import _watch

Weights = tuple[Tensor, Tensor | None]  # with the bias


def code_if_from(function: Any, home: Any) -> CodeType | None:
    """The function's code, unless it had been replaced by one from elsewhere before this import."""
    code = getattr(function, "__code__", None)
    return code if code and code.co_filename == home.__file__ else None


# The layers whose work is taken as known. Some programs add LoRA by replacing a `forward` itself.
_STOCK_FORWARDS: dict[type, CodeType | None] = {
    kind: code_if_from(kind.forward, sys.modules[kind.__module__])
    for kind in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Dropout, nn.Identity)
}
_MODULE_CALL = nn.Module.__call__ if code_if_from(nn.Module.__call__, nn.modules.module) else None
# The class that `patch` gives to an `nn.Linear` holds itself under this name.
PATCHED_LINEAR = "_glu_ext_patched_linear"


def _class_of(module: Any) -> Any:
    """An `nn.Linear` is still one if `patch` has only put `linear` in the place of ``F.linear``."""
    kind = type(module)
    return nn.Linear if getattr(kind, PATCHED_LINEAR, None) is kind else kind


def has_linear_forward(kind: type[nn.Module]) -> bool:
    """Whether the forward of ``kind`` is that of `nn.Linear`, as PyTorch wrote it."""
    code = _STOCK_FORWARDS[nn.Linear]
    return code is not None and getattr(kind.forward, "__code__", None) is code


def runs_only(module: Any, kind: type[nn.Module], code: CodeType | None) -> bool:
    """Whether ``module`` is just a ``kind``, and calling it would run ``code`` and nothing else.

    Hooks, adapters and offloading come and go during a model's life, so ask on every call.
    """
    # A parametrization changes the class.
    own_class: Any = type(module)
    if own_class is not kind and _class_of(module) is not kind:
        return False
    if kind.__call__ is not _MODULE_CALL:
        return False
    if code is None or getattr(kind.forward, "__code__", None) is not code:
        return False
    if "forward" in module.__dict__:
        # accelerate sets its own there, and leaves the bound method behind when it is removed.
        own = module.forward
        if (
            type(own) is not MethodType
            or own.__self__ is not module
            or own.__func__ is not own_class.forward
        ):
            return False
    return not has_hooks(module)


def is_stock(module: Any, *kinds: type) -> bool:
    """Whether ``module`` is just one of ``kinds``, and would run PyTorch's own forward alone."""
    kind = _class_of(module)
    return kind in kinds and runs_only(module, kind, _STOCK_FORWARDS[kind])


def plain_weights(module: Any) -> Weights | None:
    """``(weight, bias)``, if calling ``module`` would do nothing but ``F.linear`` on them."""
    if not runs_only(module, nn.Linear, _STOCK_FORWARDS[nn.Linear]):
        return None
    parameters, attributes = own_parameters(module), module.__dict__
    if "weight" in attributes or "bias" in attributes or "bias" not in parameters:
        return None
    weight, bias = parameters.get("weight"), parameters["bias"]
    if weight is None or type(weight) not in PLAIN_TYPES or weight.layout is not torch.strided:
        return None
    return (weight, bias) if bias is None or type(bias) in PLAIN_TYPES else None


def _stored_weights(module: Any) -> Weights | None:
    return (module.weight, module.bias) if isinstance(module, nn.Linear) else None


def _layer_of(x: Tensor, projections: Sequence[Any], layout: str | None, read: Any) -> Layer | None:
    gate, up, down = projections
    of_gate = read(gate)
    of_up = of_gate and ((None, None) if layout else read(up))
    of_down = of_up and read(down)
    if not of_down:
        return None
    (w_gate, b_gate), (w_up, b_up), (w_down, b_down) = of_gate, of_up, of_down
    return Layer(x, w_gate, w_up, w_down, b_gate, b_up, b_down, layout)


def fused_mlp(
    module: Any,
    x: Tensor,
    projections: Sequence[Any],
    layout: str | None,
    gating: Gating,
    recompute: bool,
    allowed: bool = True,
) -> Tensor | None:
    """The layer's result, or None, with nothing done, if the projections have to be called.

    ``projections`` are those of gate, up and down; with a ``layout``, the first holds up too.
    """
    layer = _layer_of(x, projections, layout, plain_weights) if allowed else None
    if not as_in_first_pass(module, layer is not None, unfused=False):
        return None
    if layer is None:  # a checkpoint's repeat, with a hook or a mode that its first pass lacked
        layer = _layer_of(x, projections, layout, _stored_weights)
        if layer is None:
            return None
    y = run_layer(layer, gating, recompute)
    if y is not None and _watch.watchers:
        _watch.see_mlp(module, layer, gating)
    return y


def run_layer(layer: Layer, gating: Gating, recompute: bool) -> Tensor | None:
    """As `gated_mlp`, but None where that would raise: ``F.linear`` takes more, or says why not."""
    result = run_if_ordinary(layer, gating, recompute)
    if result is not None:
        return result
    cast_to = autocast_dtype(layer.x)
    try:
        check_layer(layer, is_autocast=cast_to is not None)
    except (TypeError, ValueError):
        return None
    return run(layer, gating, recompute, cast_to)

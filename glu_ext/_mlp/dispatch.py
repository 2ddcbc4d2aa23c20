"""Chooses how a call of the layer runs. The extension then chooses each product's route."""

from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.utils.checkpoint import checkpoint

from .._runtime import backend
from .._runtime.autocast import cast, may_autocast
from .._runtime.checkpointing import as_in_first_pass, is_repeating
from .._runtime.extension import kernels, result_or_error
from .._runtime.interception import are_products_replaced, has_foreign_mode
from .._runtime.operators import are_addressable, define_composite, drop_none, needs_gradients
from .._runtime.torch_private import (
    has_saved_tensors_hooks,
    is_plain_eager,
    needs_standard_operators,
)
from ..gating import Gating, as_gating, encode
from . import graph, operators, plain
from .checks import check_layer
from .layer import Layer, gate_learns, tensors_of

# Below this many multiplications in a product, two nodes in Python take longer than they can save.
# PyTorch's 16-bit products are slow to start from a smaller size on.
_TINY, _TINY_IN_16_BITS = 1 << 16, 1 << 12


class Form(Enum):
    """Each keeps other tensors for the backward pass."""

    FUSED = auto()
    FUSED_RECOMPUTED = auto()
    PLAIN = auto()  # F.linear around `gated`
    PLAIN_RECOMPUTED = auto()


def run_if_ordinary(
    fields: tuple[Any, ...], gating: Gating | str, recompute: bool
) -> Tensor | None:
    """The result of a common call, given a Layer's fields unchecked, or None with nothing done.

    The extension accepts an ordinary layer in a tenth of the time that the checks take.
    """
    if (
        not backend.prefers_native
        or not is_plain_eager()
        or may_autocast()
        or are_products_replaced()
    ):
        return None
    if not (is_grad_enabled() and kernels.any_requires_grad(*fields)):
        return kernels.mlp(fields, gating)
    if not kernels.is_ordinary_layer(fields) or has_saved_tensors_hooks():
        return None
    layer = Layer(*fields)
    if not gate_learns(layer):
        return None
    x = layer.x
    tiny = _TINY_IN_16_BITS if x.itemsize == 2 else _TINY
    if not recompute and x.numel() * layer.w_gate.shape[0] < tiny:
        return plain.whole_layer(layer, gating)
    return graph.train(layer, as_gating(gating), recompute)


def run(layer: Layer, gating: Gating, recompute: bool, cast_to: torch.dtype | None) -> Tensor:
    """The result of any call that has passed the checks. ``cast_to`` is autocast's dtype."""
    trains = needs_gradients(layer)
    form = _choose_form(layer, recompute, cast_to, trains)
    if trains:
        form = as_in_first_pass(run, form, unfused=Form.PLAIN)
    if form is Form.PLAIN:
        return plain.whole_layer(layer, gating)
    if form is Form.PLAIN_RECOMPUTED:
        return checkpoint(_run_plain, gating, *layer, use_reentrant=False, preserve_rng_state=False)

    if cast_to is not None:
        tensors: list[Any] = [None if t is None else cast(t, cast_to) for t in tensors_of(layer)]
        layer = Layer(*tensors)._replace(layout=layer.layout)
    if is_dynamo_compiling():
        return composite(*layer, *encode(gating), form is Form.FUSED_RECOMPUTED)
    if not trains:
        return result_or_error(kernels.mlp(layer, gating))
    # A repeat has the form of its first pass even where kernels can't be called just now.
    is_native = are_addressable(tensors_of(layer)) and not are_products_replaced()
    return graph.train(layer, gating, form is Form.FUSED_RECOMPUTED, is_native, is_repeating())


def _decompose(*arguments: Any) -> Tensor:
    *call, recompute = arguments
    layer, gating = operators.unpack(call)
    check_layer(layer)
    if are_addressable(tensors_of(layer)):  # a back end that runs Dynamo's graph as it is
        return run(layer, gating, recompute, cast_to=None)
    return operators.trace(layer, gating, recompute)


# What Dynamo records. Autocast's casts come first: a composite may be traced with autocast off.
composite = define_composite(f"gated_mlp({operators.SCHEMA}, bool recompute) -> Tensor", _decompose)


def _run_plain(gating: Gating, *fields: Any) -> Tensor:
    return plain.whole_layer(Layer(*fields), gating)


def _choose_form(layer: Layer, recompute: bool, cast_to: torch.dtype | None, trains: bool) -> Form:
    recomputes = trains and recompute
    if _can_fuse(layer, cast_to) and (recomputes or not trains or gate_learns(layer)):
        return Form.FUSED_RECOMPUTED if recomputes else Form.FUSED
    return Form.PLAIN_RECOMPUTED if recomputes and not needs_standard_operators() else Form.PLAIN


def _can_fuse(layer: Layer, cast_to: torch.dtype | None) -> bool:
    tensors = drop_none(tensors_of(layer))
    if backend.backend_for(tensors) != "native" or are_products_replaced():
        return False
    if cast_to is not None and any(tensor.dtype == torch.float64 for tensor in tensors):
        return False  # autocast leaves those, and F.linear says so
    if is_dynamo_compiling():
        return not has_foreign_mode()
    # Any mode gets to see the products. A float8 weight will be readable once it is cast.
    return are_addressable([tensor for tensor in tensors if tensor.itemsize > 1])

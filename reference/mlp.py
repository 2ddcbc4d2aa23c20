"""The gated MLP, forward and backward. Weights are ``(out, in)``, as ``nn.Linear`` stores them."""

from __future__ import annotations

import math

from numpy.typing import ArrayLike

from .activations import Array
from .gate import as_float64, gated, gated_backward
from .gating import Gating


def _linear(x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None) -> Array:
    product = as_float64(x) @ as_float64(weight).T
    return product if bias is None else product + as_float64(bias)


def _as_rows(x: ArrayLike) -> Array:
    array = as_float64(x)
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def gated_mlp(
    x: ArrayLike,
    w_gate: ArrayLike,
    w_up: ArrayLike,
    w_down: ArrayLike,
    *,
    gating: Gating | str = "silu",
    b_gate: ArrayLike | None = None,
    b_up: ArrayLike | None = None,
    b_down: ArrayLike | None = None,
) -> Array:
    """``glu_ext.gated_mlp`` on arrays, in float64."""
    hidden = gated(_linear(x, w_gate, b_gate), _linear(x, w_up, b_up), gating=gating)
    return _linear(hidden, w_down, b_down)


def gated_mlp_backward(
    grad: ArrayLike,
    x: ArrayLike,
    w_gate: ArrayLike,
    w_up: ArrayLike,
    w_down: ArrayLike,
    *,
    gating: Gating | str = "silu",
    b_gate: ArrayLike | None = None,
    b_up: ArrayLike | None = None,
    b_down: ArrayLike | None = None,
) -> tuple[Array, ...]:
    """The gradients of ``sum(grad * gated_mlp(...))``.

    There is one for each array given, in the order ``x``, ``w_gate``, ``w_up``, ``w_down``,
    ``b_gate``, ``b_up``, ``b_down``.
    """
    rows, d_out = _as_rows(x), _as_rows(grad)
    gate, up = _linear(rows, w_gate, b_gate), _linear(rows, w_up, b_up)
    d_gate, d_up = gated_backward(d_out @ as_float64(w_down), gate, up, gating=gating)
    d_rows = d_gate @ as_float64(w_gate) + d_up @ as_float64(w_up)
    biases = ((b_gate, d_gate), (b_up, d_up), (b_down, d_out))
    return (
        d_rows.reshape(as_float64(x).shape),
        d_gate.T @ rows,
        d_up.T @ rows,
        d_out.T @ gated(gate, up, gating=gating),
        *(terms.sum(axis=0) for bias, terms in biases if bias is not None),
    )

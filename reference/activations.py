"""Each activation with its derivative, in forms that keep their relative accuracy in the tails.

Call these under ``np.errstate(all="ignore")``: overflow on the way to a limit is expected.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .gating import Gating

Array = NDArray[np.float64]


class Curve(NamedTuple):
    """A function's values, its derivative, and its derivative by ``beta``."""

    value: Array
    slope: Array
    by_beta: Array | float = 0.0


def _damped(x: Array, factor: Array | float) -> Array:
    """``x * factor``, for a factor that reaches zero faster than ``x`` reaches infinity."""
    return np.where((factor == 0) & np.isinf(x), 0.0, x * factor)


def sigmoid(x: Array) -> Curve:
    small = np.exp(-np.abs(x))
    upper = 1 / (1 + small)
    lower = small * upper
    return Curve(np.where(x < 0, lower, upper), lower * upper)


def identity(x: Array) -> Curve:
    return Curve(x, np.ones_like(x))


def softcap(x: Array, cap: float | None) -> Curve:
    if cap is None:
        return identity(x)
    # 1 - tanh(y)² cancels once tanh saturates; 4σ'(2y) is the same number.
    return Curve(cap * np.tanh(x / cap), 4 * sigmoid(2 * x / cap).slope)


def _swish(g: Array, beta: Array | float, cap: float | None = None) -> Curve:
    first, second = softcap(g, cap), sigmoid(_damped(g, beta))
    by_argument = _damped(first.value, second.slope)
    return Curve(
        _damped(first.value, second.value),
        first.slope * second.value + _damped(by_argument, beta),
        _damped(g, by_argument),
    )


def _gelu(g: Array) -> Curve:
    arguments = np.ravel(g * -math.sqrt(0.5)).tolist()
    cdf = 0.5 * np.fromiter(map(math.erfc, arguments), np.float64, g.size).reshape(g.shape)
    density = np.exp(-0.5 * g * g) / math.sqrt(2 * math.pi)
    return Curve(_damped(g, cdf), cdf + _damped(g, density))


def _gelu_tanh(g: Array) -> Curve:
    # ½(1 + tanh(y)) cancels for negative y; σ(2y) is the same number.
    scale, cubic = 2 * math.sqrt(2 / math.pi), 0.044715 * g * g
    weight = sigmoid(scale * g * (1 + cubic))
    return Curve(
        _damped(g, weight.value),
        weight.value + _damped(scale * g * (1 + 3 * cubic), weight.slope),
    )


def _leaky_relu(g: Array, negative_slope: float) -> Curve:
    slope = np.where(g > 0, 1.0, negative_slope)
    return Curve(_damped(g, slope), slope)


# Each takes the gate, the Gating, and beta, which may vary by channel.
_FORMULAS: dict[str, Callable[[Array, Gating, Array | float], Curve]] = {
    "silu": lambda g, gating, beta: _swish(g, beta, gating.gate_softcap),
    "gelu": lambda g, *_: _gelu(g),
    "gelu_tanh": lambda g, *_: _gelu_tanh(g),
    "quick_gelu": lambda g, *_: _swish(g, 1.702),
    "relu": lambda g, *_: _leaky_relu(g, 0.0),
    "relu2": lambda g, *_: Curve(np.maximum(g, 0) ** 2, 2 * np.maximum(g, 0)),
    "relu6": lambda g, *_: Curve(np.clip(g, 0, 6), np.where((g > 0) & (g < 6), 1.0, 0.0)),
    "leaky_relu": lambda g, gating, _: _leaky_relu(g, gating.negative_slope),
    "sigmoid": lambda g, *_: sigmoid(g),
    "identity": lambda g, *_: identity(g),
}


def gate_branch(g: Array, gating: Gating, beta: Array | float) -> Curve:
    """``min(activation(min(g, gate_limit)), activation_limit)``, with no slope at a NaN."""
    gate_limit = math.inf if gating.gate_limit is None else gating.gate_limit
    limit = math.inf if gating.activation_limit is None else gating.activation_limit
    value, slope, by_beta = _FORMULAS[gating.activation](np.minimum(g, gate_limit), gating, beta)
    slope = np.where((g > gate_limit) | (value > limit), 0.0, slope)
    return Curve(
        np.minimum(value, limit),
        np.where(np.isnan(g), np.nan, slope),
        np.where(value > limit, 0.0, by_beta),
    )


def up_branch(u: Array, gating: Gating) -> Curve:
    """``up_activation(clamp(softcap(u)))``, before the offset."""
    limit = math.inf if gating.up_limit is None else gating.up_limit
    capped = softcap(u, gating.up_softcap)
    activation = sigmoid if gating.up_activation == "sigmoid" else identity
    value, slope, _ = activation(np.clip(capped.value, -limit, limit))
    return Curve(value, np.where(np.abs(capped.value) > limit, 0.0, slope * capped.slope))

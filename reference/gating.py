"""The constants of a gate, and the names that they go by."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass, fields
from numbers import Real

ACTIVATIONS = (
    "silu",
    "gelu",
    "gelu_tanh",
    "quick_gelu",
    "relu",
    "relu2",
    "relu6",
    "leaky_relu",
    "sigmoid",
    "identity",
)
# What transformers' configs call the same functions.
ALIASES = {
    "swish": "silu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "linear": "identity",
}
UP_ACTIVATIONS = ("identity", "sigmoid")
LAYOUTS = ("gate_first", "gate_last", "interleaved")

_ONLY_FOR = {"beta": "silu", "gate_softcap": "silu", "negative_slope": "leaky_relu"}
_POSITIVE = ("up_limit", "gate_softcap", "up_softcap")
# Arithmetic is float32, where a constant past these would turn into infinity or zero.
_LARGEST, _SMALLEST = 1e38, 1e-37


@dataclass(frozen=True, repr=False)
class Gating:
    """The constants of ``row_scale * a * v``, where::

        g = gate_scale * (gate + gate_bias)
        a = min(activation(min(g, gate_limit)), activation_limit)
        v = up_activation(clamp(up + up_bias, -up_limit, up_limit)) + up_offset

    ``beta`` makes silu ``g * sigmoid(beta * g)``. With a soft cap ``c``, silu's first factor,
    or ``up`` before its clamp, becomes ``c * tanh(x / c)``.
    """

    activation: str = "silu"
    _: KW_ONLY
    beta: float = 1.0
    negative_slope: float = 0.01
    gate_scale: float = 1.0
    gate_limit: float | None = None
    up_limit: float | None = None
    activation_limit: float | None = None
    up_offset: float = 0.0
    up_activation: str = "identity"
    gate_softcap: float | None = None
    up_softcap: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.activation, str):
            raise TypeError(f"activation must be a name such as 'silu', got {self.activation!r}")
        activation = ALIASES.get(self.activation, self.activation)
        if activation not in ACTIVATIONS:
            raise ValueError(
                f"unknown activation {self.activation!r}; use one of {', '.join(ACTIVATIONS)}"
            )
        object.__setattr__(self, "activation", activation)
        if self.up_activation not in UP_ACTIVATIONS:
            raise ValueError(
                f"up_activation must be 'identity' or 'sigmoid', got {self.up_activation!r}"
            )
        for name, default in _NUMBERS.items():
            value = getattr(self, name)
            if value is None and default is None:
                continue
            object.__setattr__(self, name, _checked_number(name, value))
            if value != default and _ONLY_FOR.get(name, activation) != activation:
                raise ValueError(
                    f"{name}={value!r} applies to {_ONLY_FOR[name]} only, not to {activation}"
                )

    def __repr__(self) -> str:
        changed = [
            f", {field.name}={getattr(self, field.name)!r}"
            for field in fields(self)[1:]
            if getattr(self, field.name) != field.default
        ]
        return f"Gating({self.activation!r}{''.join(changed)})"


_NUMBERS = {f.name: f.default for f in fields(Gating) if not isinstance(f.default, str)}


def _checked_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    number = float(value)
    if not math.fabs(number) <= _LARGEST:
        raise ValueError(f"{name} must be finite and within ±{_LARGEST}, got {value!r}")
    if name in _POSITIVE and number < _SMALLEST:
        raise ValueError(f"{name} must be positive, or None to go without, got {value!r}")
    return number


_NAMED = {name: Gating(name) for name in (*ACTIVATIONS, *ALIASES)}


def as_gating(gating: Gating | str) -> Gating:
    """Return ``gating`` itself, or the default ``Gating`` of the activation that it names."""
    if isinstance(gating, Gating):
        return gating
    if not isinstance(gating, str):
        raise TypeError(f"gating must be a Gating or an activation's name, got {gating!r}")
    return _NAMED[gating] if gating in _NAMED else Gating(gating)

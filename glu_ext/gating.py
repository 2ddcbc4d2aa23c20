"""`Gating`, and the other forms in which one is given. The class itself is the reference's."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from .reference.gating import Gating, as_gating

__all__ = ["Gating", "as_gating"]

_GELUS = {"none": "gelu", "tanh": "gelu_tanh", "sigmoid": "quick_gelu"}
# A schema cannot hold a Gating, so operators take its two names and these numbers, inf for None.
_NUMBERS = (
    "beta",
    "negative_slope",
    "gate_scale",
    "gate_limit",
    "up_limit",
    "activation_limit",
    "up_offset",
    "gate_softcap",
    "up_softcap",
)
GATING_SCHEMA = "str activation, str up_activation, float[] constants"


def gelu_named(approximate: str) -> str:
    """The activation that a GEGLU's ``approximate`` stands for."""
    if not isinstance(approximate, str) or approximate not in _GELUS:
        raise ValueError(f"approximate must be 'none', 'tanh' or 'sigmoid', got {approximate!r}")
    return _GELUS[approximate]


def encode(gating: Gating) -> tuple[str, str, list[float]]:
    numbers = [getattr(gating, name) for name in _NUMBERS]
    return gating.activation, gating.up_activation, [math.inf if n is None else n for n in numbers]


def decode(activation: str, up_activation: str, constants: Sequence[float]) -> Gating:
    return _decode(activation, up_activation, *constants)


@functools.lru_cache
def _decode(activation: str, up_activation: str, *constants: float) -> Gating:
    if len(constants) != len(_NUMBERS):
        raise ValueError(f"constants must hold {', '.join(_NUMBERS)}; got {len(constants)} values")
    numbers: dict[str, Any] = {
        name: value for name, value in zip(_NUMBERS, constants, strict=True) if value != math.inf
    }
    return Gating(activation, up_activation=up_activation, **numbers)

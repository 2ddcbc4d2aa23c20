"""`Gating`, and the other forms in which one is given. The class itself is the reference's."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from .reference.gating import Gating, as_gating

__all__ = ["Gating", "as_gating"]

_GELUS = {"none": "gelu", "tanh": "gelu_tanh", "sigmoid": "quick_gelu"}
# A schema cannot hold a Gating, so operators take its activation and these numbers, inf for None,
# and then 1 if up has a sigmoid. They take no numbers where all are the defaults.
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
GATING_SCHEMA = "str activation, float[] constants"


def gelu_named(approximate: str) -> str:
    """The activation that a GEGLU's ``approximate`` stands for."""
    if not isinstance(approximate, str) or approximate not in _GELUS:
        raise ValueError(f"approximate must be 'none', 'tanh' or 'sigmoid', got {approximate!r}")
    return _GELUS[approximate]


def _numbers_of(gating: Gating) -> list[float]:
    numbers = [getattr(gating, name) for name in _NUMBERS]
    has_sigmoid = gating.up_activation == "sigmoid"
    return [*(math.inf if n is None else n for n in numbers), float(has_sigmoid)]


_DEFAULTS = _numbers_of(Gating())


def encode(gating: Gating) -> tuple[str, list[float]]:
    numbers = _numbers_of(gating)
    return gating.activation, [] if numbers == _DEFAULTS else numbers


def decode(activation: str, constants: Sequence[float]) -> Gating:
    return _decode(activation, *constants)


@functools.lru_cache
def _decode(activation: str, *constants: float) -> Gating:
    if not constants:
        return as_gating(activation)
    *numbers, has_sigmoid = constants
    fields: dict[str, Any] = {
        name: value for name, value in zip(_NUMBERS, numbers, strict=True) if value != math.inf
    }
    return Gating(activation, up_activation="sigmoid" if has_sigmoid else "identity", **fields)

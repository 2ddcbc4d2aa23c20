"""`Gating`, and the other forms in which one is given. The class itself is the reference's."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from torch.compiler import is_dynamo_compiling

from .reference.gating import Gating, as_gating

__all__ = ["Gating", "as_gating"]

_GELUS = {"none": "gelu", "tanh": "gelu_tanh", "sigmoid": "quick_gelu"}
# A schema cannot hold a Gating, so operators take its activation and `_numbers_of` it. They may get
# no numbers, where all are the defaults.
GATING_SCHEMA = "str activation, float[] constants"


def gelu_named(approximate: str) -> str:
    """The activation that a GEGLU's ``approximate`` stands for."""
    if not isinstance(approximate, str) or approximate not in _GELUS:
        raise ValueError(f"approximate must be 'none', 'tanh' or 'sigmoid', got {approximate!r}")
    return _GELUS[approximate]


def _numbers_of(gating: Gating) -> list[float]:
    """With inf for None. csrc/operators reads them in this order."""
    numbers = (
        gating.beta,
        gating.negative_slope,
        gating.gate_scale,
        gating.gate_limit,
        gating.up_limit,
        gating.activation_limit,
        gating.up_offset,
        gating.gate_softcap,
        gating.up_softcap,
        1.0 if gating.up_activation == "sigmoid" else 0.0,
    )
    return [math.inf if number is None else number for number in numbers]


_FIELDS = (
    *("beta", "negative_slope", "gate_scale", "gate_limit", "up_limit", "activation_limit"),
    *("up_offset", "gate_softcap", "up_softcap"),
)
_DEFAULTS = _numbers_of(Gating())


def encode(gating: Gating | str) -> tuple[str, list[float]]:
    """A name is passed on as it is, and `decode` checks it."""
    if isinstance(gating, str):
        return gating, []
    numbers = _numbers_of(gating)
    if not is_dynamo_compiling() and numbers == _DEFAULTS:  # which Dynamo would guard
        return gating.activation, []
    return gating.activation, numbers


def decode(activation: str, constants: Sequence[float]) -> Gating:
    return _decode(activation, *constants)


@functools.lru_cache
def _decode(activation: str, *constants: float) -> Gating:
    if not constants:
        return as_gating(activation)
    *numbers, has_sigmoid = constants
    fields: dict[str, Any] = {
        name: value for name, value in zip(_FIELDS, numbers, strict=True) if value != math.inf
    }
    return Gating(activation, up_activation="sigmoid" if has_sigmoid else "identity", **fields)

"""Checks on the arguments of constructors. Each returns the value that it has checked."""

from __future__ import annotations

import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any, TypeVar

T = TypeVar("T")


def size(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a positive integer, got {value!r}")
    if int(value) < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}")
    return int(value)


def number(name: str, value: Any, *, most: float = math.inf, zero: bool = True) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    checked = float(value)
    if not (math.isfinite(checked) and 0 <= checked <= most and (zero or checked > 0)):
        lower = "at least 0" if zero else "above 0"
        upper = "finite" if most == math.inf else f"at most {most}"
        raise ValueError(f"{name} must be {lower} and {upper}, got {value!r}")
    return checked


def choice(name: str, value: T, choices: Iterable[object]) -> T:
    allowed = tuple(choices)
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, got {value!r}")
    return value


def divides(name: str, value: int, whole_name: str, whole: int) -> int:
    if whole % size(name, value):
        fitting = [n for n in range(1, whole + 1) if whole % n == 0]
        nearest = sorted(sorted(fitting, key=lambda n: abs(n - value))[:2])
        raise ValueError(
            f"{name}={value} must divide {whole_name}={whole}; "
            f"{' or '.join(map(str, nearest))} would do"
        )
    return int(value)

"""The accuracy that ``gated`` promises, as a measure of any implementation's results."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .activations import Array, gate_branch, up_branch
from .gate import Evaluation, as_float64
from .gating import Gating


class _Format(NamedTuple):
    fraction_bits: int
    max_exponent: int
    relative: tuple[float, float] | None  # from _TAIL up, and below it; None means one ulp
    slope: float  # the absolute error allowed in the activation's derivative


_FORMATS = {
    "float16": _Format(10, 15, None, 1e-4),
    "bfloat16": _Format(7, 127, None, 1e-4),
    "float32": _Format(23, 127, (1e-6, 5e-5), 1e-6),
    "float64": _Format(52, 1023, (1e-12, 1e-12), 1e-14),
}
_TAIL = -2.0
_FLUSH = 1e-30


def ulp(x: ArrayLike, dtype: str) -> Array:
    """The spacing of ``dtype``'s numbers at ``x``, never less than that of its subnormals."""
    bits, top = _FORMATS[dtype][:2]
    magnitude = np.fmin(np.fmax(np.abs(as_float64(x)), 2.0 ** (1 - top)), 2.0**top)
    return np.ldexp(1.0, np.frexp(magnitude)[1] - 1 - bits)


def error_ratios(
    results: Mapping[str, ArrayLike],
    dtype: str,
    gate: ArrayLike,
    up: ArrayLike | None = None,
    *,
    grad: ArrayLike = 1.0,
    grad_dtypes: Mapping[str, str] | None = None,
    **options: Any,
) -> dict[str, Array]:
    """Each element's error as a fraction of the error allowed: at most 1 passes; never NaN.

    ``results`` holds any of ``"out"`` and the gradients, these under their arguments' names
    (``"gate"`` for a packed one), that were computed from ``gate``, ``up``, the incoming
    ``grad`` and ``gated``'s ``options``. ``dtype`` names the output's type, such as
    ``"bfloat16"``, and ``grad_dtypes`` that of any gradient whose type differs.
    """
    with np.errstate(all="ignore"):
        call = Evaluation(gate, up, **options)
        table = _Table(call, "float64" if dtype == "float64" else "float32", as_float64(grad))
        dtypes = dict.fromkeys(("out", *call.operands), dtype) | dict(grad_dtypes or {})
        expected = {"out": call.output()}
        allowed = {"out": table.element("out", expected["out"], dtype)}
        if results.keys() != {"out"}:
            if up is None:
                dtypes["up"] = dtypes["gate"]
            terms = call.terms(grad)
            expected |= call.as_given({name: call.reduce(name, x) for name, x in terms.items()})
            allowed |= call.as_given(
                {name: table.gradient(name, x, dtypes[name]) for name, x in terms.items()}
            )
        return {
            name: _ratio(name, as_float64(got), expected[name], allowed[name], dtypes[name])
            for name, got in results.items()
        }


def _ratio(name: str, got: Array, expected: Array, allowed: Array, dtype: str) -> Array:
    if got.shape != expected.shape:
        raise ValueError(f"{name} has shape {got.shape}, but should have {expected.shape}")
    # Rounding takes infinity for the power of two after the largest finite number.
    short_of_overflow = 2 * (2.0 ** _FORMATS[dtype].max_exponent - np.sign(got) * expected / 2)
    error = np.where(np.isinf(got), np.maximum(short_of_overflow, 0), np.abs(got - expected))
    ratio = np.where(np.isfinite(expected), error / allowed, np.inf)
    same = (got == expected) | (np.isnan(got) & np.isnan(expected))
    flushed = (got == 0) & (np.abs(expected) < _FLUSH)
    exempt = np.isinf(allowed) & (np.isfinite(expected) | (name != "out"))
    return np.where(same | flushed | exempt, 0.0, np.where(np.isnan(ratio), np.inf, ratio))


def _finite(x: Array | float) -> Array:
    """``abs(x)``, or 0 where that isn't finite: an infinity earns no allowance."""
    return np.where(np.isfinite(x), np.abs(x), 0.0)


class _Table:
    """The errors allowed in one call. An infinite allowance means that nothing is promised."""

    def __init__(self, call: Evaluation, arithmetic: str, grad: Array) -> None:
        self.call, self.arithmetic = call, arithmetic
        gating, a, t, v = call.gating, call.a, call.t, call.v
        d_a, d_slope, d_by_beta, d_v, d_up_slope = self._rounding_of_operands()
        d_a = d_a + np.where(np.abs(a.value) < _FLUSH, _FLUSH, 0.0)
        if gating.up_activation == "sigmoid":
            flushed = np.where(t.value < _FLUSH, _FLUSH, 0.0)
            d_v, d_up_slope = d_v + flushed, d_up_slope + flushed

        def spread(x: Array | float, d_x: Array, y: Array, d_y: Array) -> Array:
            return _finite(x * d_y) + _finite(y * d_x)

        scale = grad * call.row_scale
        product = spread(a.value, d_a, v, d_v)
        self.by_slope = _finite(scale * gating.gate_scale * v)
        self.inherited = {
            "out": _finite(call.row_scale * product),
            "gate": _finite(scale * gating.gate_scale * spread(a.slope, d_slope, v, d_v)),
            "up": _finite(scale * spread(a.value, d_a, t.slope, d_up_slope)),
            "beta": _finite(scale * spread(a.by_beta, d_by_beta, v, d_v)),
            "row_scale": _finite(grad * product),
        }
        largest = float(np.finfo(arithmetic).max)
        self.overflows = (_finite(call.g) > largest) | (_finite(a.value) > largest)
        limited = call.g if gating.gate_limit is None else np.minimum(call.g, gating.gate_limit)
        self.in_tail = call.beta * limited < _TAIL

    def _rounding_of_operands(self) -> tuple[Array, ...]:
        """How far two ulps in ``g``, or in a term of ``v``, move each branch and its slopes."""
        call, gating = self.call, self.call.gating
        if gating == Gating(gating.activation) and len(call.operands) == 2 and call.beta == 1:
            return (np.zeros(()),) * 5

        def step(x: ArrayLike) -> Array:
            return 2 * ulp(x, self.arithmetic)

        d_g = step(call.g)
        d_u = step(call.operands["up"]) + step(call.operands.get("up_bias", 0.0))
        gates = [gate_branch(call.g + sign * d_g, gating, call.beta) for sign in (-1, 1)]
        ups = [up_branch(call.u + sign * d_u, gating) for sign in (-1, 1)]
        d_a, d_slope, d_by_beta, d_t, d_up_slope, _ = (
            np.maximum(_finite(below - at), _finite(above - at))
            for below, at, above in zip(
                (*gates[0], *ups[0]), (*call.a, *call.t), (*gates[1], *ups[1]), strict=True
            )
        )
        # The slopes of σ and tanh are functions of their values: σ(1 - σ) and 1 - tanh².
        if gating.up_activation == "sigmoid":
            d_up_slope = d_up_slope + step(call.t.value)
        if gating.up_softcap is not None:
            d_up_slope = d_up_slope + 2 * step(np.tanh(call.u / gating.up_softcap))
        d_v = d_t + step(call.t.value) + step(gating.up_offset)
        return d_a, d_slope, d_by_beta, d_v, d_up_slope

    def element(self, name: str, expected: Array, dtype: str) -> Array:
        """The allowance for a value that is computed from one gate and one up."""
        name = name.removesuffix("_bias")
        if dtype == "float64":
            dtype = self.arithmetic
        relative, slope = _FORMATS[dtype][2:]
        allowed = ulp(expected, dtype)
        if relative is not None:
            bound = np.where(self.in_tail, relative[1], relative[0]) * _finite(expected)
            allowed = np.maximum(allowed, bound)
        allowed = allowed + self.inherited[name] + np.where(np.abs(expected) < _FLUSH, _FLUSH, 0.0)
        if name == "gate":
            allowed = allowed + slope * self.by_slope
        # A branch has no derivative at a NaN, so only the other branch's gradient must show it.
        undefined = np.isnan({"gate": self.call.g, "up": self.call.u}.get(name, 0.0))
        return np.where(self.overflows | undefined, np.inf, allowed)

    def gradient(self, name: str, terms: Array, dtype: str) -> Array:
        call = self.call
        if name in ("gate", "up") and call.operands[name].size == np.size(terms):
            return self.element(name, terms, dtype)
        relative = 1e-12 if self.arithmetic == "float64" else 1e-6
        # A sum of few terms can't be more exact than any one of them has to be.
        one_term = call.reduce(name, self.element(name, terms, self.arithmetic), np.maximum)
        allowed = np.maximum(relative * call.reduce(name, _finite(terms)), one_term)
        return allowed + ulp(call.reduce(name, terms), dtype) / 2

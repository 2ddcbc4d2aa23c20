"""The gate, forward and backward."""

from __future__ import annotations

from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from .activations import Array, gate_branch, up_branch
from .gating import LAYOUTS, Gating, as_gating


def as_float64(x: ArrayLike) -> Array:
    return np.asarray(x, dtype=np.float64)


def _halves(packed: Array, layout: str | None, dim: int) -> tuple[Array, Array]:
    """Views of a packed array's gate and up."""
    if layout not in LAYOUTS:
        raise ValueError(f"a packed gate needs a layout among {LAYOUTS}, got {layout!r}")
    last = np.moveaxis(packed, dim, -1)
    width, odd = divmod(last.shape[-1], 2)
    if odd:
        raise ValueError(f"a packed gate needs an even size at dim {dim}, got {packed.shape}")
    gate, up = {
        "gate_first": (last[..., :width], last[..., width:]),
        "gate_last": (last[..., width:], last[..., :width]),
        "interleaved": (last[..., 0::2], last[..., 1::2]),
    }[layout]
    return np.moveaxis(gate, -1, dim), np.moveaxis(up, -1, dim)


class Evaluation:
    """One call's operands and intermediate values. Use it under ``np.errstate(all="ignore")``."""

    def __init__(
        self,
        gate: ArrayLike,
        up: ArrayLike | None = None,
        gating: Gating | str = "silu",
        layout: str | None = None,
        dim: int = -1,
        gate_bias: ArrayLike | None = None,
        up_bias: ArrayLike | None = None,
        beta: ArrayLike | None = None,
        row_scale: ArrayLike | None = None,
    ) -> None:
        self.gating, self.layout, self.dim = as_gating(gating), layout, dim
        if beta is not None and self.gating.activation != "silu":
            raise ValueError(f"beta applies to silu only, not to {self.gating.activation}")
        if up is not None and layout is not None:
            raise ValueError(f"layout={layout!r} is for one packed array, but up was given too")
        arrays = {
            "gate": gate,
            "up": up,
            "gate_bias": gate_bias,
            "up_bias": up_bias,
            "beta": None if isinstance(beta, Real) else beta,
            "row_scale": row_scale,
        }
        self.given = {name: as_float64(x) for name, x in arrays.items() if x is not None}

        # The given arrays, unpacked and shaped to broadcast against the result.
        self.operands = operands = dict(self.given)
        if up is None:
            operands["gate"], operands["up"] = _halves(operands["gate"], layout, dim)
        self.shape = np.broadcast_shapes(operands["gate"].shape, operands["up"].shape)
        for name in operands.keys() & {"gate_bias", "up_bias", "beta"}:
            if operands[name].ndim:
                operands[name] = operands[name].reshape(-1, *[1] * (len(self.shape[dim:]) - 1))

        self.beta: Array | float = operands.get("beta", self.gating.beta)
        if isinstance(beta, Real):
            self.beta = float(beta)
        self.row_scale: Array | float = operands.get("row_scale", 1.0)
        self.g = self.gating.gate_scale * (operands["gate"] + operands.get("gate_bias", 0.0))
        self.u = operands["up"] + operands.get("up_bias", 0.0)
        self.a = gate_branch(self.g, self.gating, self.beta)
        self.t = up_branch(self.u, self.gating)
        self.v = self.t.value + self.gating.up_offset

    def output(self) -> Array:
        return as_float64(self.row_scale * self.a.value * self.v)

    def terms(self, grad: ArrayLike) -> dict[str, Array]:
        """What each element of the result adds to each operand's gradient."""
        grad = np.broadcast_to(as_float64(grad), self.shape)
        by_a, by_v = grad * self.row_scale * self.v, grad * self.row_scale * self.a.value
        by_gate, by_up = by_a * self.a.slope * self.gating.gate_scale, by_v * self.t.slope
        terms = {
            "gate": by_gate,
            "up": by_up,
            "gate_bias": by_gate,
            "up_bias": by_up,
            "beta": by_a * self.a.by_beta,
            "row_scale": grad * self.a.value * self.v,
        }
        return {name: terms[name] for name in self.operands}

    def reduce(self, name: str, terms: Array, how: np.ufunc = np.add) -> Array:
        """Fold ``terms`` along the axes over which the operand ``name`` was broadcast."""
        shape = self.operands[name].shape
        padded = (1,) * (len(self.shape) - len(shape)) + shape
        axes = tuple(axis for axis, size in enumerate(padded) if size != self.shape[axis])
        return as_float64(how.reduce(np.broadcast_to(terms, self.shape), axes, initial=0.0))

    def as_given(self, by_operand: dict[str, Array]) -> dict[str, Array]:
        """Put reduced arrays into the shapes of the arrays given, packing them if those were."""
        shaped = {name: x.reshape(self.operands[name].shape) for name, x in by_operand.items()}
        if "up" not in self.given:
            packed = np.empty(self.given["gate"].shape)
            gate, up = _halves(packed, self.layout, self.dim)
            gate[...], up[...] = shaped["gate"], shaped["up"]
            shaped["gate"] = packed
        return {name: shaped[name].reshape(x.shape) for name, x in self.given.items()}


def gated(
    gate: ArrayLike,
    up: ArrayLike | None = None,
    *,
    gating: Gating | str = "silu",
    layout: str | None = None,
    dim: int = -1,
    gate_bias: ArrayLike | None = None,
    up_bias: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    row_scale: ArrayLike | None = None,
) -> Array:
    """``glu_ext.gated`` on arrays, in float64."""
    with np.errstate(all="ignore"):
        call = Evaluation(gate, up, gating, layout, dim, gate_bias, up_bias, beta, row_scale)
        return call.output()


def gated_backward(
    grad: ArrayLike,
    gate: ArrayLike,
    up: ArrayLike | None = None,
    *,
    gating: Gating | str = "silu",
    layout: str | None = None,
    dim: int = -1,
    gate_bias: ArrayLike | None = None,
    up_bias: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    row_scale: ArrayLike | None = None,
) -> tuple[Array, ...]:
    """The gradients of ``sum(grad * gated(...))``.

    There is one for each array given, in its shape, in the order ``gate``, ``up``,
    ``gate_bias``, ``up_bias``, ``beta``, ``row_scale``. A ``beta`` that is a number gets none.
    """
    with np.errstate(all="ignore"):
        call = Evaluation(gate, up, gating, layout, dim, gate_bias, up_bias, beta, row_scale)
        sums = {name: call.reduce(name, terms) for name, terms in call.terms(grad).items()}
        return tuple(call.as_given(sums).values())

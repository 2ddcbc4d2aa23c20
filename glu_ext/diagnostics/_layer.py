"""One layer's statistics, and what in them looks wrong."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..functional import gated
from ..gating import Gating
from ._tally import Tally

# The product of two such values is within sight of float16's largest, 65,504.
_LARGE = 100
# A gate that passes less than this of `up`, or moves less than this, does no work.
_NEGLIGIBLE = 1e-3
# A few idle units are normal.
_TOO_MANY_DEAD = 0.1
# In fewer tokens, healthy units can stay shut or steady by chance.
_ENOUGH_TOKENS = 64


class LayerStats:
    """A `Tally` each of ``gate`` before its activation, ``up``, and their gated ``output``."""

    def __init__(self) -> None:
        self.gate, self.up, self.output = Tally(), Tally(), Tally()
        self.tokens = 0
        self._gating: Gating | None = None

    @property
    def tallies(self) -> dict[str, Tally]:
        return {"gate": self.gate, "up": self.up, "output": self.output}

    def add(self, gate: Tensor, up: Tensor, output: Tensor, gating: Gating | None) -> None:
        """Take in tensors with their channels last. ``gating`` is None for a user's activation."""
        if not output.numel():
            return
        self._gating = gating
        self.tokens += output.numel() // output.shape[-1]
        for tally, tensor in zip(self.tallies.values(), (gate, up, output), strict=True):
            tally.add(tensor.reshape(-1, tensor.shape[-1]))

    @property
    def dead(self) -> float:
        """The share of channels whose output never passed a thousandth of their largest ``up``."""
        if not self.tokens or not self.output.knows_channels:
            return math.nan
        output, up = (tally.channel_ranges().abs().amax(0) for tally in (self.output, self.up))
        return ((output <= _NEGLIGIBLE * up) & up.isfinite()).double().mean().item()

    @property
    def collapsed(self) -> bool:
        """Whether, in most channels, the activated gate was the same whatever the input."""
        if self.tokens < _ENOUGH_TOKENS or not self.gate.knows_channels:
            return False
        low, high = self.gate.channel_ranges()
        # The ends alone would do if every activation were monotonic.
        levels = torch.stack([low.lerp(high, step / 8) for step in range(9)])
        if self._gating is not None:
            levels = gated(levels, torch.ones_like(levels), gating=self._gating)
        steady = levels.amax(0) - levels.amin(0) < _NEGLIGIBLE
        return steady.double().mean().item() > 0.5

    @property
    def warnings(self) -> list[str]:
        found = []
        for name, tally in self.tallies.items():
            if tally.nonfinite:
                found.append(f"{name} has {tally.nonfinite:,} non-finite values")
            if abs(peak := max(tally.min, tally.max, key=abs)) > _LARGE:
                found.append(f"{name} reaches {peak:.4g}")
        if not self.output.knows_channels:
            found.append("its width keeps changing, so units can't be told apart; check its dim")
        if self.collapsed:
            found.append("collapsed gate: it hardly changes with the input")
        if self.tokens >= _ENOUGH_TOKENS and self.dead > _TOO_MANY_DEAD:
            found.append(f"{self.dead:.0%} of the units are dead")
        return found

"""The gate as a module."""

from __future__ import annotations

from torch import Tensor, nn

from ..functional import gated
from ..reference.gating import LAYOUTS, Gating, as_gating
from . import _checks, _watch


class Gate(nn.Module):
    """``glu_ext.gated`` as a module without parameters.

    Call it on ``gate`` and ``up``, or, with a ``layout``, on one tensor packed along ``dim``.
    """

    def __init__(
        self, gating: Gating | str = "silu", *, layout: str | None = None, dim: int = -1
    ) -> None:
        super().__init__()
        if isinstance(dim, bool) or not isinstance(dim, int):
            raise TypeError(f"dim must be an integer, got {dim!r}")
        self.gating = as_gating(gating)
        self.layout = _checks.choice("layout", layout, (None, *LAYOUTS))
        self.dim = dim

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        output = gated(gate, up, gating=self.gating, layout=self.layout, dim=self.dim)
        if _watch.watchers:
            _watch.see_gate(
                self, gate, up, gating=self.gating, layout=self.layout, dim=self.dim, output=output
            )
        return output

    def extra_repr(self) -> str:
        return f"{self.gating!r}, layout={self.layout!r}, dim={self.dim}"

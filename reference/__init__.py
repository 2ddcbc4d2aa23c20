"""The oracle: every operation in NumPy and float64, with derivatives by hand."""

from .accuracy import error_ratios
from .gate import gated, gated_backward
from .gating import ACTIVATIONS, Gating
from .mlp import gated_mlp, gated_mlp_backward

__all__ = [
    "ACTIVATIONS",
    "Gating",
    "error_ratios",
    "gated",
    "gated_backward",
    "gated_mlp",
    "gated_mlp_backward",
]

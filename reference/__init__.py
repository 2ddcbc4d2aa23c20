"""The oracle: every operation in NumPy and float64, with derivatives by hand."""

from .gating import ACTIVATIONS, Gating

__all__ = ["ACTIVATIONS", "Gating"]

"""Finds the gated MLPs of any model by what they compute, and fuses them."""

from ._apply import patch, unpatch
from ._report import Report

__all__ = ["Report", "patch", "unpatch"]

"""Finds the gated MLPs of any model by what they compute, and fuses them."""

from .apply import patch, unpatch
from .install import copies  # noqa: F401 (pickles find it by another name)
from .report import PatchReport

__all__ = ["PatchReport", "patch", "unpatch"]

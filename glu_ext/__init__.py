"""Fast, accurate gated activations for PyTorch."""

import pkgutil

# Python started in a checkout imports the sources there. This finds the installed kernels too.
__path__ = pkgutil.extend_path(__path__, __name__)

from . import nn, reference
from ._patch import PatchReport, patch, unpatch
from ._runtime.backend import use_backend
from ._runtime.extension import build_info
from .diagnostics import monitor
from .functional import (
    bilinear,
    gated,
    geglu,
    gelu_and_mul,
    gelu_tanh_and_mul,
    glu,
    reglu,
    silu_and_mul,
    swiglu,
)
from .gating import Gating
from .mlp import gated_mlp, linear

__all__ = [
    "Gating",
    "PatchReport",
    "bilinear",
    "build_info",
    "gated",
    "gated_mlp",
    "geglu",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "glu",
    "linear",
    "monitor",
    "nn",
    "patch",
    "reference",
    "reglu",
    "silu_and_mul",
    "swiglu",
    "unpatch",
    "use_backend",
]

"""Modules built on the fused gate."""

from ._block import TransformerBlock
from ._gate import Gate
from ._init import init_weights
from ._mlp import GEGLUFFN, GatedMLP, SwiGLUFFN

__all__ = ["GEGLUFFN", "Gate", "GatedMLP", "SwiGLUFFN", "TransformerBlock", "init_weights"]

"""All that knows the names or the code of another library. It imports none of them."""

from . import diffusers, transformers

SPLIT_MLPS = (*diffusers.SPLIT_MLPS, *transformers.SPLIT_MLPS)

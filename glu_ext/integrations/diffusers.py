"""The `FeedForward` of diffusers, with `GEGLU` or `SwiGLU`."""

from __future__ import annotations

from typing import Any

from torch import nn

from .split_mlp import SplitMLP

# As in diffusers 0.44.
_FEED_FORWARD = "41e17d70774b2f9caf8d2657763ff45e"
_GEGLU = "749ccc906b92dbc553efb2620ddd873c"
_SWIGLU = "9d2e17603ddc53c38145279bd43cf789"


def _parts(feed_forward: Any) -> list[nn.Module] | None:
    net = feed_forward.net
    return list(net) if type(net) is nn.ModuleList and len(net) >= 3 else None


SPLIT_MLPS = (
    SplitMLP(_FEED_FORWARD, _GEGLU, _parts, ("proj",), unless="is_torch_npu_available"),
    SplitMLP(_FEED_FORWARD, _SWIGLU, _parts, ("proj",)),
)

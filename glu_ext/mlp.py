"""`gated_mlp`: the whole feed-forward layer."""

from torch import Tensor
from torch.nn.functional import linear

from .functional import gated
from .reference.gating import Gating


def gated_mlp(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    *,
    gating: Gating | str = "silu",
    b_gate: Tensor | None = None,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    recompute: bool = False,
) -> Tensor:
    """``down(activation(gate(x)) * up(x))``, with weights as `nn.Linear` stores them."""
    hidden = gated(linear(x, w_gate, b_gate), linear(x, w_up, b_up), gating=gating)
    return linear(hidden, w_down, b_down)

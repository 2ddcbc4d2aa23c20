"""The gated feed-forward layer and its presets."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..functional import gated
from ..gating import Gating, as_gating, gelu_named
from . import _checks, _watch
from ._projections import fused_mlp, plain_weights

Activation = Callable[[Tensor], Tensor]


class GatedMLP(nn.Module):
    """``dropout(down_proj(activation(gate_proj(x)) * up_proj(x)))``, with Llama's state dict.

    The whole layer is one ``gated_mlp`` call while its projections are plain ``nn.Linear``s.
    Otherwise it calls each of them, and fuses the gate alone.

    Args:
        d_model: width of the input.
        d_ff: hidden width; by default 8/3 of ``d_model``, rounded up to ``multiple_of``.
        gating: a ``Gating``, an activation's name, or any callable, which runs unfused.
        d_out: width of the output; by default ``d_model``.
        bias: whether the projections have biases; ``"up"`` gives one to ``up_proj`` alone.
        dropout: applied to the output.
        learnable_beta: train silu's beta: ``True`` for one, ``"channel"`` for one per gate value.
        recompute: keep only the input for backward.
        gate_rank: make ``gate_proj`` a product of two matrices of this rank.
        group_size: how many neighbouring channels of ``up`` share one gate value.
    """

    gating: Gating | None
    activation: Activation | None
    beta: nn.Parameter | None
    gate_proj: nn.Module

    def __init__(
        self,
        d_model: int,
        d_ff: int | None = None,
        *,
        gating: Gating | str | Activation = "silu",
        d_out: int | None = None,
        bias: bool | Literal["up"] = False,
        dropout: float = 0.0,
        multiple_of: int = 64,
        learnable_beta: bool | Literal["channel"] = False,
        recompute: bool = False,
        gate_rank: int | None = None,
        group_size: int = 1,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.d_model = d_model = _checks.size("d_model", d_model)
        multiple_of = _checks.size("multiple_of", multiple_of)
        if d_ff is None:
            d_ff = -(-8 * d_model // (3 * multiple_of)) * multiple_of
        self.d_ff = d_ff = _checks.size("d_ff", d_ff)
        self.d_out = d_model if d_out is None else _checks.size("d_out", d_out)
        self.group_size = _checks.divides("group_size", group_size, "d_ff", d_ff)
        self.dropout = _checks.number("dropout", dropout, most=1)
        self.recompute = _checks.choice("recompute", recompute, (False, True))
        _checks.choice("bias", bias, (False, True, "up"))
        _checks.choice("learnable_beta", learnable_beta, (False, True, "channel"))
        if isinstance(gating, type):
            raise TypeError(f"gating is the class {gating.__name__}; pass an instance of it")
        self.gating = None if callable(gating) else as_gating(gating)
        if learnable_beta and (self.gating is None or self.gating.activation != "silu"):
            raise ValueError(f"learnable_beta applies to gating='silu' only, got {gating!r}")

        linear = partial(nn.Linear, bias=bool(bias) and bias != "up", device=device, dtype=dtype)
        gates = d_ff // self.group_size
        if gate_rank is None:
            self.gate_proj = linear(d_model, gates)
        else:
            rank = _checks.size("gate_rank", gate_rank)
            self.gate_proj = nn.Sequential(
                OrderedDict(reduce=linear(d_model, rank, bias=False), expand=linear(rank, gates))
            )
        self.up_proj = linear(d_model, d_ff, bias=bool(bias))
        self.down_proj = linear(d_ff, self.d_out)
        self.activation = gating if callable(gating) else None
        # A single beta has shape (1,), because FSDP can't shard a parameter without dimensions.
        betas = gates if learnable_beta == "channel" else 1
        self.beta = (
            nn.Parameter(torch.empty(betas, device=device, dtype=dtype)) if learnable_beta else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Reset ``beta``; the projections have their own ``reset_parameters``."""
        if self.beta is not None and self.gating is not None:
            nn.init.constant_(self.beta, self.gating.beta)

    def forward(self, x: Tensor) -> Tensor:
        y = None
        if self.gating is not None and self.beta is None and self.group_size == 1:
            projections = self.gate_proj, self.up_proj, self.down_proj
            y = fused_mlp(self, x, projections, None, self.gating, self.recompute)
        if y is None and self.recompute and torch.is_grad_enabled():
            y = checkpoint(self._call_projections, x, use_reentrant=False)
        elif y is None:
            y = self._call_projections(x)
        return F.dropout(y, self.dropout) if self.dropout and self.training else y

    def _call_projections(self, x: Tensor) -> Tensor:
        # Only a plain projection's width is known: a sharded one may take a part of the input.
        if (plain := plain_weights(self.up_proj)) and x.shape[-1:] != plain[0].shape[1:]:
            raise ValueError(f"x must have shape (..., {plain[0].shape[1]}), got {tuple(x.shape)}")
        gate, up = self.gate_proj(x), self.up_proj(x)
        hidden = self._gate(gate, up)
        if _watch.watchers:
            _watch.see_gate(self, gate, up, gating=self.gating, output=hidden)
        return self.down_proj(hidden)

    def _gate(self, gate: Tensor, up: Tensor) -> Tensor:
        grouped = self.group_size > 1
        if grouped:
            up = up.unflatten(-1, (gate.shape[-1], self.group_size))
        if self.gating is None:
            assert self.activation is not None
            opened = self.activation(gate)
            hidden = (opened.unsqueeze(-1) if grouped else opened) * up
        else:
            beta = None if self.beta is None else self.beta.squeeze()
            gate, dim = (gate.unsqueeze(-1), -2) if grouped else (gate, -1)
            hidden = gated(gate, up, gating=self.gating, beta=beta, dim=dim)
        return hidden.flatten(-2) if grouped else hidden

    def extra_repr(self) -> str:
        shown = {
            "gating": self.gating,
            "activation": getattr(self.activation, "__name__", None),
            "learnable_beta": self.beta is not None,
            "group_size": self.group_size > 1 and self.group_size,
            "dropout": self.dropout,
            "recompute": self.recompute,
        }
        return ", ".join(f"{name}={value}" for name, value in shown.items() if value)


class SwiGLUFFN(GatedMLP):
    """A ``GatedMLP`` with ``silu``; ``beta`` makes that ``g * sigmoid(beta * g)``."""

    def __init__(
        self, d_model: int, d_ff: int | None = None, *, beta: float = 1.0, **options: Any
    ) -> None:
        super().__init__(d_model, d_ff, gating=Gating("silu", beta=beta), **options)


class GEGLUFFN(GatedMLP):
    """A ``GatedMLP`` with ``gelu``; ``approximate`` is as in ``glu_ext.geglu``."""

    def __init__(
        self, d_model: int, d_ff: int | None = None, *, approximate: str = "none", **options: Any
    ) -> None:
        super().__init__(d_model, d_ff, gating=gelu_named(approximate), **options)

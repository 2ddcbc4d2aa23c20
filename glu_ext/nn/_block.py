"""A Transformer block around the gated MLP."""

from __future__ import annotations

from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..gating import Gating
from . import _checks
from ._attention import SelfAttention
from ._mlp import Activation, GatedMLP

_NORMS = ("rms", "layer")


class TransformerBlock(nn.Module):
    """Self-attention, then a gated MLP, each with a norm and a residual connection.

    The children have the names of a ``LlamaDecoderLayer``'s, so its state dict loads unchanged.

    Args:
        d_model: width of the input and the output.
        num_heads: query heads; must divide ``d_model``.
        d_ff, gating, recompute: passed to ``GatedMLP``.
        num_kv_heads: key and value heads; must divide ``num_heads``, which is the default.
        causal: whether a token is kept from seeing later ones.
        rope_theta: base of rotary position embeddings, such as 10000; None for none.
        norm: ``"rms"`` or ``"layer"``.
        norm_first: norm each branch's input (pre-norm), or else each sum (post-norm).
        layer_scale: first value of a learned factor per channel on each branch; None for none.
        dropout: applied to the attention weights, and to each branch's output.
        bias: whether the projections and LayerNorms have biases.
        mlp: a module that takes the place of the ``GatedMLP``.
    """

    attn_scale: nn.Parameter | None
    mlp_scale: nn.Parameter | None

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        d_ff: int | None = None,
        *,
        gating: Gating | str | Activation = "silu",
        num_kv_heads: int | None = None,
        causal: bool = False,
        rope_theta: float | None = None,
        norm: Literal["rms", "layer"] = "rms",
        norm_eps: float = 1e-6,
        norm_first: bool = True,
        layer_scale: float | None = None,
        dropout: float = 0.0,
        bias: bool = False,
        recompute: bool = False,
        mlp: nn.Module | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.d_model = d_model = _checks.size("d_model", d_model)
        self.norm_first = _checks.choice("norm_first", norm_first, (False, True))
        self.dropout = _checks.number("dropout", dropout, most=1)
        self.layer_scale = (
            None if layer_scale is None else _checks.number("layer_scale", layer_scale)
        )
        _checks.choice("norm", norm, _NORMS)
        _checks.choice("bias", bias, (False, True))
        norm_eps = _checks.number("norm_eps", norm_eps)
        if mlp is not None:
            if not isinstance(mlp, nn.Module):
                raise TypeError(f"mlp must be an nn.Module or None, got {mlp!r}")
            if d_ff is not None or gating != "silu" or recompute:
                raise ValueError(
                    "d_ff, gating and recompute set up the default MLP; leave them out with mlp="
                )

        self.self_attn = SelfAttention(
            d_model,
            num_heads,
            num_kv_heads=num_kv_heads,
            causal=causal,
            rope_theta=rope_theta,
            dropout=self.dropout,
            bias=bias,
            device=device,
            dtype=dtype,
        )
        if mlp is None:
            mlp = GatedMLP(
                d_model,
                d_ff,
                gating=gating,
                bias=bias,
                recompute=recompute,
                device=device,
                dtype=dtype,
            )
        self.mlp = mlp
        make_norm = partial(nn.RMSNorm) if norm == "rms" else partial(nn.LayerNorm, bias=bias)
        self.input_layernorm = make_norm(d_model, norm_eps, device=device, dtype=dtype)
        self.post_attention_layernorm = make_norm(d_model, norm_eps, device=device, dtype=dtype)
        self.attn_scale = self.mlp_scale = None
        if layer_scale is not None:
            self.attn_scale = nn.Parameter(torch.empty(d_model, device=device, dtype=dtype))
            self.mlp_scale = nn.Parameter(torch.empty(d_model, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Reset the LayerScale factors; the children have their own ``reset_parameters``."""
        for scale in (self.attn_scale, self.mlp_scale):
            if scale is not None and self.layer_scale is not None:
                nn.init.constant_(scale, self.layer_scale)

    def forward(self, x: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Map ``x``, of shape (batch, length, d_model), to a tensor of that shape.

        ``attention_mask`` is as a tokenizer gives it: (batch, length), 1 or True at tokens and
        0 or False at padding.
        """
        if not isinstance(x, Tensor):
            raise TypeError(f"x must be a tensor, got {type(x).__name__}")
        if x.ndim != 3 or x.shape[-1] != self.d_model:
            raise ValueError(
                f"x must have shape (batch, length, {self.d_model}), got {tuple(x.shape)}"
            )
        attn_norm, mlp_norm = self.input_layernorm, self.post_attention_layernorm
        if self.norm_first:
            x = self._add(x, self.self_attn(attn_norm(x), attention_mask), self.attn_scale)
            return self._add(x, self.mlp(mlp_norm(x)), self.mlp_scale)
        x = attn_norm(self._add(x, self.self_attn(x, attention_mask), self.attn_scale))
        return mlp_norm(self._add(x, self.mlp(x), self.mlp_scale))

    def _add(self, x: Tensor, branch: Tensor, scale: Tensor | None) -> Tensor:
        if branch.shape != x.shape:  # the sum might broadcast, and hide it
            raise ValueError(
                f"mlp must keep its input's shape {tuple(x.shape)}, got {tuple(branch.shape)}"
            )
        branch = F.dropout(branch, self.dropout, self.training)
        return x + (branch if scale is None else scale * branch)

    def extra_repr(self) -> str:
        return (
            f"norm_first={self.norm_first}, layer_scale={self.layer_scale}, dropout={self.dropout}"
        )

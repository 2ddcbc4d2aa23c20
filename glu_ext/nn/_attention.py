"""Self-attention for the Transformer block."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import _checks


class SelfAttention(nn.Module):
    """Grouped-query attention with optional RoPE; the arguments are ``TransformerBlock``'s."""

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        *,
        num_kv_heads: int | None,
        causal: bool,
        rope_theta: float | None,
        dropout: float,
        bias: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.head_dim = d_model // _checks.divides("num_heads", num_heads, "d_model", d_model)
        if num_kv_heads is None:
            num_kv_heads = num_heads
        _checks.divides("num_kv_heads", num_kv_heads, "num_heads", num_heads)
        if rope_theta is not None:
            rope_theta = _checks.number("rope_theta", rope_theta, zero=False)
            if self.head_dim % 2:
                raise ValueError(
                    f"rope_theta needs an even head width, got d_model / num_heads = "
                    f"{d_model} / {num_heads} = {self.head_dim}"
                )
        self.grouped = bool(num_kv_heads != num_heads)
        self.causal = bool(_checks.choice("causal", causal, (False, True)))
        self.rope_theta = rope_theta
        self.dropout = dropout
        linear = partial(nn.Linear, d_model, bias=bias, device=device, dtype=dtype)
        self.q_proj = linear(d_model)
        self.k_proj = linear(num_kv_heads * self.head_dim)
        self.v_proj = linear(num_kv_heads * self.head_dim)
        self.o_proj = linear(d_model)

    def forward(self, x: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        visible = None if attention_mask is None else _visible(attention_mask, x, self.causal)
        q, k, v = (
            projection(x).unflatten(-1, (-1, self.head_dim))
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.rope_theta is not None:
            q, k = _rotate(q, k, self.rope_theta)
        mixed = F.scaled_dot_product_attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            attn_mask=visible,
            dropout_p=self.dropout if self.training else 0.0,
            is_causal=self.causal and visible is None,
            enable_gqa=self.grouped,
        )
        return self.o_proj(mixed.transpose(1, 2).flatten(2))

    def extra_repr(self) -> str:
        return f"head_dim={self.head_dim}, causal={self.causal}, rope_theta={self.rope_theta}"


def _visible(attention_mask: Tensor, x: Tensor, causal: bool) -> Tensor:
    """Which keys each query sees. Never none: some of PyTorch's kernels answer that with NaN."""
    # A float mask may be meant additively, where 0 means the opposite.
    if not isinstance(attention_mask, Tensor) or attention_mask.is_floating_point():
        raise TypeError(
            "attention_mask must be a bool or integer tensor, 1 at tokens and 0 at padding, "
            f"got {getattr(attention_mask, 'dtype', type(attention_mask).__name__)}"
        )
    if attention_mask.shape != x.shape[:2]:
        raise ValueError(
            f"attention_mask must have shape (batch, length) = {tuple(x.shape[:2])}, "
            f"got {tuple(attention_mask.shape)}"
        )
    if attention_mask.device != x.device:
        raise ValueError(f"attention_mask is on {attention_mask.device}; move it to {x.device}")
    tokens = attention_mask.bool()[:, None, None, :]
    if not causal:
        return tokens | ~tokens.any(-1, keepdim=True)
    position = torch.arange(x.shape[1], device=x.device)
    return (tokens & (position < position[:, None])) | (position == position[:, None])


def _rotate(q: Tensor, k: Tensor, theta: float) -> tuple[Tensor, Tensor]:
    """RoPE on (batch, length, heads, width), pairing channel i with i + width / 2 as Llama does."""
    length, width = q.shape[1], q.shape[-1]
    # Made on every call: a buffer would lose its precision when the model is cast to 16 bits.
    arange = partial(torch.arange, device=q.device, dtype=torch.promote_types(q.dtype, torch.float))
    angle = arange(length)[:, None, None] * theta ** (arange(0, width, 2) / -width)
    cos, sin = angle.cos().to(q.dtype), angle.sin().to(q.dtype)
    cos, sin = torch.cat((cos, cos), -1), torch.cat((-sin, sin), -1)
    q, k = (t * cos + t.roll(width // 2, -1) * sin for t in (q, k))
    return q, k

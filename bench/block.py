"""A TransformerBlock's training step against plain PyTorch, and what `monitor` adds to it.

Run from the repository root: python -m bench.block
"""

from __future__ import annotations

import argparse
import copy
from contextlib import AbstractContextManager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import glu_ext
from glu_ext._measure.timing import format_seconds, medians
from glu_ext.nn import GatedMLP, TransformerBlock

from .tools import kept_for_backward

# d_model, heads, batch, length
SIZES = {
    "cpu": [(96, 4, 16, 64), (256, 4, 8, 128), (768, 12, 4, 256)],
    "cuda": [(768, 12, 16, 1024), (2048, 16, 8, 2048)],
}
HEADER = "d_model  batch x length precision      step  speed-up   less kept  monitor adds  to plain"


class PlainMLP(nn.Module):
    def __init__(self, mlp: GatedMLP) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = mlp.gate_proj, mlp.up_proj, mlp.down_proj

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


def in_plain_pytorch(block: TransformerBlock) -> TransformerBlock:
    """The same block and weights. Only its MLP ever used anything but PyTorch's operators."""
    plain = copy.deepcopy(block)
    plain.mlp = PlainMLP(plain.mlp)
    return plain


def step(block: nn.Module, x: Tensor, precision: AbstractContextManager) -> None:
    """Forward and backward. An optimizer would add the same to both, and flatter the monitor."""
    with precision:
        y = block(x)
    torch.autograd.grad(y, [x, *block.parameters()], x.detach())


def kept_per_token(block: nn.Module, x: Tensor, precision: AbstractContextManager) -> float:
    """The growth from one batch to two, which leaves out weights and their autocast copies."""

    def forward(x: Tensor) -> Tensor:
        with precision:
            return block(x)

    less, more = (kept_for_backward(x.device.type, forward, [x[:n]]) for n in (1, 2))
    return (more - less) / x.shape[1]


def measure(size: tuple[int, ...], device: str, autocast: bool, seconds: float) -> str:
    d_model, heads, batch, length = size
    ours = TransformerBlock(d_model, heads, causal=True, rope_theta=1e4, device=device)
    plain = in_plain_pytorch(ours)
    x = torch.randn(batch, length, d_model, device=device, requires_grad=True)
    torch.testing.assert_close(ours(x), plain(x), rtol=1e-3, atol=1e-3)
    precision = torch.autocast(device, torch.bfloat16, enabled=autocast)
    blocks = {"ours": ours, "plain": plain}
    blocks |= {f"watched {name}": copy.deepcopy(block) for name, block in blocks.items()}
    calls = {name: partial(step, block, x, precision) for name, block in blocks.items()}
    with glu_ext.monitor(blocks["watched ours"]), glu_ext.monitor(blocks["watched plain"]):
        times = medians(calls, device=device, seconds=seconds, min_rounds=9)
    added = [times[f"watched {name}"] / times[name] - 1 for name in ("ours", "plain")]
    kept = kept_per_token(ours, x, precision) / kept_per_token(plain, x, precision)
    return (
        f"{d_model:7} {batch:6} x {length:<6} {'autocast' if autocast else 'float32':>9}"
        f"{format_seconds(times['ours']):>10}{times['plain'] / times['ours']:9.2f}x"
        f"{1 - kept:12.1%}{added[0]:14.1%}{added[1]:10.1%}"
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(SIZES), default="cpu")
    parser.add_argument("--seconds", type=float, default=3, help="time per row")
    args = parser.parse_args(argv)
    rows = [
        measure(size, args.device, autocast, args.seconds)
        for size in SIZES[args.device]
        for autocast in (False, True)
    ]
    print(f"{args.device}, {torch.get_num_threads()} threads, {glu_ext.build_info().cpu_isa}")
    print(HEADER, *rows, sep="\n")
    print("targets: speed-up 1.00x or more, 20% fewer bytes or more, monitor adds 30% or less")


if __name__ == "__main__":
    main()

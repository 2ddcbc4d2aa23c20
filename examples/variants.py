"""Variants of the gated MLP, each fitted for a moment to the same random function.

ACON, DY-ReLU and PAU show how to bring an activation of your own. The losses show that each
variant trains; they don't rank them.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from glu_ext.nn import GatedMLP


class ACON(nn.Module):
    """ACON-C: a smooth maximum of two lines, with a learned sharpness. It starts as silu."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.p1 = nn.Parameter(torch.ones(channels))
        self.p2 = nn.Parameter(torch.zeros(channels))
        self.beta = nn.Parameter(torch.ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        gap = (self.p1 - self.p2) * x
        return gap * torch.sigmoid(self.beta * gap) + self.p2 * x


class DynamicReLU(nn.Module):
    """DY-ReLU: the larger of two lines, which a small network moves. It starts as relu.

    The network sees one token, not a pooled sequence, which would leak a causal model's future.
    """

    def __init__(self, channels: int, reduction: int = 8) -> None:
        super().__init__()
        self.squeeze = nn.Linear(channels, max(1, channels // reduction))
        self.excite = nn.Linear(self.squeeze.out_features, 4 * channels)
        nn.init.zeros_(self.excite.weight)
        nn.init.zeros_(self.excite.bias)

    def forward(self, x: Tensor) -> Tensor:
        shifts = 2 * torch.sigmoid(self.excite(F.relu(self.squeeze(x)))) - 1
        a1, a2, b1, b2 = shifts.chunk(4, -1)
        return torch.maximum((1 + a1) * x + b1 / 2, a2 * x + b2 / 2)


class PAU(nn.Module):
    """A Padé unit, ``P(x) / (1 + |Q(x)|)`` of degrees 5 and 4. It starts close to silu."""

    def __init__(self) -> None:
        super().__init__()
        # P - silu * Q = silu is linear in the coefficients.
        x = torch.linspace(-6, 6, 241, dtype=torch.float64)[:, None]
        y, powers = F.silu(x), x ** torch.arange(6)
        fit = torch.linalg.lstsq(torch.cat((powers, -y * powers[:, 1:5]), 1), y).solution
        self.numerator = nn.Parameter(fit[:6, 0].float())
        self.denominator = nn.Parameter(fit[6:, 0].float())

    def forward(self, x: Tensor) -> Tensor:
        return polynomial(self.numerator, x) / (1 + (x * polynomial(self.denominator, x)).abs())


def polynomial(coefficients: Tensor, x: Tensor) -> Tensor:
    """Horner's rule; the constant term comes first."""
    total = torch.zeros_like(x)
    for coefficient in coefficients.flip(0):
        total = total * x + coefficient
    return total


def variants(d_model: int, d_ff: int) -> dict[str, GatedMLP]:
    options = {
        "SwiGLU": {},
        "one learnable beta": {"learnable_beta": True},
        "a beta per channel": {"learnable_beta": "channel"},
        "bias on up alone": {"bias": "up"},
        "low-rank gate": {"gate_rank": 4},
        "grouped gate": {"group_size": 4},
        "RReLU": {"gating": nn.RReLU()},
        "ACON": {"gating": ACON(d_ff)},
        "DY-ReLU": {"gating": DynamicReLU(d_ff)},
        "PAU": {"gating": PAU()},
    }
    return {name: GatedMLP(d_model, d_ff, **chosen) for name, chosen in options.items()}


def fit(mlp: nn.Module, x: Tensor, target: Tensor, steps: int) -> list[float]:
    optimizer = torch.optim.Adam(mlp.parameters(), lr=3e-3)
    losses = []
    for _ in range(steps):
        loss = F.mse_loss(mlp(x), target)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main(steps: int = 200) -> dict[str, list[float]]:
    torch.manual_seed(0)
    x = torch.randn(256, 16)
    target = torch.tanh(x @ torch.randn(16, 16) / 4) * x
    print(f"{'':20}{'parameters':>10}{'first loss':>12}{'last loss':>11}")
    losses = {}
    for name, mlp in variants(16, 64).items():
        losses[name] = curve = fit(mlp, x, target, steps)
        count = sum(p.numel() for p in mlp.parameters())
        print(f"{name:20}{count:10,}{curve[0]:12.3f}{curve[-1]:11.3f}")
    return losses


if __name__ == "__main__":
    main()

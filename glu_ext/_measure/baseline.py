"""What users write without this package: the baseline of every comparison."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .timing import Call

Function = Callable[..., Tensor]

# Those that PyTorch has a function for.
_ACTIVATIONS: dict[str, Function] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    "sigmoid": torch.sigmoid,
    "identity": lambda g: g,
}


def eager_gate(activation: str) -> Function:
    """``act(gate) * up`` in plain PyTorch."""
    act = _ACTIVATIONS[activation]
    return lambda gate, up: act(gate) * up


def eager_mlp(activation: str) -> Function:
    """A Llama-style feed-forward layer in plain PyTorch."""
    act = _ACTIVATIONS[activation]
    return lambda x, w_gate, w_up, w_down: F.linear(
        act(F.linear(x, w_gate)) * F.linear(x, w_up), w_down
    )


def step(function: Function, inputs: Sequence[Tensor], grad: Tensor | None = None) -> Call:
    """A call of ``function``: forward alone, or forward and backward if ``grad`` is given."""
    if grad is None:
        return partial(function, *inputs)
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    return lambda: torch.autograd.grad(function(*leaves), leaves, grad)

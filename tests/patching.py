"""What the patcher's tests share."""

import copy
from contextlib import contextmanager
from unittest import mock

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import glu_ext
from glu_ext._patch.install import runtime
from glu_ext.nn import _watch


class MLP(nn.Module):
    """Llama's MLP. Subclasses write other forwards on the same parts."""

    def __init__(self, act=None, bias=True, **attributes):
        super().__init__()
        self.gate = nn.Linear(8, 16, bias=bias)
        self.up = nn.Linear(8, 16, bias=bias)
        self.down = nn.Linear(16, 8, bias=bias)
        self.act = act or nn.SiLU()
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.both = nn.Linear(8, 32)
        self.down = nn.Linear(16, 8)

    def forward(self, x):
        up, gate = self.both(x).chunk(2, dim=-1)
        return self.down(up * nn.functional.gelu(gate))


class Routes(list):
    """Which fused routes ran: "mlp" or "gate" for each call."""

    def see_gate(self, *_, **__):
        self.append("gate")

    def see_mlp(self, *_, **__):
        self.append("mlp")


@contextmanager
def routes():
    seen = Routes()
    _watch.watchers.append(seen)
    try:
        yield seen
    finally:
        _watch.watchers[:] = [watcher for watcher in _watch.watchers if watcher is not seen]


@contextmanager
def linear_calls(model):
    """For each call of `glu_ext.linear` by a patched module, the name of the weight's owner."""
    linears = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear)}
    names = []

    def spy(x, weight, bias):
        names.append(next((name for name, m in linears.items() if m.weight is weight), None))
        return glu_ext.linear(x, weight, bias)

    with mock.patch.object(runtime, "linear", spy):
        yield names


def twins(module, **options):
    """The module in float64, a patched copy, and the report."""
    stock = module.double()
    patched = copy.deepcopy(stock)
    return stock, patched, glu_ext.patch(patched, **options)


def wide_input(*lead, width=8):
    """Rows from small to large enough to pass any limit."""
    x = torch.randn(*(lead or (2, 6)), width, dtype=torch.float64)
    return x * torch.logspace(-1, 1.7, x.shape[-2], dtype=torch.float64)[:, None]


def results(module, *args, **kwargs):
    """Every output, and the gradients of the inputs and parameters, with a fixed seed."""
    torch.manual_seed(1)
    args = [a.detach().requires_grad_() if is_float(a) else a for a in args]
    outputs = module(*(a.clone() if is_float(a) else a for a in args), **kwargs)
    outputs = [out for out in tree_leaves(outputs) if is_float(out)]
    module.zero_grad()
    sum((out * torch.randn_like(out)).sum() for out in outputs if out.requires_grad).backward()
    return outputs + [t.grad for t in (*filter(is_float, args), *module.parameters())]


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def assert_close(got, expected, tolerance=1e-9):
    assert len(got) == len(expected)
    for a, b in zip(got, expected, strict=True):
        size = b.abs().max().item() if b is not None and b.numel() else 0
        torch.testing.assert_close(a, b, rtol=0, atol=tolerance * size)


def compare(stock, patched, *args, tolerance=1e-9, **kwargs):
    """Assert that the two agree, and return the routes that the patched one took."""
    args = args if args or kwargs else (wide_input(),)
    expected = results(stock, *args, **kwargs)
    with routes() as seen:
        assert_close(results(patched, *args, **kwargs), expected, tolerance)
    return seen

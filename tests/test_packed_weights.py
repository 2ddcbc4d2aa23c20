"""A patched MLP whose gate and up weights are one matrix treats them as one projection."""

import copy

import pytest
import torch
import torch.nn.functional as F
from gate_checks import each_dtype, peak_bytes, randn
from patching import Packed, assert_close, twins, wide_input
from torch import nn

import glu_ext


class Wide(nn.Module):
    def __init__(self, gate_first):
        super().__init__()
        self.both, self.down = nn.Linear(256, 1024, bias=False), nn.Linear(512, 1, bias=False)
        self.gate_first = gate_first

    def forward(self, x):
        first, last = self.both(x).chunk(2, dim=-1)
        return self.down(F.silu(first) * last if self.gate_first else first * F.silu(last))


@each_dtype()
@pytest.mark.parametrize("gate_first", [True, False])
@pytest.mark.parametrize("tokens", [2, 200])
def test_the_gradient_is_right_and_is_not_copied(device, route, tokens, gate_first, dtype):
    model = Wide(gate_first).to(device, dtype)
    exact = copy.deepcopy(model).double()
    assert "whole MLP" in repr(glu_ext.patch(model))
    x = randn(tokens, 256, device=device, dtype=dtype)
    for each, given in ((model, x), (model, x), (exact, x.double()), (exact, x.double())):
        each(given).sum().backward()
    got, expected = model.both.weight.grad, exact.both.weight.grad
    assert (got - expected).norm() < 20 * torch.finfo(dtype).eps * expected.norm()
    if tokens == 2 and dtype.itemsize > 2:
        model.zero_grad()
        assert peak_bytes(lambda: model(x).sum().backward(), device) < 1.2 * got.nbytes


@pytest.mark.usefixtures("each_graph")
def test_second_and_batched_derivatives():
    def derivatives(model):
        y, weight = model(x), model.both.weight
        batched = torch.autograd.grad(y, weight, grads, is_grads_batched=True, retain_graph=True)
        (first,) = torch.autograd.grad(y.square().sum(), weight, create_graph=True)
        return *batched, *torch.autograd.grad(first.square().sum(), weight)

    stock, patched, _ = twins(Packed())
    x, grads = wide_input(), wide_input(3, 2, 6)
    assert_close(derivatives(patched), derivatives(stock))


def test_neighbouring_parameters_keep_gradients_of_their_own():
    w_gate, w_up = (half.requires_grad_() for half in randn(2, 16, 8).unbind())
    glu_ext.gated_mlp(randn(3, 8), w_gate, w_up, randn(8, 16)).sum().backward()
    assert w_gate.grad.untyped_storage().nbytes() == w_gate.nbytes


def test_a_weight_changed_while_that_is_allowed():
    def gradient(model):
        with torch.autograd.graph.allow_mutation_on_saved_tensors():
            y = model(x)
            with torch.no_grad():
                model.both.weight.mul_(2)
            return torch.autograd.grad(y.sum(), x)

    stock, patched, _ = twins(Packed())
    x = wide_input().requires_grad_()
    assert_close(gradient(patched), gradient(stock))

"""Graphs that hold our operators can be differentiated and transformed, like any others."""

import pytest
import torch
from gate_checks import eager, randn
from mlp_checks import eager_mlp
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import glu_ext
from glu_ext.gating import encode

SILU = encode(glu_ext.Gating())
LAYER = [(2, 3, 8), (12, 8), (12, 8), (8, 12)]


def gate_operator(gate, up):
    return torch.ops.glu_ext.gated(gate, up, *SILU, None, -1, *[None] * 4)


def mlp_operator(recompute):
    return lambda *layer: torch.ops.glu_ext.gated_mlp(*layer, *[None] * 4, *SILU, recompute)


CASES = {
    "gate": (gate_operator, eager, [(3, 20), (3, 20)]),
    "mlp": (mlp_operator(False), eager_mlp, LAYER),
    "mlp_recomputed": (mlp_operator(True), eager_mlp, LAYER),
}


@pytest.fixture(params=CASES.values(), ids=CASES)
def case(request):
    ours, plain, shapes = request.param
    return ours, plain, [randn(*shape, dtype=torch.float64, scale=1) for shape in shapes]


def leaves(inputs):
    return [x.detach().requires_grad_() for x in inputs]


def test_a_traced_backward_pass_can_be_differentiated():
    def with_second(first):
        return first, torch.autograd.grad(sum(g.square().sum() for g in first), inputs)

    ours, plain, inputs = (
        gate_operator,
        eager,
        leaves(randn(2, 3, 20, dtype=torch.float64, scale=1)),
    )
    grad = torch.randn_like(plain(*inputs))
    graph = make_fx(lambda *x: torch.autograd.grad(ours(*x), x, grad))(*inputs)
    assert "_backward" in graph.code
    expected = torch.autograd.grad(plain(*inputs), inputs, grad, create_graph=True)
    assert_close(with_second(graph(*inputs)), with_second(expected))


def test_transforms(case):
    def results(function):
        tangent = torch.func.jvp(function, tuple(inputs), tuple(inputs))
        return tangent, torch.func.grad(lambda *x: function(*x).sum())(*inputs)

    ours, plain, inputs = case
    assert_close(results(ours), results(plain))


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_autograd_after_an_eager_forward_pass(case):
    ours, plain, inputs = case
    got, expected = leaves(inputs), leaves(inputs)
    loss = ours(*got).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        loss.backward()
    plain(*expected).sum().backward()
    assert_close([x.grad for x in got], [x.grad for x in expected])

"""Reverse mode, forward mode, higher derivatives and torch.func."""

import numpy as np
import pytest
import torch
from gate_checks import (
    assert_accurate,
    assert_same_bits,
    each_dtype,
    eager,
    extras,
    pack,
    pair,
    randn,
    run,
    unchanged,
)
from gatings import GATINGS
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import glu_ext
from glu_ext import reference
from glu_ext.reference import ACTIVATIONS, Gating
from glu_ext.reference.gating import LAYOUTS

EVERY_GATING = {name: Gating(name) for name in ACTIVATIONS} | GATINGS


def assert_derivatives(tensors, **options):
    def function(*values):
        return glu_ext.gated(**dict(zip(tensors, values, strict=True)), **options)

    inputs = [x.requires_grad_() for x in tensors.values()]
    modes = {"check_batched_grad": True, "fast_mode": True}
    assert gradcheck(function, inputs, check_forward_ad=True, **modes)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, **modes)


@pytest.mark.parametrize("gating", EVERY_GATING.values(), ids=EVERY_GATING)
def test_gradcheck_and_gradgradcheck(device, gating):
    kind = {"device": device, "dtype": torch.float64}
    tensors = {"gate": randn(3, 5, **kind), "up": randn(3, 5, **kind)}
    assert_derivatives(tensors, gating=gating)
    assert_derivatives(
        tensors | extras((3, 5), beta=gating.activation == "silu", **kind), gating=gating
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradcheck_packed(device, layout):
    kind = {"device": device, "dtype": torch.float64}
    tensors = {"gate": randn(2, 6, 2, **kind), **extras((2, 3, 2), 1, **kind)}
    assert_derivatives(tensors, layout=layout, dim=1)


def test_gradcheck_broadcast(device):
    kind = {"device": device, "dtype": torch.float64}
    assert_derivatives({"gate": randn(3, 1, **kind), "up": randn(4, **kind), "beta": randn(**kind)})


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_second_derivatives_at_zero_and_far_out(device, activation):
    # Accurate forms switch branches at such points, where autograd may see a false corner.
    points, h = np.array([0, -1, 1, -2, 2, -20, 20, -200, 200, -1e30, 1e30]), 1e-6
    below, at, above = (
        reference.gated_backward(1, points + step, points * 0 + 1, gating=activation)[0]
        for step in (-h, 0, h)
    )
    smooth = (np.abs(above - 2 * at + below) < 1e-3 * h) & (np.abs(at) < 1e6)
    gate = torch.tensor(points, device=device, requires_grad=True)
    out = glu_ext.gated(gate, torch.ones_like(gate, requires_grad=True), gating=activation)
    (slope,) = torch.autograd.grad(out.sum(), gate, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), gate, materialize_grads=True)
    assert curvature.isfinite().all()
    expected = (above - below) / (2 * h)
    np.testing.assert_allclose(curvature.cpu().numpy()[smooth], expected[smooth], atol=1e-6)


@each_dtype()
def test_gradients_that_keep_their_graph_are_as_accurate(device, dtype):
    gate, up = (x.requires_grad_() for x in pair(2000, device=device, dtype=dtype, scale=4))
    grad = randn(2000, device=device, dtype=dtype)
    for gating in EVERY_GATING.values():
        out = glu_ext.gated(gate, up, gating=gating)
        d_gate, d_up = torch.autograd.grad(out, (gate, up), grad, create_graph=True)
        results = {"out": out, "gate": d_gate, "up": d_up}
        assert_accurate(results, gate, up, grad=grad, gating=gating)


def test_backward_twice(backend):
    gate, up = (x.requires_grad_() for x in pair(5, 33, device=backend))
    packed, grad = pack(gate, up, "gate_first"), randn(5, 33, device=backend)
    for out in (glu_ext.swiglu(gate, up), glu_ext.swiglu(packed, layout="gate_first")):
        with unchanged(gate, up, packed, grad, out):
            first = torch.autograd.grad(out, (gate, up), grad, retain_graph=True)
            kept = [x.clone() for x in first]
            second = torch.autograd.grad(out, (gate, up), grad)
        for a, b in zip([*first, *second], kept * 2, strict=True):
            assert_same_bits(a, b)


def test_one_tensor_as_both_branches(backend):
    x = randn(5, 33, device=backend).requires_grad_()
    for create_graph in (False, True):
        got = torch.autograd.grad(glu_ext.swiglu(x, x).sum(), x, create_graph=create_graph)
        assert_close(got, torch.autograd.grad(eager(x, x).sum(), x))


def test_one_branch_computed_from_the_other(device):
    def penalty_gradient(function):
        (slope,) = torch.autograd.grad(function(x, x.sin()).sum(), x, create_graph=True)
        return slope, *torch.autograd.grad(slope.square().sum(), x)

    x = randn(33, device=device, dtype=torch.float64).requires_grad_()
    assert_close(penalty_gradient(glu_ext.swiglu), penalty_gradient(eager))


@pytest.mark.parametrize("name", ["gate", "up", "gate_bias", "row_scale"])
def test_an_input_changed_before_backward_is_noticed(native, name):
    gate, up = pair(5, 8, device=native)
    call = {"gate": gate, "up": up, **extras((5, 8), device=native)}
    call["beta"].requires_grad_()
    out = glu_ext.gated(**call)
    call[name].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint(device, reentrant):
    def checkpointed(gate, up):
        return checkpoint(
            lambda a, b: glu_ext.swiglu(a * 1, b * 1), gate, up, use_reentrant=reentrant
        )

    gate, up = (x.requires_grad_() for x in pair(5, 33, device=device))
    checkpointed(gate, up).sum().backward()
    expected = run(gate, up)
    assert_same_bits(gate.grad, expected["gate"])
    assert_same_bits(up.grad, expected["up"])


def test_saved_tensors_may_come_back_with_other_strides(device):
    gate, up = (x.T for x in pair(5, 33, device=device))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: x.cpu().contiguous(), lambda x: x.to(device)
    ):
        assert_accurate(run(gate, up), gate, up)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_graph_is_recorded_when_none_is_asked_for(backend, mode):
    gate, up = (torch.nn.Parameter(x) for x in pair(5, 33, device=backend))
    with mode():
        out = glu_ext.swiglu(gate, up)
    assert (type(out), out.requires_grad) == (torch.Tensor, False)
    assert_accurate({"out": out}, gate, up)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_forward_mode_on_dual_tensors(device, mode, requires_grad):
    gate, up = (x.requires_grad_(requires_grad) for x in pair(5, 33, device=device))
    tangent = randn(5, 33, device=device)
    with mode(), forward_ad.dual_level():
        dual = forward_ad.make_dual(gate, tangent)
        got = forward_ad.unpack_dual(glu_ext.swiglu(dual, up))
    assert_accurate({"out": got.primal, "gate": got.tangent}, gate, up, grad=tangent)


def total(f):
    return lambda *x: f(*x).square().sum()


TRANSFORMS = {
    "grad": lambda f, a, b: func.grad(total(f), (0, 1))(a, b),
    "vjp": lambda f, a, b: func.vjp(f, a, b)[1](b),
    "jvp": lambda f, a, b: func.jvp(f, (a, b), (b, a)),
    "vmap": lambda f, a, b: func.vmap(f)(a, b),
    "vmap_of_columns": lambda f, a, b: func.vmap(f, (1, None), 1)(a, b[:, 0]),
    "vmap_of_scalars": lambda f, a, b: func.vmap(func.vmap(f))(a, b),
    "vmap_over_something_else": lambda f, a, b: func.vmap(lambda c: c * f(a, b))(a[0]),
    "vmap_of_grad": lambda f, a, b: func.vmap(func.grad(total(f)))(a, b),
    "grad_of_vmap": lambda f, a, b: func.grad(total(func.vmap(f)))(a, b),
    "grad_of_grad": lambda f, a, b: func.grad(total(func.grad(total(f))))(a, b),
    "jacrev": lambda f, a, b: func.jacrev(f, (0, 1))(a, b),
    "jacfwd": lambda f, a, b: func.jacfwd(f, (0, 1))(a, b),
    "jacfwd_of_jacfwd": lambda f, a, b: func.jacfwd(func.jacfwd(total(f)))(a, b),
    "hessian": lambda f, a, b: func.hessian(total(f))(a, b),
    "functionalize": lambda f, a, b: func.functionalize(f)(a, b),
    "vectorized_jacobian": lambda f, a, b: torch.autograd.functional.jacobian(
        f, (a, b), vectorize=True
    ),
    "hvp": lambda f, a, b: torch.autograd.functional.hvp(total(f), (a, b), (b, a)),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms(device, transform):
    gate, up = pair(3, 4, device=device, dtype=torch.float64)
    assert_close(transform(glu_ext.swiglu, gate, up), transform(eager, gate, up))


def test_vmap_over_a_backward_recorded_outside_it(device):
    gate, up = (x.requires_grad_() for x in pair(3, 4, device=device))
    grads = randn(5, 3, 4, device=device)

    def rows(out):
        return func.vmap(lambda g: torch.autograd.grad(out, (gate, up), g, retain_graph=True))(
            grads
        )

    assert_close(rows(glu_ext.swiglu(gate, up)), rows(eager(gate, up)))


@pytest.mark.parametrize("name", ["gate", "gate_bias", "up_bias", "beta", "row_scale"])
def test_vmap_over_each_argument(device, name):
    def function(x):
        return glu_ext.gated(**call | {name: x}, layout="interleaved", dim=0)

    call = {"gate": randn(6, 4, device=device), **extras((3, 4), 0, device=device)}
    batch = torch.stack([call[name], 0.5 * call[name]])
    assert_close(func.vmap(function)(batch), torch.stack([function(x) for x in batch]))


def test_a_gradient_of_zeros_with_no_memory_behind_it(device):
    gate, up = (x.requires_grad_() for x in pair(5, 33, device=device))
    # That is what sgn's backward returns.
    (gradient,) = torch.autograd.grad(glu_ext.swiglu(gate, up).sgn().sum(), gate)
    assert not gradient.any()


def test_a_zero_tensor_with_an_offset_as_the_incoming_gradient(device):
    def second_derivatives(function):
        loss = torch.stack([function(gate, up), function(up, gate)]).abs().sum()
        first = torch.autograd.grad(loss, (gate, up), create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), (gate, up))

    gate, up = (x.requires_grad_() for x in pair(3, 5, device=device, dtype=torch.float64))
    assert_close(second_derivatives(glu_ext.swiglu), second_derivatives(eager))


def test_a_sparse_incoming_gradient(device):
    gate, up = pair(6, 5, device=device)
    grad = torch.randn_like(gate).relu()
    assert_close(run(gate, up, grad=grad.to_sparse()), run(gate, up, grad=grad))


@pytest.mark.parametrize("gating", ["silu", GATINGS["everything"]], ids=["linear_up", "bent_up"])
def test_the_gradient_of_up_alone(device, gating):
    gate, up = pair(6, 5, device=device)
    expected = run(gate, up, grad=gate, gating=gating)["up"]
    result = glu_ext.gated(gate, up.requires_grad_(), gating=gating)
    assert_same_bits(torch.autograd.grad(result, up, gate)[0], expected)

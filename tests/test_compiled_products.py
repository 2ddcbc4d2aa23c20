"""`linear` and `gated_mlp` do in a compiled graph what PyTorch's products do there."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from mlp_checks import eager_mlp, layer
from products import recorded
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import glu_ext

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_compiler")]

PAIRS = {
    "linear": (lambda x, w, *_: glu_ext.linear(x, w), lambda x, w, *_: F.linear(x, w)),
    "gated_mlp": (glu_ext.gated_mlp, eager_mlp),
}
each_pair = pytest.mark.parametrize(("ours", "theirs"), PAIRS.values(), ids=PAIRS)
compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")


def square_layer():
    """Every tensor has one shape, so that none is refused in another's place."""
    return list(layer(256, 256, 256).values())


@each_pair
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_around_an_inner_inference_mode(ours, theirs, dtype):
    x, *weights = square_layer()
    with torch.autocast("cpu"):
        got = compiled(torch.inference_mode()(ours))(x.to(dtype), *weights)
        assert_close(got, theirs(x.to(dtype), *weights), rtol=0.02, atol=0.03)


@each_pair
def test_an_input_may_be_changed_in_place_if_the_weights_are_frozen(ours, theirs):
    def gradient(function):
        def residual(x):
            h = x * 2
            h += function(h, *weights)
            return h

        return torch.autograd.grad(compiled(residual)(x).sum(), x)

    x, *weights = square_layer()
    x.requires_grad_()
    assert_close(gradient(ours), gradient(theirs), rtol=1e-4, atol=1e-4)


@each_pair
def test_a_policy_keeps_the_products_of_a_frozen_layer(ours, theirs):
    def repeated(function):
        def scaled(scale):
            return (function(*tensors) * scale).sin()

        policy = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
        y = compiled(lambda s: checkpoint(scaled, s, use_reentrant=False, context_fn=policy))(scale)
        with recorded() as products:
            y.sum().backward()
        return len(products)

    tensors, scale = square_layer(), torch.ones(256, requires_grad=True)
    assert repeated(ours) == repeated(theirs) == 0


@each_pair
def test_a_checkpoint_whose_repeat_is_not_compiled(ours, theirs):
    """Dynamo steps aside under a mode."""

    def gradients(function):
        inner = torch.compile(lambda *given: function(*given).sin(), backend="eager")
        leaves = [tensor.clone().requires_grad_() for tensor in tensors]
        y = checkpoint(inner, *leaves, use_reentrant=False)
        with FlopCounterMode(display=False):
            y.sum().backward()
        return [leaf.grad for leaf in leaves]

    tensors = square_layer()
    assert_close(gradients(ours), gradients(theirs), rtol=1e-4, atol=1e-4)

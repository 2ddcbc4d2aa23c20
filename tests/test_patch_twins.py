"""Stock and patched twins go through the same seeded mix of all that training does to a model."""

import copy
import functools
import random
from contextlib import ExitStack, nullcontext

import pytest
import torch
from gate_checks import allocated_bytes
from patching import MLP, Packed
from products import counted
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import BaseTorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import glu_ext


class Normed(MLP):
    def forward(self, x):
        return self.down(self.norm(self.act(self.gate(x)) * self.up(x)))


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **(kwargs or {}))


LAYERS = [
    MLP,
    Packed,
    lambda: MLP(nn.GELU(), bias=False),
    lambda: MLP(nn.ReLU(inplace=True), bias=False),
    lambda: MLP(nn.Sigmoid(), **{name: nn.Linear(8, 8) for name in ("gate", "up", "down")}),
    lambda: Normed(norm=nn.LayerNorm(16)),
]
KEEP_PRODUCTS = functools.partial(
    create_selective_checkpoint_contexts, [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
)
CHECKPOINTS = {
    "none": lambda function, x: function(x),
    "plain": functools.partial(checkpoint, use_reentrant=False),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "selective": functools.partial(checkpoint, use_reentrant=False, context_fn=KEEP_PRODUCTS),
}
MODES = [
    BaseTorchFunctionMode,
    Watching,
    forward_ad.dual_level,
    lambda: FlopCounterMode(display=False),
]


def disturbances(rng, model, with_modes):
    """Hooks that only look and modes that only watch, for the length of one pass."""
    stack, parts = ExitStack(), list(model.modules())
    for part in rng.sample(parts, rng.choice([0, 0, 1, 3])):
        register = rng.choice([part.register_forward_hook, part.register_forward_pre_hook])
        stack.enter_context(register(lambda *_: None))
    if with_modes and rng.random() < 0.4:
        stack.enter_context(rng.choice(MODES)())
    return stack


def step(model, seed):
    """The values, the count of matrix products, and the bytes kept between the passes."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    wrapping = rng.choice([*CHECKPOINTS, "none", "plain"])
    autocast = rng.random() < 0.25 and wrapping != "selective"  # whose replay shared casts upset
    model = model.to(torch.float32 if autocast else torch.float64)
    for part in model.modules():
        if isinstance(part, nn.ReLU):  # a selective checkpoint refuses a change to what it keeps
            part.inplace = wrapping != "selective"
    for parameter in model.parameters():
        parameter.requires_grad_(rng.random() < 0.75)
    x = torch.randn(*rng.choice([(8,), (2, 20), (1, 3)]), 8, dtype=next(model.parameters()).dtype)
    x.requires_grad_(wrapping == "reentrant" or rng.random() < 0.8)
    learning = [tensor for tensor in (x, *model.parameters()) if tensor.requires_grad]
    is_partial = wrapping != "reentrant" and rng.random() < 0.5
    wanted = rng.sample(learning, rng.randint(1, len(learning))) if is_partial else None
    # PyTorch's own selective checkpoints can't take a mode in one pass, nor its counter `grad`.
    with_modes = wrapping != "selective" and not is_partial

    def forward():
        y = x
        with (
            disturbances(rng, model, with_modes),
            torch.autocast("cpu") if autocast else nullcontext(),
        ):
            for layer in [*model, model[0]]:
                y = CHECKPOINTS[wrapping](lambda y, layer=layer: y + layer(y), y)
        return y

    state = rng.getstate()
    kept = allocated_bytes(forward)
    rng.setstate(state)
    with counted() as products:
        y = forward()
        with disturbances(rng, model, with_modes):
            y.square().sum().backward(inputs=wanted)
    values = [y, *(tensor.grad for tensor in (x, *model.parameters()))]
    return values, len(products), kept, 0.06 if autocast else 1e-9


@pytest.mark.parametrize(
    "seeds", [range(30), pytest.param(range(30, 150), marks=pytest.mark.slow)], ids=str
)
@pytest.mark.usefixtures("each_graph")
def test_same_values_in_no_more_products_or_memory(seeds):
    saved = 0
    for seed in seeds:
        print("seed", seed)
        torch.manual_seed(seed)
        stock = nn.Sequential(*(make() for make in random.Random(seed).sample(LAYERS, 2)))
        patched = copy.deepcopy(stock)
        assert len(glu_ext.patch(patched).patched) == 2
        expected, their_products, they_keep, tolerance = step(stock, seed)
        got, our_products, we_keep, _ = step(patched, seed)
        for ours, theirs in zip(got, expected, strict=True):
            assert (ours is None) == (theirs is None)
            assert ours is None or (ours - theirs).norm() <= tolerance * theirs.norm()
        assert our_products <= their_products
        assert we_keep <= they_keep
        saved += we_keep < they_keep
    assert saved >= len(seeds) / 8

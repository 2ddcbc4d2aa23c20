"""Random combinations of shapes, strides, types and fields, against the reference."""

import random

import pytest
import torch
from gate_checks import DTYPES, check, extras, pack, randn, tensors_of

from glu_ext.reference import ACTIVATIONS, Gating
from glu_ext.reference.gating import LAYOUTS

FIELDS = {
    "gate_scale": [0.3, -1.0, 2.0],
    "gate_limit": [-0.5, 1.0, 7.0],
    "up_limit": [0.5, 7.0],
    "activation_limit": [0.3, 4.0],
    "up_offset": [1.0, -0.1],
    "up_activation": ["sigmoid"],
    "up_softcap": [3.0, 25.0],
}
OWN_FIELDS = {
    "silu": {"beta": [0.5, 1.702, -1.0], "gate_softcap": [2.0, 30.0]},
    "leaky_relu": {"negative_slope": [0.0, 0.3, -1.0, 2.0]},
}


def random_gating(rng):
    activation = rng.choice([*ACTIVATIONS, "silu", "silu"])
    chance = rng.choice([0, 0.15, 0.5])
    fields = FIELDS | OWN_FIELDS.get(activation, {})
    return Gating(
        activation, **{k: rng.choice(x) for k, x in fields.items() if rng.random() < chance}
    )


def scattered(x, rng):
    """The same values, with the dimensions in any order in memory and gaps between them."""
    if rng.random() < 0.4:
        return x
    strides, extent = [0] * x.ndim, rng.choice([1, 1, 1, 2])
    for dim in rng.sample(range(x.ndim), x.ndim):
        strides[dim] = extent
        extent *= max(x.shape[dim], 1) + rng.choice([0, 0, 1, 8])
    offset = rng.choice([0, 1, 8])
    storage = x.new_full((extent + offset,), torch.nan)
    return storage.as_strided(x.shape, strides, offset).copy_(x)


def random_call(rng, device):
    kind = {"device": device, "dtype": rng.choice(DTYPES)}
    shape = [rng.choice([1, 2, 3, 5]) for _ in range(rng.randint(1, 4))]
    shape[rng.randrange(len(shape))] = rng.choice([0, 1, 7, 8, 16, 31, 32, 33, 64, 100, 257])
    gating, dim = random_gating(rng), rng.randrange(-len(shape), len(shape))
    call = {"gate": randn(*shape, **kind), "up": randn(*shape, **kind)}
    if rng.random() < 0.4:
        layout = rng.choice(LAYOUTS)
        call = {"gate": pack(**call, layout=layout, dim=dim), "layout": layout}
    elif rng.random() < 0.3:
        smaller = [rng.choice([size, 1]) for size in shape[rng.randrange(len(shape)) :]]
        call[rng.choice(["gate", "up"])] = randn(*smaller, **kind)
    own = {"device": device, "dtype": rng.choice([kind["dtype"], torch.float32])}
    optional = extras(shape, dim, beta=gating.activation == "silu", **own)
    call |= {name: x for name, x in optional.items() if rng.random() < 0.3}
    names = list(tensors_of(call))
    call["grad"] = randn(*shape, **kind)
    call |= {name: scattered(x, rng) for name, x in tensors_of(call).items()}
    wanted = rng.sample(names, rng.randint(1, len(names)))
    return call | {"gating": gating, "dim": dim, "wanted": wanted}


@pytest.mark.parametrize("seed", range(10))
def test_random_calls(backend, seed):
    rng = random.Random(seed)
    for _ in range(30):
        call = random_call(rng, backend)
        # pytest shows this on failure: the last line is the call at fault.
        print(call | {k: (x.dtype, x.shape, x.stride()) for k, x in tensors_of(call).items()})
        check(**call)

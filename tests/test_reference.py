"""The oracle's own oracles: mpmath for its digits, finite differences for its derivatives."""

import math
import subprocess
import sys
from pathlib import Path

import mpmath as mp
import numpy as np
import pytest
from gatings import GATINGS

from glu_ext import reference
from glu_ext.reference import ACTIVATIONS, Gating
from glu_ext.reference.gating import LAYOUTS

INF = math.inf
GATES = [-30, -21.5, -11.3, -6, -2.5, -1.1, -0.3, -1e-9, 1e-20, 0.4, 1, 2.7, 5.9, 6.5, 12, 40, 1e6]
UPS = [0.7, -1.9, 25.0, -40.0, 3.3]


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def capped(x, cap):
    return x if cap is None else cap * mp.tanh(x / cap)


def at_most(x, limit):
    return x if limit is None else min(x, mp.mpf(limit))


# As the papers write them, cancellation and all; mpmath has the digits to spare.
TEXTBOOK = {
    "silu": lambda g, k: capped(g, k.gate_softcap) * sigmoid(k.beta * g),
    "gelu": lambda g, k: g * mp.ncdf(g),
    "gelu_tanh": lambda g, k: (
        g / 2 * (1 + mp.tanh(mp.sqrt(2 / mp.pi) * (g + mp.mpf("0.044715") * g**3)))
    ),
    "quick_gelu": lambda g, k: g * sigmoid(mp.mpf("1.702") * g),
    "relu": lambda g, k: max(g, 0),
    "relu2": lambda g, k: max(g, 0) ** 2,
    "relu6": lambda g, k: min(max(g, 0), 6),
    "leaky_relu": lambda g, k: g if g > 0 else k.negative_slope * g,
    "sigmoid": lambda g, k: sigmoid(g),
    "identity": lambda g, k: g,
}


def textbook(gate, up, k):
    a = TEXTBOOK[k.activation](at_most(k.gate_scale * gate, k.gate_limit), k)
    u = -at_most(-at_most(capped(up, k.up_softcap), k.up_limit), k.up_limit)
    v = sigmoid(u) if k.up_activation == "sigmoid" else u
    return at_most(a, k.activation_limit) * (v + k.up_offset)


@pytest.mark.parametrize("gating", [*map(Gating, ACTIVATIONS), *GATINGS.values()], ids=repr)
def test_values_and_derivatives_match_mpmath(gating):
    if gating.activation not in TEXTBOOK:
        pytest.skip("no textbook form here; finite differences still check it")
    gate, up = np.array(GATES), np.resize(UPS, len(GATES))
    got = reference.gated(gate, up, gating=gating)
    got = np.array([got, *reference.gated_backward(1.0, gate, up, gating=gating)])
    with mp.workdps(160):
        h = mp.mpf(10) ** -40
        expected = [
            [
                textbook(g, u, gating),
                (textbook(g + h, u, gating) - textbook(g - h, u, gating)) / (2 * h),
                (textbook(g, u + h, gating) - textbook(g, u - h, gating)) / (2 * h),
            ]
            for g, u in zip(map(mp.mpf, gate), map(mp.mpf, up), strict=True)
        ]
    np.testing.assert_allclose(got, np.array(expected, float).T, rtol=1e-13, atol=1e-60)


def finite_differences(function, grad, arrays):
    h = 1e-6
    for name, array in arrays.items():
        gradient = np.empty(array.shape)
        for index in np.ndindex(array.shape):
            step = np.zeros(array.shape)
            step[index] = h
            above, below = (function(**arrays | {name: array + s}) for s in (step, -step))
            gradient[index] = np.sum(grad * (above - below)) / (2 * h)
        yield gradient


def assert_gradients(forward, backward, arrays, **options):
    grad = np.random.randn(*forward(**arrays, **options).shape)
    got = backward(grad, **arrays, **options)
    expected = finite_differences(lambda **x: forward(**x, **options), grad, arrays)
    for name, ours, theirs in zip(arrays, got, expected, strict=True):
        assert ours.shape == theirs.shape, name
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-6, err_msg=name)


def randn(**shapes):
    return {name: np.asarray(2 * np.random.randn(*shape)) for name, shape in shapes.items()}


@pytest.mark.parametrize("gating", [*map(Gating, ACTIVATIONS), *GATINGS.values()], ids=repr)
def test_every_gradient_matches_finite_differences(gating):
    beta = {"beta": (4,)} if gating.activation == "silu" else {}
    arrays = randn(gate=(3, 4), up=(3, 4), gate_bias=(4,), up_bias=(4,), **beta, row_scale=(3, 1))
    assert_gradients(reference.gated, reference.gated_backward, arrays, gating=gating)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ({"gate": (2, 1, 3), "up": (4, 1), "beta": (), "row_scale": (4, 1)}, {}),
        ({"gate": (), "up": ()}, {}),
        ({"gate": (0, 3), "up": (3,), "gate_bias": (3,)}, {}),
        ({"gate": (2, 3), "up": (2, 3)}, {"beta": 1.5}),
        *(
            ({"gate": (2, 6, 2), "up_bias": (3,), "row_scale": (2, 1, 2)}, {"layout": x, "dim": 1})
            for x in LAYOUTS
        ),
    ],
)
def test_gradients_follow_broadcasting_and_packing(shapes, options):
    assert_gradients(reference.gated, reference.gated_backward, randn(**shapes), **options)


@pytest.mark.parametrize("tokens", [(), (0,), (2, 3)])
@pytest.mark.parametrize("biases", [{}, {"b_up": (4,)}, {"b_gate": (4,), "b_down": (2,)}])
def test_mlp_gradients_match_finite_differences(tokens, biases):
    arrays = randn(x=(*tokens, 3), w_gate=(4, 3), w_up=(4, 3), w_down=(2, 4), **biases)
    assert_gradients(reference.gated_mlp, reference.gated_mlp_backward, arrays, gating="gelu")


def test_mlp_by_hand():
    biases = {"b_gate": [-1], "b_up": [2], "b_down": [0.5, 0]}
    out = reference.gated_mlp([1, 2], [[3, 1]], [[1, -4]], [[2], [1]], gating="relu2", **biases)
    assert out.tolist() == [2 * 4**2 * -5 + 0.5, 4**2 * -5]


@pytest.mark.parametrize(
    ("layout", "expected"),
    [("gate_first", [3, 16]), ("gate_last", [9, 32]), ("interleaved", [2, 36])],
)
def test_layouts_by_hand(layout, expected):
    assert reference.gated([1, 2, 3, 4], gating="relu2", layout=layout).tolist() == expected


def test_channels_lie_along_dim():
    out = reference.gated(
        np.ones((2, 2)),
        np.ones((2, 2)),
        gating=Gating("identity", gate_scale=2),
        dim=0,
        gate_bias=[1, 2],
        up_bias=[0, 9],
        row_scale=[[1, -1]],
    )
    assert out.tolist() == [[4, -4], [60, -60]]


@pytest.mark.parametrize("beta", [0.0, np.zeros(()), np.zeros(1)])
def test_beta_overrides_the_gating(beta):
    assert reference.gated([3.0], [1.0], gating=Gating(beta=2), beta=beta) == 1.5


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "gating", [*ACTIVATIONS, *GATINGS.values(), Gating(beta=0), Gating(beta=-1)], ids=repr
)
@pytest.mark.parametrize("sign", [-1, 1])
def test_infinite_gates_give_the_limit(gating, sign):
    gate = sign * np.array([1e50, 1e100, INF])
    slope, value = reference.gated_backward(1.0, gate, np.ones(3), gating=gating)
    for far, farther, limit in (slope, value, reference.gated(gate, 1.0, gating=gating)):
        assert limit == (far if far == farther else math.copysign(INF, farther))


@pytest.mark.parametrize("gating", [*ACTIVATIONS, *GATINGS.values()], ids=repr)
def test_nan_and_non_finite_gradients_get_through(gating):
    x = np.array([-100.0, 0.0, 1.0, 100.0])
    assert np.isnan(reference.gated(x * np.nan, x, gating=gating)).all()
    assert np.isnan(reference.gated(x, x * np.nan, gating=gating)).all()
    assert np.isnan(reference.gated_backward(1.0, x * np.nan, x, gating=gating)).all()
    for grad in (INF, np.nan):
        assert not np.isfinite(reference.gated_backward(grad, x, x, gating=gating)).any()


@pytest.mark.parametrize(
    ("gating", "gate", "up", "expected"),
    [
        ("relu", 0, 2, (0, 0)),
        ("relu6", 6, 2, (0, 6)),
        ("leaky_relu", 0, 2, (0.02, 0)),
        (Gating("identity", gate_limit=3, up_limit=2), 3, -2, (-2, 3)),
        (Gating("identity", gate_limit=3, up_limit=2), 3.5, -2.5, (0, 0)),
        (Gating("relu2", activation_limit=9), 3, 2, (12, 9)),
    ],
)
def test_slopes_at_corners(gating, gate, up, expected):
    assert reference.gated_backward(1, gate, up, gating=gating) == expected


def test_narrow_inputs_are_widened_first():
    x = np.float16([300])
    out = reference.gated(x, x)
    assert (out.dtype, out.item()) == (np.float64, 90000)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"gate": [1, 2]}, "gate_first.*gate_last.*interleaved"),
        ({"gate": [1, 2, 3], "layout": "gate_first"}, "even"),
        ({"gate": [1], "up": [1], "layout": "gate_first"}, "layout"),
        ({"gate": [1], "up": [1], "gating": "gelu", "beta": 2}, "beta"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        reference.gated(**arguments)


def test_runs_from_the_checkout_with_numpy_alone():
    script = (
        "import sys; sys.modules.update(torch=None, scipy=None, mpmath=None, glu_ext=None);"
        "import reference; print(reference.gated(1, 1, gating='gelu').round(6))"
    )
    root = Path(__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", script], cwd=root) == b"0.841345\n"

"""The measure that the accuracy tests rely on must itself fail wrong results."""

import numpy as np
import pytest

from glu_ext import reference
from glu_ext.reference import Gating, error_ratios
from glu_ext.reference.accuracy import ulp

INF, NAN = np.inf, np.nan


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_ulp_is_numpys_spacing(dtype):
    x = np.array([0, 1e-7, 0.99, 1, 1.5, 2, 60000], dtype)
    np.testing.assert_array_equal(ulp(-x, dtype), np.spacing(x))


@pytest.mark.parametrize(
    ("dtype", "gate", "allowed", "extra"),
    [
        ("float16", 1.0, 2**-9, 3e-4),
        ("bfloat16", 1.0, 2**-6, 3e-4),
        ("float32", 1.0, 3e-6, 3e-6),
        ("float32", -2.0, 6e-6, None),
        ("float32", -4.0, 6e-4, None),
        ("float64", 1.0, 3e-12, 3e-14),
    ],
)
def test_the_table(dtype, gate, allowed, extra):
    results = {"out": 3 * gate + allowed, "gate": 3 - 2 * (allowed + (extra or 0))}
    ratios = error_ratios(results, dtype, gate, 3.0, gating="identity")
    assert ratios["out"] == pytest.approx(1, rel=1e-3)
    if extra:
        assert ratios["gate"] == pytest.approx(2, rel=1e-3)


@pytest.mark.parametrize(
    ("dtype", "gate", "up", "got", "passes"),
    [
        ("float16", 300, 300, INF, True),
        ("float16", 300, 300, -INF, False),
        ("float16", 300, 300, 65504, False),
        ("float16", 200, 300, INF, False),
        ("float32", INF, 1, INF, True),
        ("float32", INF, 1, 3.4e38, False),
        ("float32", INF, 1, NAN, False),
        ("float64", 1, 1, INF, False),
        ("float32", NAN, 1, NAN, True),
        ("float32", NAN, 1, 0, False),
        ("float32", 1, 1, NAN, False),
        ("float32", 1e-31, 1e10, 0, True),
        ("float32", 1e-29, 1, 0, False),
        ("float32", 1e-20, 1e-11, 0, True),
    ],
)
def test_overflow_nan_and_flushing(dtype, gate, up, got, passes):
    assert (error_ratios({"out": got}, dtype, gate, up, gating="identity")["out"] <= 1) == passes


def test_cancellation_in_v_is_allowed_two_ulps_a_term():
    options = {"gating": Gating("identity", up_offset=1)}
    assert error_ratios({"out": 2e-7}, "float32", 1, -1, **options)["out"] < 1
    assert error_ratios({"out": 1e-6}, "float32", 1, -1, **options)["out"] > 1


def test_a_sum_is_judged_by_its_terms():
    up = np.resize([1.0, -1.0], (1000, 1))
    options = {"gating": "identity", "gate_bias": [0.0]}
    ratios = error_ratios({"gate_bias": [2e-3]}, "bfloat16", np.ones_like(up), up, **options)
    assert ratios["gate_bias"] == pytest.approx([2])


def test_one_wrong_element_of_a_packed_gradient_is_found():
    packed, grad = np.random.randn(3, 8), np.random.randn(3, 4)
    (gradient,) = reference.gated_backward(grad, packed, layout="interleaved")
    gradient[1, 5] *= 1.001
    ratios = error_ratios({"gate": gradient}, "float32", packed, grad=grad, layout="interleaved")
    assert np.argwhere(ratios["gate"] > 1).tolist() == [[1, 5]]


def test_a_wrong_shape_is_refused():
    with pytest.raises(ValueError, match="shape"):
        error_ratios({"out": [0.0]}, "float32", [0.0, 0.0], [0.0, 0.0])

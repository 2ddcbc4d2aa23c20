"""The kernels give the same bits whatever the run, the threads, the position or the layout."""

import pytest
import torch
from gate_checks import assert_same_bits, each_dtype, extras, pack, pair, randn, run
from gatings import GATINGS

import glu_ext
from glu_ext.reference import ACTIVATIONS
from glu_ext.reference.gating import LAYOUTS

EVERY_GATING = [*ACTIVATIONS, *GATINGS.values()]


def assert_same_results(got, expected):
    assert got.keys() == expected.keys()
    for name, x in expected.items():
        assert_same_bits(got[name], x)


def varied(*shape, **kind):
    """Ordinary values among those in the tails, so that no vector is all of one kind."""
    x = randn(*shape, **kind)
    x.view(-1)[::23] *= 30
    return x


@each_dtype()
def test_position_does_not_matter(native, dtype):
    gate, up, grad = (varied(211, device=native, dtype=dtype) for _ in range(3))
    for gating in EVERY_GATING:
        whole = run(gate, up, grad=grad, gating=gating)
        for part in (slice(1, None), slice(5, 6), slice(24, 45), slice(67, 200), slice(0, None, 3)):
            got = run(gate[part], up[part], grad=grad[part], gating=gating)
            assert_same_results(got, {name: x[part] for name, x in whole.items()})


@each_dtype()
def test_layout_does_not_matter(native, dtype):
    gate, up, grad = (varied(9, 75, device=native, dtype=dtype) for _ in range(3))
    for gating in EVERY_GATING:
        expected = run(gate, up, grad=grad, gating=gating)
        assert_same_bits(glu_ext.gated(gate, up, gating=gating), expected["out"])
        assert_same_results(run(gate.T.contiguous().T, up, grad=grad, gating=gating), expected)
        for layout in LAYOUTS:
            got = run(pack(gate, up, layout), grad=grad, gating=gating, layout=layout)
            packed = pack(expected["gate"], expected["up"], layout)
            assert_same_results(got, {"out": expected["out"], "gate": packed})


@each_dtype()
def test_the_other_gradients_wanted_do_not_matter(native, dtype):
    kind = {"device": native, "dtype": dtype}
    for tensors in ({}, extras((9, 75), **kind)):
        arguments = dict(zip(("gate", "up"), pair(9, 75, **kind), strict=True), **tensors)
        expected = run(**arguments)
        for name in arguments:
            assert_same_bits(run(**arguments, wanted=[name])[name], expected[name])


@each_dtype([torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shape", [(301, 1003), (2, 100003), (30011, 7)], ids=str)
def test_threads_and_repeats_do_not_matter(native, set_threads, shape, dtype):
    gate, up, grad = (torch.randn(shape, device=native, dtype=dtype) for _ in range(3))
    wide = {"device": native, "dtype": torch.promote_types(dtype, torch.float32)}
    calls = [{}, extras(shape, **wide), {"beta": torch.tensor(1.1, **wide)}]
    set_threads(1)
    expected = [run(gate, up, grad=grad, **options) for options in calls]
    for threads in (2, 3):
        set_threads(threads)
        for options, results in zip(calls, expected, strict=True):
            assert_same_results(run(gate, up, grad=grad, **options), results)

"""A gate that many elements share, which the CPU kernels activate once."""

import math

import pytest
import torch
from gate_checks import assert_same_bits, check, each_dtype, randn, run

import glu_ext
from glu_ext.reference import ACTIVATIONS


def shapes_around(rows, columns):
    """Of gate and up."""
    full, row, column = (rows, columns), (columns,), (rows, 1)
    return [(row, full), (column, full), ((), full), (row, column), (column, row)]


@pytest.mark.sanitize
@each_dtype()
@pytest.mark.parametrize("shape", [(2, 12), (131, 45), (67, 513), (3, 4131)], ids=str)
def test_across_blocks_and_tails(native, shape, dtype):
    kind = {"device": native, "dtype": dtype}
    for of_gate, of_up in shapes_around(*shape):
        gate, up = randn(*of_gate, **kind), randn(*of_up, **kind)
        check(gate, up)
        check(gate, up, wanted=["gate"], grad=randn(**kind).expand(shape))
        check(gate, up, wanted=["up"], gating="gelu")


@pytest.mark.sanitize
@each_dtype()
def test_planes_and_strides(native, dtype):
    kind = {"device": native, "dtype": dtype}
    up = randn(3, 70, 50, **kind)[:, 1:, 3:]
    for gate in (randn(3, 1, 94, **kind)[..., ::2], randn(69, 3, 1, **kind).transpose(0, 1)):
        check(gate, up)
        check(gate[0], up)
        check(gate.expand_as(up), up)
    check(torch.tensor(0.7, device=native, dtype=torch.float32), up)


@each_dtype()
def test_the_bits_are_those_of_a_dense_gate(native, dtype):
    kind = {"device": native, "dtype": dtype}
    for gating in ACTIVATIONS:
        for of_gate, of_up in shapes_around(70, 75):
            gate, up = randn(*of_gate, scale=5, **kind), randn(*of_up, **kind)
            up, grad = up.expand(70, 75), randn(70, 75, **kind)
            got, expected = (
                run(each, up, grad=grad, gating=gating, wanted=["up"])
                for each in (gate, gate.expand(70, 75).contiguous())
            )
            assert_same_bits(got["out"], expected["out"])
            assert_same_bits(got["up"], expected["up"])


@each_dtype([torch.float32, torch.bfloat16])
def test_threads_do_not_matter(native, set_threads, dtype):
    for shapes in shapes_around(150, 2600):
        gate, up = (randn(*shape, device=native, dtype=dtype) for shape in shapes)
        set_threads(1)
        expected = run(gate, up)
        set_threads(3)
        for name, got in run(gate, up).items():
            assert_same_bits(got, expected[name])


def test_lanes_past_the_end_of_a_row_stay_out_of_its_sum(native):
    """There, an infinite slope would meet zeros."""
    gate = torch.tensor([[math.inf], [2.0]], device=native)
    results = run(gate, torch.ones(2, 13, device=native), gating="relu2")
    assert results["gate"].tolist() == [[math.inf], [52.0]]


def test_in_place(native):
    for of_gate in [(45,), (70, 1)]:
        gate, up = randn(*of_gate, device=native), randn(70, 45, device=native)
        expected = glu_ext.swiglu(gate, up)
        assert_same_bits(glu_ext.swiglu(gate, up, out=up), expected)

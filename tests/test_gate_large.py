"""Sizes at which 32-bit offsets wrap, and those at which the stores change their kind."""

import os

import pytest
import torch
from gate_checks import assert_same_bits, check, each_dtype, pair, randn, run

import glu_ext

GIB = 2**30


def need(gib, device):
    if device == "cuda":
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info()[0]
    else:
        free = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if free < (gib + 2) * GIB:
        pytest.skip(f"needs {gib} GiB of free memory")


@each_dtype([torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("width", [4096, 4099])
def test_results_larger_than_the_cache(device, width, dtype):
    rows = 2**25 // (width * dtype.itemsize) // 7 + 1
    small = randn(7, 2 * width, device=device, dtype=dtype)
    grad = randn(7, width, device=device, dtype=dtype)
    expected = check(small, grad=grad, layout="gate_first")
    got = run(small.repeat(rows, 1), grad=grad.repeat(rows, 1), layout="gate_first")
    for name, x in expected.items():
        assert torch.equal(got[name].view(rows, *x.shape), x.expand(rows, *x.shape)), name


@pytest.mark.large
def test_a_row_stride_past_2_to_the_32(device):
    # Untouched pages cost nothing on the CPU.
    need(9, device)
    storage = torch.empty(2**32 + 200, device=device, dtype=torch.bfloat16)
    for shape, strides in [((2, 66), (2**32 + 8, 1)), ((3, 66), (2**31 - 8, 1))]:
        packed = storage.as_strided(shape, strides).copy_(randn(*shape))
        expected = check(packed.contiguous(), layout="gate_first")["out"]
        assert_same_bits(check(packed, layout="gate_first")["out"], expected)
        gate, up = packed.chunk(2, -1)
        assert_same_bits(glu_ext.gated(gate, up, out=gate), expected)


@pytest.mark.large
def test_offsets_past_2_to_the_31(device):
    need(11, device)
    packed = torch.empty(65537, 32768, device=device, dtype=torch.bfloat16)
    packed[-2:] = randn(2, 32768)
    grad = randn(16384, device=device, dtype=torch.bfloat16)
    got = run(packed, grad=grad.expand(65537, -1), layout="gate_first")
    for name, expected in check(packed[-2:], grad=grad.expand(2, -1), layout="gate_first").items():
        assert_same_bits(got[name][-2:], expected)


@pytest.mark.large
def test_more_than_2_to_the_32_elements(device):
    need(9, device)
    x = torch.empty(2**32 + 77, device=device, dtype=torch.bfloat16)
    places = [slice(start, start + 77) for start in (0, 2**31 - 30, 2**32)]
    values = pair(77, device=device, dtype=torch.bfloat16)[0]
    for place in places:
        x[place] = values
    glu_ext.gated(x, x, out=x)
    for place in places:
        assert_same_bits(x[place], glu_ext.gated(values, values))

"""What `gated` allocates, keeps and writes."""

import gc
import weakref

import pytest
import torch
from gate_checks import (
    assert_accurate,
    assert_same_bits,
    each_dtype,
    extras,
    pair,
    peak_bytes,
    randn,
    run,
    saved_storages,
    storages,
    tensors_of,
    unchanged,
)
from gatings import GPT_OSS

import glu_ext
from glu_ext.reference import ACTIVATIONS
from glu_ext.reference.gating import LAYOUTS


def channels_last(x):
    return x.view(4, 8, 16, -1).permute(0, 3, 1, 2)


# Each makes a call's arguments from two (512, 512) tensors.
COMMON_LAYOUTS = {
    "contiguous": lambda a, b: {"gate": a, "up": b},
    "gpt_oss": lambda a, b: {"gate": a, "gating": GPT_OSS, "layout": "interleaved"},
    "row_strided": lambda a, b: {"gate": a[:, :301], "up": b[:, 3:304]},
    "chunks": lambda a, b: dict(zip(("gate", "up"), a.view(4, 128, -1).chunk(2, -1), strict=True)),
    **{x: lambda a, b, x=x: {"gate": a.view(4, 128, -1), "layout": x} for x in LAYOUTS},
    "channels_last": lambda a, b: {"gate": channels_last(a), "up": channels_last(b)},
    "packed_channels_last": lambda a, b: {
        "gate": channels_last(a),
        "layout": "gate_last",
        "dim": 1,
    },
    "packed_channels_first": lambda a, b: {
        "gate": a.view(4, 128, 16, 32),
        "layout": "gate_last",
        "dim": 1,
    },
}
each_common_layout = pytest.mark.parametrize("make", COMMON_LAYOUTS.values(), ids=COMMON_LAYOUTS)
SLACK = 1.1


@each_common_layout
@each_dtype([torch.float32, torch.bfloat16])
def test_common_layouts_are_read_in_place(device, make, dtype):
    call = make(*torch.ones(2, 512, 512, device=device, dtype=dtype))
    out = glu_ext.gated(**call)
    assert out.nbytes <= peak_bytes(lambda: glu_ext.gated(**call), device) < SLACK * out.nbytes
    assert peak_bytes(lambda: glu_ext.gated(**call, out=out), device) < (SLACK - 1) * out.nbytes
    # The output, and the gradients of its two branches.
    for grad in (torch.ones_like(out), out.new_ones(()).expand_as(out)):
        assert peak_bytes(lambda g=grad: run(**call, grad=g), device) < (2 + SLACK) * out.nbytes


def test_summed_gradients_need_no_tensor_of_terms(device):
    gate, up, grad = torch.ones(3, 2048, 512, device=device, dtype=torch.bfloat16)
    tensors = extras(gate.shape, device=device)
    assert peak_bytes(lambda: run(gate, up, grad=grad, **tensors), device) < 4 * gate.nbytes


@each_common_layout
def test_only_the_inputs_are_kept(device, make):
    call = make(*(x.requires_grad_() for x in pair(512, 512, device=device, dtype=torch.float16)))
    assert saved_storages(lambda: glu_ext.gated(**call)) == storages(*tensors_of(call).values())


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_optional_tensors_add_only_themselves(device, activation):
    gate, up = (x.requires_grad_() for x in pair(64, 64, device=device))
    tensors = extras((64, 64), beta=activation == "silu", device=device)
    saved = saved_storages(lambda: glu_ext.gated(gate, up, gating=activation, **tensors))
    assert saved == storages(gate, up, *tensors.values())


def test_tensors_are_freed_without_the_cycle_collector(backend):
    gc.disable()
    try:
        leaf = randn(4, 8, device=backend).requires_grad_()
        gate, up, bias = leaf * 2, leaf * 3, leaf[0] * 4
        out = glu_ext.gated(gate, up, gate_bias=bias)
        plain = glu_ext.gated(gate.detach(), up.detach())
        watched = [weakref.ref(x.untyped_storage()) for x in (gate, up, bias, plain)]
        del gate, up, bias, plain
        out.sum().backward()
        assert [ref() for ref in watched] == [None] * 4
    finally:
        gc.enable()


@each_dtype([torch.float32, torch.bfloat16])
@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("width", [1, 7, 64, 77])
def test_out_alone_is_written(backend, width, step, dtype):
    gate, up = pair(5, width, device=backend, dtype=dtype)
    canvas = torch.full((7, step * width + 70), 9.0, device=backend, dtype=dtype)
    out = canvas[1:-1, 3 : 3 + step * width : step]
    with unchanged(gate, up):
        assert glu_ext.gated(gate, up, out=out) is out
    assert_accurate({"out": out}, gate, up)
    out.fill_(9)
    assert (canvas == 9).all()


def test_out_with_any_call(backend):
    packed, gate = pair(6, 10, device=backend)
    for call in (
        {"gate": packed, "layout": "interleaved", **extras((6, 5), device=backend)},
        {"gate": packed, "layout": "gate_last", "dim": 0},
        {"gate": gate[:, :1], "up": gate[0].bfloat16()},
        {"gate": gate[:0], "up": gate[:0]},
    ):
        expected = glu_ext.gated(**call)
        for out in (torch.zeros_like(expected), expected.new_zeros(expected.shape[::-1]).T):
            strides = out.stride()
            assert_same_bits(glu_ext.gated(**call, out=out), expected)
            assert out.stride() == strides


@each_dtype([torch.float32, torch.bfloat16])
@pytest.mark.parametrize("target", [0, 1], ids=["gate", "up"])
@pytest.mark.parametrize(
    "split",
    [
        lambda x: x.view(2, 5, 77).unbind(),
        lambda x: x.chunk(2, -1),
        lambda x: (x[:, ::2], x[:, 1::2]),
        lambda x: (x, x),
    ],
    ids=["separate", "halves", "interleaved", "same"],
)
def test_out_may_be_an_input(backend, split, target, dtype):
    inputs = split(randn(5, 154, device=backend, dtype=dtype))
    before = [x.clone() for x in inputs]
    glu_ext.gated(*inputs, out=inputs[target])
    assert_accurate({"out": inputs[target]}, *before)
    if inputs[0] is not inputs[1]:
        assert_same_bits(inputs[1 - target], before[1 - target])


def test_writing_out_is_seen_by_autograd(backend):
    gate, up = pair(8, device=backend)
    weight = torch.ones_like(gate, requires_grad=True)
    loss = (weight * gate).sum()
    glu_ext.gated(gate, up, out=gate)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_out_is_allowed_where_no_gradient_is_recorded(backend, mode):
    gate, up = (x.requires_grad_() for x in pair(8, device=backend))
    with mode():
        out = glu_ext.gated(gate, up, out=torch.empty_like(gate))
    assert not out.requires_grad
    assert_accurate({"out": out}, gate, up)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_result_is_a_tensor_of_its_own(backend, activation):
    gate, up = (x.requires_grad_() for x in pair(3, 8, device=backend))
    expected = run(gate, up, gating=activation)
    with unchanged(gate, up):
        glu_ext.gated(gate, up, gating=activation).mul_(2).sum().backward()
    torch.testing.assert_close((gate.grad, up.grad), (2 * expected["gate"], 2 * expected["up"]))

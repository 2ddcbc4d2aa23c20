"""Bad input gets an error that names the argument, and changes no tensor."""

import numpy as np
import pytest
import torch
from gate_checks import assert_same_bits, pair, randn, tensors_of, unchanged
from torch.autograd import forward_ad

import glu_ext
from glu_ext import Gating

BAD_INPUT = (ValueError, TypeError)

# What to change in a good call on two (4, 6) tensors, given a third; what the message must hold.
CASES = {
    "shapes": (lambda x: {"up": x[:, :5]}, ["gate", "up", r"4, 6", r"4, 5"]),
    "shapes_of_equal_size": (lambda x: {"up": x.view(6, 4)}, ["up", r"6, 4"]),
    "devices": (lambda x: {"up": x.to("meta")}, ["up", "meta"]),
    "integer_gate": (lambda x: {"gate": x.long()}, ["gate", "int64", "float"]),
    "integer_up": (lambda x: {"up": x.int()}, ["up", "int32"]),
    "integers": (lambda x: {"gate": x.int(), "up": x.int()}, ["int32"]),
    "bool": (lambda x: {"up": x.bool()}, ["up", "bool"]),
    "complex": (lambda x: {"gate": x.cfloat(), "up": x.cfloat()}, ["gate", "complex"]),
    "float8": (lambda x: {"gate": x.to(torch.float8_e5m2)}, ["gate", "float8"]),
    "sparse": (lambda x: {"gate": x.to_sparse()}, ["gate", "(?i)sparse"]),
    "list": (lambda x: {"gate": x.tolist()}, ["gate", "list"]),
    "array": (lambda x: {"up": np.ones((4, 6))}, ["up", "ndarray"]),
    "no_gate": (lambda x: {"gate": None}, ["gate", "None"]),
    "no_layout": (lambda x: {"up": None}, ["layout", "gate_first", "gate_last", "interleaved"]),
    "who_uses_which": (lambda x: {"up": None}, ["vLLM", r"F\.glu"]),
    "unknown_layout": (lambda x: {"up": None, "layout": "first"}, ["'first'", "gate_first"]),
    "layout_of_a_pair": (lambda x: {"layout": "gate_first"}, ["layout", "up"]),
    "odd": (lambda x: {"gate": x[:, :5], "up": None, "layout": "gate_last"}, ["even", "5"]),
    "packed_scalar": (lambda x: {"gate": x[0, 0], "up": None, "layout": "gate_last"}, ["gate|dim"]),
    "dim": (lambda x: {"up": None, "layout": "gate_last", "dim": 2}, ["dim", "2"]),
    "negative_dim": (lambda x: {"gate_bias": x[0], "dim": -3}, ["dim", "-3"]),
    "dim_type": (lambda x: {"up": None, "layout": "gate_last", "dim": 1.0}, ["dim"]),
    "activation": (lambda x: {"gating": "swiglu"}, ["swiglu", "silu", "gelu_tanh"]),
    "gating_type": (lambda x: {"gating": torch.relu}, ["gating"]),
    "unhashable_gating": (lambda x: {"gating": ["silu"]}, ["gating"]),
    "beta_for_gelu": (lambda x: {"gating": "gelu", "beta": 2.0}, ["beta", "silu", "gelu"]),
    "tensor_beta_for_relu": (lambda x: {"gating": "relu", "beta": x[0]}, ["beta", "relu"]),
    "beta_type": (lambda x: {"beta": "2"}, ["beta"]),
    "beta_nan": (lambda x: {"beta": float("nan")}, ["beta", "nan"]),
    "beta_shape": (lambda x: {"beta": x[0, :4]}, ["beta", "4", "6"]),
    "bias_shape": (lambda x: {"gate_bias": x[0, :4]}, ["gate_bias", "4", "6"]),
    "bias_rank": (lambda x: {"up_bias": x}, ["up_bias", "4, 6"]),
    "bias_of_packed_width": (
        lambda x: {"up": None, "layout": "gate_first", "up_bias": x[0]},
        ["up_bias", "6", "3"],
    ),
    "bias_dtype": (lambda x: {"up_bias": x[0].long()}, ["up_bias", "int64"]),
    "bias_device": (lambda x: {"gate_bias": x[0].to("meta")}, ["gate_bias", "meta"]),
    "bias_type": (lambda x: {"gate_bias": [0.0] * 6}, ["gate_bias", "list"]),
    "row_scale_per_channel": (lambda x: {"row_scale": x[0]}, ["row_scale", "6"]),
    "row_scale_flat": (lambda x: {"row_scale": x[:, 0]}, ["row_scale", "4, 1"]),
    "row_scale_rows": (lambda x: {"row_scale": x[:3, :1]}, ["row_scale", "3, 1"]),
    "row_scale_grows": (lambda x: {"row_scale": x.view(6, 4, 1)}, ["row_scale", "6, 4, 1"]),
    "out_shape": (lambda x: {"out": x[:3]}, ["out", "3, 6", "4, 6"]),
    "out_reshaped": (lambda x: {"out": x.view(24)}, ["out", "24"]),
    "out_larger": (lambda x: {"out": x.repeat(2, 1, 1)}, ["out", "2, 4, 6"]),
    "out_dtype": (lambda x: {"out": x.half()}, ["out", "float16", "float32"]),
    "out_device": (lambda x: {"out": x.to("meta")}, ["out", "meta"]),
    "out_type": (lambda x: {"out": [x]}, ["out", "list"]),
    "out_expanded": (lambda x: {"out": x[0].expand(4, 6)}, ["out"]),
    "out_overlapping_itself": (lambda x: {"out": x.as_strided((4, 6), (3, 1))}, ["out"]),
    "out_needing_grad": (lambda x: {"out": x.requires_grad_()}, ["out", "grad"]),
    "out_and_grad": (lambda x: {"out": x.clone(), "up": x.requires_grad_()}, ["out", "grad"]),
    "out_and_bias_grad": (
        lambda x: {"out": x.clone(), "up_bias": x[0].requires_grad_()},
        ["out", "grad"],
    ),
}


def assert_refused(call, patterns):
    dense = [x for x in tensors_of(call).values() if x.layout == torch.strided and not x.is_meta]
    with unchanged(*(x for x in dense if x.itemsize > 1)), pytest.raises(BAD_INPUT) as error:
        glu_ext.gated(**call)
    for pattern in patterns:
        error.match(pattern)


@pytest.mark.parametrize("name", ["native", "torch"])
@pytest.mark.parametrize(("change", "patterns"), CASES.values(), ids=CASES)
def test_bad_arguments(device, name, change, patterns):
    gate, up = pair(4, 6, device=device)
    with glu_ext.use_backend(name):
        assert_refused({"gate": gate, "up": up} | change(randn(4, 6, device=device)), patterns)


# Each makes a call out of one (9, 8) tensor.
OVERLAPS = {
    "next_row": lambda x: {"gate": x[:8], "up": x[:8].clone(), "out": x[1:]},
    "previous_element": lambda x: {"gate": x[:, 1:].clone(), "up": x[:, 1:], "out": x[:, :7]},
    "last_element": lambda x: {"gate": x.view(-1)[:8], "up": x[5], "out": x.view(-1)[7:15]},
    "transposed": lambda x: {"gate": x[:8], "up": x[:8].clone(), "out": x[:8].T},
    "broadcast_row": lambda x: {"gate": x, "up": x[0], "out": x},
    "packed_middle": lambda x: {"gate": x, "layout": "gate_first", "out": x[:, 2:6]},
    "packed_start": lambda x: {
        "gate": x,
        "layout": "interleaved",
        "out": x.view(-1)[:36].view(9, 4),
    },
    "bias": lambda x: {"gate": x.clone(), "up": x.clone(), "gate_bias": x[0], "out": x},
    "row_scale": lambda x: {"gate": x.clone(), "up": x.clone(), "row_scale": x[:, :1], "out": x},
}


@pytest.mark.parametrize("make", OVERLAPS.values(), ids=OVERLAPS)
def test_an_out_that_partly_overlaps_an_input(backend, make):
    assert_refused(make(randn(9, 8, device=backend)), ["out", "overlap|share"])


def test_out_never_drops_a_tangent(backend):
    gate, up = pair(8, device=backend)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(gate, up)
        try:
            out = glu_ext.gated(dual, up, out=torch.empty_like(gate))
        except BAD_INPUT as error:
            assert "out" in str(error)
        else:
            expected = forward_ad.unpack_dual(glu_ext.gated(dual, up)).tangent
            assert_same_bits(forward_ad.unpack_dual(out).tangent, expected)


@pytest.mark.parametrize("name", ["gate", "up", "gate_bias", "beta", "row_scale", "out"])
def test_one_tensor_left_on_the_cpu(cuda, name):
    x = randn(4, 4, device=cuda)
    call = {"gate": x, "up": x, "out": x.clone()}
    stray = {"gate_bias": x[0], "beta": x[0], "row_scale": x[:, :1]}.get(name, x).cpu()
    assert_refused(call | {name: stray}, [name, "cpu", "cuda"])


def test_unknown_approximation():
    with pytest.raises(ValueError, match=r"approximate.*tanh"):
        glu_ext.geglu(*pair(4), approximate="fast")


def test_a_shortcut_does_not_ignore_another_gating():
    with pytest.raises(BAD_INPUT, match="gating"):
        glu_ext.swiglu(*pair(4), gating="gelu")


@pytest.mark.parametrize(
    ("activation", "fields"),
    [
        ("gelu", {"beta": 2}),
        ("relu", {"gate_softcap": 2}),
        ("silu", {"negative_slope": 0.2}),
        ("silu", {"up_limit": -1}),
        ("silu", {"up_softcap": 0}),
        ("silu", {"gate_scale": float("nan")}),
        ("silu", {"gate_limit": "7"}),
        ("silu", {"up_offset": None}),
        ("silu", {"up_activation": "relu"}),
    ],
    ids=str,
)
def test_bad_fields(activation, fields):
    with pytest.raises(BAD_INPUT, match=next(iter(fields))):
        Gating(activation, **fields)


def test_a_gating_is_a_frozen_value():
    gating = Gating("swish", gate_limit=7)
    assert {gating} == {Gating("silu", gate_limit=7.0), eval(repr(gating))}
    with pytest.raises(AttributeError):
        gating.beta = 2
    with pytest.raises(TypeError):
        Gating("silu", 2.0)


def test_a_refusal_leaves_the_library_working(backend):
    gate, up = pair(4, 6, device=backend)
    expected = glu_ext.gated(gate, up)
    assert_refused({"gate": gate, "up": up[:3]}, [])
    assert_same_bits(glu_ext.gated(gate, up), expected)


def test_an_inference_tensor_is_written_in_inference_mode_only(backend):
    gate, up = pair(4, 6, device=backend)
    with torch.inference_mode():
        out = torch.zeros_like(gate)
    with pytest.raises(RuntimeError, match="inference"):
        glu_ext.swiglu(gate, up, out=out)
    assert not out.any()
    with torch.inference_mode():
        assert glu_ext.swiglu(gate, up, out=out).any()


def test_a_view_into_a_storage_that_was_freed(device):
    gate, up = pair(4, 6, device=device)
    half = (whole := gate.clone())[2:]
    whole.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        glu_ext.swiglu(half, up[2:])

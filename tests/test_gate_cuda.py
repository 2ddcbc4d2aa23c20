"""Streams, graphs, devices and alignment on a card."""

import itertools

import pytest
import torch
from gate_checks import assert_same_bits, check, each_dtype, extras, pair, randn, run
from gatings import GPT_OSS

import glu_ext

SHAPE = (300, 1000)


@pytest.fixture(params=["plain", "sums"])
def call(request, cuda):
    kind = {"device": cuda, "dtype": torch.bfloat16}
    tensors = {name: randn(*SHAPE, **kind) for name in ("gate", "up", "grad")}
    if request.param == "plain":
        return tensors
    return tensors | extras(SHAPE, device=cuda) | {"gating": GPT_OSS}


def test_a_graph_replays_on_new_values(call):
    run(**call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run(**call)
        inferred = glu_ext.swiglu(call["gate"], call["up"])
    for _ in range(2):
        call["gate"].normal_()
        graph.replay()
        for name, expected in check(**call).items():
            assert_same_bits(captured[name], expected)
        assert_same_bits(inferred, glu_ext.swiglu(call["gate"], call["up"]))


def test_the_current_stream_is_used(call):
    expected = run(**call)
    late = torch.zeros_like(call["gate"])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # The first round allocates, which may wait for the device and so hide a wrong stream.
        for _ in range(2):
            got = None
            late.zero_()
            torch.cuda._sleep(50_000_000)
            late.copy_(call["gate"])
            got = run(**call | {"gate": late})
    torch.cuda.synchronize()
    for name, x in expected.items():
        assert_same_bits(got[name], x)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_tensor_beta_is_not_read_back(call):
    call["beta"] = torch.tensor(1.5, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = run(**call)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(got["beta"], check(**call)["beta"])


def test_the_tensors_device_is_used(call):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two cards")
    moved = {name: x.to("cuda:1") if torch.is_tensor(x) else x for name, x in call.items()}
    with torch.cuda.device(0):
        assert check(**moved)["out"].device == torch.device("cuda:1")
        assert torch.cuda.current_device() == 0
        with pytest.raises(ValueError, match="cuda:1"):
            glu_ext.swiglu(call["gate"], moved["up"])


@each_dtype()
def test_each_tensor_misaligned_in_turn(cuda, dtype):
    def shifted(offset, width=1024):
        return randn(4 * width + offset, device=cuda, dtype=dtype)[offset:].view(4, width)

    for which, offset in itertools.product(range(5), (1, 2, 4)):
        gate, up, grad, bias, out = (shifted(offset * (i == which)) for i in range(5))
        check(gate, up, grad=grad, gate_bias=bias[0])
        assert_same_bits(glu_ext.swiglu(gate, up, out=out), check(gate, up, grad=grad)["out"])


@each_dtype([torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(1, 14336), (700, 2881), (70000, 16)], ids=str)
def test_sizes_that_fill_the_card(cuda, shape, dtype):
    gate, up = pair(*shape, device=cuda, dtype=dtype)
    check(gate, up)
    check(gate, up, **extras(shape, device=cuda))

"""`gated_mlp` on a card, at the sizes that have kernels of their own."""

import pytest
import torch
from gate_checks import assert_same_bits, each_dtype
from gatings import GATINGS
from mlp_checks import BIASES, check_mlp, grad_for, layer, run_mlp

import glu_ext
from glu_ext.reference import ACTIVATIONS

each_16_bit = each_dtype([torch.bfloat16, torch.float16])
each_route = pytest.mark.parametrize("tokens", [1, 5, 16, 100, 2048])


@each_16_bit
@pytest.mark.parametrize("biases", [(), BIASES], ids=["plain", "biased"])
@pytest.mark.parametrize("sizes", [(768, 3072), (1000, 2760, 520), (1001, 1027, 515)], ids=str)
def test_decoding(cuda, sizes, biases, dtype):
    tensors = layer(17, *sizes, biases=biases, device=cuda, dtype=dtype)
    for tokens in range(1, 18):
        check_mlp(tensors | {"x": tensors["x"][:tokens]}, wanted=())


@each_16_bit
@pytest.mark.parametrize("tokens", [2, 16])
def test_decoding_with_a_large_layer(cuda, tokens, dtype):
    check_mlp(layer(tokens, 4096, 14336, device=cuda, dtype=dtype), wanted=())


@each_16_bit
@pytest.mark.parametrize("biases", [(), BIASES], ids=["plain", "biased"])
@pytest.mark.parametrize(
    "sizes",
    [
        (2048, 768, 3072),
        (8192, 1024, 4096),
        (2056, 776, 3080),
        (2049, 584, 1544, 200),
        (4099, 72, 2056),
        (129, 4096, 11008),
        (2048, 770, 3074),
        (20001, 256, 1000),
    ],
    ids=str,
)
def test_many_tokens(cuda, sizes, biases, dtype):
    tensors = layer(*sizes, biases=biases, device=cuda, dtype=dtype)
    for recompute in (False, True):
        check_mlp(tensors, recompute=recompute)


@pytest.mark.parametrize("gating", [*ACTIVATIONS, *GATINGS.values()], ids=str)
def test_every_gating_with_many_tokens(cuda, gating):
    tensors = layer(2048, 768, 3072, device=cuda, dtype=torch.bfloat16)
    tensors["x"] *= 3
    check_mlp(tensors, gating=gating)


@each_16_bit
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_deep_backward_product(cuda, activation, dtype):
    """The sizes at which Hopper takes the gate's derivative into the GEMM."""
    tensors = layer(4104, 256, 520, 3080, device=cuda, dtype=dtype)
    check_mlp(tensors, gating=activation)
    check_mlp(tensors, gating=activation, wanted=["x"])


@pytest.mark.parametrize("tokens", [4, 2048])
def test_packed_sliced_and_misaligned_tensors(cuda, tokens):
    tensors = layer(tokens, 768, 3072, device=cuda, dtype=torch.bfloat16)
    packed = torch.cat([tensors["w_gate"], tensors["w_up"]])
    for w_gate, w_up in (packed.chunk(2), packed.chunk(2)[::-1], (packed[::2], packed[1::2])):
        check_mlp(tensors | {"w_gate": w_gate, "w_up": w_up}, wanted=["x"])
    for name, x in tensors.items():
        for pad in (4, 8):
            sliced = torch.nn.functional.pad(x, (pad, pad), value=torch.nan)[:, pad:-pad]
            check_mlp(tensors | {name: sliced}, wanted=["x"])


@each_16_bit
@each_route
@pytest.mark.parametrize("wanted", [(), None], ids=["inference", "training"])
def test_a_graph_replays_on_new_values(cuda, wanted, tokens, dtype):
    def step():
        return run_mlp(glu_ext.gated_mlp, tensors, grad, wanted)

    tensors = layer(tokens, 768, 3072, device=cuda, dtype=dtype)
    grad, graph, stream = grad_for(tensors), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    for _ in range(2):
        tensors["x"].normal_()
        tensors["w_up"].neg_()
        graph.replay()
        for name, expected in check_mlp(tensors, grad=grad, wanted=wanted).items():
            assert_same_bits(captured[name], expected)


@each_route
def test_two_streams_at_once(cuda, tokens):
    layers = [layer(tokens, 768, 3072, device=cuda, dtype=torch.bfloat16) for _ in range(2)]
    expected = [glu_ext.gated_mlp(**tensors) for tensors in layers]
    streams, got = [torch.cuda.Stream() for _ in layers], []
    torch.cuda.synchronize()
    for _ in range(5):
        for stream, tensors in zip(streams, layers, strict=True):
            with torch.cuda.stream(stream):
                late = torch.zeros_like(tensors["x"])
                torch.cuda._sleep(2_000_000)
                got.append(glu_ext.gated_mlp(**tensors | {"x": late.copy_(tensors["x"])}))
    torch.cuda.synchronize()
    for a, b in zip(got, expected * 5, strict=True):
        assert_same_bits(a, b)


def test_tf32_is_followed(cuda):
    before = torch.get_float32_matmul_precision()
    tensors = layer(512, 768, 3072, device=cuda)
    try:
        for precision in ("highest", "high"):
            torch.set_float32_matmul_precision(precision)
            check_mlp(tensors)
    finally:
        torch.set_float32_matmul_precision(before)

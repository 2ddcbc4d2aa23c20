"""A short tour of every kernel path, for ASan and compute-sanitizer: `pytest -m sanitize`.

Tensors end where their allocations do, so that reading past a tail is an error. On a card that
takes PYTORCH_NO_CUDA_MEMORY_CACHING=1.
"""

import pytest
import torch
from gate_checks import assert_accurate, check, each_dtype, eager, extras, pair, randn, run
from gatings import GATINGS
from mlp_checks import BIASES, check_mlp, layer

import glu_ext
from glu_ext.reference import ACTIVATIONS
from glu_ext.reference.gating import LAYOUTS

pytestmark = pytest.mark.sanitize


@each_dtype()
def test_activations(native, dtype):
    for gating in [*ACTIVATIONS, GATINGS["everything"]]:
        check(*pair(3, 67, device=native, dtype=dtype), gating=gating)


@each_dtype()
def test_tails_and_offsets(native, dtype):
    for length in (1, 7, 16, 33, 1024, 4101):
        gate, up = pair(length + 1, device=native, dtype=dtype)
        check(gate[1:].clone(), up[1:].clone())
        check(gate[1:], up[1:])
        expected = gate.clone()
        assert_accurate({"out": glu_ext.swiglu(gate, up, out=gate)}, expected, up)


@each_dtype()
@pytest.mark.parametrize("layout", LAYOUTS)
def test_packed(native, layout, dtype):
    kind = {"device": native, "dtype": dtype}
    for width in (1, 37, 64):
        check(randn(3, 2 * width, **kind), layout=layout)
    check(randn(2, 6, 19, **kind), layout=layout, dim=1, **extras((2, 3, 19), 1, **kind))


@each_dtype()
def test_strides(native, dtype):
    gate, up = pair(19, 19, device=native, dtype=dtype)
    check(gate.T, up)
    check(gate[:, ::2], up[:, 9:], grad=up[-1, -1].expand(19, 10))
    check(gate[-1], up[:, -1:])


@each_dtype()
@pytest.mark.parametrize("shape", [(1, 1), (5, 4099), (1030, 5), (70, 264)], ids=str)
def test_sums(native, set_threads, shape, dtype):
    set_threads(2)
    kind = {"device": native, "dtype": dtype}
    check(*pair(*shape, **kind), **extras(shape, **kind))
    check(*pair(*shape, **kind), beta=torch.tensor(1.5, device=native))


@each_dtype([torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [1, 3, 8, 13, 16, 40])
def test_mlp(native, tokens, dtype):
    kind = {"device": native, "dtype": dtype}
    check_mlp(layer(tokens, 77, 131, 67, biases=BIASES, **kind), recompute=tokens % 2 == 0)
    check_mlp(layer(tokens, 136, 264, **kind), wanted=())


@each_dtype([torch.bfloat16, torch.float16])
def test_mlp_with_many_tokens(cuda, dtype):
    check_mlp(layer(2056, 776, 3080, device=cuda, dtype=dtype))


@each_dtype([torch.bfloat16, torch.float16])
def test_the_mlps_own_kernels(cuda, dtype):
    """With no library GEMM on the card, and ragged in every dimension."""
    kernels, d_model, d_ff = glu_ext._C, 136, 1528
    x, grad, w_down = (randn(*s, scale=0.2) for s in [(2040, d_model), (4104, 3080), (3080, 136)])
    w_gate, w_up = randn(2, d_ff, d_model, scale=0.2)
    gate, up = randn(2, 4104, 136)

    def on_card(*tensors):
        return [x.copy_(x.to(dtype)).to(cuda, dtype) for x in tensors]

    def assert_close(got, expected):
        for a, b in zip(got, expected, strict=True):
            assert (a.cpu().float() - b).norm() < torch.finfo(dtype).eps * b.norm()

    tokens, packed = on_card(x)[0], torch.stack(on_card(w_gate, w_up))
    glu_ext.swiglu(tokens, tokens)  # the first call on a card enables its kernels
    hidden = eager(x @ w_gate.T, x @ w_up.T)
    for count in (3, 13):
        got = kernels.mlp(tokens[:count], *packed, packed[0].T.contiguous(), *[None] * 4, "silu")
        assert_close([got], [hidden[:count] @ w_gate])

    if (
        "hopper_gemm" not in glu_ext.build_info().cuda_routes
        or torch.cuda.get_device_capability()[0] != 9
    ):
        pytest.skip("the rest needs Hopper and a build with CUTLASS")
    for weights in (packed, list(packed.flip(0))[::-1]):  # either may come first in memory
        got = kernels.hidden(tokens, *weights, None, None, None, "silu", True)
        assert_close(got, [x @ w_gate.T, x @ w_up.T, hidden])
    got = kernels.hidden_backward(*on_card(grad, w_down, gate, up), "silu", True)
    expected = run(gate, up, grad=grad @ w_down, function=eager)
    assert_close(got, [expected["gate"], expected["up"], expected["out"]])

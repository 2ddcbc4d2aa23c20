"""`gated_mlp` against float64, on every route that sizes and strides may lead to."""

import math
import random

import pytest
import torch
from gate_checks import assert_same_bits, each_dtype, peak_bytes, unchanged
from gatings import GATINGS
from mlp_checks import (
    BIASES,
    assert_as_good_as_eager,
    check_mlp,
    eager_mlp,
    exact_mlp,
    grad_for,
    layer,
    run_mlp,
)
from products import recorded
from test_gate_properties import scattered

import glu_ext
from glu_ext.reference import ACTIVATIONS

BELOW_FLOAT64 = [torch.float32, torch.bfloat16, torch.float16]
each_route = pytest.mark.usefixtures("route")


@each_dtype(BELOW_FLOAT64)
@pytest.mark.slow
def test_every_number_of_tokens(device, dtype):
    tensors = layer(600, device=device, dtype=dtype)
    exact = exact_mlp(tensors, grad_for(tensors), ())["out"]
    for tokens in range(601):
        print(tokens, "tokens")
        call = tensors | {"x": tensors["x"][:tokens]}
        got, eager = glu_ext.gated_mlp(**call), eager_mlp(**call)
        assert_as_good_as_eager({"out": got}, {"out": eager}, {"out": exact[:tokens]})


@each_dtype()
@pytest.mark.parametrize("biases", [(), BIASES], ids=["plain", "biased"])
def test_few_tokens_on_each_back_end(backend, biases, dtype):
    for tokens in [*range(1, 19), 31, 32, 33]:
        check_mlp(layer(tokens, 77, 131, 67, biases=biases, device=backend, dtype=dtype), wanted=())


@each_dtype()
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("tokens", [1, 3, 16, 17, 64, 129, 600])
@each_route
def test_training(device, tokens, recompute, dtype):
    check_mlp(
        layer(tokens, 77, 131, 67, biases=BIASES, device=device, dtype=dtype), recompute=recompute
    )


@each_dtype(BELOW_FLOAT64)
def test_training_on_each_back_end(backend, dtype):
    for recompute in (False, True):
        check_mlp(layer(9, biases=BIASES, device=backend, dtype=dtype), recompute=recompute)


@each_dtype(BELOW_FLOAT64)
@pytest.mark.parametrize("tokens", [1, 7, 16, 40, 200])
@each_route
def test_a_real_layers_size(device, set_threads, tokens, dtype):
    set_threads(2)
    tensors = layer(tokens, 576, 1536, device=device, dtype=dtype)
    check_mlp(tensors, wanted=None if tokens in (7, 40) else ())


@each_dtype(BELOW_FLOAT64)
@pytest.mark.parametrize(("d_model", "d_ff"), [(4099, 70), (70, 14339)])
def test_long_dot_products(native, d_model, d_ff, dtype):
    check_mlp(layer(5, d_model, d_ff, 70, device=native, dtype=dtype), wanted=())


@each_dtype(BELOW_FLOAT64)
@pytest.mark.parametrize(("tokens", "d_ff"), [(2049, 1100), (4096, 520), (8195, 264)])
@each_route
@pytest.mark.slow
def test_thousands_of_tokens(device, tokens, d_ff, dtype):
    tensors = layer(tokens, 16, d_ff, biases=BIASES, device=device, dtype=dtype)
    check_mlp(tensors, wanted=None if tokens == 8195 else (), recompute=True)


@each_dtype(BELOW_FLOAT64)
@pytest.mark.parametrize("gating", [*ACTIVATIONS, *GATINGS.values()], ids=str)
@each_route
def test_every_gating(device, gating, dtype):
    for tokens in (4, 150):
        tensors = layer(tokens, biases=BIASES, device=device, dtype=dtype)
        tensors["x"] *= 3
        check_mlp(tensors, gating=gating)


@each_dtype()
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (1, 70, 3), (70, 1, 2), (2, 3, 70), (31, 33, 15), (64, 128, 64)], ids=str
)
@each_route
def test_small_and_odd_sizes(native, sizes, dtype):
    for tokens in (1, 6, 50):
        check_mlp(layer(tokens, *sizes, biases=BIASES, device=native, dtype=dtype))


@each_dtype(BELOW_FLOAT64)
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [(0, 8, 8, 8), ((2, 0), 8, 8, 8), (3, 0, 8, 8), (3, 8, 0, 8), (70, 8, 0, 8), (3, 8, 8, 0)],
    ids=str,
)
@each_route
def test_a_size_of_zero(device, sizes, recompute, dtype):
    got = check_mlp(layer(*sizes, biases=BIASES, device=device, dtype=dtype), recompute=recompute)
    assert not got["w_gate"].any()


@pytest.mark.parametrize("tokens", [(), (1, 1), (2, 3), (2, 3, 40)], ids=str)
@each_route
def test_any_leading_dimensions(device, tokens):
    assert check_mlp(layer(tokens, biases=BIASES, device=device))["out"].is_contiguous()


@pytest.mark.parametrize("name", BIASES)
@pytest.mark.parametrize("tokens", [2, 100])
@each_route
def test_each_bias_alone(device, name, tokens):
    check_mlp(layer(tokens, biases=[name], device=device, dtype=torch.bfloat16))


def padded(x, before, after):
    """`x` as a slice of wider rows, with NaN where nothing should be read."""
    wide = torch.nn.functional.pad(x, (before, after), value=math.nan)
    return wide[..., before : before + x.shape[-1]]


STRIDES = {
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "sliced": lambda x: padded(x, 0, 8),
    "misaligned_rows": lambda x: padded(x, 1, 2),
    "misaligned_start": lambda x: padded(x.flatten(), 1, 0).view(x.shape),
    "every_other": lambda x: padded(x[..., None], 0, 1)[..., 0],
    "expanded": lambda x: x[:1].expand(x.shape),
}


@each_dtype(BELOW_FLOAT64)
@pytest.mark.parametrize("tokens", [(2, 2), (3, 30)], ids=str)
@pytest.mark.parametrize("restride", STRIDES.values(), ids=STRIDES)
@each_route
def test_each_tensor_with_other_strides(device, restride, tokens, dtype):
    tensors = layer(tokens, biases=BIASES, device=device, dtype=dtype)
    for name in tensors:
        print(name)
        check_mlp(tensors | {name: restride(tensors[name])})
    check_mlp(tensors, grad=restride(grad_for(tensors)))


@each_dtype(BELOW_FLOAT64)
@pytest.mark.parametrize("tokens", [3, 100])
@pytest.mark.parametrize(
    "split",
    [
        lambda w: w.chunk(2),
        lambda w: w.chunk(2)[::-1],
        lambda w: (w[::2], w[1::2]),
        lambda w: (w[:136],) * 2,
    ],
    ids=["gate_first", "gate_last", "interleaved", "shared"],
)
@each_route
def test_weights_that_are_halves_of_one_tensor(device, split, tokens, dtype):
    def packed(function):
        def call(x, w, b, w_down):
            (w_gate, w_up), (b_gate, b_up) = split(w), split(b)
            return function(x, w_gate, w_up, w_down, b_gate=b_gate, b_up=b_up)

        return call

    parts = layer(tokens, biases=BIASES, device=device, dtype=dtype)
    tensors = {name: parts[name] for name in ("x", "w_down")}
    tensors |= {k: torch.cat([parts[f"{k}_gate"], parts[f"{k}_up"]]) for k in "wb"}
    grad = grad_for(tensors)
    eager = run_mlp(packed(eager_mlp), tensors, grad)
    exact = run_mlp(packed(eager_mlp), {k: x.double() for k, x in tensors.items()}, grad.double())
    for wanted in ((), None):
        assert_as_good_as_eager(
            run_mlp(packed(glu_ext.gated_mlp), tensors, grad, wanted), eager, exact
        )


@pytest.mark.parametrize("seed", range(6))
@each_route
@pytest.mark.slow
def test_random_layers(device, seed):
    rng = random.Random(seed)
    for _ in range(10):
        sizes = [rng.choice([64, 65, 96, 130, 200, 264]) for _ in range(4)]
        sizes[rng.randrange(4)] = rng.choice([520, 1100, 2100])
        sizes[0] = rng.choice([sizes[0], sizes[0], (3, 11), 12])
        biases = [name for name in BIASES if rng.random() < 0.5]
        tensors = layer(*sizes, biases=biases, device=device, dtype=rng.choice(BELOW_FLOAT64))
        tensors = {name: scattered(x, rng) for name, x in tensors.items()}
        wanted = rng.sample(list(tensors), rng.randint(1, len(tensors)))
        print(wanted, {name: (x.dtype, x.shape, x.stride()) for name, x in tensors.items()})
        grad = scattered(grad_for(tensors), rng)
        check_mlp(tensors, grad=grad, wanted=wanted, recompute=rng.random() < 0.5)


@each_dtype(BELOW_FLOAT64)
@pytest.mark.parametrize("tokens", [1, 8, 100])
@each_route
def test_a_weight_changed_in_place_is_seen(device, tokens, dtype):
    tensors = layer(tokens, 128, 256, biases=BIASES, device=device, dtype=dtype)
    previous = glu_ext.gated_mlp(**tensors)
    for x in tensors.values():
        x.data.neg_()  # .data, so that not even the version counter tells
        got = check_mlp(tensors, wanted=())["out"]
        assert not torch.equal(got, previous)
        previous = got


@each_dtype(BELOW_FLOAT64)
@pytest.mark.parametrize("tokens", [3, 16, 100])
@each_route
def test_a_nan_token_spoils_only_its_own_row(native, tokens, dtype):
    tensors = layer(tokens, 77, 131, device=native, dtype=dtype)
    expected = glu_ext.gated_mlp(**tensors, gating="relu")
    tensors["x"][1, 0] = expected[1] = math.nan
    assert_same_bits(glu_ext.gated_mlp(**tensors, gating="relu"), expected)


@each_dtype(BELOW_FLOAT64)
@pytest.mark.parametrize("tokens", [1, 16, 100])
@each_route
def test_results_repeat(device, set_threads, tokens, dtype):
    set_threads(2)
    tensors = layer(tokens, 256, 704, device=device, dtype=dtype)
    first = glu_ext.gated_mlp(**tensors)
    for _ in range(3):
        assert_same_bits(glu_ext.gated_mlp(**tensors), first)


@each_dtype(BELOW_FLOAT64)
def test_few_tokens_take_our_kernel_and_copy_no_weight(device, dtype):
    if device == "cuda" and dtype.itemsize > 2:
        pytest.skip("a card's kernel is for 16-bit types")
    for tokens in (1, 4, 8):
        tensors = layer(tokens, 576, 1536, device=device, dtype=dtype)
        with recorded() as products:
            glu_ext.gated_mlp(**tensors)
        assert products.routes == ["few_tokens"] * 2
        peak = peak_bytes(lambda x=tensors: glu_ext.gated_mlp(**x), device)
        assert peak < tensors["w_gate"].nbytes / 4


@each_dtype(BELOW_FLOAT64)
def test_inference_needs_a_quarter_of_eagers_memory(dtype):
    tensors = layer(8192, 576, 1536, dtype=dtype)
    # Eager holds the activation, up and their product at once.
    eager = 3 * 8192 * 1536 * dtype.itemsize
    assert 0 < peak_bytes(lambda: glu_ext.gated_mlp(**tensors), "cpu") <= 0.25 * eager


# What to change in a layer of 8 -> 12 -> 6, and what the message must hold.
BAD_LAYERS = {
    "x_width": (lambda t: {"x": t["x"][:, :7]}, ["x", r"\d, 7", "12, 8"]),
    "x_scalar": (lambda t: {"x": t["x"][0, 0]}, ["x"]),
    "x_integer": (lambda t: {"x": t["x"].long()}, ["x", "int64"]),
    "x_type": (lambda t: {"x": t["x"].tolist()}, ["x", "list"]),
    "all_integer": (lambda t: {k: x.int() for k, x in t.items()}, ["int32"]),
    "w_gate_transposed": (lambda t: {"w_gate": t["w_gate"].T}, ["w_gate", "8, 12"]),
    "w_gate_rank": (lambda t: {"w_gate": t["w_gate"][None]}, ["w_gate", "1, 12, 8"]),
    "w_up_rows": (lambda t: {"w_up": t["w_up"][:11]}, ["w_up", "11, 8", "12, 8"]),
    "w_up_one_row": (lambda t: {"w_up": t["w_up"][:1]}, ["w_up", "1, 8"]),
    "w_up_missing": (lambda t: {"w_up": None}, ["w_up", "None"]),
    "w_up_dtype": (lambda t: {"w_up": t["w_up"].bfloat16()}, ["w_up", "bfloat16"]),
    "w_down_transposed": (lambda t: {"w_down": t["w_down"].T}, ["w_down", "12, 6"]),
    "w_down_vector": (lambda t: {"w_down": t["w_down"][0]}, ["w_down", "12"]),
    "w_down_device": (lambda t: {"w_down": t["w_down"].to("meta")}, ["w_down", "meta"]),
    "b_gate_size": (lambda t: {"b_gate": t["b_gate"][:11]}, ["b_gate", "11", "12"]),
    "b_up_dtype": (lambda t: {"b_up": t["b_up"].long()}, ["b_up", "int64"]),
    "b_down_size": (lambda t: {"b_down": t["b_up"]}, ["b_down", "12", "6"]),
    "gating": (lambda t: {"gating": "swiglu"}, ["swiglu", "silu"]),
}


@pytest.mark.parametrize(("tokens", "training"), [(2, False), (100, False), (2, True)])
@pytest.mark.parametrize(("change", "patterns"), BAD_LAYERS.values(), ids=BAD_LAYERS)
def test_bad_arguments(device, change, patterns, tokens, training):
    tensors = layer(tokens, 8, 12, 6, biases=BIASES, device=device)
    tensors["w_gate"].requires_grad_(training)
    with unchanged(*tensors.values()), pytest.raises((ValueError, TypeError)) as error:
        glu_ext.gated_mlp(**tensors | change(tensors))
    for pattern in patterns:
        error.match(pattern)

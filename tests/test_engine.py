"""The CPU's matmul kernels on every instruction set, and how threads share their work."""

import itertools
import math

import numpy as np
import pytest
import torch
from gate_checks import assert_same_bits, each_dtype
from glu_ext._C import Product, shares
from mlp_checks import BIASES, check_mlp, grad_for, layer, run_mlp
from products import forced, recorded
from test_mlp import padded

import glu_ext

KERNELS = ["few_tokens", "many_tokens"]
each_kernel = pytest.mark.parametrize("kernel", KERNELS)
WEIGHTS = ("w_gate", "w_up", "w_down")


@pytest.fixture
def cpu_isa(native):
    if native != "cpu":
        pytest.skip("these are the CPU's kernels")


def transposed(matrix):
    """The same values, stored the other way round with NaN between the rows."""
    return padded(matrix.T, 1, 2).T


def whole_numbers(*shape, dtype):
    return torch.randint(-2, 3, shape).to(dtype)


# Tokens, outputs and inputs on both sides of a register, a panel, a block, a pass and a tile.
SHAPES = [(1, 1, 1), (2, 33, 7), (7, 97, 65), (17, 5, 130), (33, 193, 2), (49, 13, 1601)]
SHAPES += [(65, 96, 64), (81, 200, 515), (3, 6300, 9), (530, 31, 33), (24, 50, 1100), (100, 25, 26)]


@each_dtype()
@each_kernel
@pytest.mark.parametrize("store", [lambda w: padded(w, 1, 2), transposed], ids=["rows", "columns"])
@pytest.mark.usefixtures("cpu_isa")
@pytest.mark.sanitize
def test_every_term_counts_once(kernel, store, dtype):
    """Sums of small whole numbers are exact, so each result is the true one, rounded."""
    for m, n, k in SHAPES:
        x, weight, bias = (whole_numbers(*shape, dtype=dtype) for shape in [(m, k), (n, k), (n,)])
        with forced(kernel):
            got = glu_ext.linear(padded(x, 3, 1), store(weight), bias)
        exact = x.double() @ weight.double().T + bias.double()
        assert torch.equal(got, exact.to(dtype)), (m, n, k)


@each_dtype()
@each_kernel
@pytest.mark.parametrize("names", [(), WEIGHTS, ("w_up",)], ids=["rows", "columns", "mixed"])
@pytest.mark.usefixtures("cpu_isa")
@pytest.mark.sanitize
def test_a_layer_and_its_gradients(kernel, names, dtype):
    for sizes in [(5, 77, 131, 67), (83, 64, 197, 33)]:
        tensors = layer(*sizes, biases=BIASES, dtype=dtype)
        tensors |= {name: transposed(tensors[name]) for name in names}
        with forced(kernel):
            check_mlp(tensors, gating="gelu")
            check_mlp(tensors, recompute=True)


@pytest.mark.parametrize(("tokens", "kernel"), [(1, "few_tokens"), (200, "many_tokens")])
def test_weights_stored_in_by_out_run_on_our_kernels(tokens, kernel):
    tensors = layer(tokens, 256, 512, dtype=torch.float16)
    tensors |= {name: transposed(tensors[name]) for name in WEIGHTS}
    with forced(kernel), recorded() as products:
        glu_ext.gated_mlp(**tensors)
    assert set(products.routes) == {kernel}


@each_kernel
@pytest.mark.parametrize("store", [lambda w: w, transposed], ids=["rows", "columns"])
@pytest.mark.usefixtures("cpu_isa")
def test_long_sums_are_as_accurate_as_the_librarys(kernel, store):
    tensors = layer(20, 70, 14339, 70)
    with forced(kernel):
        check_mlp(tensors | {name: store(tensors[name]) for name in WEIGHTS}, wanted=())


@each_dtype([torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.usefixtures("cpu_isa")
def test_an_infinite_hidden_unit_at_an_odd_end_stays_infinite(dtype):
    tensors = {name: x.abs() for name, x in layer(40, 8, 7, biases=["b_up"], dtype=dtype).items()}
    tensors["b_up"][-1] = math.inf
    with forced("many_tokens"):
        assert glu_ext.gated_mlp(**tensors).isposinf().all()


@each_dtype([torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("kernel", "tokens"),
    [("few_tokens", 1), ("few_tokens", 9), ("many_tokens", 40), ("many_tokens", 700)],
)
def test_results_do_not_depend_on_the_threads(set_threads, kernel, tokens, dtype):
    tensors = layer(tokens, 264, 410, 130, biases=BIASES, dtype=dtype)
    grad = grad_for(tensors)
    # The other gradients are PyTorch's sums or, with the few-token kernel forced, its products.
    wanted = ["x", *WEIGHTS] if kernel == "many_tokens" else ["x"]

    def results(threads):
        set_threads(threads)
        with forced(kernel):
            trained = run_mlp(glu_ext.gated_mlp, tensors, grad, wanted)
            return [glu_ext.gated_mlp(**tensors), *trained.values()]

    expected = results(1)
    for threads in (2, 3, 8, 64):
        for got, alone in zip(results(threads), expected, strict=True):
            assert_same_bits(got, alone)


@each_kernel
@pytest.mark.parametrize("order", ["rows", "weights_transposed"])
def test_each_input_is_packed_once_and_each_result_made_once(kernel, order):
    sizes = itertools.product([1, 24, 100, 700, 2100], [7, 576, 1537], [65, 1000])
    for (m, n, k), threads in itertools.product(sizes, [1, 2, 7, 12, 64, 128]):
        packed, made = np.zeros((m, k), np.int8), np.zeros((m, n), np.int8)
        for of_threads in shares(
            kernel, Product("linear", "float32", m, n, k, order=order), threads
        ):
            for tokens, inputs, outputs in of_threads:
                packed[tokens.start : tokens.stop, inputs.start : inputs.stop] += 1
                made[tokens.start : tokens.stop, outputs.start : outputs.stop] += 1
        assert (packed == 1).all() and (made == 1).all(), (m, n, k, threads)


@pytest.mark.parametrize(
    ("kernel", "tokens", "order", "outputs"),
    [
        *(("few_tokens", 1, "rows", outputs) for outputs in (192, 576, 1536, 128256)),
        ("few_tokens", 1, "weights_transposed", 2880),
        *(("many_tokens", tokens, "rows", 576) for tokens in (32, 512, 4096)),
        ("many_tokens", 512, "weights_transposed", 2048),
    ],
)
def test_64_threads_all_have_work(kernel, tokens, order, outputs):
    product = Product("linear", "bfloat16", tokens, outputs, 576, order=order)
    work = sum(
        np.array([len(tokens) * len(outputs) for tokens, _, outputs in of_threads])
        for of_threads in shares(kernel, product, 64)
    )
    assert len(work) == 64 and 0 < work.max() <= 2 * work.min()


def test_threads_copy_no_weight_twice_for_a_small_tile():
    product = Product("linear", "bfloat16", 500, 576, 576, order="weights_transposed")
    (of_threads,) = shares("many_tokens", product, 64)
    assert {tokens for tokens, _, _ in of_threads} == {range(500)}

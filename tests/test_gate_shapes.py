"""`gated` takes whatever `act(gate) * up` takes: any rank, stride, size and mix of types."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from gate_checks import (
    DTYPES,
    assert_same_bits,
    check,
    dtype_name,
    each_dtype,
    eager,
    extras,
    pack,
    pair,
    randn,
)

import glu_ext
from glu_ext.reference.gating import ALIASES, LAYOUTS

each_layout = pytest.mark.parametrize("layout", LAYOUTS)
# Each turns a contiguous (6, 10, 38) tensor into a view.
VIEWS = {
    "transposed": lambda x: x[0].T,
    "permuted": lambda x: x.permute(2, 0, 1),
    "row_strided": lambda x: x[..., :21],
    "twice_strided": lambda x: x[::2, :7, 3:],
    "every_third": lambda x: x[..., ::3],
    "column": lambda x: x[..., 5],
    "offset": lambda x: x.flatten()[1:],
    "expanded_rows": lambda x: x[:, :1].expand(-1, 5, -1),
    "expanded_columns": lambda x: x[..., :1].expand(-1, -1, 19),
    "overlapping": lambda x: x.flatten()[:80].unfold(0, 34, 2),
    "diagonal": lambda x: x.diagonal(dim1=1, dim2=2),
    "lazily_negated": lambda x: torch.complex(x.float(), x.float()).conj().imag,
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@each_dtype([torch.float32, torch.bfloat16])
def test_any_strides(backend, view, dtype):
    gate, up, grad = (view(randn(6, 10, 38, device=backend, dtype=dtype)) for _ in range(3))
    check(gate, up, grad=grad)
    check(gate.contiguous(), up, **extras(gate.shape, device=backend))
    check(gate, up.contiguous(), grad=grad, **extras(gate.shape, 0, device=backend), dim=0)


def test_strided_optional_tensors(backend):
    wide = extras((14, 66), device=backend)
    tensors = {name: x[::2] for name, x in wide.items()}
    check(*pair(7, 33, device=backend), **tensors)
    check(*pair(7, 33, device=backend), **{k: x[:1].expand(x.shape) for k, x in tensors.items()})


@each_dtype()
def test_every_width_up_to_a_few_vectors(native, dtype):
    for width in [*range(1, 70), 127, 128, 129]:
        check(*randn(3, 2 * width, device=native, dtype=dtype).chunk(2, -1))


@each_layout
@each_dtype()
@pytest.mark.parametrize("offset", [0, 1])
def test_packed(backend, layout, dtype, offset):
    for width in (1, 4, 33, 3420):
        storage = randn(3 * 2 * width + offset, device=backend, dtype=dtype)
        check(storage[offset:].view(3, -1), layout=layout)


@each_layout
@pytest.mark.parametrize("dim", [0, 1, 2, 3, -1, -3])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_packed_along_any_dim_with_channels_and_rows(backend, layout, dim, memory_format):
    gate, up = pair(3, 18, 4, 5, device=backend)
    packed = pack(gate, up, layout, dim).contiguous(memory_format=memory_format)
    check(packed, layout=layout, dim=dim)
    check(packed, layout=layout, dim=dim, **extras(gate.shape, dim, device=backend))


def test_channels_follow_dim_when_all_sizes_are_alike(backend):
    for dim in range(3):
        check(*pair(4, 4, 4, device=backend), dim=dim, **extras((4, 4, 4), dim, device=backend))


@pytest.mark.parametrize("shape", [(), (1,), (1, 1, 1), (2,) * 9, (1, 5, 1), (65536, 2)], ids=str)
def test_any_rank(backend, shape):
    check(*pair(*shape, device=backend))


def test_many_dimensions_that_do_not_merge(backend):
    gate, up = pair(*(2,) * 10, device=backend)
    check(gate.permute(*reversed(range(10))), up, dim=4, **extras(gate.shape, 4, device=backend))


@each_layout
def test_more_rows_than_a_grid_has(device, layout):
    packed = randn(65537, 2, device=device, dtype=torch.bfloat16)
    check(packed[1:], layout=layout)
    check(packed, layout=layout, **extras((65537, 1), device=device))


@pytest.mark.parametrize("shape", [(0,), (0, 4), (4, 0), (2, 0, 3)], ids=str)
def test_no_elements(backend, shape):
    gate, up = pair(*shape, device=backend)
    check(gate, up)
    check(gate, up, **extras(shape, device=backend))
    check(gate, up, beta=torch.ones((), device=backend))
    for layout in LAYOUTS:
        assert check(pack(gate, up, layout), layout=layout)["out"].shape == shape


@each_dtype([torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "shapes",
    [
        ((70, 33), (33,)),
        ((70, 33), (70, 1)),
        ((5, 1, 33), (4, 1)),
        ((70, 33), ()),
        ((1, 33), (33,)),
        ((0, 3), (1, 3)),
    ],
    ids=str,
)
def test_broadcasting(backend, shapes, dtype):
    a, b = (randn(*shape, device=backend, dtype=dtype) for shape in shapes)
    check(a, b)
    check(b, a)
    check(b, a, **extras(torch.broadcast_shapes(*shapes), device=backend, dtype=dtype))


@pytest.mark.parametrize("shape", [(3, 1, 1), (5, 1), (1,), (1, 1, 1)], ids=str)
def test_row_scale_broadcasts(backend, shape):
    check(*pair(3, 5, 20, device=backend), row_scale=randn(*shape, device=backend))


@pytest.mark.parametrize(
    "dtypes", list(itertools.permutations(DTYPES, 2)), ids=lambda x: "-".join(map(dtype_name, x))
)
def test_type_promotion(backend, dtypes):
    gate, up = (randn(5, 33, device=backend, dtype=dtype) for dtype in dtypes)
    scalar = torch.tensor(1.5, device=backend, dtype=dtypes[1])
    for a, b in [(gate, up), (gate, scalar), (scalar, gate), (gate[0, 0], scalar)]:
        assert check(a, b)["out"].dtype == eager(a, b).dtype


@each_dtype()
@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16], ids=dtype_name)
def test_autocast_leaves_the_types_alone(backend, low, dtype):
    gate, up = pair(5, 33, device=backend, dtype=dtype)
    with torch.autocast(backend, low):
        assert check(gate, up)["out"].dtype == eager(gate, up).dtype
        check(gate, up, gating="relu2", **extras((5, 33), beta=False, device=backend))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_the_result_has_the_inputs_memory_order(backend, order):
    gate, up = (x.permute(order) for x in pair(3, 4, 10, device=backend))
    assert check(gate, up)["out"].stride() == eager(gate, up).stride()
    gate, up = gate[:, 1:], up[:, 1:]
    assert check(gate, up)["out"].stride() == eager(gate, up).stride()


@pytest.mark.parametrize(
    ("shape", "memory_format"),
    [((2, 6, 4, 5), torch.channels_last), ((2, 6, 3, 4, 5), torch.channels_last_3d)],
    ids=["2d", "3d"],
)
def test_channels_last_is_kept(backend, shape, memory_format):
    gate, up = (x.contiguous(memory_format=memory_format) for x in pair(*shape, device=backend))
    for results in (
        check(gate, up),
        check(gate, up, dim=1, **extras(shape, 1, device=backend)),
        *(check(gate, layout=layout, dim=1) for layout in LAYOUTS),
    ):
        assert results["out"].is_contiguous(memory_format=memory_format)


def test_a_gradient_with_no_strides(backend):
    gate, up = pair(5, 33, device=backend)
    for grad in (randn(device=backend), randn(33, device=backend), randn(5, 1, device=backend)):
        check(gate, up, grad=grad.expand(5, 33))
        check(gate, up, grad=grad.expand(5, 33), **extras((5, 33), device=backend))
        check(pack(gate, up, "interleaved"), layout="interleaved", grad=grad.expand(5, 33))


def test_the_default_dtype_and_device_do_not_matter(backend):
    gate, up = pair(5, 33, device=backend, dtype=torch.bfloat16)
    tensors = extras((5, 33), device=backend, dtype=torch.bfloat16)
    expected = glu_ext.gated(gate, up, **tensors)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            got = glu_ext.gated(gate, up, **tensors)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_bits(got, expected)


def test_which_half_is_the_gate(backend):
    x = torch.tensor([1.0, 2.0], device=backend)
    assert glu_ext.swiglu(x, layout="gate_first").item() == pytest.approx(1.4621, abs=1e-4)
    assert glu_ext.swiglu(x, layout="gate_last").item() == pytest.approx(1.7616, abs=1e-4)
    x = randn(4, 6, 8, device=backend)
    torch.testing.assert_close(glu_ext.glu(x, layout="gate_last", dim=1), F.glu(x, 1))


@pytest.mark.parametrize(
    ("name", "options", "activation"),
    [
        ("swiglu", {}, "silu"),
        ("geglu", {}, "gelu"),
        ("geglu", {"approximate": "none"}, "gelu"),
        ("geglu", {"approximate": "tanh"}, "gelu_tanh"),
        ("geglu", {"approximate": "sigmoid"}, "quick_gelu"),
        ("reglu", {}, "relu"),
        ("glu", {}, "sigmoid"),
        ("bilinear", {}, "identity"),
    ],
)
def test_shortcuts(device, name, options, activation):
    def shortcut(gate, up, gating, **rest):
        return getattr(glu_ext, name)(gate, up, **options, **rest)

    gate, up = pair(6, 33, device=device)
    expected = check(gate, up, function=shortcut, gating=activation)["out"]
    tensors = extras((3, 33), 0, beta=name == "swiglu", device=device)
    check(gate, function=shortcut, gating=activation, layout="gate_last", dim=0, **tensors)
    out = torch.empty_like(gate)
    assert shortcut(gate, up, activation, out=out) is out
    assert_same_bits(out, expected)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_and_mul_takes_the_gate_first(device, activation):
    function = getattr(glu_ext, f"{activation}_and_mul")
    x, out = randn(2, 3, 66, device=device), torch.empty(2, 3, 33, device=device)
    options = {"gating": activation, "layout": "gate_first"}
    expected = check(x, function=lambda gate, **_: function(gate), **options)["out"]
    assert function(x, out=out) is out
    assert_same_bits(out, expected)


@pytest.mark.parametrize(("alias", "activation"), ALIASES.items())
def test_aliases(alias, activation):
    gate, up = pair(33)
    expected = glu_ext.gated(gate, up, gating=glu_ext.Gating(activation))
    assert_same_bits(glu_ext.gated(gate, up, gating=alias), expected)


def test_jagged_tensors(device):
    values, offsets = randn(8, 24, device=device), torch.tensor([0, 3, 8], device=device)
    x = torch.nested.nested_tensor_from_jagged(values, offsets)
    torch.testing.assert_close(glu_ext.swiglu(x, x).values(), eager(values, values))
    torch.testing.assert_close(glu_ext.silu_and_mul(x).values(), eager(*values.chunk(2, -1)))

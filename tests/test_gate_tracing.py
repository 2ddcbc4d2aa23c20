"""torch.compile, the tracers and exporters, and tensors that hold no data."""

import io

import pytest
import torch
from functorch.compile import make_boxed_func
from gate_checks import assert_accurate, check, eager, extras, pair, randn, run, tensors_of
from gatings import GATINGS, GPT_OSS
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import glu_ext
from glu_ext.reference import ACTIVATIONS

pytestmark = pytest.mark.usefixtures("fresh_compiler")

# Each makes a call's arguments for a number of rows.
CALLS = {
    "plain": lambda n, **k: {"gate": randn(n, 24, **k), "up": randn(n, 24, **k)},
    "packed": lambda n, **k: {"gate": randn(n, 24, **k), "layout": "gate_last", "gating": "gelu"},
    "gpt_oss": lambda n, **k: {
        "gate": randn(n, 24, **k),
        "layout": "interleaved",
        "gating": GPT_OSS,
        **extras((n, 12), **k),
    },
    "transposed": lambda n, **k: {"gate": randn(24, n, **k).T, "up": randn(24, n, **k).T},
    "broadcast": lambda n, **k: {"gate": randn(n, 24, **k), "up": randn(24, **k), "beta": 1.5},
}
each_call = pytest.mark.parametrize("make", CALLS.values(), ids=CALLS)


class Call(torch.nn.Module):
    """`gated` as a function of a call's tensors alone."""

    def __init__(self, call):
        super().__init__()
        self.names = list(tensors_of(call))
        self.options = {name: x for name, x in call.items() if name not in self.names}

    def forward(self, tensors):
        return glu_ext.gated(**dict(zip(self.names, tensors, strict=True)), **self.options)


def inputs(call):
    return list(tensors_of(call).values())


def as_gated(traced, call):
    return lambda **arguments: traced([arguments[name] for name in tensors_of(call)])


@each_call
@pytest.mark.slow
def test_one_graph_serves_any_number_of_rows(device, make):
    compiled = torch.compile(Call(make(2)), fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (2, 3, 5000):
        call = make(rows, device=device)
        with torch.compiler.set_stance("default" if rows == 2 else "fail_on_recompile"):
            assert_accurate(run(**call, function=as_gated(compiled, call)), **call)


@pytest.mark.slow
def test_inductor(device):
    def function(gate, up, **options):
        return glu_ext.gated(gate * 2, up, **options)

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for rows in (2, 3):
        gate, up = (x.T for x in pair(40, rows, device=device, dtype=torch.bfloat16, scale=3))
        options = {"gating": "gelu", "up_bias": randn(40, device=device)}
        results = run(gate, up, function=compiled, **options)
        assert_accurate(results | {"gate": results["gate"] / 2}, gate * 2, up, **options)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.slow
def test_inductor_calls_the_kernels_on_all_but_tiny_gates(device, dynamic):
    compiled = torch.compile(glu_ext.swiglu, fullgraph=True, dynamic=dynamic)
    gate, up = pair(90, 1000, device=device)
    before = glu_ext._C.launches()
    check(gate, up, function=lambda gate, up: compiled(gate, up))
    assert glu_ext._C.launches() == before + 3


@pytest.mark.parametrize(
    ("gating", "rows", "trains", "operators"),
    [
        ("silu", 2, False, []),
        ("silu", 2, True, []),
        ("silu", 20, False, []),
        ("silu", 20, True, ["_gated_pair", "_gated_pair_backward"]),
        ("silu", 200, False, ["_gated_pair"]),
        ("identity", 200, True, []),
        (GPT_OSS, 200, True, ["_gated", "_gated_backward"]),
    ],
)
def test_a_compiled_graph_holds_bare_operators_or_none(gating, rows, trains, operators):
    def compiler(graph, inputs):
        targets = (str(node.target).split(".") for node in graph.graph.nodes)
        seen.extend(target[1] for target in targets if target[0] == "glu_ext")
        return make_boxed_func(graph)

    seen, (gate, up) = [], pair(rows, 1000)
    compiled = torch.compile(
        glu_ext.gated, fullgraph=True, backend=aot_autograd(fw_compiler=compiler)
    )
    if trains:
        results = run(gate, up, gating=gating, function=compiled)
    else:
        results = {"out": compiled(gate, up, gating=gating)}
    assert_accurate(results, gate, up, gating=gating)
    assert seen == operators
    for name in operators:
        kernels = torch._C._dispatch_dump(f"glu_ext::{name}")
        assert "CPU: registered at " in kernels and "Autograd" not in kernels
        assert all(
            "operators.cpp" in line for line in kernels.splitlines() if line.startswith("CPU")
        )


@pytest.mark.slow
@pytest.mark.parametrize("gating", ["silu", "relu", "identity"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_gate_that_is_left_to_inductor_meets_the_contract(gating, dtype):
    compiled = torch.compile(glu_ext.gated, fullgraph=True, dynamic=False)
    every_value = torch.arange(65536).to(torch.int16)
    gates = every_value.view(dtype if dtype.itemsize == 2 else torch.bfloat16).to(dtype)
    before = glu_ext._C.launches()
    for gate in gates.split(1 << 14):
        up = randn(1 << 14, dtype=dtype)
        assert_accurate({"out": compiled(gate, up, gating=gating)}, gate, up, gating=gating)
    assert glu_ext._C.launches() == before


def test_a_size_that_depends_on_data():
    def function(x):
        chosen = x[x[:, 0] > 0]
        return glu_ext.swiglu(chosen, chosen * 2)

    x = randn(9, 24)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_close(torch.compile(function, fullgraph=True, backend="aot_eager")(x), function(x))


def test_compiled_code_follows_a_change_of_constants(device):
    compiled = torch.compile(glu_ext.gated, fullgraph=True, backend="aot_eager")
    gate, up = pair(3, 24, device=device)
    for options in (
        {"gating": "gelu_new"},
        {"gating": glu_ext.Gating(gate_limit=1)},
        {"gating": glu_ext.Gating(gate_limit=2)},
        {"beta": 0.5},
        {"beta": 1.5},
        {"beta": 2.5},
    ):
        assert_accurate({"out": compiled(gate, up, **options)}, gate, up, **options)


def test_shortcuts_and_a_gating_made_inside_compiled_code(device):
    def function(x):
        gating = glu_ext.Gating("gelu", up_limit=1.0)
        y = glu_ext.geglu(x, x, approximate="tanh") + glu_ext.gated(x, x, gating=gating)
        return glu_ext.silu_and_mul(y)

    x = randn(3, 24, device=device)
    assert_close(torch.compile(function, fullgraph=True, backend="aot_eager")(x), function(x))


@pytest.mark.parametrize("in_place", [False, True])
def test_out_in_compiled_code(device, in_place):
    def function(gate, up, out):
        return glu_ext.swiglu(gate, up, out=gate if in_place else out) + 1

    gate, up = pair(3, 24, device=device)
    copy, out = gate.clone(), torch.zeros_like(gate)
    result = torch.compile(function, fullgraph=True, backend="aot_eager")(copy, up, out)
    written = copy if in_place else out
    assert_accurate({"out": written}, gate, up)
    assert_close(result, written + 1)


def test_transforms_in_compiled_code(device):
    def per_sample(f):
        return torch.func.vmap(torch.func.grad(lambda a, b: f(a, b).sum()))

    gate, up = pair(3, 24, device=device)
    compiled = torch.compile(per_sample(glu_ext.swiglu), fullgraph=True, backend="aot_eager")
    assert_close(compiled(gate, up), per_sample(eager)(gate, up))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", ["plain", "gpt_oss"])
def test_export(device, name, strict):
    call = CALLS[name](5, device=device)
    rows = torch.export.Dim("rows")
    shapes = [{0: rows} if x.ndim == 2 else None for x in inputs(call)]
    program = torch.export.export(
        Call(call), (inputs(call),), dynamic_shapes=(shapes,), strict=strict
    )
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    # Gradients too: an exported program may be trained further.
    check(
        **CALLS[name](7, device=device), function=as_gated(torch.export.load(file).module(), call)
    )


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
@pytest.mark.parametrize("name", ["plain", "gpt_oss"])
def test_make_fx_records_forward_and_backward(device, name, mode):
    def function(tensors):
        return run(**call | dict(zip(tensors_of(call), tensors, strict=True)))

    call = CALLS[name](5, device=device)
    graph = make_fx(function, tracing_mode=mode)(inputs(call))
    call = CALLS[name](7 if mode == "symbolic" else 5, device=device)
    assert_accurate(graph(inputs(call)), **call)


def test_a_traced_forward_pass_can_be_differentiated(device):
    call = CALLS["gpt_oss"](5, device=device)
    check(**call, function=as_gated(make_fx(Call(call))(inputs(call)), call))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("tracer", [make_fx, torch.jit.trace], ids=["make_fx", "jit"])
def test_a_trace_without_gradients_does_not_bake_in_the_result(device, tracer):
    def function(gate, up):
        return glu_ext.swiglu(gate, up)

    example = pair(3, 24, device=device)
    traced = make_fx(function)(*example) if tracer is make_fx else tracer(function, example)
    gate, up = pair(3, 24, device=device)
    assert_accurate({"out": traced(gate, up)}, gate, up)


@pytest.mark.slow
def test_onnx_gets_standard_operators():
    pytest.importorskip("onnxscript")
    onnxruntime = pytest.importorskip("onnxruntime")

    class EveryKind(torch.nn.Module):
        def forward(self, x, bias):
            return (
                *(glu_ext.gated(x, layout="gate_last", gating=name) for name in ACTIVATIONS),
                glu_ext.gated(x, layout="interleaved", gating=GATINGS["everything"], up_bias=bias),
            )

    model, bias = EveryKind().eval(), randn(12)
    shapes = ({0: torch.export.Dim("rows")}, None)
    program = torch.onnx.export(model, (randn(3, 24), bias), dynamic_shapes=shapes, verbose=False)
    assert {node.domain for node in program.model_proto.graph.node} == {""}
    session = onnxruntime.InferenceSession(
        program.model_proto.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    x = randn(5, 24)
    got = session.run(None, {"x": x.numpy(), "bias": bias.numpy()})
    assert_close(tuple(map(torch.from_numpy, got)), model(x, bias))


def described(results):
    return {name: (x.shape, x.dtype) for name, x in results.items()}, results["out"].stride()


@each_call
def test_meta_tensors(make):
    real, meta = (run(**make(5, device=x, dtype=torch.bfloat16)) for x in ("cpu", "meta"))
    assert all(x.is_meta for x in meta.values())
    assert described(meta) == described(real)


@each_call
def test_fake_tensors(device, make):
    call = make(5, device=device, dtype=torch.bfloat16)
    with FakeTensorMode() as mode:
        fake = run(**call | {name: mode.from_tensor(x) for name, x in tensors_of(call).items()})
    assert fake["out"].device.type == device
    assert described(fake) == described(run(**call))


def test_a_dispatch_mode_sees_the_work(device):
    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    seen, (gate, up) = [], pair(3, 24, device=device)
    with Record():
        out = glu_ext.swiglu(gate, up)
    assert any(op.namespace == "glu_ext" or "mul" in op.name() for op in seen)
    assert_accurate({"out": out}, gate, up)


def test_a_subclass_is_kept(device):
    class Tagged(torch.Tensor):
        pass

    gate, up = pair(3, 24, device=device)
    out = glu_ext.swiglu(gate, up.as_subclass(Tagged))
    assert type(out) is Tagged
    assert_accurate({"out": out.as_subclass(torch.Tensor)}, gate, up)

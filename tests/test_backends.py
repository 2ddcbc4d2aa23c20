"""Which code runs, and that it goes on running among threads, forks and many calls."""

import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from gate_checks import assert_accurate, assert_same_bits, each_dtype, extras, pair, randn, run
from gatings import GATINGS
from mlp_checks import grad_for, layer, run_mlp

import glu_ext
from glu_ext.gating import encode
from glu_ext.reference import ACTIVATIONS
from glu_ext.reference.gating import LAYOUTS


def launches(function):
    before = glu_ext._C.launches()
    function()
    return glu_ext._C.launches() - before


def test_the_kernels_were_built(device):
    info = glu_ext.build_info()
    assert info.cpu_isa in info.cpu_isas
    assert info.cpu_isas[0] == "portable"
    assert device == "cpu" or info.cuda_archs


@each_dtype()
def test_the_kernels_are_what_runs_by_default(device, dtype):
    kind = {"device": device, "dtype": dtype}
    gate, up = pair(4, 40, **kind)
    for call in (
        *({"up": up, "gating": gating} for gating in [*ACTIVATIONS, *GATINGS.values()]),
        *({"layout": layout, "dim": dim} for layout in LAYOUTS for dim in (0, 1)),
        {"up": up, **extras((4, 40), **kind)},
        {"up": up[0].float()},
        {"up": torch.nn.Parameter(up)},
    ):
        forward = launches(lambda call=call: glu_ext.gated(gate, **call))
        assert 0 < forward < launches(lambda call=call: run(gate, **call)), call
    assert launches(lambda: glu_ext.gated(gate, up, out=up))
    with torch.inference_mode(), torch.autocast(device):
        assert launches(lambda: glu_ext.gated(gate.clone(), up))


@pytest.mark.parametrize("name", ["torch", "reference"])
def test_other_back_ends_leave_the_kernels_out(device, name):
    gate, up = pair(4, 40, device=device)
    with glu_ext.use_backend(name):
        assert launches(lambda: assert_accurate(run(gate, up), gate, up)) == 0


def test_use_backend_nests_and_is_undone_by_an_exception():
    def is_native():
        return launches(lambda: glu_ext.swiglu(*pair(4))) > 0

    with glu_ext.use_backend("torch"):
        with pytest.raises(KeyError), glu_ext.use_backend("native"):
            assert is_native()
            raise KeyError
        assert not is_native()
    assert is_native()


def test_an_unknown_back_end():
    with pytest.raises(ValueError, match="triton") as error, glu_ext.use_backend("triton"):
        pass
    error.match("native.*torch.*reference")


def in_new_process(script, **environment):
    return subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | environment,
        cwd=Path(glu_ext.__file__).parents[1],
        capture_output=True,
        text=True,
    )


@pytest.mark.slow
def test_the_environment_forces_an_instruction_set():
    script = "import glu_ext; print(glu_ext.build_info().cpu_isa)"
    assert in_new_process(script, GLU_EXT_CPU_ISA="portable").stdout == "portable\n"
    assert "GLU_EXT_CPU_ISA" in in_new_process(script, GLU_EXT_CPU_ISA="avx9000").stderr


def test_python_threads_get_their_own_results(device):
    def work(job):
        gate, up, weights, gating = job
        results = run(gate, up, gating=gating, gate_bias=gate[0])
        return *results.values(), glu_ext.gated_mlp(gate[:3], *weights, gating=gating)

    def job(gating, width):
        weights = (*pair(64, width, device=device), randn(8, 64, device=device))
        return *pair(60, width, device=device), weights, gating

    jobs = [job(gating, 600 + i) for i, gating in enumerate(ACTIVATIONS)]
    expected = list(map(work, jobs))
    with ThreadPoolExecutor(4) as pool:
        for got, alone in zip(pool.map(work, jobs * 8), expected * 8, strict=True):
            for a, b in zip(got, alone, strict=True):
                assert_same_bits(a, b)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_after_the_parent_used_its_threads(set_threads):
    set_threads(2)
    gate, up = pair(300, 1000)
    expected = glu_ext.swiglu(gate, up)
    loader = torch.utils.data.DataLoader(
        [(gate, up)],
        batch_size=None,
        collate_fn=lambda tensors: glu_ext.swiglu(*tensors),
        num_workers=1,
        multiprocessing_context="fork",
        timeout=600,
    )
    (got,) = loader
    assert_same_bits(got, expected)


def held(device):
    if device == "cuda":
        return torch.cuda.memory_allocated()
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    ctypes.CDLL(None).malloc_trim(0)  # what is free, but would count
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_many_calls_leave_no_memory_behind(device):
    def work(count):
        for step in range(count):
            glu_ext.swiglu(gate, up, beta=1 + step / count)
            run(gate, up, **tensors)
            glu_ext.gated_mlp(gate[:2], up, up, down)
            with pytest.raises(ValueError):
                glu_ext.swiglu(gate.clone(), up[:3])

    gate, up = pair(8, 2048, device=device)
    tensors, down = extras((8, 2048), device=device), randn(2048, 8, device=device)
    work(100)
    before, references = held(device), sys.getrefcount(gate)
    work(1000)
    # Losing even one row at each step would come to 8 MB.
    assert held(device) - before < 4e6
    assert sys.getrefcount(gate) == references


@pytest.mark.slow
def test_100_000_calls_in_a_row_leave_no_memory_behind(device):
    def work(count):
        for _ in range(count):
            torch.autograd.grad(glu_ext.swiglu(gate, up, up_bias=bias), (gate, bias), up)
            operators.gated(up, up, *silu, *of_gate)
            operators._gated_backward(up, 3, up, up, *silu, *of_gate)
            operators._gated_mlp(up, halves, None, weight, *[None] * 3, "gate_last", *silu, True)
            glu_ext.gated_mlp(up, weight, weight, weight)

    (gate, up), bias = pair(2, 16, device=device), randn(16, device=device)
    weight, silu = randn(16, 16, device=device), encode(glu_ext.Gating())
    operators, of_gate = torch.ops.glu_ext, (None, -1, *[None] * 4)
    halves = weight.repeat(2, 1)
    gate.requires_grad_(), bias.requires_grad_()
    work(1000)
    before = held(device)
    assert launches(lambda: work(100_000)) >= 400_000
    # The smallest block that an allocator gives, lost at each step, would come to 1.6 MB.
    assert held(device) - before < 1e6


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_new_token_counts_leave_no_memory_behind(dtype):
    def step(tokens):
        run_mlp(glu_ext.gated_mlp, tensors | {"x": tensors["x"][:tokens]}, grad[:tokens])
        glu_ext.gated_mlp(**tensors | {"x": tensors["x"][:tokens]})

    tensors = layer(1200, 128, 352, dtype=dtype)
    grad = grad_for(tensors)
    for tokens in (1200, 1024, 512, 24):
        step(tokens)
    before = held("cpu")
    for tokens in range(200, 1200):
        step(tokens)
    # A library that keeps code for each shape would hold hundreds of megabytes.
    assert held("cpu") - before < 4e6


def test_the_profiler_gets_an_event_for_each_kernel(device):
    gate, up = pair(2, 64, device=device, dtype=torch.bfloat16)
    weight = randn(64, 64, device=device, dtype=torch.bfloat16)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run(gate, up)
        glu_ext.gated_mlp(gate, weight, weight, weight)
    names = [event.name for event in profile.events() if event.name.startswith("glu_ext::")]
    kernels = ["gate", "gate_backward", "few_tokens", "few_tokens"]
    assert names == [f"glu_ext::{kernel}_kernel" for kernel in kernels]


OUT_OF_MEMORY = """
import resource, torch, glu_ext
torch.set_num_threads(2)
glu_ext._C.force_route({route!r})
x, weight = torch.ones(1, 1 << 22).expand(64, -1), torch.ones(1, 1 << 22).expand(64, -1)
glu_ext.gated_mlp(x[:1], weight[:2], weight[:2], torch.ones(1, 2))
pages = int(open("/proc/self/statm").read().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (1 << 28),) * 2)
try:
    glu_ext.gated_mlp(x, weight, weight, torch.ones(1, 64))
except torch.OutOfMemoryError as error:
    print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("route", ["few_tokens", "many_tokens", "library"])
def test_running_out_of_memory_inside_a_kernel(route):
    if route == "library" and torch.__version__ < "2.13":
        pytest.skip("this PyTorch's C interface doesn't say why a call failed")
    done = in_new_process(OUT_OF_MEMORY.format(route=route))
    assert "out of memory" in done.stdout, done.stderr

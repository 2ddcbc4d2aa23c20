from contextlib import contextmanager

import numpy as np
import pytest
import torch
from products import ROUTES, forced, has_hopper_gemm

import glu_ext
from glu_ext._mlp import dispatch

pytest.register_assert_rewrite("gate_checks", "mlp_checks")

MARKERS = {
    "slow": "compiles, starts processes, downloads or runs long; left to `make test-all`",
    "large": "needs tens of gigabytes; deselect with -m 'not large'",
    "sanitize": "small, compile-free kernel calls, to run under ASan or compute-sanitizer",
}
NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA card")
CPU_ISAS = ("portable", "avx2", "avx512", "avx512_bf16")
KERNELS = [*(f"cpu-{isa}" for isa in CPU_ISAS), pytest.param("cuda-native", marks=NEEDS_CUDA)]
FALLBACKS = ["cpu-torch", "cpu-reference", pytest.param("cuda-torch", marks=NEEDS_CUDA)]


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])
def device(request):
    """Each kind of device, by name."""
    return request.param


@pytest.fixture(params=[pytest.param("cuda", marks=NEEDS_CUDA)])
def cuda(request):
    """The device for tests that only make sense on a card; `-k cuda` selects them too."""
    return request.param


@contextmanager
def _running_on(target):
    device, name = target.split("-")
    if name not in CPU_ISAS:
        with glu_ext.use_backend(name):
            yield device
        return
    info = glu_ext.build_info()
    if name not in info.cpu_isas:
        pytest.skip(f"this build or processor has no {name} kernels")
    glu_ext._C.set_cpu_isa(name)
    try:
        with glu_ext.use_backend("native"):
            yield device
    finally:
        glu_ext._C.set_cpu_isa(info.cpu_isa)


@pytest.fixture(params=KERNELS)
def native(request):
    """Forces each set of compiled kernels in turn, and gives its device."""
    with _running_on(request.param) as device:
        yield device


@pytest.fixture(params=KERNELS + FALLBACKS)
def backend(request):
    """As `native`, and then the other back ends."""
    with _running_on(request.param) as device:
        yield device


def _set_tiny(monkeypatch, multiplications):
    for name in ("_TINY", "_TINY_IN_16_BITS"):
        monkeypatch.setattr(dispatch, name, multiplications)


@pytest.fixture(params=["chosen", *ROUTES])
def route(request, monkeypatch):
    """The routes that the rules choose, and then each one forced on all that it can compute."""
    if request.param == "hopper_gemm" and not has_hopper_gemm():
        pytest.skip("needs Hopper and a build with CUTLASS")
    if request.param != "chosen":
        _set_tiny(monkeypatch, 0)  # whose training is left to PyTorch
    with forced(None if request.param == "chosen" else request.param):
        yield request.param


@pytest.fixture(params=[0, 1 << 60], ids=["our_products", "pytorchs_products"])
def each_graph(request, monkeypatch):
    """The training graph of a real layer, and then that of a tiny one, whatever the sizes."""
    _set_tiny(monkeypatch, request.param)


@pytest.fixture
def set_threads():
    """`torch.set_num_threads`, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    np.random.seed(0)


@pytest.fixture
def fresh_compiler():
    """Keeps one test's graphs from serving another, or counting towards its recompile limit."""
    torch.compiler.reset()

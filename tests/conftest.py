import numpy as np
import pytest
import torch

MARKERS = {
    "large": "needs tens of gigabytes; deselect with -m 'not large'",
    "sanitize": "small, compile-free kernel calls, to run under ASan or compute-sanitizer",
}
NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA card")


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


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    np.random.seed(0)

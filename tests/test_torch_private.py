"""What the package assumes of PyTorch's private names, so that a new release fails here first."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from glu_ext._runtime import torch_private as private


def state():
    return private.is_plain_eager(), private.needs_standard_operators()


def state_under(transform):
    seen = []

    def function(x):
        seen.append(state())
        return x * 2

    transform(function)(torch.ones(2))
    return seen[0]


class Module(torch.nn.Module):
    def forward(self, x):
        return x + private.needs_standard_operators() + 2 * private.is_plain_eager()


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.device("cpu")]
)
def test_ordinary_contexts_allow_direct_calls(context):
    with context():
        assert state() == (True, False)


@pytest.mark.parametrize(
    "context", [FakeTensorMode, BaseTorchFunctionMode, lambda: FlopCounterMode(display=False)]
)
def test_modes_get_operators(context):
    with context():
        assert state() == (False, False)


def test_transforms():
    assert state_under(make_fx) == (False, False)
    assert state_under(torch.func.vmap) == (False, True)
    assert state_under(lambda f: lambda x: torch.jit.trace(f, x)) == (False, True)
    with forward_ad.dual_level():
        assert state() == (False, True)


@pytest.mark.usefixtures("fresh_compiler")
def test_compiling_is_told_from_exporting():
    x = torch.zeros(())
    assert torch.compile(Module(), fullgraph=True, backend="eager")(x) == 0
    for strict in (False, True):
        assert torch.export.export(Module(), (x,), strict=strict).module()(x) == 1


def test_tensors_that_cannot_be_addressed():
    assert private.are_addressable([torch.ones(2), torch.nn.Parameter(torch.ones(2))])
    assert not private.are_addressable([torch.ones(2, device="meta")])
    assert not private.are_addressable([torch.ones(2, dtype=torch.complex64).conj().imag])


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")
def test_onednn_takes_weights_in_either_order_and_can_be_switched_off():
    x, weight, bias = torch.randn(5, 7), torch.randn(3, 7), torch.randn(6)[::2]
    for stored in (weight, weight.t().contiguous().t()):
        torch.testing.assert_close(private.onednn_linear(x, stored, bias), x @ weight.t() + bias)
    with torch.backends.mkldnn.flags(enabled=False):
        assert private.cpu_has_fast_gemm(torch.float32)


def test_a_twin_has_other_children_and_leaves_the_module_alone():
    module = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Identity())
    twin = private.with_children(module, {"0": torch.nn.Identity()})
    assert (twin(-torch.ones(())), module(-torch.ones(()))) == (-1, 0)
    assert list(private.children(twin)) == ["0", "1"]


def test_importing_leaves_dynamo_unloaded():
    code = "import sys, glu_ext; sys.exit('torch._dynamo' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1]).returncode == 0
    )

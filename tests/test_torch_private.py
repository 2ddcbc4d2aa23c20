"""What the package assumes of PyTorch's private names, so that a new release fails here first."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from glu_ext._runtime import torch_private as private
from glu_ext._runtime.interception import has_product_override
from glu_ext._runtime.operators import are_addressable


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
    assert are_addressable([torch.ones(2), torch.nn.Parameter(torch.ones(2)), None])
    assert not are_addressable([torch.ones(2, device="meta")])
    assert not are_addressable([torch.ones(2, dtype=torch.complex64).conj().imag])
    assert not are_addressable([torch._efficientzerotensor(2, 3)[1]])


def test_a_size_hint_adds_no_guard():
    def note(x):
        seen.append(private.size_hint(x.numel()))
        seen.append(len(x.shape[0].node.shape_env.guards))
        return x

    seen = []
    make_fx(note, tracing_mode="symbolic")(torch.ones(3, 5))
    assert seen == [15, 0]


def test_this_pytorch_has_every_name():
    assert private.used and not private.missing


def test_this_pytorch_overrides_no_product_itself():
    """That would pass for a user's override, and turn the fused layer off."""
    assert not has_product_override()


def test_a_checkpoints_repeat_is_told_from_its_first_pass():
    def function(x):
        seen.append(private.checkpoint_in_progress())
        return x.sin()

    seen, x = [], torch.ones(2, requires_grad=True)
    for _ in range(2):
        checkpoint(function, x, use_reentrant=False).sum().backward()
    (first, no_repeat), (again, repeat), (other, _), _ = seen
    assert first is again is not other
    assert no_repeat is None and repeat is not None
    with torch.autograd.graph.save_on_cpu():
        assert private.has_saved_tensors_hooks() and private.checkpoint_in_progress() is None


WITHOUT_EACH_NAME = """
import importlib, pkgutil, sys, warnings
import torch, torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
import glu_ext

class MLP(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (torch.nn.Linear(128, 128) for _ in range(3))
    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))

def results(module):
    y = checkpoint(module, x, use_reentrant=False) + module(x)
    return y, torch.autograd.grad(y.sum(), x)

resolve, module = pkgutil.resolve_name, MLP()
x = torch.randn(300, 128, requires_grad=True)
expected = results(module)
names = [name for name in glu_ext._runtime.torch_private.used if ":" in name]
for name in names:
    pkgutil.resolve_name = lambda asked: resolve(asked + "_gone" * (asked == name))
    glu_ext._runtime.operators._library._destroy()
    for loaded in [m for m in sys.modules if m.startswith("glu_ext") and m != "glu_ext._C"]:
        del sys.modules[loaded]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        glu_ext = importlib.import_module("glu_ext")
    assert any(name in str(warning.message) for warning in caught), name
    glu_ext.patch(module)
    torch.testing.assert_close(results(module), expected, rtol=1e-4, atol=1e-5)
    glu_ext.unpatch(module)
    torch.testing.assert_close(glu_ext.swiglu(x, x), F.silu(x) * x)
    w = module.gate.weight
    plain = F.linear(F.silu(F.linear(x, w)) * F.linear(x, w), w)
    torch.testing.assert_close(glu_ext.gated_mlp(x, w, w, w), plain, rtol=1e-4, atol=1e-5)
print(len(names))
"""


@pytest.mark.slow
def test_any_one_name_may_be_missing(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(WITHOUT_EACH_NAME)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    assert int(subprocess.check_output([sys.executable, script], env=environment)) > 10


@pytest.mark.slow
def test_importing_leaves_dynamo_unloaded():
    code = "import sys, glu_ext; sys.exit('torch._dynamo' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1]).returncode == 0
    )

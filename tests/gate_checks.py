"""What the tests of the gate share: inputs, and the comparison with the reference."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import glu_ext
from glu_ext import reference

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


def each_dtype(dtypes=DTYPES):
    return pytest.mark.parametrize("dtype", dtypes, ids=dtype_name)


def randn(*shape, device="cpu", dtype=torch.float32, scale=2.0):
    return (scale * torch.randn(shape, dtype=torch.float64)).to(dtype).to(device)


def pair(*shape, **kind):
    return randn(*shape, **kind), randn(*shape, **kind)


def extras(shape, dim=-1, *, beta=True, **kind):
    """Every optional tensor, for a result of this shape."""
    rows = list(shape)
    rows[dim] = 1
    tensors = {name: randn(shape[dim], scale=0.5, **kind) for name in ("gate_bias", "up_bias")}
    if beta:
        tensors["beta"] = 1 + randn(shape[dim], scale=0.2, **kind)
    return tensors | {"row_scale": randn(*rows, scale=1.0, **kind)}


def pack(gate, up, layout, dim=-1):
    dim %= gate.ndim
    if layout == "interleaved":
        return torch.stack([gate, up], dim + 1).flatten(dim, dim + 1)
    return torch.cat([gate, up] if layout == "gate_first" else [up, gate], dim)


def eager(gate, up):
    return F.silu(gate) * up


def array(x):
    return x.detach().cpu().double().numpy() if isinstance(x, torch.Tensor) else x


def tensors_of(arguments):
    return {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}


def assert_same_bits(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    bits = _INTEGERS.get(got.element_size(), got.dtype)
    got, expected = got.resolve_neg(), expected.resolve_neg()
    different = (got.view(bits) != expected.view(bits)) & ~(got.isnan() & expected.isnan())
    assert not different.any(), f"{got[different]} != {expected[different]}"


@contextmanager
def unchanged(*tensors):
    before = [(x.detach().clone(), x._version) for x in tensors]
    yield
    for x, (values, version) in zip(tensors, before, strict=True):
        assert_same_bits(x.detach(), values)
        assert x._version == version


def assert_accurate(results, gate, up=None, *, grad=1.0, **options):
    """Hold an output, and any gradients under their arguments' names, to the accuracy table."""
    arguments = {name: array(x) for name, x in dict(gate=gate, up=up, **options).items()}
    ratios = reference.error_ratios(
        {name: array(x) for name, x in results.items()},
        dtype_name(results["out"].dtype),
        grad=array(grad),
        grad_dtypes={name: dtype_name(x.dtype) for name, x in results.items()},
        **arguments,
    )
    for name, ratio in ratios.items():
        if (ratio > 1).any():
            worst = tuple(map(int, np.unravel_index(ratio.argmax(), ratio.shape)))
            inputs = dict(arguments, grad=array(grad))
            there = {
                k: float(x[worst]) for k, x in inputs.items() if np.shape(x) == ratio.shape != ()
            }
            pytest.fail(
                f"{name}: {(ratio > 1).sum()} of {ratio.size} are out of bounds, the worst by a "
                f"factor of {ratio[worst]:.3g}: {results[name][worst].item()} at {worst}, {there}"
            )


def run(gate, up=None, *, grad=None, function=None, wanted=None, **options):
    """The output and the gradients that are `wanted` (by default all), by name."""
    arguments = dict(gate=gate, up=up, **options)
    leaves = {
        name: x.detach().requires_grad_()
        for name, x in tensors_of(arguments).items()
        if wanted is None or name in wanted
    }
    out = (function or glu_ext.gated)(**arguments | leaves)
    grad = torch.ones_like(out) if grad is None else grad
    gradients = torch.autograd.grad(out, list(leaves.values()), grad)
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


def check(gate, up=None, *, grad=None, function=None, wanted=None, **options):
    """Check a call with and without autograd against the reference, and return `run`'s results."""
    arguments = dict(gate=gate, up=up, **options)
    with unchanged(*tensors_of(arguments).values()):
        out = (function or glu_ext.gated)(**arguments)
        if grad is None:
            grad = randn(*out.shape, device=out.device, dtype=out.dtype, scale=1.0)
        with unchanged(grad):
            results = run(grad=grad, function=function, wanted=wanted, **arguments)
    dtype = gate.dtype if up is None else torch.result_type(gate, up)
    assert (out.dtype, out.device, out.requires_grad) == (dtype, gate.device, False)
    assert results["out"].dtype == dtype
    assert_accurate(results, grad=grad, **arguments)
    if not torch.equal(out, results["out"]):
        assert_accurate({"out": out}, **arguments)
    return results


def peak_bytes(function, device):
    """The most memory that `function` holds at once through PyTorch, its result included."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        function()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    return max(_running_bytes(function))


def allocated_bytes(function):
    """The CPU memory that `function` leaves allocated while its result lives."""
    results = []
    return _running_bytes(lambda: results.append(function()))[-1]


def _running_bytes(function):
    """Older blocks don't count: the collector may free other tests' garbage at any moment."""
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        function()
    events = _allocations(profile.kineto_results.experimental_event_tree())
    live, totals = {}, [0]
    for event in sorted(events, key=lambda event: event.start_time_ns):
        address, size = event.extra_fields.ptr, event.extra_fields.alloc_size
        if size > 0:
            live[address] = size
        totals.append(totals[-1] + (size if size > 0 else -live.pop(address, 0)))
    return totals


def _allocations(events):
    for event in events:
        if event.name == "[memory]":
            yield event
        yield from _allocations(event.children)


def saved_storages(function):
    """The size of each storage that `function` keeps for backward, by address."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        function()
    return storages(*saved)


def storages(*tensors):
    found = [x.untyped_storage() for x in tensors]
    return {storage.data_ptr(): storage.nbytes() for storage in found if storage.nbytes()}

"""What the tests of the MLP share: layers, and the comparison with float64 and with eager."""

import torch
import torch.nn.functional as F
from gate_checks import array, unchanged

import glu_ext
from glu_ext import reference

# How many times eager's RMS error ours may be.
ERROR_FACTOR = {torch.float32: 3.0, torch.bfloat16: 1.5, torch.float16: 1.5}
BIASES = ("b_gate", "b_up", "b_down")
# The RMS of a few errors is a matter of luck. From MANY values on, the factor holds as it stands;
# below that it gets a margin for sampling, and below FEW only gross errors can be told.
FEW, MANY = 64, 512


def layer(
    tokens, d_model=72, d_ff=136, d_out=None, *, biases=(), device="cpu", dtype=torch.float32
):
    """`gated_mlp`'s tensors by name, scaled so that every activation is of order one."""
    d_out = d_model if d_out is None else d_out
    tokens = (tokens,) if isinstance(tokens, int) else tokens
    weights = {"w_gate": (d_ff, d_model), "w_up": (d_ff, d_model), "w_down": (d_out, d_ff)}
    sizes = dict(zip(BIASES, (d_ff, d_ff, d_out), strict=True))
    tensors = {
        "x": torch.randn(*tokens, d_model, device=device),
        **{k: torch.randn(s, device=device) / max(s[1], 1) ** 0.5 for k, s in weights.items()},
        **{name: torch.randn(sizes[name], device=device) / 2 for name in BIASES if name in biases},
    }
    return {name: x.to(dtype) for name, x in tensors.items()}


def eager_mlp(x, w_gate, w_up, w_down, *, gating="silu", b_gate=None, b_up=None, b_down=None):
    gate, up = F.linear(x, w_gate, b_gate), F.linear(x, w_up, b_up)
    if gating == "silu":
        return F.linear(F.silu(gate) * up, w_down, b_down)
    with glu_ext.use_backend("torch"):
        return F.linear(glu_ext.gated(gate, up, gating=gating), w_down, b_down)


def run_mlp(function, tensors, grad, wanted=None, **options):
    """The output and the gradients that are `wanted` (by default all), by name."""
    wanted = list(tensors if wanted is None else wanted)
    leaves = {name: x.detach().requires_grad_(name in wanted) for name, x in tensors.items()}
    out = function(**leaves, **options)
    gradients = torch.autograd.grad(out, [leaves[name] for name in wanted], grad) if wanted else ()
    return {"out": out.detach(), **dict(zip(wanted, gradients, strict=True))}


def exact_mlp(tensors, grad, wanted=None, gating="silu"):
    """`run_mlp` in float64: by the reference, or for large layers on a card by PyTorch there."""
    if grad.is_cuda and grad.numel() * len(tensors["w_gate"]) > 10**8:
        wide = {name: x.double() for name, x in tensors.items()}
        return run_mlp(eager_mlp, wide, grad.double(), wanted, gating=gating)
    arrays = {name: array(x) for name, x in tensors.items()}
    results = {"out": reference.gated_mlp(**arrays, gating=gating)}
    if wanted is None or wanted:
        gradients = reference.gated_mlp_backward(array(grad), **arrays, gating=gating)
        results |= zip(tensors, gradients, strict=True)
    return {name: torch.from_numpy(x).to(grad.device) for name, x in results.items()}


def rms(x):
    return x.square().mean().sqrt().item()


def sampling_margin(error):
    """About three standard deviations of the ratio between two RMS values of such samples."""
    if error.numel() >= MANY or not error.any():
        return 1
    return 1 + 2 * (error.pow(4).sum().sqrt() / error.square().sum()).item()


def assert_as_good_as_eager(got, eager, exact, dtype=None):
    """Compare results by name. `dtype` is that of the products, if the output's differs."""
    dtype = dtype or got["out"].dtype
    for name, ours in got.items():
        theirs, truth = eager[name], exact[name]
        assert (ours.shape, ours.dtype, ours.device) == (theirs.shape, theirs.dtype, theirs.device)
        if not ours.numel():
            continue
        error, eager_error = ours.double() - truth, theirs.double() - truth
        if dtype == torch.float64 or ours.numel() < FEW:
            relative = 1e-13 if dtype == torch.float64 else 4 * torch.finfo(dtype).eps
            assert rms(error) <= max(relative * max(rms(truth), 1), 3 * rms(eager_error)), name
            continue
        allowed = ERROR_FACTOR[dtype] * sampling_margin(eager_error) * rms(eager_error)
        assert rms(error) <= allowed, name
        if name == "out":
            # One bad value would hide in the mean of many.
            assert error.abs().max() <= 3 * ERROR_FACTOR[dtype] * eager_error.abs().max()


def grad_for(tensors):
    x = tensors["x"]
    return torch.randn(*x.shape[:-1], len(tensors["w_down"]), device=x.device).to(x.dtype)


def check_mlp(tensors, *, grad=None, wanted=None, gating="silu", function=None, **options):
    """Check inference, and training unless `wanted` is empty; return `run_mlp`'s results."""
    function = function or glu_ext.gated_mlp
    grad = grad_for(tensors) if grad is None else grad
    eager = run_mlp(eager_mlp, tensors, grad, wanted, gating=gating)
    exact = exact_mlp(tensors, grad, wanted, gating)
    for names in [()] if wanted == () else [(), wanted]:
        with unchanged(grad, *tensors.values()):
            got = run_mlp(function, tensors, grad, names, gating=gating, **options)
        assert_as_good_as_eager(got, eager, exact)
    return got

"""The operation in PyTorch's operators: for other devices, export and higher derivatives.

It is written so that autograd's derivative of it meets the contract too. Hence `where` in place
of `clamp`, and no infinity in any product whose other factor vanishes.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.torch_private import has_saved_tensors_hooks
from ..gating import Gating
from .operands import Operands, along, branches, result_dtype

# Past this, both GELUs equal ReLU even in float64.
_GELU_REACH = 40.0


def _at_most(x: Tensor, limit: float | None) -> Tensor:
    return x if limit is None else torch.where(x > limit, limit, x)


def _within(x: Tensor, limit: float | None) -> Tensor:
    return x if limit is None else torch.where(x < -limit, -limit, _at_most(x, limit))


def _sigmoid(z: Tensor) -> Tensor:
    """From the lower tail alone, since the slope ``y * (1 - y)`` cancels as ``y`` nears 1."""
    positive = z > 0
    tail = torch.sigmoid(torch.where(positive, -z, z))
    return torch.where(positive, 1 - tail, tail)


def _softcap(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else cap * torch.tanh(x / cap)


def _relu(g: Tensor) -> Tensor:
    return torch.where(g <= 0, 0.0, g)


def _swish(g: Tensor, beta: Tensor | float, cap: float | None = None) -> Tensor:
    finite = _within(g, torch.finfo(g.dtype).max)
    z = finite if isinstance(beta, float) and beta == 1 else beta * finite
    linear = _softcap(g, cap)
    # Where the sigmoid is exactly 0 or 1, keep it out of the product and out of the derivative.
    saturated = z.abs() > 800
    bend = torch.where(saturated, 0.0, linear) * _sigmoid(z)
    return torch.where(saturated, torch.where(z > 0, linear, 0.0), bend)


def _gelu(g: Tensor, cdf: Callable[[Tensor], Tensor]) -> Tensor:
    near = _within(g, _GELU_REACH)
    return torch.where(g > _GELU_REACH, g, torch.where(g < -_GELU_REACH, 0.0, near * cdf(near)))


def _normal_cdf(g: Tensor) -> Tensor:
    x = g * -math.sqrt(0.5)
    # ONNX has no erfc, and the TorchScript exporter no rule for it.
    return 0.5 * (1 - torch.erf(x) if torch.onnx.is_in_onnx_export() else torch.erfc(x))


def _tanh_cdf(g: Tensor) -> Tensor:
    slope = math.sqrt(8 / math.pi)
    return _sigmoid(g * (slope + slope * 0.044715 * (g * g)))


def _activate(g: Tensor, gating: Gating, beta: Tensor | float) -> Tensor:
    match gating.activation:
        case "silu":
            return _swish(g, beta, gating.gate_softcap)
        case "quick_gelu":
            return _swish(g, 1.702)
        case "gelu":
            return _gelu(g, _normal_cdf)
        case "gelu_tanh":
            return _gelu(g, _tanh_cdf)
        case "relu":
            return _relu(g)
        case "relu2":
            return _relu(g).square()
        case "relu6":
            return torch.where(g >= 6, 6.0, _relu(g))
        case "leaky_relu":
            slope = gating.negative_slope
            return torch.where(g > 0, g, g * slope) if slope else _relu(g)
        case "sigmoid":
            return _sigmoid(g)
        case "identity":
            return g
    raise NotImplementedError(f"{gating.activation} has no torch form")


def _value_alone(g: Tensor, gating: Gating) -> Tensor | None:
    """The commonest activations in as few operations as users write them, for no derivative."""
    if gating == Gating("silu"):
        return g.clamp(min=torch.finfo(g.dtype).min) * torch.sigmoid(g)
    return g.relu() if gating == Gating("relu") else None


def _tether(x: Tensor) -> Tensor:
    """Zero, with slope zero: it carries a non-finite gradient past the `where`s that drop it."""
    return 0.0 * torch.where(x.isfinite(), x, 0.0)


def gated(
    operands: Operands, gating: Gating, layout: str | None, dim: int, is_final: bool = False
) -> Tensor:
    """``is_final`` says that the result will never be differentiated."""
    gate, up = branches(operands, layout, dim)
    dtype = result_dtype(gate, up)
    working = torch.promote_types(dtype, torch.float32)
    ndim = max(gate.ndim, up.ndim)
    gate, up = gate.to(working), up.to(working)
    gate_bias, up_bias, beta = (
        None if values is None else along(values.to(working), dim, ndim) for values in operands[2:5]
    )

    if gate_bias is not None:
        gate = gate + gate_bias
    g = gate if gating.gate_scale == 1 else gate * gating.gate_scale
    g = _at_most(g, gating.gate_limit)
    a = _value_alone(g, gating) if is_final and beta is None else None
    if a is None:
        a = _activate(g, gating, gating.beta if beta is None else beta)
    a = _at_most(a, gating.activation_limit)

    if up_bias is not None:
        up = up + up_bias
    v = _within(_softcap(up, gating.up_softcap), gating.up_limit)
    if gating.up_activation == "sigmoid":
        v = _sigmoid(v)
    if gating.up_offset:
        v = v + gating.up_offset

    if not torch.jit.is_tracing():  # a trace must not depend on the grad mode
        if a.requires_grad and a is not gate:
            a = a + _tether(gate)
        if v.requires_grad and gating.up_limit is not None:
            v = v + _tether(up)
    result = a * v
    if operands.row_scale is not None:
        result = result * operands.row_scale.to(working)
    return result.to(dtype)


def _with_none(gradients: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    rest = iter(gradients)
    return [next(rest) if need else None for need in needs]


def gradients(
    grad_output: Tensor,
    needs: Sequence[bool],
    operands: Operands,
    gating: Gating,
    layout: str | None,
    dim: int,
) -> list[Tensor | None]:
    """The operands' gradients, in operators that can be differentiated or transformed again."""

    def of_needed(*needed: Tensor) -> Tensor:
        rest = iter(needed)
        tensors: Any = (next(rest) if n else t for t, n in zip(operands, needs, strict=True))
        return gated(Operands(*tensors), gating, layout, dim)

    needed: Any = [tensor for tensor, need in zip(operands, needs, strict=True) if need]
    if not has_saved_tensors_hooks():
        return _with_none(torch.func.vjp(of_needed, *needed)[1](grad_output), needs)
    # torch.func refuses to work under those hooks. If they are a checkpoint's, this inner pass
    # would start a repeat of its own, so it keeps its tensors from them.
    create_graph = torch.is_grad_enabled()
    with (
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
    ):
        needed = [t[...] if t.requires_grad else t.detach().requires_grad_() for t in needed]
        found = torch.autograd.grad(
            of_needed(*needed), needed, grad_output, create_graph=create_graph
        )
    return _with_none(found, needs)

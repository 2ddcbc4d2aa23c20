"""A quick check of whatever runs on a device against the NumPy reference.

Each check yields a case's name and its error as a fraction of what is allowed: at most 1 passes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import reference
from ..functional import gated
from ..mlp import gated_mlp
from ..reference.gating import ACTIVATIONS, LAYOUTS, Gating
from .baseline import eager_mlp, step

DTYPES = ("float32", "bfloat16", "float16", "float64")
# An odd width, so that both whole vectors and a tail are used.
_ROWS, _WIDTH = 5, 203
_CLAMPED = Gating("silu", beta=1.702, gate_limit=7.0, up_limit=7.0, up_offset=1.0)
# Sizes on each side of the change from the few-token kernel to the many-token one.
_TOKENS, _D_MODEL, _D_FF = (1, 7, 150), 192, 328
# The MLP's RMS error may be this many times eager's. In float64 neither has a measurable error.
_MLP_ALLOWANCE = {"float32": 3.0, "bfloat16": 1.5, "float16": 1.5}
_FLOAT64_ERROR = 1e-12


def as_array(tensor: Tensor) -> NDArray[np.float64]:
    return tensor.detach().cpu().double().numpy()


def relative_error(result: Tensor, exact: NDArray[np.float64]) -> float:
    """RMS error over RMS value; infinite if the result has a NaN."""
    error = float(np.linalg.norm(as_array(result) - exact) / np.linalg.norm(exact))
    return math.inf if math.isnan(error) else error


def _draw(random: torch.Generator, device: str, dtype: str, scale: float, *shape: int) -> Tensor:
    return (scale * torch.randn(shape, generator=random)).to(device, getattr(torch, dtype))


def check_gate(device: str, dtype: str) -> Iterator[tuple[str, float]]:
    draw = partial(_draw, torch.Generator().manual_seed(0), device, dtype, 3.0)
    pair = {"gate": draw(_ROWS, _WIDTH), "up": draw(_ROWS, _WIDTH)}
    packed, grad = {"gate": draw(_ROWS, 2 * _WIDTH)}, draw(_ROWS, _WIDTH)
    extras = {"gate_bias": draw(_WIDTH), "up_bias": draw(_WIDTH), "row_scale": draw(_ROWS, 1)}
    cases: dict[str, tuple[dict[str, Tensor], dict[str, Any]]] = {
        **{name: (pair, {"gating": name}) for name in ACTIVATIONS},
        **{name: (packed, {"layout": name}) for name in LAYOUTS},
        "limits": (pair, {"gating": _CLAMPED}),
        "biases, beta and row_scale": (pair | extras | {"beta": draw(_WIDTH).abs() / 3}, {}),
    }
    for name, (tensors, options) in cases.items():
        leaves = {key: tensor.detach().requires_grad_() for key, tensor in tensors.items()}
        arguments: dict[str, Any] = leaves | options
        out = gated(**arguments)
        grads = torch.autograd.grad(out, list(leaves.values()), grad)
        results = {"out": out, **dict(zip(leaves, grads, strict=True))}
        arguments = {key: as_array(tensor) for key, tensor in tensors.items()} | options
        ratios = reference.error_ratios(
            {key: as_array(result) for key, result in results.items()},
            dtype,
            grad=as_array(grad),
            **arguments,
        )
        yield name, max(float(ratio.max()) for ratio in ratios.values())


def check_mlp(device: str, dtype: str) -> Iterator[tuple[str, float]]:
    draw = partial(_draw, torch.Generator().manual_seed(0), device, dtype)
    shapes = [(_D_FF, _D_MODEL), (_D_FF, _D_MODEL), (_D_MODEL, _D_FF)]
    weights = [draw(shape[1] ** -0.5, *shape) for shape in shapes]
    for tokens in _TOKENS:
        inputs, grad = [draw(1.0, tokens, _D_MODEL), *weights], draw(1.0, tokens, _D_MODEL)
        arrays = [as_array(tensor) for tensor in inputs]
        exact = [
            reference.gated_mlp(*arrays),
            *reference.gated_mlp_backward(as_array(grad), *arrays),
        ]
        errors = []
        for function in (gated_mlp, eager_mlp("silu")):
            results = [function(*inputs), *step(function, inputs, grad)()]
            errors.append([relative_error(*pair) for pair in zip(results, exact, strict=True)])
        factor = _MLP_ALLOWANCE.get(dtype)
        ratios = (
            ours / (factor * eager if factor else _FLOAT64_ERROR)
            for ours, eager in zip(*errors, strict=True)
        )
        yield f"{tokens} tokens", max(ratios)

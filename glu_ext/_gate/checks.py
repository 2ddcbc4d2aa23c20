"""Errors for bad arguments. The kernels only decline what they cannot take; the cause is here."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._runtime.checks import check_device, check_tensor
from .._runtime.torch_private import PLAIN_TYPES, is_plain_eager
from ..reference.gating import LAYOUTS, Gating
from .operands import Operands, branches, result_dtype

_WHO_USES_WHICH = (
    "'gate_first' (vLLM, FlashInfer, Phi-3), 'gate_last' (F.glu, diffusers) or "
    "'interleaved' (gpt-oss: the gate at even positions)"
)


def checked_operands(operands: Operands, gating: Gating, layout: str | None, dim: int) -> Operands:
    """``operands`` on one device: as in PyTorch, a 0-d CPU tensor goes with any."""
    given: dict[str, Any] = {
        name: tensor
        for name, tensor in zip(Operands._fields, operands, strict=True)
        if tensor is not None or name == "gate"
    }
    for name, tensor in given.items():
        check_tensor(name, tensor)
    lead = "up" if "up" in given and _is_cpu_scalar(operands.gate) else "gate"
    for name in list(given):
        if _is_cpu_scalar(given[name]):
            given[name] = given[name].to(given[lead].device)
        check_device(name, given[name], lead, given[lead])
    operands = Operands(**given)

    if isinstance(dim, bool) or not isinstance(dim, int):
        raise TypeError(f"dim must be an int, got {type(dim).__name__}")
    shape = _result_shape(operands, layout, dim)
    if operands.beta is not None and gating.activation != "silu":
        raise ValueError(f"beta applies to silu only, not to {gating.activation}")
    for name in ("gate_bias", "up_bias", "beta"):
        if name in given:
            _check_channels(name, given[name], shape, dim)
    if operands.row_scale is not None:
        _check_row_scale(operands.row_scale, shape, dim)
    return operands


def _is_cpu_scalar(tensor: Tensor) -> bool:
    return tensor.ndim == 0 and tensor.device.type == "cpu"


def _result_shape(operands: Operands, layout: str | None, dim: int) -> list[int]:
    gate, up = operands.gate, operands.up
    ndim = max(gate.ndim, 1, 0 if up is None else up.ndim)
    if not -ndim <= dim < ndim:
        raise ValueError(f"dim must be from {-ndim} to {ndim - 1} for these tensors, got {dim}")
    if up is not None:
        if layout is not None:
            raise ValueError(f"layout={layout!r} is for one packed tensor; leave it or up out")
        shape = _broadcast(gate.shape, up.shape)
        if shape is None:
            raise ValueError(
                f"gate of shape {tuple(gate.shape)} and up of shape {tuple(up.shape)} "
                "do not broadcast"
            )
        return shape
    if not isinstance(layout, str) or layout not in LAYOUTS:
        raise ValueError(f"one packed tensor needs a layout, got {layout!r}: {_WHO_USES_WHICH}")
    if gate.ndim == 0 or gate.shape[dim] % 2:
        raise ValueError(
            f"a packed tensor needs an even size along dim {dim}, got shape {tuple(gate.shape)}"
        )
    shape = list(gate.shape)
    shape[dim] //= 2
    return shape


def _broadcast(first: Sequence[int], second: Sequence[int]) -> list[int] | None:
    extra = len(first) - len(second)
    shape = []
    for a, b in zip([1] * -extra + list(first), [1] * extra + list(second), strict=True):
        # Equality first: a size that depends on data equals itself, but can't be compared with 1.
        if a == b or b == 1:
            shape.append(a)
        elif a == 1:
            shape.append(b)
        else:
            return None
    return shape


def _check_channels(name: str, values: Tensor, shape: list[int], dim: int) -> None:
    if name == "beta" and values.ndim <= len(shape) and values.shape in ((), (1,)):
        return
    if not shape or values.shape != (shape[dim],):
        wanted = f"shape ({shape[dim]},)" if shape else "which a 0-d result lacks"
        raise ValueError(
            f"{name} must hold one value per channel, {wanted}; got shape {tuple(values.shape)}"
        )


def _check_row_scale(row_scale: Tensor, shape: list[int], dim: int) -> None:
    rows = list(shape)
    if rows:
        rows[dim] = 1
    if _broadcast(row_scale.shape, rows) != rows:
        raise ValueError(
            f"row_scale must hold one value per row, shape {tuple(rows)}; "
            f"got shape {tuple(row_scale.shape)}"
        )


def is_read_only(out: object) -> bool:
    return isinstance(out, Tensor) and out.is_inference() and not torch.is_inference_mode_enabled()


def check_out(out: Tensor, operands: Operands, layout: str | None, dim: int) -> None:
    """``out`` must be what the call would have allocated, strides aside."""
    check_tensor("out", out)
    check_device("out", out, "gate", operands.gate)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (out, *operands)):
        raise ValueError(
            "out= is for inference, but a tensor requires grad; "
            "leave out= away, or call under torch.no_grad()"
        )
    if not torch.compiler.is_compiling() and is_read_only(out):
        raise RuntimeError(
            "out is an inference tensor, which can't be written outside torch.inference_mode()"
        )
    if (
        is_plain_eager()
        and type(out) in PLAIN_TYPES
        and out.numel()
        and not out.untyped_storage().nbytes()
    ):
        raise ValueError("out has no memory behind it: its storage has been freed")
    shape = tuple(_result_shape(operands, layout, dim))
    if out.shape != shape:
        raise ValueError(f"out must have shape {shape}, got {tuple(out.shape)}")
    dtype = result_dtype(*branches(operands, layout, dim))
    if out.dtype != dtype:
        raise TypeError(f"out must be {dtype}, like the result; got {out.dtype}")


def check_overlap(out: Tensor, operands: Operands, layout: str | None, dim: int) -> None:
    """``out`` may be ``gate`` or ``up`` exactly, and must share memory with no input otherwise."""
    reach = 0
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and stride <= reach:
            raise ValueError(
                f"out may overlap itself (strides {out.stride()}); pass a dense tensor"
            )
        reach += (size - 1) * stride
    target = _addresses(out)
    inputs = (*branches(operands, layout, dim), *operands[2:])
    for name, tensor in zip(Operands._fields, inputs, strict=True):
        if tensor is None:
            continue
        source = _addresses(tensor)
        same = source.__array_interface__ == target.__array_interface__ and name in ("gate", "up")
        if not same and np.shares_memory(source, target):
            raise ValueError(
                f"out partly overlaps {name}; pass gate or up itself, or separate memory"
            )


def _addresses(tensor: Tensor) -> np.ndarray:
    """An array on the tensor's addresses, never read, for NumPy's exact test of overlap."""
    tensor, size = tensor.squeeze(), tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))

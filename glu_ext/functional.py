"""`gated` and its shortcuts."""

import dataclasses
import functools
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from ._gate import native, reference_backend, torch_form
from ._gate.checks import check_out, check_overlap, checked_operands, is_read_only
from ._gate.compiled import best_gate, native_gate
from ._gate.dtensor import is_dtensor, on_shards
from ._gate.operands import Operands
from ._runtime import backend
from ._runtime.backend import is_usual_when_compiled
from ._runtime.checkpointing import as_in_first_pass
from ._runtime.extension import kernels
from ._runtime.operators import are_addressable, drop_none, needs_gradients
from ._runtime.torch_private import has_saved_tensors_hooks, is_plain_eager
from .gating import Gating, as_gating, encode, gelu_named


def gated(
    gate: Tensor,
    up: Tensor | None = None,
    *,
    gating: Gating | str = "silu",
    layout: str | None = None,
    dim: int = -1,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    beta: Tensor | float | None = None,
    row_scale: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """``activation(gate) * up`` in one pass over memory; `Gating` has the full formula.

    Args:
        gate: The branch that is activated, or both branches packed along ``dim``.
        up: The other branch. It broadcasts against ``gate``.
        gating: A `Gating`, or an activation's name.
        layout: For a packed tensor: ``"gate_first"``, ``"gate_last"`` or ``"interleaved"``.
        dim: The dimension of the channels.
        gate_bias: One value per channel, added to ``gate``.
        up_bias: One value per channel, added to ``up``.
        beta: Silu's β: a number, a scalar tensor or one value per channel.
        row_scale: One factor per row: the result's shape with 1 at ``dim``.
        out: Where to write the result, when no gradient is needed. It may be ``gate`` or ``up``.
    """
    # A small call is all overhead, so the kernels get the arguments unchecked. They decline
    # whatever is wrong or unusual, and only that takes the long way.
    if is_dynamo_compiling():
        # Likewise, each name that Dynamo reads on the way becomes a guard of every call.
        if (
            beta is None
            and out is None
            and is_usual_when_compiled(gate, up, gate_bias, up_bias, row_scale)
        ):
            return best_gate(
                gate, up, *encode(gating), layout, dim, gate_bias, up_bias, None, row_scale
            )
    elif backend.prefers_native and is_plain_eager():
        trains = is_grad_enabled() and kernels.any_requires_grad(
            gate, up, gate_bias, up_bias, beta, row_scale, out
        )
        if trains:  # saved-tensor hooks may be a checkpoint's, which has to note the route
            is_usual = out is None and not has_saved_tensors_hooks()
        else:
            is_usual = out is None or not is_read_only(out)
        if is_usual:
            result = kernels.gated(
                gate, up, gate_bias, up_bias, beta, row_scale, gating, layout, dim, out, False
            )
            if result is not None:
                if trains:
                    call = result, (gating, layout, dim)
                    if gate_bias is None and up_bias is None and beta is None and row_scale is None:
                        return native.attach_to_graph(call, gate, up)
                    return native.attach_to_graph(
                        call, gate, up, gate_bias, up_bias, beta, row_scale
                    )
                if out is not None:
                    increment_version(out)
                return result

    gating = as_gating(gating)
    if beta is not None and not isinstance(beta, Tensor):
        cached = type(beta) is float and not is_dynamo_compiling()
        gating = (_cached_with_beta if cached else _with_beta)(gating, beta)
        options: dict[str, Any] = {"gate_bias": gate_bias, "up_bias": up_bias, "out": out}
        return gated(
            gate, up, gating=gating, layout=layout, dim=dim, row_scale=row_scale, **options
        )
    operands = Operands(gate, up, gate_bias, up_bias, beta, row_scale)
    operands = checked_operands(operands, gating, layout, dim)
    if out is None:
        return _compute(operands, gating, layout, dim)
    return _compute_into(out, operands, gating, layout, dim)


def _with_beta(gating: Gating, beta: float) -> Gating:
    if gating.activation != "silu":
        raise ValueError(f"beta applies to silu only, not to {gating.activation}")
    return dataclasses.replace(gating, beta=beta)


_cached_with_beta = functools.lru_cache(_with_beta)


def _compute(operands: Operands, gating: Gating, layout: str | None, dim: int) -> Tensor:
    tensors = drop_none(operands)
    if any(is_dtensor(tensor) for tensor in tensors):
        return on_shards(lambda shards, d: _compute(shards, gating, None, d), operands, layout, dim)
    chosen, trains = backend.backend_for(tensors), needs_gradients(tensors)
    if trains:
        chosen = as_in_first_pass(gated, chosen, unfused="torch")
    if chosen == "torch":
        return torch_form.gated(operands, gating, layout, dim)
    if chosen == "reference":
        return reference_backend.gated(operands, gating, layout, dim)
    if not are_addressable(tensors):
        arguments = native.pack(operands, gating, layout, dim)
        if not is_dynamo_compiling():
            return native.forward_operator(*arguments)
        return (best_gate if backend.chosen is None else native_gate)(*arguments)
    result = native.run_forward(operands, gating, layout, dim)
    return native.attach_to_graph((result, (gating, layout, dim)), *operands) if trains else result


def _compute_into(
    out: Tensor, operands: Operands, gating: Gating, layout: str | None, dim: int
) -> Tensor:
    check_out(out, operands, layout, dim)
    tensors = drop_none([*operands, out])
    if are_addressable(tensors) and out.numel():
        check_overlap(out, operands, layout, dim)
        if backend.backend_for(tensors) == "native":
            increment_version(native.run_forward(operands, gating, layout, dim, out))
            return out
    return out.copy_(_compute(operands, gating, layout, dim))


def swiglu(gate: Tensor, up: Tensor | None = None, **options: Any) -> Tensor:
    """``silu(gate) * up``. The options are `gated`'s."""
    return gated(gate, up, gating="silu", **options)


def geglu(
    gate: Tensor, up: Tensor | None = None, *, approximate: str = "none", **options: Any
) -> Tensor:
    """``gelu(gate) * up``: exact, or by ``"tanh"`` or ``"sigmoid"``. The options are `gated`'s."""
    return gated(gate, up, gating=gelu_named(approximate), **options)


def reglu(gate: Tensor, up: Tensor | None = None, **options: Any) -> Tensor:
    """``relu(gate) * up``. The options are `gated`'s."""
    return gated(gate, up, gating="relu", **options)


def glu(gate: Tensor, up: Tensor | None = None, **options: Any) -> Tensor:
    """``sigmoid(gate) * up``. The options are `gated`'s."""
    return gated(gate, up, gating="sigmoid", **options)


def bilinear(gate: Tensor, up: Tensor | None = None, **options: Any) -> Tensor:
    """``gate * up``. The options are `gated`'s."""
    return gated(gate, up, gating="identity", **options)


def silu_and_mul(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Silu of the first half of the last dimension, times the second half."""
    return gated(x, gating="silu", layout="gate_first", out=out)


def gelu_and_mul(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Exact GELU of the first half of the last dimension, times the second half."""
    return gated(x, gating="gelu", layout="gate_first", out=out)


def gelu_tanh_and_mul(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Tanh GELU of the first half of the last dimension, times the second half."""
    return gated(x, gating="gelu_tanh", layout="gate_first", out=out)

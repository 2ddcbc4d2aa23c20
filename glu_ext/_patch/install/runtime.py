"""What a patched method calls. All of this runs on every call, so it is kept short."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn

from ..._gate.dtensor import is_dtensor
from ..._mlp.linear import linear
from ..._runtime import backend
from ..._runtime.autocast import autocast_dtype
from ..._runtime.checkpointing import as_in_first_pass
from ..._runtime.checks import DTYPES
from ..._runtime.extension import has_kernels, kernels
from ..._runtime.interception import has_foreign_mode
from ..._runtime.torch_private import OPERATOR_TYPES, is_plain_eager, needs_standard_operators
from ...functional import gated
from ...gating import Gating
from ...nn import _watch
from ...nn._projections import fused_mlp, plain_weights
from ..analysis.guards import is_idle, is_stock_operation
from ..analysis.regions import Branch
from .privacy import can_count_holders, is_private, is_stock_projection


@dataclass(frozen=True)
class Mode:
    recompute: bool = False
    only_watch: bool = False  # show the gate's tensors to a monitor, and fuse nothing
    is_linear: bool = False  # the module is an `nn.Linear`, to be run by `linear`
    skipped: tuple[str, ...] = ()  # the names within the module of those that are to be called

    def stored(self) -> tuple[Any, ...]:
        """What a pickle holds after ``recompute``, which for most modules is nothing."""
        return (self.is_linear, self.skipped) if self.is_linear or self.skipped else ()

    @classmethod
    def restored(
        cls, recompute: bool, is_linear: bool = False, skipped: tuple[str, ...] = ()
    ) -> Mode:
        return cls(recompute, is_linear=is_linear, skipped=skipped)

    def skips_any(self, module: nn.Module, parts: Iterable[Any]) -> bool:
        named = module.named_modules(remove_duplicate=False) if self.skipped else ()
        skipped = {id(part) for name, part in named if name in self.skipped}
        return not skipped.isdisjoint(map(id, parts))


def linear_forward(self: nn.Linear, input: Tensor) -> Tensor:
    """`nn.Linear.forward`, on our kernels."""
    return linear(input, self.weight, self.bias)


def _is_intercepted() -> bool:
    """Whether something is to see, or may change, the operators that the author wrote."""
    return not is_plain_eager() and (needs_standard_operators() or has_foreign_mode())


def _is_ordinary(x: Any) -> bool:
    """Another subclass might give the author's operators a meaning of its own."""
    return (
        (type(x) in OPERATOR_TYPES or (isinstance(x, Tensor) and is_dtensor(x)))
        and x.dtype in DTYPES
        and x.layout is torch.strided
        and not x.is_nested
        and x.ndim > 0
    )


def _gains(x: Tensor) -> bool:
    """Without kernels, the author's formula is quicker than ours. A chosen back end is obeyed."""
    return (x.is_cpu and kernels is not None) or has_kernels(x.device) or backend.chosen is not None


def can_fuse_mlp(x: Any, recompute: bool) -> bool:
    """Whether a whole MLP may be fused on this input, as far as the input and PyTorch go."""
    return _is_ordinary(x) and (recompute or _gains(x)) and not _is_intercepted()


def are_fusable(projections: Iterable[Any]) -> bool:
    """Whether an MLP's projections are plain and of one dtype. A packed one's up is None."""
    found = [plain_weights(part) for part in projections if part is not None]
    return all(found) and len({weights[0].dtype for weights in found if weights}) == 1


def _casts_only_round(x: Tensor, down: Any) -> bool:
    """Whether the dtypes of ``x`` and of the down projection hold all that the products give."""
    weights, cast_to = plain_weights(down), autocast_dtype(x)
    harmless = (x.dtype,) if cast_to is None else (cast_to, torch.float32)
    return (
        weights is not None
        and x.dtype in harmless
        and weights[0].dtype in harmless
        and is_stock_operation("_to_copy", "to", "float")
    )


def _is_left_alone(module: nn.Module, branch: Branch) -> bool:
    calls = branch.calls_meanwhile
    return all(name and is_stock_projection(getattr(module, name)) for name in calls)


def _are_alike(gate: Tensor, up: Tensor) -> bool:
    """With unlike strides, eager's result is laid out as its first factor happens to be."""
    if gate.dtype != up.dtype:
        return False
    if gate.stride() == up.stride():
        return True
    steps = [*pairwise(gate.stride()), *pairwise(up.stride())]
    return gate.shape == up.shape and all(outer >= inner > 0 for outer, inner in steps)


@dataclass(frozen=True)
class FusedGate:
    """Stands for a gate's statements; ``written`` runs them as the model's author wrote them."""

    gating: Gating
    layout: str | None
    dim: int
    channel_dim: int | None
    branches: tuple[Branch, ...]
    written: Callable[..., Tensor]
    only_watch: bool

    def goes_on(self, module: nn.Module, guards_hold: bool) -> bool:
        """Whether to take, or stay on, the fused route."""
        return as_in_first_pass(module, guards_hold and not _is_intercepted(), unfused=False)

    def can_put_off(self, module: nn.Module, index: int, box: list[Any]) -> bool:
        """Whether the steps on an input can wait for the product, and leave the input as it is."""
        branch = self.branches[index]
        if can_count_holders(box[0]):
            if is_private(box):
                return True
            return not branch.is_overwritten and _is_left_alone(module, branch)
        if not _is_ordinary(box[0]):
            return False
        producer = branch.producer and getattr(module, branch.producer)
        return not branch.is_overwritten or is_stock_projection(producer)  # `hold` copies it

    def hold(self, module: nn.Module, index: int, box: list[Any]) -> Any:
        """An input, or a copy if it may change while we need it and the author's code would not."""
        branch, counts = self.branches[index], can_count_holders(box[0])
        if not counts and not _is_ordinary(box[0]):
            return box[0]
        needs_copy = not counts and not _is_left_alone(module, branch)
        if is_grad_enabled() and not (branch.is_saved and box[0].requires_grad):
            is_shared = branch.is_read_again or (counts and not is_private(box))
            needs_copy = needs_copy or (is_shared and not self.only_watch)
        return box[0].clone() if needs_copy else box[0]

    def run(self, module: nn.Module, gate: Any, up: Any = None) -> Tensor:
        if self.layout is None:
            fits = _is_ordinary(gate) and _is_ordinary(up) and _are_alike(gate, up)
        else:
            fits = _is_ordinary(gate) and gate.shape[self.dim] % 2 == 0
        if fits and _watch.watchers:
            dim = self.channel_dim
            if dim is None:
                dim = min(range(gate.ndim), key=lambda d: (gate.shape[d] == 1, gate.stride(d)))
            _watch.see_gate(module, gate, up, gating=self.gating, layout=self.layout, dim=dim)
        if fits and not self.only_watch and _gains(gate):
            return self.fuse(module, gate, up)
        return self.written(module, gate, up)

    def fuse(self, module: nn.Module, gate: Tensor, up: Tensor | None) -> Tensor:
        if self.layout in ("gate_first", "gate_last") and gate.requires_grad:
            # Tools that read the graph, such as Torch-Pruning, learn of the halves from this node.
            first, last = gate.chunk(2, self.dim)
            gate, up = (first, last) if self.layout == "gate_first" else (last, first)
            return gated(gate, up, gating=self.gating)
        return gated(gate, up, gating=self.gating, layout=self.layout, dim=self.dim)


@dataclass(frozen=True)
class FusedMLP:
    """Stands for a whole MLP. Its parts are children, by name; a packed ``gate`` has no ``up``."""

    gating: Gating
    layout: str | None
    gate: str
    up: str | None
    between: tuple[str, ...]
    down: str
    recompute: bool
    has_casts: bool

    def projections(self, module: Any) -> tuple[Any, Any, Any]:
        up = None if self.up is None else getattr(module, self.up)
        return getattr(module, self.gate), up, getattr(module, self.down)

    def has_idle_middle(self, module: Any) -> bool:
        return all(is_idle(getattr(module, name)) for name in self.between)

    def is_whole(self, module: nn.Module) -> bool:
        """Whether, as the module stands, none of its parts has to be called."""
        return self.has_idle_middle(module) and are_fusable(self.projections(module))

    def run(self, module: nn.Module, guards_hold: bool, x: Any) -> Tensor | None:
        """The MLP's output, or None, with nothing done, if it can't be fused just now."""
        allowed = (
            guards_hold
            and can_fuse_mlp(x, self.recompute)
            and (not self.between or self.has_idle_middle(module))
            and (not self.has_casts or _casts_only_round(x, getattr(module, self.down)))
        )
        return self.fuse(module, x, allowed)

    def fuse(self, module: Any, x: Tensor, allowed: bool = True) -> Tensor | None:
        projections = self.projections(module)
        return fused_mlp(module, x, projections, self.layout, self.gating, self.recompute, allowed)

"""`patch` and `unpatch`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from torch import fx, nn

from ..nn import Gate, GatedMLP
from .install.joined import splits_of
from .install.modules import (
    describe,
    find,
    has_fused_gate,
    joined_child,
    patch_one,
    plan_of,
    unpatch_one,
)
from .install.runtime import Mode
from .report import PatchReport
from .skipping import Skipped, as_patterns


def patch(
    model: nn.Module,
    recompute: bool = False,
    *,
    linears: bool = False,
    skip: str | Iterable[str] = (),
) -> PatchReport:
    """Fuse every gated MLP in ``model`` that can be proved to compute the same, in place.

    Args:
        model: Any module. Its parameters, their names and its submodules stay as they are.
        recompute: Where a whole MLP is fused, keep only its input for backward.
        linears: Also run every plain `nn.Linear` on `glu_ext.linear`.
        skip: A glob over the names of ``model.named_modules()``, or several. A module that matches,
            and all within it, runs its own code, even if it was patched before.
    """
    _check_model(model)
    for name, flag in (("recompute", recompute), ("linears", linears)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, got {flag!r}")
    skipped = Skipped(model, as_patterns(skip))
    classes = [type(module) for module in model.modules()]  # alive, for a second patch to find
    unpatch(model)
    report = _patch_all(model, Mode(recompute), skipped)
    if linears:
        _patch_linears(model, skipped, report)
    del classes
    return report


def unpatch(model: nn.Module) -> None:
    """Undo `patch`. Modules that are not patched are left as they are."""
    _check_model(model)
    for module in model.modules():
        unpatch_one(module)


@contextmanager
def watched(model: nn.Module) -> Iterator[list[str]]:
    """Within the block, the layers that `patch` would take show their gates to monitors.

    They still do their own arithmetic. Gives their names; layers already patched are left out.
    """
    names = _patch_all(model, Mode(only_watch=True), Skipped(model)).patched
    modules = [model.get_submodule(name) for name in names]
    try:
        yield names
    finally:
        for module in modules:
            plan = plan_of(module)
            if plan and plan.mode.only_watch:
                unpatch_one(module)


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, got {type(model).__name__}; "
            "for a pipeline, pass its model, unet or transformer"
        )


def _patch_all(model: nn.Module, mode: Mode, skipped: Skipped) -> PatchReport:
    report = PatchReport()
    absorbed: set[int] = set()
    patched: dict[str, nn.Module] = {}
    # The parent of a split MLP builds on its child's patch, so it comes last.
    for name, module in sorted(model.named_modules(), key=lambda item: bool(splits_of(item[1]))):
        if (pattern := skipped.pattern_of(module)) is not None:
            report.skipped[name] = f"{type(module).__name__}: it matches skip={pattern!r}"
        if module in skipped or id(module) in absorbed:
            continue
        # Ours are fused already, and a GraphModule writes its own forward again at any time.
        if isinstance(module, (Gate, GatedMLP, fx.GraphModule)):
            continue
        own_mode = replace(mode, skipped=skipped.names_within(module))
        if plan_of(module):
            absorbed.update(map(id, find(module).absorbed))
        elif reason := patch_one(module, own_mode, absorbed):
            report.skipped[name] = f"{type(module).__name__}: {reason}"
        elif has_fused_gate(module):
            patched[name] = module
    parents = {id(joined_child(module)): module for module in model.modules()}
    for name, module in patched.items():
        extent = describe(module, parents.get(id(module)))
        report.patched.append(name)
        report.details[name] = f"{type(module).__name__}: {extent}"
    return report


def _patch_linears(model: nn.Module, skipped: Skipped, report: PatchReport) -> None:
    for name, module in model.named_modules():
        if not isinstance(module, nn.Linear) or module in skipped or plan_of(module):
            continue
        if type(module) is not nn.Linear:
            report.skipped.setdefault(name, f"{type(module).__name__}: it is no plain nn.Linear")
        elif reason := patch_one(module, Mode(is_linear=True), set()):
            report.skipped[name] = f"Linear: {reason}"
        else:
            report.linears.append(name)

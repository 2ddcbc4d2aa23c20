"""`patch` and `unpatch`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch import fx, nn

from ..nn import Gate, GatedMLP
from .install.modules import describe, find, patch_one, plan_of, unpatch_one
from .install.runtime import Mode
from .report import PatchReport


def patch(model: nn.Module, recompute: bool = False) -> PatchReport:
    """Fuse every gated MLP in ``model`` that can be proved to compute the same, in place.

    Args:
        model: Any module. Its parameters, their names and its submodules stay as they are.
        recompute: Where a whole MLP is fused, keep only its input for backward.
    """
    _check_model(model)
    if not isinstance(recompute, bool):
        raise TypeError(f"recompute must be True or False, got {recompute!r}")
    classes = [type(module) for module in model.modules()]  # alive, for a second patch to find
    unpatch(model)
    report = _patch_all(model, Mode(recompute))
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
    names = _patch_all(model, Mode(only_watch=True)).patched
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


def _patch_all(model: nn.Module, mode: Mode) -> PatchReport:
    report = PatchReport()
    absorbed: set[int] = set()
    for name, module in model.named_modules():
        # Ours are fused already, and a GraphModule writes its own forward again at any time.
        if isinstance(module, (Gate, GatedMLP, fx.GraphModule)) or id(module) in absorbed:
            continue
        if plan_of(module):
            absorbed.update(map(id, find(module).absorbed))
        elif reason := patch_one(module, mode, absorbed):
            report.skipped[name] = f"{type(module).__name__}: {reason}"
        elif plan_of(module):
            report.patched.append(name)
            report.details[name] = f"{type(module).__name__}: {describe(module)}"
    return report

"""Every private PyTorch name that the package uses."""

from __future__ import annotations

import torch


def parameters_if_unhooked(module: torch.nn.Module) -> dict[str, torch.nn.Parameter | None] | None:
    """The module's own parameters, or None if calling it would run a hook of any kind."""
    hooks = torch.nn.modules.module
    if (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
    ):
        return None
    return module._parameters


def children(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """The live table of submodules; reading one as an attribute takes ten times as long."""
    return module._modules  # type: ignore[return-value]


def in_backward() -> bool:
    """Whether the autograd engine is running, as it is when a checkpoint repeats a forward."""
    return torch._C._current_graph_task_id() != -1

"""Other libraries' gates and MLPs. Each raises if its library is missing or broken."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from glu_ext._measure.baseline import Function, eager_mlp
from glu_ext._measure.timing import Call

from .tools import compiled


@cache
def _try_import(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except Exception as error:
        return str(error)


def require(name: str) -> Any:
    """Import a module; a broken one is tried only once, since that can be slow."""
    module = _try_import(name)
    if isinstance(module, str):
        raise ImportError(module)
    return module


def liger_gate(activation: str) -> Function:
    require("torch.distributed.tensor")  # which Liger uses without importing it
    if activation == "silu":
        return require("liger_kernel.ops.swiglu").LigerSiLUMulFunction.apply
    return require("liger_kernel.ops.geglu").LigerGELUMulFunction.apply


def flashinfer_gate(activation: str) -> Function:
    """Takes one packed tensor, gate first, and has no backward."""
    return getattr(require("flashinfer.activation"), f"{activation}_and_mul")


def liger_mlp() -> Function:
    gate = liger_gate("silu")
    return lambda x, w_gate, w_up, w_down: F.linear(
        gate(F.linear(x, w_gate), F.linear(x, w_up)), w_down
    )


def quack_mlp() -> Function:
    """Takes ``x`` and what `quack_weights` returns."""
    mlp_func = require("quack.mlp").mlp_func
    return lambda x, w_in, w_down: mlp_func(x, w_in, w_down, "swiglu")


def quack_weights(w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> list[Tensor]:
    """quack stores the rows of gate and up interleaved."""
    return [torch.stack([w_gate, w_up], 1).flatten(0, 1), w_down]


class _Stack(torch.nn.Module):
    """Layers side by side. Freezing works on a module's parameters only."""

    def __init__(self, layers: Sequence[Sequence[Tensor]]) -> None:
        super().__init__()
        self.layers: Any = torch.nn.ModuleList(map(torch.nn.ParameterList, layers))
        self.mlp = eager_mlp("silu")

    def forward(self, x: Tensor) -> list[Tensor]:
        return [self.mlp(x, *weights) for weights in self.layers]


def frozen_stack(peer: str, x: Tensor, layers: Sequence[Sequence[Tensor]]) -> Call:
    """One compiled call through all ``layers``, with weights frozen and repacked at will."""
    settings: dict[str, Any] = {"freezing": True, "max_autotune": peer == "compile"}
    if peer == "zentorch":
        require("zentorch")
        settings["joint_custom_post_pass"] = None  # it sets this for good; the patch undoes that
    backend = "inductor" if peer == "compile" else peer
    call = partial(compiled(_Stack(layers).eval(), backend=backend), x)
    with require("torch._inductor.config").patch(settings):
        call()
    return call

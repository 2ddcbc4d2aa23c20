"""Finds, proves and installs the fusions of one module."""

from __future__ import annotations

import inspect
import sys
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any
from weakref import WeakValueDictionary

from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from ..analysis.meaning import Reader
from ..analysis.sites import Site, find_sites
from ..analysis.steps import Method
from ..source.flatten import flat_body
from ..source.functions import redecorated, undecorated
from . import classes as _classes
from .probe import gate_agrees, mlp_agrees, probing
from .rewrite import Fusion, Mode, rewrite, signature_of

# A model's layers share a subclass wherever their code and constants are the same.
SUBCLASSES: WeakValueDictionary[Any, type] = WeakValueDictionary()
_UNREADABLE = (
    "its forward can't be read: the source is missing, was edited after it was imported, "
    "or uses locals() or __private names"
)


@dataclass
class _Plan:
    mode: Mode
    fusions: dict[str, list[Fusion]]  # by method


@dataclass
class _Findings:
    sites: dict[str, tuple[Method, list[Site]]] = field(default_factory=dict)  # by method
    reasons: list[str] = field(default_factory=list)
    absorbed: list[Any] = field(default_factory=list)  # modules and functions within the sites


def plan_of(module: nn.Module) -> _Plan | None:
    """How ``module`` is patched, if it is."""
    return getattr(type(module), _classes.MARK, None)


def unpatch_one(module: nn.Module) -> None:
    if plan := plan_of(module):
        _classes.set_class(module, _classes.without_patch(type(module)), plan.fusions)


def patch_one(module: nn.Module, mode: Mode, absorbed: set[int]) -> str | None:
    """Patch ``module`` if it is gated. Returns a reason if it seems to be, but stays as it is."""
    try:
        found = find(module)
        if not found.sites:
            return _why_not(module, found)
        if not _install(module, found, mode):
            return "the fused form disagreed with it in a numerical probe"
    except Exception as error:  # probing and subclassing run other people's code
        return f"it could not be proved: {type(error).__name__}: {error}"
    absorbed.update(map(id, found.absorbed))
    return None


def find(module: nn.Module) -> _Findings:
    """Look at ``forward``, and at the methods that it names."""
    found = _Findings()
    # The experts of transformers get their gate called from outside, if they have one.
    names = ["_apply_gate", "forward"] if vars(module).get("has_gate") is True else ["forward"]
    kind = _classes.without_patch(type(module))
    rewritten: list[FunctionType] = []
    for name in names:
        function = inspect.getattr_static(kind, name, None)
        if not isinstance(function, FunctionType) or function in found.absorbed:
            continue
        core = undecorated(function)
        code = core.__code__
        names += [n for n in code.co_names if n not in names and n not in vars(nn.Module)]
        body = flat_body(code) if code.co_argcount else None
        if body is None:
            if name == "forward" and _has_gated_shapes(module):
                found.reasons.append(_UNREADABLE)
            continue
        method = Method(module, core, body, Reader(rewritten))
        sites, reasons = find_sites(method)
        found.reasons += reasons
        if sites and _classes.is_bypassed(module, name):
            found.reasons.insert(0, f"its {name} has been replaced on the instance")
        elif sites and method.uses_own_class():
            found.reasons.insert(0, f"its {name} depends on the module's exact class")
        elif sites:
            found.sites[name] = (method, sites)
            found.absorbed += [x for site in sites for s in site.gate.members for x in s.followed]
            rewritten.append(function)
    return found


def _has_gated_shapes(module: nn.Module) -> bool:
    """Whether the module's linear layers are sized as a gated MLP's are."""
    sizes = [(m.in_features, m.out_features) for m in module.children() if isinstance(m, nn.Linear)]
    return any(
        sorted(sizes) in (sorted([(d, h), (d, h), (h, d)]), sorted([(d, 2 * h), (h, d)]))
        for h, d in sizes
        if h > d
    )


def _why_not(module: nn.Module, found: _Findings) -> str | None:
    if found.reasons:
        return found.reasons[0]
    linear = all(
        type(child) is nn.Linear or not list(child.parameters()) for child in module.children()
    )
    if linear and _has_gated_shapes(module) and not any(find(m).sites for m in module.children()):
        return "it has a gated MLP's shapes, but no gate was recognised in its code"
    return None


def _install(module: nn.Module, found: _Findings, mode: Mode) -> bool:
    base = type_before_parametrizations(module)
    signatures = [
        (name, getattr(base, name), *map(signature_of, sites))
        for name, (_, sites) in found.sites.items()
    ]
    key = (base, mode, *signatures)
    kind = SUBCLASSES.get(key) or SUBCLASSES.setdefault(key, _subclass(base, found, mode))
    plan = getattr(kind, _classes.MARK)
    with probing():
        if not all(_is_proved(module, f) for group in plan.fusions.values() for f in group):
            return False
    if base is not type(module):  # parametrizations expect their class to be the outermost
        kind = _classes.rebased(type(module), kind)
    _classes.set_class(module, kind, plan.fusions)
    return True


def _is_proved(module: nn.Module, fusion: Fusion) -> bool:
    if not (fusion.guards_hold(module) and gate_agrees(module, fusion.gate, fusion.marks)):
        return False
    return not (fusion.mlp and fusion.written_mlp) or mlp_agrees(
        module, fusion.mlp, fusion.written_mlp
    )


def _subclass(base: type, found: _Findings, mode: Mode) -> type:
    plan = _Plan(mode, {})
    members: dict[str, Any] = {_classes.MARK: plan}
    for name, (method, sites) in found.sites.items():
        core, plan.fusions[name] = rewrite(method, sites, mode)
        members[name] = _classes.overriding(base, name, redecorated(getattr(base, name), core))

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        """A copy or a pickle holds no generated code: the new module is patched afresh."""
        state = base.__reduce_ex__(self, protocol)[2:]  # type: ignore[call-arg, arg-type]
        recompute = None if mode.only_watch else mode.recompute
        return (_blank, (_classes.without_patch(type(self)), recompute), *state)

    return _classes.subclass(base, {**members, "__reduce_ex__": reduce})


def _blank(base: Any, recompute: bool | None) -> nn.Module:
    """An empty module that patches itself once it has its state. Pickles name this function."""
    if recompute is None:
        return object.__new__(base)

    def set_state(self: nn.Module, state: Any) -> None:
        _classes.set_class(self, base, {})
        self.__setstate__(state)
        patch_one(self, Mode(recompute), set())

    return object.__new__(_classes.subclass(base, {"__setstate__": set_state}))


def describe(module: nn.Module) -> str:
    texts = []
    for fusions in getattr(module, _classes.MARK).fusions.values():
        for fusion in fusions:
            with probing():
                extent = "whole MLP" if fusion.mlp and fusion.mlp.weights(module) else "gate only"
            layout = f", {fusion.gate.layout}" if fusion.gate.layout else ""
            texts.append(f"{extent}, {fusion.gate.gating}{layout}")
    return "; ".join(dict.fromkeys(texts))


sys.modules["glu_ext.patch"] = sys.modules["glu_ext.patch._install"] = sys.modules[__name__]
_blank.__module__ = "glu_ext.patch._install"

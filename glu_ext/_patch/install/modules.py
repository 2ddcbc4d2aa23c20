"""Finds, proves and installs the fusions of one module."""

from __future__ import annotations

import copyreg
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any
from weakref import WeakValueDictionary

from torch import nn

from ...nn._projections import PATCHED_LINEAR, has_linear_forward
from ..analysis.grid import probing
from ..analysis.guards import Held
from ..analysis.meaning import Reader
from ..analysis.sites import Site, find_sites
from ..analysis.steps import Method
from ..source.decorators import layers_of, redecorated, would_notice_a_copy
from ..source.flatten import flat_body
from . import classes
from .exact_type import method_that_needs_exact_type
from .joined import JoinedMLP, is_written_as, splits_of
from .probe import gate_agrees, mlp_agrees
from .rewrite import Fusion, rewrite, signature_of
from .runtime import Mode, linear_forward

# The module in which pickles look for what restores them: see `copies`.
PICKLED_AS = "glu_ext.patch._install"
_UNREADABLE = (
    "its forward can't be read: the source is missing, was edited after it was imported, "
    "or uses locals() or __private names"
)


@dataclass(eq=False)
class _Plan:
    mode: Mode
    # By the method's name.
    fusions: dict[str, list[Fusion]] = field(default_factory=dict)
    originals: dict[str, FunctionType] = field(default_factory=dict)
    replacements: dict[str, Callable[..., Any]] = field(default_factory=dict)


# A model's layers share a plan and an overlay wherever their code and constants are the same.
_PLANS: WeakValueDictionary[Any, _Plan] = WeakValueDictionary()
_OVERLAYS: WeakValueDictionary[Any, type] = WeakValueDictionary()


@dataclass
class _Findings:
    sites: dict[str, tuple[Method, list[Site]]] = field(default_factory=dict)  # by method
    reasons: list[str] = field(default_factory=list)
    absorbed: list[Any] = field(default_factory=list)  # modules and functions within the sites


def plan_of(module: nn.Module) -> _Plan | None:
    """How ``module`` is patched, if it is."""
    return getattr(type(module), classes.PLAN, None)


def has_fused_gate(module: nn.Module) -> bool:
    """Whether ``module`` is patched, and has a gate of its own."""
    plan = plan_of(module)
    return plan is not None and bool(plan.fusions)


def unpatch_one(module: nn.Module) -> None:
    if plan := plan_of(module):
        classes.set_class(module, classes.without_patch(type(module)), plan.originals)


def patch_one(module: nn.Module, mode: Mode, absorbed: set[int]) -> str | None:
    """Patch ``module`` if it is gated. Returns a reason if it seems to be, but stays as it is."""
    try:
        if mode.is_linear:
            return _patch_linear(module, mode)
        if splits_of(module) and not mode.only_watch:
            _join(module, mode)
            return None
        found = find(module)
        if not found.sites:
            return _why_not(module, found)
        if mode.skips_any(module, found.absorbed):
            return "its activation is to be skipped"
        if not _install(module, found, mode):
            return "the fused form disagreed with it in a numerical probe"
    except Exception as error:  # probing and subclassing run other people's code
        return f"it could not be proved: {type(error).__name__}: {error}"
    absorbed.update(map(id, found.absorbed))
    return None


def _patch_linear(module: nn.Module, mode: Mode) -> str | None:
    if not has_linear_forward(type(module)):
        return "the forward of nn.Linear has been replaced"
    if classes.is_bypassed(module, "forward"):
        return "its forward has been replaced on the instance"
    _replace_forward(module, mode, linear_forward, key=())
    return None


def _join(parent: nn.Module, mode: Mode) -> None:
    """If ``parent`` has the down projection of a child that is patched, fuse the two."""
    base = type(parent)
    if classes.is_bypassed(parent, "forward") or method_that_needs_exact_type(base, "forward"):
        return
    for split in splits_of(parent):
        parts = split.parts(parent)
        if parts is None or not (plan := plan_of(parts[0])) or list(plan.fusions) != ["forward"]:
            continue
        child, original, fusion = parts[0], plan.originals["forward"], plan.fusions["forward"][0]
        if (
            is_written_as(original, split.child)
            and tuple(branch.producer for branch in fusion.gate.branches) == split.projections
            and not mode.skips_any(parent, [*child.modules(), *parts[1:3]])
        ):
            of_child = type(child), child.__class__, original.__code__, fusion
            joined = JoinedMLP(split, base.forward, *of_child, mode.recompute)
            _replace_forward(parent, mode, joined, key=(Held(type(child)),))
            return


def _replace_forward(module: nn.Module, mode: Mode, forward: Any, key: tuple[Any, ...]) -> None:
    """``key`` tells ``forward`` from others that stand for the same original."""
    base: Any = type(module)
    plan = _Plan(mode, originals={"forward": base.forward}, replacements={"forward": forward})
    plan = _PLANS.setdefault((mode, *_identity_of(base.forward), *key), plan)
    classes.set_class(module, _overlay(base, plan), plan.originals)


def find(module: nn.Module) -> _Findings:
    """Look at ``forward``, and at the methods that it names."""
    found = _Findings()
    # The experts of transformers get their gate called from outside, if they have one.
    names = ["_apply_gate", "forward"] if vars(module).get("has_gate") is True else ["forward"]
    kind = classes.without_patch(type(module))
    rewritten: list[FunctionType] = []
    for name in names:
        function = inspect.getattr_static(kind, name, None)
        if not isinstance(function, FunctionType) or function in found.absorbed:
            continue
        *wrappers, core = layers_of(function)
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
        if sites and classes.is_bypassed(module, name):
            found.reasons.insert(0, f"its {name} has been replaced on the instance")
        elif sites and (culprit := method_that_needs_exact_type(kind, name)):
            found.reasons.insert(0, f"its {culprit} depends on the module's exact class")
        elif sites and any(map(would_notice_a_copy, wrappers)):
            found.reasons.insert(0, f"a decorator of its {name} may depend on the exact function")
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
    base = type(module)
    signatures = [
        (name, *_identity_of(getattr(base, name)), *map(signature_of, sites))
        for name, (_, sites) in found.sites.items()
    ]
    key = (mode, *signatures)
    plan = _PLANS.get(key) or _PLANS.setdefault(key, _plan(base, found, mode))
    with probing():
        if not all(_is_proved(module, f) for group in plan.fusions.values() for f in group):
            return False
    classes.set_class(module, _overlay(base, plan), plan.originals)
    return True


def _identity_of(method: FunctionType) -> list[Held]:
    """The parts of a method that can be changed in place."""
    parts = ((f, f.__code__, f.__defaults__, f.__kwdefaults__) for f in layers_of(method))
    return [Held(part) for group in parts for part in group]


def _is_proved(module: nn.Module, fusion: Fusion) -> bool:
    if not (fusion.guards_hold(module) and gate_agrees(module, fusion.gate, fusion.marks)):
        return False
    return not (fusion.mlp and fusion.written_mlp) or mlp_agrees(
        module, fusion.mlp, fusion.written_mlp
    )


def _plan(base: type, found: _Findings, mode: Mode) -> _Plan:
    plan = _Plan(mode)
    for name, (method, sites) in found.sites.items():
        core, plan.fusions[name] = rewrite(method, sites, mode)
        plan.originals[name] = getattr(base, name)
        plan.replacements[name] = redecorated(plan.originals[name], core)
    return plan


def _overlay(base: Any, plan: _Plan) -> type:
    if kind := _OVERLAYS.get((base, plan)):
        return kind
    members: dict[str, Any] = {
        name: classes.overriding(base, name, f) for name, f in plan.replacements.items()
    }
    members[classes.PLAN] = plan
    members["__reduce_ex__"] = lambda module, protocol: _reduce(module, base, plan.mode, protocol)
    for name in ("__copy__", "__deepcopy__"):
        if hasattr(base, name):
            members[name] = _patching_its_result(base, name, plan)
    kind = _OVERLAYS[base, plan] = classes.overlay(base, members, on_new_class=_change_class)
    if base is nn.Linear:
        type.__setattr__(kind, PATCHED_LINEAR, kind)
    return kind


def _change_class(module: nn.Module, kind: type) -> None:
    """FSDP and parametrizations give a module a subclass of theirs. The patch stays on top."""
    plan = plan_of(module)
    assert plan is not None
    has_originals = all(getattr(kind, name, None) is f for name, f in plan.originals.items())
    classes.set_class(module, _overlay(kind, plan) if has_originals else kind, plan.originals)


def _patching_its_result(base: Any, name: str, plan: _Plan) -> Any:
    def duplicate(module: nn.Module, *memo: Any) -> Any:
        result = getattr(base, name)(module, *memo)
        if type(result) is base and not plan.mode.only_watch:
            patch_one(result, plan.mode, set())
        return result

    return duplicate


def _reduce(module: nn.Module, base: Any, mode: Mode, protocol: int) -> Any:
    """What the base would give, on the stock class, with a step that patches the new module."""
    reduced = base.__reduce_ex__(module, protocol)
    if isinstance(reduced, str):
        return reduced
    build, arguments, *rest = reduced
    stock = classes.without_patch(type(module))
    build, *arguments = (stock if part is type(module) else part for part in (build, *arguments))
    if mode.only_watch:
        return (build, tuple(arguments), *rest)
    restorers, has_state = sys.modules[PICKLED_AS], bool(rest) and rest[0] is not None
    if build is copyreg.__newobj__ and arguments == [stock] and has_state:  # type: ignore[attr-defined]
        return (restorers._blank, (stock, mode.recompute, *mode.stored()), *rest)
    given = build, tuple(arguments), mode.recompute, has_state, *mode.stored()
    return (restorers._built, given, *rest)


def joined_child(parent: nn.Module) -> nn.Module | None:
    """The child that is now fused into a whole MLP by ``parent``, if there is one."""
    plan = plan_of(parent)
    forward = plan.replacements.get("forward") if plan else None
    return forward.child_of(parent) if isinstance(forward, JoinedMLP) else None


def describe(module: nn.Module, parent: nn.Module | None = None) -> str:
    """``parent`` is the module that makes a whole MLP of it, if any does."""
    texts = []
    for fusions in getattr(module, classes.PLAN).fusions.values():
        for fusion in fusions:
            extent = "whole MLP" if fusion.mlp and fusion.mlp.is_whole(module) else "gate only"
            if parent is not None:
                extent = f"whole MLP with its {type(parent).__name__}"
            layout = f", {fusion.gate.layout}" if fusion.gate.layout else ""
            texts.append(f"{extent}, {fusion.gate.gating}{layout}")
    return "; ".join(dict.fromkeys(texts))

"""Every private PyTorch name that the package uses. tests/test_torch_private.py checks each.

A release may drop any of them. Its stand-in then gives the answer that is always safe, which turns
some fast path off, and a warning at import names it.
"""

import contextlib
import inspect
import pkgutil
import sys
import warnings
from collections.abc import Callable, Set
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.jit import is_tracing
from torch.overrides import has_torch_function_unary

_F = TypeVar("_F", bound=Callable[..., Any])

used: list[str] = []
missing: list[str] = []


def _find(name: str, stand_in: Any = None) -> Any:
    """The object called ``module:attribute``."""
    used.append(name)
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        missing.append(name)
        return stand_in


def _yes(*_: Any) -> bool:
    return True


def constant_when_compiled(function: _F) -> _F:
    """``torch.compiler.assume_constant_result``, without the second it takes to import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# What watches or transforms operators. Without one of these names, a transform is taken to be at
# work at all times, and everything runs in PyTorch's own operators.

_in_functorch = _find("torch._C:_are_functorch_transforms_active")
_find("torch.autograd.forward_ad:_current_level")
_count_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack", _yes)
_dispatch_modes = _find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack", list)
_function_modes = _find("torch.overrides:_get_current_function_mode_stack", list)
_top_saved_tensors_hooks = _find(
    "torch._C._autograd:_top_saved_tensors_default_hooks", lambda _: None
)
_python_kernels: Set[str] = _find("torch.library:_impls", frozenset())
below_autograd = _find("torch._C:_AutoDispatchBelowAutograd", torch.inference_mode)
IS_STATE_KNOWN = not missing
if not IS_STATE_KNOWN:
    _in_functorch = _yes

with torch.device("cpu"):
    _DEFAULT_DEVICE_MODE = next(map(type, reversed(_function_modes())), None)
without_dispatch_modes = _find(
    "torch.utils._python_dispatch:_disable_current_modes", contextlib.nullcontext
)
PLAIN_TYPES = (Tensor, nn.Parameter)
# The types that can be given to a custom operator: other subclasses would not know it.
OPERATOR_TYPES = (
    *PLAIN_TYPES,
    _find("torch._subclasses.fake_tensor:FakeTensor", Tensor),
    _find("torch._subclasses.functional_tensor:FunctionalTensor", Tensor),
)


def is_plain_eager() -> bool:
    """Whether nothing watches or transforms operators, so that a kernel can be called directly."""
    return not (
        is_dynamo_compiling()
        or _in_functorch()
        or _count_dispatch_modes()
        or forward_ad._current_level >= 0
        or is_tracing()
        or (has_torch_function_unary(None) and has_function_mode())
    )


def has_function_mode() -> bool:
    """Whether a `TorchFunctionMode` is on that does more than set the default device."""
    return any(type(mode) is not _DEFAULT_DEVICE_MODE for mode in _function_modes())


def dispatch_modes() -> list[Any]:
    """The dispatch modes that are on, less those by which PyTorch traces and fakes tensors."""
    if not _count_dispatch_modes():
        return []
    return [mode for mode in _dispatch_modes() if not mode.is_infra_mode()]


@constant_when_compiled
def _is_exporting() -> bool:
    """Kept from Dynamo, which before PyTorch 2.12 takes ``is_exporting()`` to be always true."""
    return torch.compiler.is_exporting()


def is_transforming() -> bool:
    """Whether a transform or an exporter is at work that knows only PyTorch's own operators."""
    return _in_functorch() or _is_exporting() or is_tracing()


def needs_standard_operators() -> bool:
    """As `is_transforming`, but wherever a tensor might have a tangent too."""
    return is_transforming() or forward_ad._current_level >= 0


def size_hint(size: Any) -> int:
    """What a size was when it was traced, with no guard on it. An unknown one counts as large."""
    hint = size if isinstance(size, int) else getattr(size.node, "hint", None)
    return 1 << 30 if hint is None else int(hint)


def has_python_kernel(keys: Set[str]) -> bool:
    """Whether `torch.library` has registered any of ``namespace/operator/DispatchKey``."""
    return not _python_kernels.isdisjoint(keys)


# Autograd.

_will_execute = _find("torch._C:_will_engine_execute_node", _yes)
_storage_use_count = _find("torch._C:_storage_Use_Count")
_find("torch:UntypedStorage._cdata")
_find("torch:Tensor._base")
_CAN_COUNT_HOLDERS = not set(used[-3:]) & set(missing)
_HAS_NODE_CLASSES = _find("torch.autograd:Function._backward_cls") is not None


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """``function.apply`` less its Python wrapper, which serves functorch and costs 3 µs.

    The engine is sent straight to ``backward`` too.
    """
    if _HAS_NODE_CLASSES:
        function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def is_gradient_wanted(node: Any) -> bool:
    """Whether the backward pass that is running goes on to ``node``."""
    try:
        return _will_execute(node)
    except RuntimeError:  # PyTorch's answer for a leaf that `autograd.grad` was asked about
        return True


def has_saved_tensors_hooks() -> bool:
    return _top_saved_tensors_hooks(False) is not None


class UnknownCheckpoint(Exception):
    """A checkpoint is on, but this PyTorch doesn't let us tell which."""


def checkpoint_in_progress() -> tuple[Any, Any] | None:
    """The non-reentrant checkpoint that gets what is saved now, if there is one.

    Gives an object that stands for it, and one for the repeat, which is None in the first pass.
    """
    hooks = _top_saved_tensors_hooks(False)
    if hooks is None or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return None
    pack = inspect.unwrap(hooks[0])
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "frame" in cells:
        return cells["frame"].cell_contents, None
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents(), pack
    raise UnknownCheckpoint


def count_holders(box: list[Tensor]) -> tuple[int, ...] | None:
    """The counts of references to the tensor in ``box`` and to its memory, if they can be had."""
    if not _CAN_COUNT_HOLDERS:
        return None
    try:
        storage, base = box[0].untyped_storage(), box[0]._base
    except NotImplementedError:  # it is sparse, or a transform's wrapper
        return None
    if not storage.resizable():  # the memory is someone else's, such as NumPy's
        return None
    of_base = 0 if base is None else sys.getrefcount(base)
    return (
        sys.getrefcount(box[0]),
        of_base,
        sys.getrefcount(storage),
        _storage_use_count(storage._cdata),
    )


# Modules.

has_global_hooks = _find("torch.nn.modules.module:_has_any_global_hook", _yes)
_TABLES = {
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
    "_backward_pre_hooks",
    "_parameters",
}
used += sorted(_TABLES)
if _lacking := _TABLES - vars(nn.Module()).keys():
    missing += sorted(_lacking)
    has_global_hooks = _yes


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module would run a hook of any kind."""
    return bool(
        has_global_hooks()
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """The live table, for a module without hooks. An attribute takes ten times as long to read."""
    return module._parameters


# The profiler and the library of matrix products.

PROFILER_FLAG = vars(torch.autograd.profiler), "_is_profiler_enabled"
_find("torch.autograd.profiler:_is_profiler_enabled")


def _dtypes_without_gemm() -> list[str]:
    """Those for which ``torch.mm`` on this CPU has only a plain loop."""
    names = {"bfloat16": "bf16", "float16": "fp16"}
    if not torch.backends.mkldnn.is_available():
        return list(names)
    return [
        dtype
        for dtype, name in names.items()
        if not _find(f"torch:ops.mkldnn._is_mkldnn_{name}_supported", _yes)()
    ]


DTYPES_WITHOUT_GEMM = _dtypes_without_gemm()

if missing:
    warnings.warn(
        f"PyTorch {torch.__version__} lacks {', '.join(missing)}, so some of glu_ext's fast paths "
        "are off. Results are not affected.",
        stacklevel=2,
    )

"""Matrix products by the fastest route for the dtype and processor, chosen by rule.

None of them is differentiable, and none is touched by autocast.
"""

import torch
from torch import Tensor

from .._runtime.extension import accepted, kernels
from .._runtime.torch_private import cpu_has_fast_gemm, is_any_autocast_enabled, onednn_linear

# Below this many multiplications, a product takes less time than oneDNN does to start one.
_TINY, _TINY_16_BIT = 3 << 20, 1 << 15
# A transposed left factor is copied for oneDNN. That pays from this many multiplications in all,
# and this many for each of its elements.
_WORTH_TRANSPOSING, _USES_PER_COPY = 1 << 24, 128
# With a shorter sum the time goes into writing the result, which only `mm` can put on huge pages.
_SHALLOW = 64
# Elements of a result from which huge pages come into it.
_HUGE = 1 << 22
# Elements in a float32 panel. A small one stays in the cache, which suits few tokens, and a large
# one is still small enough for the allocator to reuse its memory.
_SMALL_PANEL, _LARGE_PANEL = 1 << 19, 1 << 22
# Fewer rows or columns than this leave a GEMM short of its full rate.
_LEAST_SIDE = 256


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``x @ weight.T + bias``."""
    result = kernels.linears(x, weight, bias, None, None)
    return product(x, weight.t(), bias) if isinstance(result, str) else result[0]


def product(
    a: Tensor, b: Tensor, addend: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """``a @ b + addend``. An addend of the result's shape is given up to become the result."""
    (rows, depth), columns = a.shape, b.shape[1]
    if addend is not None and addend.ndim == 2:
        out = addend
    stock = not a.is_cpu or _stock_is_best(a, rows * depth * columns, depth, columns)
    if (
        stock
        and addend is out is None
        and (not a.is_cpu or rows * columns < _HUGE)
        and not is_any_autocast_enabled()
    ):
        return torch.mm(a, b)
    if not stock and out is None and _is_ready(a, True) and _is_ready(b, False):
        return onednn_linear(a, b.t(), addend)
    if out is None:
        out = kernels.new_matrix(a, rows, columns)
    if not stock:
        return _in_float32_panels(a, b, addend, out)
    return torch.mm(a, b, out=out) if addend is None else torch.addmm(addend, a, b, out=out)


def _stock_is_best(a: Tensor, multiplications: int, depth: int, columns: int) -> bool:
    dtype = a.dtype
    if dtype is not torch.float32:
        return multiplications < _TINY_16_BIT or cpu_has_fast_gemm(dtype)
    if multiplications < _TINY or depth < _SHALLOW or cpu_has_fast_gemm(dtype):
        return True
    return a.stride(1) != 1 and (multiplications < _WORTH_TRANSPOSING or columns < _USES_PER_COPY)


def _is_ready(matrix: Tensor, by_rows: bool) -> bool:
    """Whether oneDNN takes it as it is. On a slice it would be fifty times slower."""
    dense = matrix.is_contiguous() or (not by_rows and matrix.t().is_contiguous())
    return dense and matrix.dtype == torch.float32


def _ready(matrix: Tensor, by_rows: bool) -> Tensor:
    if _is_ready(matrix, by_rows):
        return matrix
    if not by_rows or matrix.stride(1) == 1:
        return matrix.to(torch.float32, copy=True)
    # The gate's kernel transposes on every thread, several times as fast as `contiguous`.
    out = matrix.new_empty(matrix.shape, dtype=torch.float32)
    one = out.new_ones(())
    return accepted(kernels.gated(matrix, one, *[None] * 4, "identity", None, 1, out, True))


def _in_float32_panels(a: Tensor, b: Tensor, addend: Tensor | None, out: Tensor) -> Tensor:
    (total_rows, depth), width = a.shape, b.shape[1]
    if not _is_ready(b, False):
        panel = min(max(_SMALL_PANEL, a.numel()), _LARGE_PANEL)
        width = even_share(width, max(_LEAST_SIDE, panel // depth))
    height = even_share(total_rows, max(2 * _LEAST_SIDE, _LARGE_PANEL // max(depth, width)))

    def fill(rows: Tensor, block: tuple[slice, slice]) -> None:
        part = onednn_linear(rows, _ready(b[:, block[1]], False).t())
        out[block] = part if addend is None else part.add_(addend.expand_as(out)[block])

    for top in range(0, total_rows, height):
        rows = _ready(a[top : top + height], True)
        for left in range(0, b.shape[1], width):
            fill(rows, (slice(top, top + height), slice(left, left + width)))
    return out


def even_share(total: int, most: int) -> int:
    """The size of the fewest equal pieces of about ``most``, in the multiples that GEMMs like."""
    unit = 256 if most >= 4096 else 64
    pieces = -(-total // most)
    return -(-total // (pieces * unit)) * unit

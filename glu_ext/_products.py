"""Matrix products by the fastest route for the dtype and processor, chosen by rule.

None of them is differentiable, and none is touched by autocast.
"""

import torch
from torch import Tensor

from ._extension import kernels
from ._torch_private import cpu_has_fast_gemm, onednn_linear

# Below this many multiplications, a product takes less time than oneDNN does to start one.
_TINY = 1 << 19
# Elements in a float32 panel of the left and the right operand. The right one stays in the cache,
# and both are small enough for the allocator to reuse their memory.
_LEFT_PANEL, _RIGHT_PANEL = 1 << 22, 1 << 19
# Fewer rows or columns than this leave a GEMM short of its full rate.
_LEAST_SIDE = 256


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``x @ weight.T + bias``."""
    result = kernels.linear(x, weight, bias)
    return product(x, weight.t(), bias) if result is None else result


def product(a: Tensor, b: Tensor, addend: Tensor | None = None) -> Tensor:
    """``a @ b + addend``. An addend of the result's shape is given up to become the result."""
    (rows, depth), columns = a.shape, b.shape[1]
    has_out = addend is not None and addend.ndim == 2
    stock = not a.is_cpu or rows * depth * columns < _TINY or cpu_has_fast_gemm(a.dtype)
    if (
        not stock
        and not has_out
        and a.dtype == torch.float32
        and a.is_contiguous()
        and _is_dense(b)
    ):
        return onednn_linear(a, b.t(), addend)
    out = addend if addend is not None and has_out else kernels.new_matrix(a, rows, columns)
    if not stock:
        return _in_float32_panels(a, b, addend, out)
    return torch.mm(a, b, out=out) if addend is None else torch.addmm(addend, a, b, out=out)


def _is_dense(matrix: Tensor) -> bool:
    """oneDNN is fifty times slower on any other matrix."""
    return matrix.is_contiguous() or matrix.t().is_contiguous()


def _in_float32_panels(a: Tensor, b: Tensor, addend: Tensor | None, out: Tensor) -> Tensor:
    height = even_share(a.shape[0], max(2 * _LEAST_SIDE, _LEFT_PANEL // a.shape[1]))
    width = even_share(b.shape[1], max(_LEAST_SIDE, _RIGHT_PANEL // a.shape[1]))
    if b.dtype == torch.float32 and _is_dense(b):
        width = b.shape[1]

    def fill(rows: Tensor, block: tuple[slice, slice]) -> None:
        columns = b[:, block[1]].float()
        part = onednn_linear(rows, columns.t() if _is_dense(columns) else columns.clone().t())
        out[block] = part if addend is None else part.add_(addend.expand_as(out)[block])

    for top in range(0, a.shape[0], height):
        rows = a[top : top + height].float().contiguous()
        for left in range(0, b.shape[1], width):
            fill(rows, (slice(top, top + height), slice(left, left + width)))
    return out


def even_share(total: int, most: int) -> int:
    """The size of the fewest equal pieces of about ``most``, in the multiples that GEMMs like."""
    unit = 256 if most >= 4096 else 64
    pieces = -(-total // most)
    return -(-total // (pieces * unit)) * unit

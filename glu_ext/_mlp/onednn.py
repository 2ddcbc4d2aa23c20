"""The route "onednn": products in float32, on dense copies of panels where it needs them.

oneDNN generates code for each shape, which takes a millisecond, and keeps a megabyte of it. Users'
token counts differ from call to call, so they are padded with zeros to one of a few sizes.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .._runtime.extension import kernels, result_or_error
from .._runtime.torch_private import onednn_linear

# Elements in a float32 panel. A small one stays in the cache, which suits few tokens, and a large
# one is still small enough for the allocator to reuse its memory.
_SMALL_PANEL, _LARGE_PANEL = 1 << 19, 1 << 22
# Fewer rows or columns than this leave a GEMM short of its full rate.
_LEAST_SIDE = 256
# Sizes for each doubling of the tokens, so that padding adds a sixteenth on average.
_SIZES_PER_OCTAVE = 8
# The sizes are at least this far apart, and counts below it are not padded.
_LEAST_STEP = 8
# With fewer columns, a padded copy takes too long beside the product. `mm` gets the odd rows.
_FEW_COLUMNS = 128


def _step_at(tokens: int) -> int:
    if tokens <= _LEAST_STEP:
        return 1
    octave = 1 << (tokens.bit_length() - 1)
    return max(_LEAST_STEP, octave // _SIZES_PER_OCTAVE)


def padded_count(tokens: int) -> int:
    return tokens + -tokens % _step_at(tokens)


def on_padded_rows(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """``function(x)``, for one that treats each row by itself."""
    tokens = x.shape[0]
    missing = padded_count(tokens) - tokens
    if not missing:
        return function(x)
    return function(torch.cat([x, x.new_zeros(missing, x.shape[1])]))[:tokens].clone()


def even_share(total: int, most: int) -> int:
    """The size of the fewest equal pieces of about ``most``, in the multiples that GEMMs like."""
    unit = 256 if most >= 4096 else 64
    pieces = -(-total // most)
    return -(-total // (pieces * unit)) * unit


def product(a: Tensor, b: Tensor, addend: Tensor | None, *, sums_tokens: bool = False) -> Tensor:
    """``a @ b + addend``. A matrix as ``addend`` is given up to become the result.

    The tokens are the rows of ``a``, or with ``sums_tokens`` its columns.
    """
    (m, k), n = a.shape, b.shape[1]
    padded_m, padded_k = (m, padded_count(k)) if sums_tokens else (padded_count(m), k)
    accumulates = addend is not None and addend.ndim == 2
    b_is_ready = padded_k == k and _is_dense_float32(b, either_order=True)
    if b_is_ready and not accumulates and _is_dense_float32(a, either_order=False):
        weight = b.t()
        if padded_m == m:
            return onednn_linear(a, weight, addend)
        if n >= _FEW_COLUMNS:
            return on_padded_rows(lambda x: onednn_linear(x, weight, addend), a)
        most = m - m % _step_at(m)
        rest = torch.mm(a[most:], b, out=a.new_empty(m - most, n))  # autocast leaves `out=` alone
        return torch.cat(
            [onednn_linear(a[:most], weight, addend), rest if addend is None else rest + addend]
        )

    width = n
    if not b_is_ready:
        panel = min(max(_SMALL_PANEL, padded_m * padded_k), _LARGE_PANEL)
        width = even_share(n, max(_LEAST_SIDE, panel // padded_k))
    height = even_share(m, max(2 * _LEAST_SIDE, _LARGE_PANEL // max(padded_k, width)))
    if not sums_tokens:
        height = padded_count(height)
    if m <= height and n <= width:  # one panel, with no slices to make
        left_factor = _as_operand(a, padded_m, padded_k, either_order=False)
        whole = onednn_linear(left_factor, _as_operand(b, padded_k, n, either_order=True).t())
        whole = whole[:m] if padded_m > m else whole
        if accumulates:
            return addend.add_(whole)  # type: ignore[union-attr]
        return (whole if addend is None else whole.add_(addend)).to(a.dtype, copy=padded_m > m)
    out = addend if accumulates else kernels.new_matrix(a, m, n)
    assert out is not None

    def fill(left_factor: Tensor, rows: slice, columns: slice) -> None:
        target = out[rows, columns]
        right_factor = _as_operand(b[:, columns], padded_k, target.shape[1], either_order=True)
        part = onednn_linear(left_factor, right_factor.t())[: len(target)]
        if addend is None:
            target.copy_(part)
        else:
            torch.add(part, target if accumulates else addend[columns], out=target)

    for top in range(0, m, height):
        rows = slice(top, top + height)
        count = min(height, m - top)
        left_factor = _as_operand(
            a[rows], count if sums_tokens else padded_count(count), padded_k, either_order=False
        )
        for left in range(0, n, width):
            fill(left_factor, rows, slice(left, left + width))
    return out


def _is_dense_float32(matrix: Tensor, *, either_order: bool) -> bool:
    """Whether oneDNN takes it as it is. On a slice it would be fifty times slower."""
    dense = matrix.is_contiguous() or (either_order and matrix.t().is_contiguous())
    return dense and matrix.dtype == torch.float32


def _as_operand(matrix: Tensor, rows: int, columns: int, *, either_order: bool) -> Tensor:
    """``matrix`` as oneDNN takes it, with zeros up to ``rows`` by ``columns``."""
    height, width = matrix.shape
    if (height, width) == (rows, columns):
        if _is_dense_float32(matrix, either_order=either_order):
            return matrix
        if either_order:
            return matrix.to(torch.float32, copy=True)
    operand = matrix.new_empty((rows, columns), dtype=torch.float32)
    if rows > height:
        operand[height:].zero_()
    if columns > width:
        operand[:, width:].zero_()
    if matrix.stride(1) == 1:
        operand[:height, :width].copy_(matrix)
    else:
        _transpose_into(operand[:height, :width], matrix)
    return operand


def _transpose_into(out: Tensor, matrix: Tensor) -> None:
    """The identity gate, times 1, does it on every thread, several times as fast as ``copy_``."""
    one = out.new_ones(())
    result_or_error(
        kernels.gated(matrix, one, None, None, None, None, "identity", None, 1, out, True)
    )

"""Running statistics of a stream of tensors, in constant memory."""

from __future__ import annotations

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Bins are even in asinh(x / LINEAR_BELOW): linear near zero, and logarithmic out to 80,000.
LINEAR_BELOW = 0.05
_REACH, _BINS = 15.0, 151
# A histogram sees this many values of each tile; binning all would cost more than the layer.
_SAMPLE = 2048
# Multiples of the golden ratio spread evenly over rows and channels, with no random numbers.
_SPOTS = np.arange(_SAMPLE) * ((math.sqrt(5) - 1) / 2) % 1
# Elements looked at together: within cache on a CPU, and few waits for the result elsewhere.
_CPU_TILE, _DEVICE_TILE = 1 << 19, 1 << 26
# One Gate may serve a few layers. With more widths than this, the columns are no channels.
_MOST_WIDTHS = 8


class Tally:
    """Statistics of every value seen so far.

    ``mean``, ``std``, ``min`` and ``max`` are over the finite values, and NaN while there are
    none. ``count`` includes the ``nonfinite`` ones.
    """

    def __init__(self) -> None:
        self.count = self.nonfinite = 0
        self.mean = self.min = self.max = math.nan
        self._squares = 0.0  # of the distances from the mean
        self._bins = np.zeros(_BINS)
        self._ranges: dict[int, Tensor] = {}  # by width
        self.knows_channels = True

    @property
    def std(self) -> float:
        finite = self.count - self.nonfinite
        return math.sqrt(self._squares / finite) if finite else math.nan

    def histogram(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The share of the finite values in each bin, estimated from a sample, and the edges."""
        edges = LINEAR_BELOW * np.sinh(np.linspace(-_REACH, _REACH, _BINS + 1))
        return self._bins / (self._bins.sum() or 1), edges

    def channel_ranges(self) -> Tensor:
        """Each channel's lowest and highest value, of shape (2, channels)."""
        return torch.cat([self._ranges[width] for width in sorted(self._ranges)], 1)

    def add(self, rows: Tensor) -> None:
        """Take in a matrix with a column for each channel."""
        tile = _CPU_TILE if rows.is_cpu else _DEVICE_TILE
        dtype = torch.promote_types(rows.dtype, torch.float32)
        for part in rows.split(max(1, tile // rows.shape[1])):
            self._add_tile(part.to(dtype).contiguous())

    def _add_tile(self, tile: Tensor) -> None:
        ranges = torch.stack((tile.amin(0), tile.amax(0))).cpu().double()
        low, high = ranges[0].min().item(), ranges[1].max().item()
        self._add_ranges(ranges)
        values, before = tile.view(-1), self.count - self.nonfinite
        self.count += len(values)
        mean, squares = _moments(values)
        if not math.isfinite(squares):  # a NaN, an infinity, or squares past float32's range
            values = values[values.isfinite()].cpu().double()
            self.nonfinite += tile.numel() - len(values)
            if not len(values):
                return
            mean, squares = _moments(values)
            low, high = values.min().item(), values.max().item()
        self._add_sample(values)
        if not before:
            self.mean, self._squares, self.min, self.max = mean, squares, low, high
            return
        step, share = mean - self.mean, len(values) / (before + len(values))
        self.mean += step * share
        self._squares += squares + step * step * before * share
        self.min, self.max = min(self.min, low), max(self.max, high)

    def _add_ranges(self, ranges: Tensor) -> None:
        width = ranges.shape[1]
        if width not in self._ranges and len(self._ranges) == _MOST_WIDTHS:
            self.knows_channels = False
            return
        (low, high), (known_low, known_high) = ranges, self._ranges.get(width, ranges)
        self._ranges[width] = torch.stack((known_low.minimum(low), known_high.maximum(high)))

    def _add_sample(self, values: Tensor) -> None:
        sample = values
        if len(values) > _SAMPLE:
            spots = torch.from_numpy((_SPOTS * len(values)).astype(np.int64))
            sample = values.index_select(0, spots.to(values.device))
        scaled = (sample.cpu() / LINEAR_BELOW).asinh().clamp(-_REACH, _REACH)
        self._bins += scaled.histc(_BINS, -_REACH, _REACH).numpy() * (len(values) / len(sample))

    def __repr__(self) -> str:
        return (
            f"Tally(mean={self.mean:.3g}, std={self.std:.3g}, min={self.min:.3g}, "
            f"max={self.max:.3g}, count={self.count}, nonfinite={self.nonfinite})"
        )


def _moments(values: Tensor) -> tuple[float, float]:
    """The mean, and the sum of squared distances from it."""
    mean = values.mean()
    distances = values - mean
    return mean.item(), distances.dot(distances).item()

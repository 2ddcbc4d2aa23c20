"""What a monitor has gathered, as a table and as histograms."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from ._layer import LayerStats
from ._tally import LINEAR_BELOW

_NUMBERS = ("mean", "std", "min", "max")


class Diagnostics:
    """``layers`` holds a `LayerStats` by module name. Print it for a table."""

    def __init__(self, names: Iterable[str]) -> None:
        self.layers = {name: LayerStats() for name in names}

    @property
    def warnings(self) -> dict[str, list[str]]:
        """What looks wrong, for the layers where something does."""
        return {name: found for name, layer in self.layers.items() if (found := layer.warnings)}

    def _seen(self) -> dict[str, LayerStats]:
        return {_label(name): layer for name, layer in self.layers.items() if layer.tokens}

    def __repr__(self) -> str:
        rows = [["layer", "tensor", *_NUMBERS, "non-finite", "dead"]]
        for name, layer in self._seen().items():
            for part, tally in layer.tallies.items():
                numbers = [f"{getattr(tally, number):.3g}" for number in _NUMBERS]
                label = name if part == "gate" else ""
                dead = f"{layer.dead:.1%}" if part == "output" else ""
                rows.append([label, part, *numbers, f"{tally.nonfinite:,}", dead])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(
                cell.ljust(widths[i]) if i < 2 else cell.rjust(widths[i])
                for i, cell in enumerate(row)
            ).rstrip()
            for row in rows
        ]
        lines += [f"warning: {_label(k)}: {'; '.join(v)}" for k, v in self.warnings.items()]
        if unseen := [_label(name) for name, layer in self.layers.items() if not layer.tokens]:
            lines.append(f"not run, or run only compiled or transformed: {', '.join(unseen)}")
        return "\n".join(lines)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Return a matplotlib figure of histograms, a line per layer; save it if given a path."""
        seen = self._seen()
        if not seen:
            raise ValueError("there is nothing to plot: no gated layer ran inside the monitor")
        try:
            from matplotlib import colormaps
            from matplotlib.figure import Figure
        except ImportError as error:
            raise ImportError("plot needs matplotlib: pip install matplotlib") from error

        figure = Figure(figsize=(12, 3.6 + len(seen) / 20), layout="constrained")
        panels = figure.subplots(1, 3, sharey=True)
        for index, layer in enumerate(seen.values()):
            color = colormaps["viridis"](0.9 * index / max(len(seen) - 1, 1))
            for panel, (part, tally) in zip(panels, layer.tallies.items(), strict=True):
                # Shares of such unequal bins would give a bell curve two humps.
                shares, edges = tally.histogram()
                panel.stairs(shares / (edges[1:] - edges[:-1]), edges, color=color)
                panel.set_title(part)
        ticks = [-1000, -10, -1, 0, 1, 10, 1000]
        for panel in panels:
            panel.set_xscale("asinh", linear_width=LINEAR_BELOW)
            panel.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
            panel.set_xticks([], minor=True)
        panels[0].set(ylabel="density", yscale="log")
        legend = figure.legend(panels[0].patches, seen, loc="outside lower center", ncols=4)
        for text in legend.get_texts():
            text.set_parse_math(False)
        if path is not None:
            figure.savefig(path)
        return figure


def _label(name: str) -> str:
    return name or "(model)"

"""Draws the README's chart from a saved run: our speed and the peers', as multiples of eager's."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from statistics import geometric_mean

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .results import OURS, PEERS, Cell, Run, load

NAMES = {OURS: "glu_ext", "compile": "torch.compile", "liger": "Liger", "flashinfer": "FlashInfer"}
COLOURS = dict(
    zip(
        (*PEERS, OURS),
        ("#bbb", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#0072b2"),
        strict=True,
    )
)


def _shape(cell: Cell) -> str:
    return cell.case.split("-")[0].replace("x", "\n×")


def _tokens(cell: Cell) -> str:
    return str(cell.facts["tokens"])


# Title, groups, mode, the axis' name, and each cell's place on it.
PANELS: list[tuple[str, tuple[str, ...], str, str, Callable[[Cell], str]]] = [
    ("CPU gate, forward", ("cpu gate",), "fwd", "shape", _shape),
    ("CPU gate, forward + backward", ("cpu gate",), "train", "shape", _shape),
    ("CPU MLP, inference", ("cpu decode", "cpu prefill"), "fwd", "tokens", _tokens),
    ("CUDA gate, forward", ("cuda calls", "cuda gate"), "fwd", "shape", _shape),
]


def speedups(cells: list[Cell]) -> dict[str, float]:
    """Each contender's mean speed-up over eager, all on the same cells: those with most peers."""

    def present(cell: Cell) -> list[str]:
        return [name for name in COLOURS if name in cell.values]

    names = max(map(present, cells), key=len)
    alike = [cell.values for cell in cells if present(cell) == names]
    return {name: geometric_mean(v["eager"] / v[name] for v in alike) for name in names}


def _draw_panel(axes: Axes, places: dict[str, list[Cell]]) -> None:
    heights = [speedups(cells) for cells in places.values()]
    names = [name for name in COLOURS if any(name in place for place in heights)]
    width = 0.84 / len(names)
    for index, name in enumerate(names):
        offset = (index - (len(names) - 1) / 2) * width
        bars = {x + offset: place[name] for x, place in enumerate(heights) if name in place}
        drawn = axes.bar(
            list(bars), list(bars.values()), width, color=COLOURS[name], label=NAMES.get(name, name)
        )
        if name == OURS:
            axes.bar_label(drawn, fmt="%.1f×", fontsize=8)
    axes.set_xticks(range(len(places)), list(places), fontsize=8)
    axes.margins(y=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8, ncols=len(names), loc="upper left")


def draw(runs: list[Run]) -> Figure:
    cells = [cell for run in runs for cell in run.cells if "eager" in cell.values]
    panels = []
    for title, groups, mode, axis, place in PANELS:
        places: dict[str, list[Cell]] = {}
        chosen = [cell for cell in cells if cell.group in groups and cell.mode == mode]
        # Where compiled peers ran on a sample only, a panel shows that sample.
        chosen = [cell for cell in chosen if "compile" in cell.values] or chosen
        for cell in sorted(
            chosen, key=lambda cell: cell.facts.get("tokens") or cell.facts["elements"]
        ):
            places.setdefault(place(cell), []).append(cell)
        if places:
            panels.append((title, axis, places))
    if not panels:
        raise ValueError("nothing to draw: the run has no gate or MLP cells with eager in them")
    columns = min(2, len(panels))
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(5.5 * columns, 3.2 * rows + 0.3), layout="constrained")
    for index, (title, axis, places) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, index, title=title, xlabel=axis)
        axes.set_ylabel("speed, × eager")
        _draw_panel(axes, places)
    machines = (
        f"{s['gpu'] or '{cpu}, {threads} threads'.format(**s)}, PyTorch {s['torch']}"
        for s in (run.settings for run in runs)
    )
    caption = "Geometric means. " + "; ".join(dict.fromkeys(machines))
    figure.supxlabel(caption, fontsize=8, parse_math=False)
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.chart", description=__doc__)
    parser.add_argument("runs", nargs="+", help="one or more saved runs")
    parser.add_argument("-o", "--output", required=True, help="a .png, .svg or .pdf file")
    args = parser.parse_args(argv)
    try:
        draw([load(path) for path in args.runs]).savefig(args.output, dpi=130)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()

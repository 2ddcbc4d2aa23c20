"""Prints a run: ``python -m bench.report RUN.json``."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

from glu_ext._measure.timing import format_seconds

from .results import OURS, PEERS, Cell, Run, load
from .targets import targets

WORST = 3  # cells named for each target
WORST_OF_SWEEP = 10


def _columns(cell: Cell) -> dict[str, str]:
    ours = cell.values[OURS]
    columns = {cell.mode: format_seconds(ours) if cell.unit == "s" else f"{ours / 1e6:.2f} MB"}
    for fact, rate in (("bytes", "GB/s"), ("flops", "GFLOP/s")):
        if fact in cell.facts:
            columns[rate] = f"{cell.facts[fact] / ours / 1e9:.0f}"
    return columns | {name: f"{v / ours:.2f}" for name, v in cell.values.items() if name != OURS}


def table(cells: list[Cell]) -> Iterator[str]:
    """One row per case, with its modes side by side."""
    rows: dict[str, dict[tuple[str, str], str]] = {}
    headings: dict[str, dict[str, None]] = {}
    for cell in cells:
        columns = _columns(cell)
        headings.setdefault(cell.mode, {}).update(dict.fromkeys(columns))
        rows.setdefault(cell.case, {}).update({(cell.mode, k): v for k, v in columns.items()})
    keys = [(mode, heading) for mode in headings for heading in headings[mode]]
    grid = [[cells[0].group, *(heading for _, heading in keys)]]
    grid += [[case, *(row.get(key, "-") for key in keys)] for case, row in rows.items()]
    first, *widths = (max(map(len, column)) for column in zip(*grid, strict=True))
    gaps = [" | " if mode == heading else " " for mode, heading in keys]
    for label, *texts in grid:
        parts = zip(gaps, texts, widths, strict=True)
        yield label.ljust(first) + "".join(gap + text.rjust(width) for gap, text, width in parts)


def summary(run: Run) -> Iterator[str]:
    """Each target that the run covers, beside what was measured."""
    for target in targets(run):
        pairs = target.figures(run.cells)
        if not pairs:
            continue
        figures = [figure for figure, _ in pairs]
        measured = target.measured(figures)
        missed = sum(not target.holds(figure) for figure in figures)
        count = f"{missed} of {len(pairs)} miss" if missed and not target.mean else f"{len(pairs)}"
        peers = [name for name in target.against if any(name in c.values for _, c in pairs)]
        among = f"; {', '.join(peers)}" if len(target.against) > 1 else ""
        yield (
            f"{'ok  ' if target.holds(measured) else 'MISS'} {target.group}: {target.what}: "
            f"{measured:.3f}, target {'<=' if target.at_most else '>='} {target.bound:g} "
            f"(cells: {count}{among})"
        )
        yield "       worst: " + ", ".join(f"{c.name} {figure:.2f}" for figure, c in pairs[:WORST])


def _worst_of_sweep(cells: list[Cell]) -> Iterator[str]:
    ratios = sorted((ratio, cell.name) for cell in cells if (ratio := cell.ratio(PEERS)))
    yield f"{cells[0].group}: the worst ratios to plain PyTorch"
    yield from (f"  {ratio:.2f} {name}" for ratio, name in ratios[:WORST_OF_SWEEP])


def _remarks(cells: list[Cell]) -> Iterator[str]:
    notes: dict[str, list[str]] = {}
    for cell in cells:
        for peer, reason in cell.absent.items():
            notes.setdefault(f"{peer} did not run: {reason}", []).append(cell.name)
        if cell.facts.get("native") is False:
            notes.setdefault("NO NATIVE KERNEL ran for ours", []).append(cell.name)
    for note, names in notes.items():
        yield f"{note} (cells: {len(names)}, first {names[0]})"


def report(run: Run) -> Iterator[str]:
    groups: dict[str, list[Cell]] = {}
    for cell in run.cells:
        groups.setdefault(cell.group, []).append(cell)
    yield "Our median, its rate, then each other contender's median over ours (above 1, we win)."
    for cells in groups.values():
        yield ""
        yield from table(cells)
    for group, cells in groups.items():
        if group.endswith("wide"):
            yield ""
            yield from _worst_of_sweep(cells)
    yield ""
    yield ", ".join(f"{name}={value}" for name, value in run.settings.items() if value is not None)
    yield from _remarks(run.cells)
    yield from summary(run)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("run", help="a saved run")
    try:
        run = load(parser.parse_args(argv).run)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print("\n".join(report(run)))


if __name__ == "__main__":
    main()

"""Fails if a run's ratios are worse than an earlier run's. Times alone are not compared."""

from __future__ import annotations

import argparse
import sys
from statistics import geometric_mean

from .results import OURS, Run, load

# A shared machine moves one cell by much more than it moves a group's mean.
CELL_TOLERANCE, GROUP_TOLERANCE = 0.25, 0.10


def changes(before: Run, after: Run) -> dict[str, dict[str, float]]:
    """New ratio over old by group and cell, as a mean over the contenders that both runs had."""
    earlier = {(cell.group, cell.name): cell for cell in before.cells}
    groups: dict[str, dict[str, float]] = {}
    for new in after.cells:
        old = earlier.get((new.group, new.name))
        if old and (shared := (old.values.keys() & new.values.keys()) - {OURS}):
            theirs = geometric_mean(new.values[name] / old.values[name] for name in shared)
            groups.setdefault(new.group, {})[new.name] = (
                theirs * old.values[OURS] / new.values[OURS]
            )
    return groups


def _fraction(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a fraction such as 0.1, got {text}")
    return float(text)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.compare", description=__doc__)
    parser.add_argument("before", help="a saved run")
    parser.add_argument("after", help="a later one")
    for name, default in (("cell", CELL_TOLERANCE), ("group", GROUP_TOLERANCE)):
        parser.add_argument(
            f"--{name}-tolerance",
            type=_fraction,
            default=default,
            help=f"how far a {name}'s ratio may fall (default {default})",
        )
    args = parser.parse_args(argv)
    try:
        before, after = load(args.before), load(args.after)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    groups = changes(before, after)
    if not groups:
        parser.error("the two runs have no cell in common")

    for name, value in after.settings.items():
        if before.settings.get(name) != value:
            print(f"note: {name} was {before.settings.get(name)} and is now {value}")
    if left_out := len(before.cells) - sum(map(len, groups.values())):
        print(f"note: {left_out} of the earlier run's cells have nothing to compare with")
    regressions = []
    for group, cells in groups.items():
        mean = geometric_mean(cells.values())
        print(f"{group}: ratios changed by {mean - 1:+.1%} over {len(cells)} cells")
        if mean < 1 - args.group_tolerance:
            regressions.append(f"{group}, mean: {mean - 1:+.1%}")
        regressions += [
            f"{group}, {name}: {change - 1:+.1%}"
            for name, change in cells.items()
            if change < 1 - args.cell_tolerance
        ]
    print("\n".join(f"REGRESSION {line}" for line in regressions) or "no regression")
    return 1 if regressions else 0


if __name__ == "__main__":
    sys.exit(main())

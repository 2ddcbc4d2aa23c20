"""A run of steps that is to be replaced, and whether the rest of the method could notice."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .guards import Guard
from .meaning import Known
from .steps import Block, Kind, Method, Step, Value


class Refusal(Exception):
    """Says why something that looks like a gate stays as it is."""


@dataclass
class Region:
    """``members`` compute ``output`` from ``inputs``, within statements ``first`` to ``last``."""

    inputs: Sequence[Value]
    members: list[Step]
    output: Value
    first: int
    last: int
    steps: list[Step]  # all those of the statements
    branch_guards: dict[int, list[Guard]]  # by position

    @property
    def guards(self) -> list[Guard]:
        """What is taken for granted, in an order in which each can be tested after the last."""
        return self.guards_from(0, lambda step: step.guards)

    def guards_from(self, start: int, guards_of: Callable[[Step], list[Guard]]) -> list[Guard]:
        """Those that concern ``steps[start:]``."""
        first = self.steps[start - 1].position + 1 if start else self.first
        by_position = {
            at: list(self.branch_guards.get(at, ())) for at in range(first, self.last + 1)
        }
        for step in self.steps[start:]:
            if step.kind is Kind.UNDERSTOOD:
                by_position.setdefault(step.position, []).extend(guards_of(step))
        return list(dict.fromkeys(guard for at in sorted(by_position) for guard in by_position[at]))


@dataclass(frozen=True)
class Branch:
    """What could tell that an input of the gate is read later than it was, or is kept."""

    producer: str | None  # the child that it is the result of
    calls_meanwhile: tuple[str | None, ...]  # the children called while its steps are put off
    is_overwritten: bool  # the author's statements work in place
    is_saved: bool  # they keep it for the backward pass, as the fused gate does
    is_read_again: bool  # by other statements of the method


def is_constant(step: Step) -> bool:
    values = step.writes.values()
    return step.kind is Kind.UNDERSTOOD and all(isinstance(v.meaning, Known) for v in values)


def result_of(step: Step) -> Value:
    return next(iter(step.writes.values()))


def calls_module(step: Step) -> bool:
    return step.kind in (Kind.MODULE, Kind.PROJECTION)


def branch_of(method: Method, block: Block, region: Region, value: Value, is_saved: bool) -> Branch:
    first_use = next(step for step in region.members if value in step.reads.values())
    meanwhile = region.steps[region.steps.index(first_use) : region.steps.index(region.members[-1])]
    return Branch(
        producer=value.step.child if value.step else None,
        calls_meanwhile=tuple(step.child for step in meanwhile if calls_module(step)),
        is_overwritten=any(step.in_place for step in region.members),
        is_saved=is_saved,
        is_read_again=_escapes(method, block, region, value),
    )


def region_of(method: Method, block: Block, inputs: Sequence[Value], members: list[Step]) -> Region:
    first, last = members[0].position, members[-1].position
    steps = [step for step in block.steps if first <= step.position <= last]
    region = Region(
        inputs, members, result_of(members[-1]), first, last, steps, block.branch_guards
    )
    for step in members[:-1]:
        for value in () if is_constant(step) else step.writes.values():
            if _escapes(method, block, region, value):
                raise Refusal("a value from the middle of its gate is used elsewhere")
    return region


def _escapes(method: Method, block: Block, region: Region, value: Value) -> bool:
    """Whether anything but the region's members may read ``value``."""
    if value.name in method.function.__code__.co_cellvars:  # an inner function can see it
        return True
    if not set(value.users) <= set(region.members):
        return True
    if block.may_be_cut_short and method.is_read_elsewhere(block, value.name):
        return True
    later = [step for step in region.steps if step.writes.get(value.name, value) is not value]
    start = block.steps.index(value.step) if value.step in block.steps else -1
    if any(block.steps.index(step) > start for step in later):
        return False  # its variable has been given another value by the region's end
    return method.is_read_after(block, region.last, value.name)


def is_private_to(method: Method, block: Block, region: Region, value: Value) -> bool:
    """Whether only the region can ever see its input ``value``, whichever way an `if` goes."""
    return (
        value.step in block.steps
        and not any(value.step.position <= at < region.first for at in block.branch_guards)
        and not _escapes(method, block, region, value)
    )


def check_order(method: Method, block: Block, region: Region, lines: list[list[Value]]) -> None:
    """The gate's first steps will now wait for its last: nothing in between may notice."""
    started = False
    own = {value.step for line in lines for value in line}
    for step in region.steps[: region.steps.index(region.members[-1])]:
        if step in region.members:
            started = started or not is_constant(step)
            continue
        # A module might overwrite its input, so it must be on its own way to the product.
        if (
            step.kind is Kind.BARRIER
            or step.in_place
            or (started and calls_module(step) and step not in own)
        ):
            line = f"line {step.node.lineno}"
            raise Refusal(f"{line} runs in the middle of its gate, and could affect it")

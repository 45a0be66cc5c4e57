"""Rolls phases that differ only in their addresses into a loop, which stays in the CPU's cache of decoded code."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from layoutc.compiler.vector.ir import Address, Argument, Value, inputs

FEWEST_TURNS = 3

Phase = list[Value]


@dataclass(frozen=True)
class Carried:
    """A value that each turn takes from the one before."""

    initial: Value
    next: Value  # in the body
    final: Value  # what later code knows it as


@dataclass(frozen=True)
class Loop:
    body: Phase
    turns: int
    strides: Mapping[Address, int]
    carried: tuple[Carried, ...]


def phases_of(values: Sequence[Value]) -> list[Phase]:
    return [list(members) for _, members in groupby(values, lambda value: value.phase)]


def roll(phases: list[Phase]) -> Iterator[Phase | Loop]:
    shapes = [_shape(phase, before) for phase, before in zip(phases, [[], *phases], strict=False)]
    for _, numbers in groupby(range(len(phases)), shapes.__getitem__):
        first, *others = numbers
        end = first + 1 + len(others)
        loop = (
            _loop(phases[first - 1], phases[first:end], phases[end:]) if first and end - first >= FEWEST_TURNS else None
        )
        yield from [loop] if loop else phases[first:end]


def _shape(phase: Phase, before: Phase) -> Hashable:
    """All about a phase but its offsets. Values of its own and of the phase before are known by their positions."""
    positions: dict[Argument, Hashable] = {value: ("before", number) for number, value in enumerate(before)}
    positions |= {value: ("own", number) for number, value in enumerate(phase)}
    return tuple(
        (value.operation, *(a.pointer if isinstance(a, Address) else positions.get(a, a) for a in value.arguments))
        for value in phase
    )


def _loop(before: Phase, turns: list[Phase], after: list[Phase]) -> Loop | None:
    body = turns[0]
    strides: dict[Address, int] = {}
    for addresses in zip(*map(_addresses, turns), strict=True):
        stride = strides.setdefault(addresses[0], addresses[1].offset - addresses[0].offset)
        if any(each.offset != addresses[0].offset + turn * stride for turn, each in enumerate(addresses)):
            return None
    taken = _used_by([body])
    carried = tuple(Carried(value, body[i], turns[-1][i]) for i, value in enumerate(before) if value in taken)
    lost = {value for phase in turns for value in phase} - {each.final for each in carried}
    return Loop(body, len(turns), strides, carried) if after and not lost & _used_by(after) else None


def _addresses(phase: Phase) -> list[Address]:
    return [argument for value in phase for argument in value.arguments if isinstance(argument, Address)]


def _used_by(phases: list[Phase]) -> set[Value]:
    return {each for phase in phases for value in phase for each in inputs(value)}

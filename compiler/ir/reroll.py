"""Finds phases that differ only in their addresses. Rerolled into a loop, they stay in the cache of decoded code."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, pairwise
from typing import cast

from layoutc.compiler.ir.graph import inputs
from layoutc.compiler.ir.nodes import Address, Expression, Value

FEWEST_ITERATIONS = 3

Phase = list[Value]


@dataclass(frozen=True)
class Carried:
    """A value that each iteration takes from the one before."""

    initial: Value
    next: Value  # in the body
    final: Value  # what later code knows it as


@dataclass(frozen=True)
class Rerolled:
    body: Phase  # or several, end to end
    count: int
    strides: Mapping[Address, int]
    carried: tuple[Carried, ...]


def phases_of(values: Sequence[Value]) -> list[Phase]:
    return [list(members) for _, members in groupby(values, lambda value: value.phase)]


def reroll(phases: list[Phase], periods: Sequence[int]) -> list[Phase | Rerolled]:
    """The shortest code whose iterations take one of these counts of phases."""
    groupings = (_grouped(phases, period, first) for period in periods for first in range(period))
    options = (list(_rerolled(groups)) for groups in groupings)
    return min(
        options, key=lambda pieces: sum(len(piece.body if isinstance(piece, Rerolled) else piece) for piece in pieces)
    )


def _grouped(phases: list[Phase], period: int, first: int) -> list[Phase]:
    """The last phase stays alone, since a loop needs code after it."""
    cuts = sorted({0, *range(first, len(phases), period), len(phases) - 1, len(phases)})
    return [list(chain.from_iterable(phases[start:end])) for start, end in pairwise(cuts)]


def _rerolled(phases: list[Phase]) -> Iterator[Phase | Rerolled]:
    shapes = [_shape(phase, before) for phase, before in zip(phases, [[], *phases], strict=False)]
    for _, numbers in groupby(range(len(phases)), shapes.__getitem__):
        first, *others = numbers
        end = first + 1 + len(others)
        loop = (
            _loop(phases[first - 1], phases[first:end], phases[end:])
            if first and end - first >= FEWEST_ITERATIONS
            else None
        )
        yield from [loop] if loop else phases[first:end]


def _shape(phase: Phase, before: Phase) -> Hashable:
    """All about a phase but its offsets. Values of its own and of the phase before are known by their positions."""
    positions: dict[Expression, Hashable] = {value: ("before", number) for number, value in enumerate(before)}
    positions |= {value: ("own", number) for number, value in enumerate(phase)}
    return tuple(
        (value.operation, *(a.base if isinstance(a, Address) else positions.get(a, a) for a in value.arguments))
        for value in phase
    )


def _loop(before: Phase, iterations: list[Phase], after: list[Phase]) -> Rerolled | None:
    body = iterations[0]
    strides: dict[Address, int] = {}
    for addresses in zip(*map(_addresses, iterations), strict=True):
        offsets = [cast(int, each.offset) for each in addresses]
        stride = strides.setdefault(addresses[0], offsets[1] - offsets[0])
        if any(offset != offsets[0] + iteration * stride for iteration, offset in enumerate(offsets)):
            return None
    taken = _used_by([body])
    carried = tuple(Carried(value, body[i], iterations[-1][i]) for i, value in enumerate(before) if value in taken)
    lost = {value for phase in iterations for value in phase} - {each.final for each in carried}
    return Rerolled(body, len(iterations), strides, carried) if after and not lost & _used_by(after) else None


def _addresses(phase: Phase) -> list[Address]:
    return [argument for value in phase for argument in value.arguments if isinstance(argument, Address)]


def _used_by(phases: list[Phase]) -> set[Value]:
    return {each for phase in phases for value in phase for each in inputs(value)}

"""Digits: the single bits of a weight's position in its block (k0, k1, ...) and of its row in the tile (r0, ...)."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from layoutc.compiler.language.diagnostics import Mistake
from layoutc.compiler.language.syntax import DigitRange

Axes = Mapping[str, int]  # how many digits "k" has, and "r" in a layout


class Digit(NamedTuple):
    axis: str
    place: int

    def __str__(self) -> str:
        return f"{self.axis}{self.place}"


def whole_axis(axis: str, axes: Axes) -> list[Digit]:
    return [Digit(axis, place) for place in reversed(range(axes[axis]))]


def resolve(ranges: Iterable[DigitRange], axes: Axes) -> list[Digit]:
    digits: list[Digit] = []
    for written in ranges:
        for digit in _resolve_range(written, axes):
            if digit in digits:
                raise Mistake(written.first, f"{digit} is listed twice")
            digits.append(digit)
    return digits


def _resolve_range(written: DigitRange, axes: Axes) -> list[Digit]:
    match = re.fullmatch(r"([a-z])(\d*)", written.first)
    if not match or match[1] not in axes:
        known = " and ".join(_span(axis, axes) for axis in axes if axes[axis])
        raise Mistake(written.first, f"{written.first} is not a digit; the digits here are {known}")
    axis = match[1]
    if not match[2]:
        if written.last:
            raise Mistake(written.first, f"a range starts at a digit, as in {axis}3:0")
        return whole_axis(axis, axes)
    high = int(match[2])
    low = int(written.last or high)
    if low > high:
        raise Mistake(written.first, f"a range runs from high to low: write {axis}{low}:{high}")
    if high >= axes[axis]:
        owner = f"a block of {1 << axes[axis]} has" if axis == "k" else f"{1 << axes[axis]} rows have"
        reason = f"{owner} only {_span(axis, axes)}" if axes[axis] else "the layout has one row; add `rows N` to it"
        raise Mistake(written.first, f"there is no {axis}{high}: {reason}")
    return [Digit(axis, place) for place in range(high, low - 1, -1)]


def _span(axis: str, axes: Axes) -> str:
    return f"{axis}0" if axes[axis] == 1 else f"{axis}{axes[axis] - 1} to {axis}0"


def spell(digits: Iterable[Digit], axes: Axes) -> str:
    """The shortest way to write these digits in this order."""
    spans: list[list[Digit]] = []
    for digit in digits:
        if spans and spans[-1][-1] == (digit.axis, digit.place + 1):
            spans[-1].append(digit)
        else:
            spans.append([digit])
    return " ".join(_spell_span(span, axes) for span in spans)


def _spell_span(span: list[Digit], axes: Axes) -> str:
    if len(span) == axes[span[0].axis]:
        return span[0].axis
    return f"{span[0]}:{span[-1].place}" if len(span) > 1 else str(span[0])

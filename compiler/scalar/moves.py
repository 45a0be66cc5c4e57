"""Writes a move of bits as C: words that are made alike, at evenly spaced places, become one loop."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from layoutc.compiler.scalar.text import braces, indent, linear, loop, number_rows
from layoutc.compiler.scalar.words import ZERO, Extract, Move, Recipe, words_of

MOST_LOADS = 2048  # written out in one function: past this a C compiler takes minutes

_Vector = tuple[int, ...]  # row and byte of each of a word's places
_LINE = 100


class _Loop(NamedTuple):
    trips: int
    step: _Vector


class _Nest(NamedTuple):
    start: _Vector
    recipe: Recipe
    loops: tuple[_Loop, ...]  # outermost first


def emit_move(move: Move, destination: str, source: str, most_loads: int = MOST_LOADS) -> list[str]:
    """Statements over two byte pointers. On a side with several rows, they lie `stride` bytes apart."""
    nests = [_Nest(sum(word.places, ()), word.recipe, ()) for word in words_of(move)]
    while len(rerolled := _reroll(nests)) < len(nests):
        nests = rerolled
    if sum(len(nest.recipe.extracts) for nest in nests) > most_loads:
        return _bit_by_bit(move, destination, source)
    return _render(nests, destination, source)


def _bit_by_bit(move: Move, destination: str, source: str) -> list[str]:
    """For a move with too little order to reroll into loops. It is slow, but a table compiles at once."""
    rows, size = len(move.origin), move.origin.shape[1] // 8
    entries = np.where(move.origin == ZERO, ZERO, 2 * move.origin + move.flip).ravel().tolist()
    to = f"byte / {size} * stride + byte % {size}" if rows > 1 else "byte"
    several = move.origin.max() >= 8 * move.source_bytes
    start = f"at / {16 * move.source_bytes} * stride + at / 16 % {move.source_bytes}" if several else "at / 16"
    each_bit = [
        "const int32_t at = origin[8 * byte + bit];",
        f"if (at >= 0) value |= (({source}[{start}] >> (at / 2 % 8) ^ at) & 1) << bit;",
    ]
    each_byte = ["int value = 0;", *loop("bit", 8, each_bit), f"{destination}[{to}] = (uint8_t)value;"]
    table = braces("static const int32_t origin[] =", number_rows(entries), ";")
    comment = "/* For each bit, twice the place that it comes from, plus 1 if it is flipped. */"
    return ["{", *indent([comment, *table, *loop("byte", rows * size, each_byte)]), "}"]


def _reroll(nests: list[_Nest]) -> list[_Nest]:
    """Adds one level of loops."""
    alike: dict[tuple[Recipe, tuple[_Loop, ...]], list[_Vector]] = defaultdict(list)
    for nest in nests:
        alike[nest.recipe, nest.loops].append(nest.start)
    return sorted(
        _Nest(start, recipe, (outer, *loops) if outer.trips > 1 else loops)
        for (recipe, loops), starts in alike.items()
        for start, outer in _progressions(starts)
    )


def _progressions(starts: list[_Vector]) -> Iterator[tuple[_Vector, _Loop]]:
    """Covers the vectors with arithmetic progressions that share one step: that between the first two."""
    step = tuple(b - a for a, b in zip(starts[0], starts[min(1, len(starts) - 1)], strict=True))
    left = set(starts)
    for start in starts:
        trips, at = 0, start
        while at in left:
            left.remove(at)
            trips, at = trips + 1, tuple(a + b for a, b in zip(at, step, strict=True))
        if trips:
            yield start, _Loop(trips, step)


def _render(nests: list[_Nest], destination: str, source: str, depth: int = 0) -> list[str]:
    """Nests with equal trip counts share their loops: no statement reads what another writes."""
    lines = []
    by_trips: dict[int, list[_Nest]] = defaultdict(list)
    for nest in nests:
        if len(nest.loops) == depth:
            lines += _statement(nest, destination, source)
        else:
            by_trips[nest.loops[depth].trips].append(nest)
    for trips, inner in by_trips.items():
        lines += loop(f"i{depth}", trips, _render(inner, destination, source, depth + 1))
    return lines


def _statement(nest: _Nest, destination: str, source: str) -> list[str]:
    size, extracts, flip = nest.recipe
    values = [_value(extract, _pointer(nest, place, source)) for place, extract in enumerate(extracts, 1)] or ["0"]
    head = f"put{8 * size}({_pointer(nest, 0, destination)},"
    before, after = ("(", f") ^ {flip:#x}u);") if flip else ("", ");")
    line = f"{head} {before}{' | '.join(values)}{after}"
    if len(line) <= _LINE:
        return [line]
    return [head, *("    " + before + " |\n    ".join(values) + after).split("\n")]


def _pointer(nest: _Nest, place: int, base: str) -> str:
    row, byte = (
        linear([(nest.start[axis], ""), *((each.step[axis], f"i{depth}") for depth, each in enumerate(nest.loops))])
        for axis in (2 * place, 2 * place + 1)
    )
    row = f"({row})" if " " in row else row
    byte = f"({byte})" if "-" in byte else byte  # a pointer may not leave its buffer, even on the way
    return base + ("" if row == "0" else f" + {row} * stride") + ("" if byte == "0" else f" + {byte}")


def _value(extract: Extract, pointer: str) -> str:
    value = f"get{8 * extract.size}({pointer})"
    least = extract.shifts[0]
    if extract.keep != (1 << 8 * extract.size) - 1:
        value = f"({value} & 0x{extract.keep:0{2 * extract.size}x}u)"
    if len(extract.shifts) == 1:
        return f"({value}{_shift(least)})" if least else value
    multiplier = sum(1 << shift - least for shift in extract.shifts)
    return f"(({value} * {multiplier:#x}u{_shift(least)}) & {extract.mask:#x}u)"


def _shift(left: int) -> str:
    return f" << {left}" if left > 0 else f" >> {-left}" if left else ""

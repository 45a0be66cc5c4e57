"""Checks the tables of a format: of integers, of floats, and codebooks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from layoutc.compiler.language import limits, syntax
from layoutc.compiler.language.diagnostics import Mistake
from layoutc.compiler.model import Codebook

_FINEST_PLACES = 15
_HEXADECIMAL = 16


class Numbers(NamedTuple):
    """Each entry is an integer times `unit`, or else a float."""

    integers: tuple[int, ...] | None
    floats: tuple[float, ...] | None = None
    unit: float = 1.0


Table = Numbers | Codebook


def check_table(written: syntax.Table) -> Numbers:
    entries = written.entries
    if len(entries) > 1 << limits.TABLE_BITS:
        raise Mistake(written.name, f"a table may have at most {1 << limits.TABLE_BITS} entries")
    _check_size(written, entries)
    if any(0 < abs(entry) < 1 / limits.COEFFICIENT for entry in entries):
        raise Mistake(written.name, f"a table's entries must be 0, or at least 1/{limits.COEFFICIENT:.1e} in size")
    rounded = tuple(float(np.float32(entry)) for entry in entries)
    for places in range(_FINEST_PLACES + 1):  # halves and quarters can still meet an integer dot instruction
        scaled = [math.ldexp(entry, places) for entry in rounded]
        if all(entry.is_integer() and abs(entry) <= limits.CONSTANT for entry in scaled):
            return Numbers(tuple(map(int, scaled)), unit=2.0**-places)
    return Numbers(None, rounded)


def check_codebook(written: syntax.Codebook, numbers_so_far: int) -> Codebook:
    _check_size(written, written.levels)
    if len(written.levels) > _HEXADECIMAL:
        raise Mistake(written.name, f"a table may have at most {_HEXADECIMAL} levels, one for each hexadecimal digit")
    width = len(written.rows[0])
    if width > limits.CODEBOOK_WIDTH:
        raise Mistake(written.rows[0], f"a row may have at most {limits.CODEBOOK_WIDTH} digits")
    if len(written.rows) > 1 << limits.CODEBOOK_BITS:
        raise Mistake(written.name, f"a table may have at most {1 << limits.CODEBOOK_BITS} rows")
    if numbers_so_far + width * len(written.rows) > limits.CODEBOOK_NUMBERS:
        raise Mistake(written.name, f"the rows of a format's tables may have at most {limits.CODEBOOK_NUMBERS} digits")
    for row in written.rows:
        if len(row) != width:
            raise Mistake(row, f"this row has {len(row)} digits, and the first has {width}")
        if int(max(row), _HEXADECIMAL) >= len(written.levels):
            raise Mistake(row, f"the digit {max(row)} picks no level: {written.name} has {len(written.levels)}, from 0")
    digits = "".join(written.rows)
    used = {digit: written.levels[int(digit, _HEXADECIMAL)] for digit in set(digits)}
    levels = tuple(sorted(set(used.values())))
    places = {ord(digit): levels.index(level) for digit, level in used.items()}
    return Codebook(levels, width, digits.translate(places).encode())


def length_of(table: Table) -> int:
    return len(table.picks) // table.width if isinstance(table, Codebook) else len(table.integers or table.floats or ())


def _check_size(written: syntax.Table | syntax.Codebook, entries: Sequence[float]) -> None:
    if max(map(abs, entries)) > limits.CONSTANT:
        raise Mistake(written.name, f"a table's entries must lie between -{limits.CONSTANT} and {limits.CONSTANT}")

"""The numbers of a codebook as bytes in a register, by the cheapest way that its structure allows."""

from collections.abc import Sequence
from functools import lru_cache, reduce

import numpy as np

from layoutc.compiler.ir.nodes import Value
from layoutc.compiler.model import Codebook, Factor
from layoutc.compiler.targets.target import VectorIsa
from layoutc.compiler.vector.entries import fetched
from layoutc.compiler.vector.factors import Factors
from layoutc.compiler.vector.gather import Element
from layoutc.compiler.vector.operands import Operand, Piece

_THIRD = 42  # of the 256 values of a signed byte, a third lie within this of zero
_HALVED_THIRD = 64  # 256, halved twice


def is_fetched(factor: Factor) -> bool:
    """One index serves all four weights of a lane."""
    return factor.reading is not None and not {0, 1} & set(factor.array.digits)


def cheapest_multiple(operand: Operand, isa: VectorIsa) -> int:
    """Digits in base 3 can be had for less if they may come out too large."""
    codebooks = [piece.size.reading.codebook for piece in operand.pieces if piece.size and piece.size.reading]
    bare = all(piece == Piece(piece.size) and not is_fetched(piece.factors[0]) for piece in operand.pieces)
    if (
        bare
        and len(codebooks) == len(operand.pieces)
        and all(map(_holds_thirds, codebooks))
        and operand.bounds == (-1, 1)
    ):
        return _cheapest_third(isa)
    return 1


def _cheapest_third(isa: VectorIsa) -> int:
    return isa.cheapest(
        {_HALVED_THIRD: {"halving_subtract8": 1, "halving_add8": 1}, 1: {"greater8": 2, "subtract8": 1}}
    )


def codebook_bytes(
    factors: Factors, factor: Factor, multiplier: int, addend: int, elements: Sequence[Element]
) -> Value:
    """`multiplier * factor + addend`. The elements come in chunks of four or eight weights, the same in each row."""
    assert factor.reading
    build, reading = factors.build, factor.reading
    if is_fetched(factor):
        chunk = 8 if elements[4].row == elements[0].row and 2 not in factor.array.digits else 4
        columns = [reading.column(element.k) for element in elements]
        rows = list(dict.fromkeys(tuple(columns[first : first + chunk]) for first in range(0, len(elements), chunk)))
        tables = (_table(reading.codebook, row, multiplier, addend) for row in rows)
        found = [fetched(factors, table, factor.array, elements[::chunk]) for table in tables]
        masks = [
            [tuple(columns[lane - lane % chunk :][:chunk]) == row for lane in range(len(elements))] for row in rows
        ]
    else:
        distinct = list(dict.fromkeys(reading.column(element.k) for element in elements))
        found = [_column(factors, factor, column, multiplier, addend, elements) for column in distinct]
        masks = [[reading.column(element.k) == column for element in elements] for column in distinct]
    if len(found) == 1:
        return found[0]
    kept = (build("and", each, build.constant(-own for own in mask)) for each, mask in zip(found, masks, strict=True))
    return reduce(lambda a, b: build("or", a, b), kept)


@lru_cache(maxsize=256)
def _table(codebook: Codebook, columns: tuple[int | None, ...], multiplier: int, addend: int) -> bytes:
    outside = np.zeros_like(codebook.rows[:, 0])
    numbers = np.stack([outside if column is None else codebook.rows[:, column] for column in columns], axis=1)
    return bytes((numbers * multiplier + addend).astype(np.uint8))


def _column(
    factors: Factors, factor: Factor, column: int | None, multiplier: int, addend: int, elements: Sequence[Element]
) -> Value:
    assert factor.reading
    codebook = factor.reading.codebook
    if column is None:
        return factors.repeated(addend)
    if multiplier in (1, _cheapest_third(factors.isa)) and _holds_thirds(codebook):
        digit = _third(factors, factors.bits(factor.array, elements, 0x80), column, multiplier)
        return factors.add_to_bytes(digit, multiplier * codebook.levels[1] + addend)
    return factors.look_up(_table(codebook, (column,), multiplier, addend), factors.bits(factor.array, elements))


@lru_cache(maxsize=16)
def _holds_thirds(codebook: Codebook) -> bool:
    """Its index is a fraction of 256, and its row that fraction's digits in base 3, plus a constant."""
    digits = np.arange(256)[:, None] * 3 ** np.arange(codebook.width) % 256 * 3 // 256
    return np.array_equal(codebook.rows, digits + codebook.levels[0])


def _third(factors: Factors, centred: Value, place: int, multiplier: int) -> Value:
    """A digit, less 1, from the fraction less a half. Tripling drops the digits before it, and keeps that half."""
    build, rest = factors.build, _tripled(factors, centred, place)
    if multiplier == _HALVED_THIRD:  # 3 * rest is 256 times the digit, plus the next rest
        return build("halving_add8", rest, build("halving_subtract8", rest, _tripled(factors, centred, place + 1)))
    low, high = build("greater8", factors.repeated(-_THIRD), rest), build("greater8", rest, factors.repeated(_THIRD))
    return build("subtract8", low, high)


def _tripled(factors: Factors, value: Value, times: int) -> Value:
    build = factors.build
    if times and factors.isa.cheapest({True: {"multiply8": 1}, False: {"add8": 2}}):
        return build("multiply8", value, factors.repeated(3**times % 256))
    for _ in range(times):
        value = build("add8", build("add8", value, value), value)
    return value

"""Tells layouts apart by what they store and mean. Names and the order of declarations play no part."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Hashable
from itertools import product

from layoutc.compiler.model import Array, Factor, Layout


def digest(layout: Layout) -> str:
    """SHA-256 of the formula and of the address tables of the layout and its source.

    Rewritten files record it, so what it hashes must never change.
    """
    source = layout.source or layout
    arrays = _in_storage_order(source)
    terms = sorted(
        (sorted((arrays.index(f.array), f.offset, *_looked_up(f)) for f in term.factors), term.coefficient.hex())
        for term in layout.format.terms
    )
    types = [(array.kind, array.bits, array.digits) for array in arrays]
    planes = [layout.low_bits] if layout.low_bits else []
    head = json.dumps([layout.format.block_size, layout.rows, types, terms, *planes]).encode()
    return hashlib.sha256(head + _tables(source, arrays) + _tables(layout, arrays)).hexdigest()


def meaning(source: Layout) -> Hashable:
    """Equal for one-row layouts that read the same weights from the same bits, however the formula is bracketed."""
    arrays = _in_storage_order(source)

    def summands(factor: Factor) -> list[tuple[int, list[tuple[int, tuple[Hashable, ...]]]]]:
        return [(1, [(arrays.index(factor.array), _looked_up(factor))]), (factor.offset, [])]

    polynomial: dict[Hashable, float] = defaultdict(float)
    for term in source.format.terms:
        for choice in product(*map(summands, term.factors)):
            coefficient, variables = term.coefficient, []
            for multiple, chosen in choice:
                coefficient *= multiple
                variables += chosen
            polynomial[tuple(sorted(variables))] += coefficient
    types = tuple((array.kind, array.bits) for array in arrays)
    return types, frozenset(item for item in polynomial.items() if item[1]), _tables(source, arrays)


def _looked_up(factor: Factor) -> tuple[Hashable, ...]:
    if reading := factor.reading:
        return (
            (),
            reading.codebook.levels,
            reading.codebook.width,
            reading.codebook.picks.hex(),
            reading.digits,
            reading.first,
        )
    return (factor.table or factor.floats or (),)


def _in_storage_order(source: Layout) -> list[Array]:
    return sorted(source.format.arrays, key=lambda array: int(source.address[array.name][0, 0, 0]))


def _tables(layout: Layout, arrays: list[Array]) -> bytes:
    return b"".join(
        layout.address[array.name].astype("<i4").tobytes() + layout.inverted[array.name].tobytes() for array in arrays
    )

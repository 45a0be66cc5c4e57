"""Fetches entries of a table that fits no register: each index is read as a scalar, and addresses a load."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache, reduce
from itertools import groupby

import numpy as np

from layoutc.compiler.ir.nodes import Address, Value
from layoutc.compiler.model import Array, Layout
from layoutc.compiler.vector.gather import Element, Gatherer, tile_pointer

_WORD_BYTES = 8
_PERIOD = 16  # weights


def fetched(gatherer: Gatherer, table: bytes, array: Array, elements: Sequence[Element]) -> Value:
    """An entry for each element. Together they fill a register."""
    return gatherer.build(f"fetch{len(elements)}", table, *(_index(gatherer, array, each) for each in elements))


def _index(gatherer: Gatherer, array: Array, element: Element) -> Value:
    build, layout = gatherer.build, gatherer.layout
    tile, row = divmod(element.row, layout.rows)
    addresses = layout.address[array.name][row, element.k].tolist()
    fields = []
    for _, neighbours in groupby(range(array.bits), lambda bit: addresses[bit] - bit):
        bits = list(neighbours)
        byte, shift = divmod(addresses[bits[0]], 8)
        if (shift, len(bits)) == (0, 8):
            field = build("read8", Address(tile_pointer(tile), byte))
        else:
            starts = _word_starts(layout, array, gatherer.isa.slow_decoder)
            start = starts[bisect_right(starts, byte) - 1]
            word = build("read64", Address(tile_pointer(tile), start))
            field = build("field", word, 8 * (byte - start) + shift, len(bits))
        fields.append(build("index_multiply", field, 1 << bits[0]) if bits[0] else field)
    index = reduce(lambda a, b: build("index_add", a, b), fields)
    flips = sum(flip << bit for bit, flip in enumerate(layout.inverted[array.name][row, element.k].tolist()))
    return build("index_xor", index, flips) if flips else index


@lru_cache(maxsize=64)
def _word_starts(layout: Layout, array: Array, periodic: bool) -> list[int]:
    """Few words of a tile, such that any span of an index's bits lies whole in the last that starts before it.

    Periodic words start afresh with each few weights, so that the code that reads them can be rerolled.
    """
    address = layout.address[array.name].reshape(-1, array.bits)
    breaks = np.diff(address, axis=1) != 1
    firsts = address[np.pad(breaks, ((0, 0), (1, 0)), constant_values=True)] // 8
    lasts = address[np.pad(breaks, ((0, 0), (0, 1)), constant_values=True)] // 8
    spans = layout.address[array.name].swapaxes(0, 1).reshape(max(layout.format.block_size // _PERIOD, 1), -1)
    afresh = set((spans.min(axis=1) // 8).tolist()) if periodic else set()
    starts: list[int] = []
    for first, last in sorted(set(zip(firsts.tolist(), lasts.tolist(), strict=True))):
        if not starts or last >= starts[-1] + _WORD_BYTES or (first in afresh and first > starts[-1]):
            starts.append(min(first, layout.tile_bytes - _WORD_BYTES))
    return starts

"""A map of a tile: whose bytes lie where."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from layoutc.compiler.model import Array, Layout

LINE_BYTES = 16  # one NEON vector
_MOST_RANGES = 4


@dataclass(frozen=True)
class Line:
    offset: int
    rows: tuple[tuple[int, ...], ...]  # for each byte, the rows that have bits in it
    contents: tuple[str, ...]  # for each array on the line, which bits of it, and the weights that they serve


def draw(layout: Layout) -> list[Line]:
    row_of_bit = np.empty(8 * layout.tile_bytes, np.intp)
    for address in layout.address.values():
        row_of_bit[address] = np.arange(layout.rows)[:, None, None]
    rows = [tuple(sorted(set(bits))) for bits in row_of_bit.reshape(-1, 8).tolist()]
    lines = []
    for span in (range(at, min(at + LINE_BYTES, plane.stop)) for plane in layout.planes for at in plane[::LINE_BYTES]):
        within = {name: (8 * span.start <= bits) & (bits < 8 * span.stop) for name, bits in layout.address.items()}
        present = [(array, within[array.name]) for array in layout.format.arrays if within[array.name].any()]
        present.sort(key=lambda pair: int(layout.address[pair[0].name][pair[1]].min()))
        contents = tuple(_describe(array, here) for array, here in present)
        lines.append(Line(span.start, tuple(rows[span.start : span.stop]), contents))
    return lines


def _describe(array: Array, here: NDArray[np.bool_]) -> str:
    """`here` is a mask over [row, k, bit]."""
    text = array.name
    bits = here.max(axis=(0, 1))
    if not bits.all():
        text += "." + ",".join(f"{high}:{low}" if high > low else str(low) for low, high in reversed(_spans(bits)))
    if array.digits:
        ranges = [f"{low}-{high}" if high > low else str(low) for low, high in _spans(here.max(axis=(0, 2)))]
        text += " k=" + ",".join(ranges[:_MOST_RANGES]) + (",..." if len(ranges) > _MOST_RANGES else "")
    return text


def _spans(chosen: NDArray[np.bool_]) -> list[tuple[int, int]]:
    """The first and the last index of each span of true values."""
    edges = np.flatnonzero(np.diff(chosen, prepend=False, append=False))
    return [(start, stop - 1) for start, stop in edges.reshape(-1, 2).tolist()]

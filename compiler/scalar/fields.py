"""Reads one row of a tile into `struct fields`: a plain C array for each of the format's arrays."""

import numpy as np
from numpy.typing import NDArray

from layoutc.compiler.model import Array, Format, Layout
from layoutc.compiler.scalar.moves import MOST_LOADS, emit_move
from layoutc.compiler.scalar.text import braces, indent, linear
from layoutc.compiler.scalar.words import ZERO, Move


def field_name(format: Format, array: Array) -> str:
    """Numbered, because a name from a user's file may not reach C."""
    return f"a{format.arrays.index(array)}"


def emit_fields(layout: Layout) -> list[str]:
    format = layout.format
    members = [
        f"uint{_width(array)}_t {field_name(format, array)}[{1 << len(array.digits)}];" for array in format.arrays
    ]
    body = [line for array in format.arrays for line in _read(layout, array)]
    head = "static inline void read_fields(struct fields *restrict f, const uint8_t *restrict tile, int row)"
    return [
        "/* The stored bits of one row of a tile, one number to an element. */",
        *braces("struct fields", members, ";"),
        "",
        *braces(head, ["const uint8_t *from;", "uint8_t *to;", "(void)row;", *body]),
    ]


def _width(array: Array) -> int:
    return max(8, 1 << (array.bits - 1).bit_length())


def _read(layout: Layout, array: Array) -> list[str]:
    """Row digits that only shift the array by whole bytes move a pointer; the others select among cases."""
    k = np.arange(layout.format.block_size)
    elements = k[k & ~sum(1 << digit for digit in array.digits) == 0]
    address, inverted = layout.address[array.name][:, elements], layout.inverted[array.name][:, elements]
    strides = _row_strides(address, inverted)
    selector = (layout.rows - 1) & ~sum(1 << digit for digit in strides)
    source_bytes = layout.tile_bytes - sum(strides.values())
    share = MOST_LOADS // len(layout.format.arrays) >> selector.bit_count()
    cases = {
        row: emit_move(_widen(array, address[row], inverted[row], source_bytes), "to", "from", share)
        for row in range(layout.rows)
        if row & ~selector == 0
    }
    if len(strides) > 1 and not selector and all(strides[digit] == strides[0] << digit for digit in strides):
        offset = linear([(1, "tile"), (strides[0], "row")])
    else:
        offset = linear([(1, "tile"), *((stride, f"(row >> {digit} & 1)") for digit, stride in strides.items())])
    pointers = f"to = (uint8_t *)&f->{field_name(layout.format, array)}, from = {offset};"
    if not selector:
        return [pointers, *cases[0]]
    labelled = [[f"case {row}:" if row else "default:", *indent([*lines, "break;"])] for row, lines in cases.items()]
    return [pointers, *braces(f"switch (row & {selector})", (line for lines in labelled for line in lines))]


def _row_strides(address: NDArray[np.int32], inverted: NDArray[np.bool_]) -> dict[int, int]:
    strides = {}
    rows = np.arange(len(address))
    for digit in range(len(address).bit_length() - 1):
        low = rows[rows >> digit & 1 == 0]
        high = low + (1 << digit)
        steps = address[high] - address[low]
        step = int(steps.flat[0])
        if step > 0 and step % 8 == 0 and (steps == step).all() and (inverted[high] == inverted[low]).all():
            strides[digit] = step // 8
    return strides


def _widen(array: Array, address: NDArray[np.int32], inverted: NDArray[np.bool_], source_bytes: int) -> Move:
    padding = ((0, 0), (0, _width(array) - array.bits))
    origin = np.pad(address.astype(np.int64), padding, constant_values=ZERO)
    return Move(origin.reshape(1, -1), np.pad(inverted, padding).reshape(1, -1), source_bytes)

"""Expands `interleave FORMAT rows R chunk C` to the long form.

Released layouts depend on these bytes, so the result for a given format, R and C must never change.

Integers are stored in planes of one byte per (row, element of a chunk), so that a vector load and a mask give an
operand. Each byte holds as many whole elements as fit, and the rest are split over the spare top bits: four 6-bit
operands cost three masks and three shifts, where a 4 + 2 split costs ten operations.
"""

from dataclasses import dataclass
from itertools import groupby, product

from layoutc.compiler.model import Array, Format

SCALE_CHUNK = 4  # scales of one row that share a 32-bit lane
VECTOR_BITS = 128


@dataclass(frozen=True)
class _Element:
    reference: str  # an array with its pinned digits
    bits: int

    def piece(self, low: int, count: int) -> str:
        if count == self.bits:
            return self.reference
        return f"{self.reference}.{low}" if count == 1 else f"{self.reference}.{low + count - 1}:{low}"


def expand(format: Format, rows: int, chunk: int) -> str:
    """The text between a layout's braces. `rows` and `chunk` are powers of two, and a chunk fits the block."""
    row_digits = [f"r{digit}" for digit in reversed(range(rows.bit_length() - 1))]
    floats = [array for array in format.arrays if array.is_float]
    integers = sorted((array for array in format.arrays if not array.is_float), key=_integer_order)
    aligned: list[tuple[str, str]] = []
    unaligned: list[tuple[str, str]] = []
    ragged: list[tuple[str, str]] = []
    for _, group in groupby(integers, _integer_order):
        arrays = list(group)
        planes = _planes(arrays, row_digits, chunk if arrays[0].per_weight else SCALE_CHUNK)
        bits = rows * sum(array.bits << len(array.digits) for array in arrays)
        if planes is None:
            ragged += [(array.name, _repeat(row_digits + _k_digits(array), array.name)) for array in arrays]
        else:
            (unaligned if bits % VECTOR_BITS else aligned).append((arrays[0].name, planes))
    # Whole vectors come first, so that they stay aligned within the tile. Kernels need the floats last anyway.
    scales = [(array.name, _repeat(_k_digits(array) + row_digits, array.name)) for array in floats]
    return "".join(f"  {label}: {items};\n" for label, items in aligned + unaligned + scales + ragged)


def _integer_order(array: Array) -> tuple[bool, tuple[int, ...], bool]:
    return array.per_weight, array.digits, array.bits > 8


def _k_digits(array: Array) -> list[str]:
    return [f"k{digit}" for digit in reversed(array.digits)]


def _repeat(digits: list[str], item: str) -> str:
    return f"[{' '.join(digits)}] {item}" if digits else item


def _planes(arrays: list[Array], row_digits: list[str], chunk: int) -> str | None:
    """Packs arrays that share their digits, or gives None if they fill no whole number of bytes."""
    digits = _k_digits(arrays[0])
    split = max(len(digits) - (chunk.bit_length() - 1), 0)
    outer, inner = digits[:split], digits[split:]
    # Digits that may select among the elements that share bytes, the least harmful first.
    spare = outer[::-1] + (row_digits + inner if arrays[0].per_weight else inner + row_digits)
    pinned: list[str] = []
    while sum(array.bits for array in arrays) << len(pinned) & 7:
        if not spare:
            return None
        pinned.insert(0, spare.pop(0))
    elements = [
        _Element(array.name + "".join(f"@{d}={v}" for d, v in zip(pinned, values, strict=True)), array.bits)
        for array in arrays
        for values in product((0, 1), repeat=len(pinned))
    ]
    plane = [digit for digit in row_digits + inner if digit not in pinned]
    planes = [_repeat(plane, _braced(pieces)) for pieces in _fill_bytes(elements)]
    return _repeat([digit for digit in outer if digit not in pinned], _braced(planes))


def _braced(items: list[str]) -> str:
    return items[0] if len(items) == 1 else f"{{ {' '.join(items)} }}"


def _fill_bytes(elements: list[_Element]) -> list[list[str]]:
    """The pieces of each byte, from bit 0 up."""
    free = [8] * (sum(element.bits for element in elements) // 8)
    pieces: list[list[str]] = [[] for _ in free]
    leftovers = []
    for element in elements:
        home = next((byte for byte, room in enumerate(free) if room >= element.bits), None)
        if home is None:
            leftovers.append(element)
        else:
            pieces[home].append(element.reference)
            free[home] -= element.bits
    for element in leftovers:
        missing = element.bits
        while missing:
            home = max(range(len(free)), key=free.__getitem__)
            count = min(free[home], missing)
            missing -= count
            # Filled from the top down, so that a later piece lands under this one.
            below = sum("." not in piece for piece in pieces[home])
            pieces[home].insert(below, element.piece(missing, count))
            free[home] -= count
    return pieces

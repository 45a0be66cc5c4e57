"""Expands `interleave FORMAT rows R chunk C` to the long form.

Released layouts depend on these bytes, so the result for a given format, R and C must never change.

Integers are stored in planes of one byte per (row, element of a chunk), so that a vector load and a mask give an
operand. Each byte holds as many whole elements as fit, and the rest are split over the spare top bits: four 6-bit
operands cost three masks and three shifts, where a 4 + 2 split costs ten operations.

The indices of a codebook are read one at a time, so each is stored whole. Signs lie in planes like the operands.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, product
from typing import cast

from lark import Token

from layoutc.compiler.language import limits
from layoutc.compiler.language.syntax import DigitRange, Group, Item, Piece, Repeat, Section
from layoutc.compiler.model import Array, Format
from layoutc.compiler.planes import split_factor

SCALE_CHUNK = 4  # scales of one row that share a 32-bit lane
VECTOR_BITS = 128
_LOADED_AS_FLOATS = ("f16", "bf16", "f32", "e8m0")  # the others are unpacked as bytes first


@dataclass(frozen=True)
class _Element:
    whole: Piece  # an array with its pinned digits
    bits: int

    def piece(self, low: int, count: int) -> Piece:
        return replace(self.whole, bits=(_number(low + count - 1), _number(low) if count > 1 else None))


def default_name(format: Format, rows: int, chunk: int, high: int = 0) -> str:
    """Such as `name_r8c4`, or with bit planes `name_r8c4h3`. A long format's name is cut to fit."""
    ending = f"_r{rows}c{chunk}" + (f"h{high}" if high else "")
    return format.name.lower()[: limits.WORD_LENGTH - len(ending)] + ending


def expand(format: Format, rows: int, chunk: int) -> tuple[Section, ...]:
    """What stands between a layout's braces. `rows` and `chunk` are powers of two, and a chunk fits the block."""
    row_digits = [f"r{digit}" for digit in reversed(range(rows.bit_length() - 1))]
    of_codebooks = _codebooks_and_signs(format, row_digits)
    others = [array for array in format.arrays if array not in of_codebooks]
    floats = [array for array in others if array.kind in _LOADED_AS_FLOATS]
    integers = sorted((array for array in others if array not in floats), key=_integer_order)
    aligned: list[tuple[str, Item]] = []
    unaligned: list[tuple[str, Item]] = []
    ragged: list[tuple[str, Item]] = []
    for array, item in of_codebooks.items():
        bits = rows * array.bits << len(array.digits)
        (ragged if bits % 8 else unaligned if bits % VECTOR_BITS else aligned).append((array.name, item))
    for _, group in groupby(integers, _integer_order):
        arrays = list(group)
        planes = _planes(arrays, row_digits, chunk if arrays[0].per_weight else SCALE_CHUNK)
        bits = rows * sum(array.bits << len(array.digits) for array in arrays)
        if planes is None:
            ragged += [(array.name, _repeat(row_digits + _k_digits(array), _piece(array))) for array in arrays]
        else:
            (unaligned if bits % VECTOR_BITS else aligned).append((arrays[0].name, planes))
    # Whole vectors come first, so that they stay aligned within the tile. Kernels need the floats last anyway.
    scales = [(array.name, _floats(array, row_digits, chunk if array.per_weight else 1)) for array in floats]
    return tuple(Section(_name(label), (item,)) for label, item in aligned + unaligned + scales + ragged)


def expand_planes(format: Format, rows: int, chunk: int, high: int) -> tuple[Section, ...]:
    """Each plane is stored as it would be if the weights had only its bits."""
    array = split_factor(format).array

    def plane(first: int, count: int, others: Iterable[Array]) -> Iterator[Section]:
        narrower = replace(format, arrays=(*others, replace(array, bits=count)), terms=())
        for section in expand(narrower, rows, chunk):
            yield replace(section, items=tuple(_in_place(item, array, first, count) for item in section.items))

    (low,) = plane(0, array.bits - high, ())
    scales = (each for each in format.arrays if each != array)
    return *plane(array.bits - high, high, scales), Section(_name("low"), low.items, bar=Token("BAR", "|"))


def _in_place(item: Item, array: Array, first: int, count: int) -> Item:
    """With the array's bits counted from `first`. A sign is flipped, so that the high plane reads as unsigned."""
    if isinstance(item, Group):
        return Group(tuple(_in_place(each, array, first, count) for each in item.items))
    if isinstance(item, Repeat):
        return Repeat(item.digits, cast(Group | Piece, _in_place(item.item, array, first, count)))
    if item.array != array.name:
        return item
    top, bottom = (int(item.bits[0]), int(item.bits[1] or item.bits[0])) if item.bits else (count - 1, 0)
    piece = _Element(item, count).piece(first + bottom, top - bottom + 1)
    return (
        replace(piece, xor=_number(1 << top - bottom)) if array.kind == "i" and first + top == array.bits - 1 else piece
    )


def _codebooks_and_signs(format: Format, row_digits: list[str]) -> dict[Array, Item]:
    """The rows of a codebook decide the chunk: each is fetched whole."""
    codes = [f.array for f in format.factors if f.reading and not f.is_sign and not {0, 1} & set(f.array.digits)]
    if not codes:
        return {}
    items = {array: _repeat(_k_digits(array) + row_digits, _piece(array)) for array in codes}
    chunk = 4 if any(2 in array.digits for array in codes) else 8
    # In chunks of 8, every 16 bytes of a register hold two rows of four, so r1 tells registers apart.
    by_register = sorted(row_digits, key=lambda digit: chunk == 4 or digit != "r1")
    for array in (factor.array for factor in format.factors if factor.is_sign and factor.array not in codes):
        inner = [f"k{digit}" for digit in reversed(array.digits) if 1 << digit < chunk]
        outer = [digit for digit in _k_digits(array) if digit not in inner]
        if len(outer) >= 3:  # a byte holds the same bit of eight operands
            bits = [_repeat(outer[-3:], _Element(_piece(array), 1).piece(bit, 1)) for bit in range(array.bits)]
            plane = (by_register if array.per_weight else row_digits) + inner
            planes = [_repeat(plane, _braced(bits[first : first + 4])) for first in range(0, array.bits, 4)]
            items[array] = _repeat(outer[:-3], _braced(planes))
    return items


def _floats(array: Array, row_digits: list[str], chunk: int) -> Item:
    digits = _k_digits(array)
    split = len(digits) - (chunk.bit_length() - 1)
    return _repeat(digits[:split] + row_digits + digits[split:], _piece(array))


def _integer_order(array: Array) -> tuple[bool, tuple[int, ...], bool]:
    return array.per_weight, array.digits, array.bits > 8


def _k_digits(array: Array) -> list[str]:
    return [f"k{digit}" for digit in reversed(array.digits)]


def _name(text: str) -> Token:
    return Token("NAME", text)


def _number(value: int) -> Token:
    return Token("INT", str(value))


def _digit(name: str) -> DigitRange:
    return DigitRange(_name(name), None)


def _piece(array: Array, pins: Iterable[tuple[str, int]] = ()) -> Piece:
    return Piece(_name(array.name), tuple((_digit(digit), _number(value)) for digit, value in pins), None, None)


def _repeat(digits: list[str], item: Item) -> Item:
    ranges = tuple(map(_digit, digits))
    if isinstance(item, Repeat):
        return Repeat(ranges + item.digits, item.item)
    return Repeat(ranges, item) if ranges else item


def _planes(arrays: list[Array], row_digits: list[str], chunk: int) -> Item | None:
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
        _Element(_piece(array, zip(pinned, values, strict=True)), array.bits)
        for array in arrays
        for values in product((0, 1), repeat=len(pinned))
    ]
    plane = [digit for digit in row_digits + inner if digit not in pinned]
    planes = [_repeat(plane, _braced(pieces)) for pieces in _fill_bytes(elements)]
    return _repeat([digit for digit in outer if digit not in pinned], _braced(planes))


def _braced(items: Sequence[Item]) -> Item:
    return items[0] if len(items) == 1 else Group(tuple(items))


def _fill_bytes(elements: list[_Element]) -> list[list[Piece]]:
    """The pieces of each byte, from bit 0 up."""
    free = [8] * (sum(element.bits for element in elements) // 8)
    pieces: list[list[Piece]] = [[] for _ in free]
    leftovers = []
    for element in elements:
        home = next((byte for byte, room in enumerate(free) if room >= element.bits), None)
        if home is None:
            leftovers.append(element)
        else:
            pieces[home].append(element.whole)
            free[home] -= element.bits
    for element in leftovers:
        missing = element.bits
        while missing:
            home = max(range(len(free)), key=free.__getitem__)
            count = min(free[home], missing)
            missing -= count
            # Filled from the top down, so that a later piece lands under this one.
            below = sum(piece.bits is None for piece in pieces[home])
            pieces[home].insert(below, element.piece(missing, count))
            free[home] -= count
    return pieces

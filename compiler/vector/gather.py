"""Brings any bits of the tiles into the bytes of a register, with as few operations as their addresses allow."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import lru_cache, reduce
from itertools import pairwise
from typing import NamedTuple

from layoutc.compiler.ir.graph import Graph
from layoutc.compiler.ir.nodes import READS_WEIGHTS, Address, Value, Variable
from layoutc.compiler.ir.operations import LANE128
from layoutc.compiler.ir.types import Type
from layoutc.compiler.model import Array, Layout
from layoutc.compiler.targets.target import VectorIsa

ZERO = 0x80  # the shuffle index that gives 0


class Element(NamedTuple):
    """Eight bits of one number: those from bit 8 * `byte` up."""

    row: int
    k: int
    byte: int = 0


class Place(NamedTuple):
    tile: int
    offset: int


class Field(NamedTuple):
    """Bits that one fetch and one shift bring into place."""

    shift: int  # to the right
    places: dict[int, Place]  # by byte of the register
    masks: list[int]


class Gatherer:
    """Rows past the layout's own come from further tiles, which the pointers w0, w1... address.

    No load spans two bit planes. The low one has pointers of its own: low0, low1...
    """

    def __init__(self, build: Graph, layout: Layout, isa: VectorIsa) -> None:
        self.build, self.layout, self.isa = build, layout, isa
        self.shifted_bits = isa.cheapest({8: {"shift_right8": 1}, 16: {"shift_right16": 1, "and": 1}})

    def bits(self, array: Array, elements: Sequence[Element | None], flip: int = 0) -> Value:
        """One byte for each element (0 for None), xor `flip`."""
        fields, flips = _fields(self.layout, array, tuple(elements))
        value = self.combined(fields)
        flips = [stored ^ flip if element else 0 for stored, element in zip(flips, elements, strict=True)]
        return self.build("xor", value, self.build.constant(flips)) if any(flips) else value

    def repeated(self, byte: int) -> Value:
        return self.build.constant([byte] * self.isa.vector_bytes)

    def mask_of_lanes(self, lanes: Collection[int]) -> Value:
        return self.build.constant(0xFF if lane in lanes else 0 for lane in range(self.isa.vector_bytes))

    def halves(self, array: Array, rows: Sequence[int], k: int) -> Value:
        """One f16 or bf16 of each row, as floats."""
        fields, flips = _fields(self.layout, array, tuple(Element(row, k, byte) for row in rows for byte in (0, 1)))
        if len(fields) == 1 and not any(flips) and len(starts := _starts(fields[0].places)) == 1:
            return self.build("load_halves" if array.kind == "f16" else "load_bfloats", self._start_of(starts.pop()))
        words = self.bits(array, [Element(row, k, byte) if byte < 2 else None for row in rows for byte in range(4)])
        if array.kind == "f16":
            return self.build("halves_to_floats", words)
        return self.build("as_floats", self.build("shift_left32", words, 16))

    def combined(self, fields: Sequence[Field]) -> Value:
        if not _are_contiguous(fields):
            return self._ored(fields)
        fields, joins = sorted(fields, key=lambda field: -field.masks[0]), len(fields) - 1
        width, start, sharing = _width(fields), _start_of_merge(fields), len(_starts_in_byte(fields))
        to_top = sum(field.masks[0].bit_length() + field.shift < 8 for field in fields)
        to_start = sum(field.shift != start for field in fields)
        way = self.isa.cheapest(
            {
                self._stacked: {"shift_right8": to_top + (width < 8), "insert_right8": joins},
                self._merged: {"shift_right8": to_start / sharing, "insert_bits": joins / sharing, "and": width < 8},
                self._ored: {"and": 3 * len(fields), "or": joins},  # counting a shift as two
            }
        )
        return way(fields)

    def _ored(self, fields: Sequence[Field]) -> Value:
        return reduce(lambda a, b: self.build("or", a, b), map(self._masked, fields))

    def _masked(self, field: Field) -> Value:
        value, shuffled = self.fetch(field.places)
        dirty = [0xFF if lane in field.places or not shuffled else 0 for lane in range(len(field.masks))]
        return self._extracted(value, dirty, field.shift, field.masks)

    def _extracted(self, value: Value, dirty: list[int], shift: int, masks: list[int]) -> Value:
        """`dirty` is the bits of each byte that may be set. A mask is needed unless they are exactly those wanted."""
        if shift:  # a wide shift brings in a neighbour's bits
            dirty = [_shifted_byte(byte, shift) if self.shifted_bits == 8 else 0xFF for byte in dirty]
        value = self._shifted(value, shift)
        return value if dirty == masks else self.build("and", value, self.build.constant(masks))

    def _shifted(self, value: Value, right: int) -> Value:
        """A negative count shifts to the left."""
        direction = "right" if right > 0 else "left"
        return self.build(f"shift_{direction}{self.shifted_bits}", value, abs(right)) if right else value

    def _merged(self, fields: Sequence[Field]) -> Value:
        """Merges the fields first and masks once. Numbers that fill a byte together share the merge."""
        width, start, lanes = _width(fields), _start_of_merge(fields), len(fields[0].masks)
        # The instruction overwrites the first, which should be a shifted copy and not a load that others need.
        first, *others = sorted(fields, key=lambda field: field.shift == start)
        merged = self._shifted(self.fetch(first.places)[0], first.shift - start)
        for field in others:
            value = self._shifted(self.fetch(field.places)[0], field.shift - start)
            mask = self.repeated(sum(field.masks[0] << each for each in _starts_in_byte(fields)))
            merged = self.build("insert_bits", merged, value, mask)
        return self._extracted(merged, [0xFF] * lanes, start, [(1 << width) - 1] * lanes)

    def _stacked(self, fields: Sequence[Field]) -> Value:
        """Stacks the fields at the top of each byte, which needs no masks."""
        width, stack = _width(fields), None
        for field in fields:
            top = field.masks[0].bit_length()
            value = self._shifted(self.fetch(field.places)[0], top + field.shift - 8)
            stack = value if stack is None else self.build("insert_right8", stack, value, width - top)
        assert stack is not None
        return self._shifted(stack, 8 - width)

    def fetch(self, places: dict[int, Place]) -> tuple[Value, bool]:
        """The bytes at `places`, and whether it took a shuffle, which also clears the other bytes."""
        lanes128 = [
            {lane - first: place for lane, place in places.items() if first <= lane < first + LANE128}
            for first in range(0, self.isa.vector_bytes, LANE128)
        ]
        starts = [_starts(lane128) for lane128 in lanes128]
        if all(len(found) == 1 and self._can_load(min(found).offset) for found in starts):
            return self.load([min(found) for found in starts]), False
        if transposed := self._transposed(places):
            return transposed
        shuffles = []
        while any(lanes128):
            lowest = [min((lane128 or places).values()) for lane128 in lanes128]
            windows = [Place(tile, self._window(offset, offset)) for tile, offset in lowest]
            index = [ZERO] * self.isa.vector_bytes
            for number, (lane128, window) in enumerate(zip(lanes128, windows, strict=True)):
                for lane, place in list(lane128.items()):
                    if place.tile == window.tile and place.offset < window.offset + LANE128:
                        index[number * LANE128 + lane] = lane128.pop(lane).offset - window.offset
            shuffles.append(self.build("shuffle", self.load(windows), self.build.constant(index)))
        return reduce(lambda a, b: self.build("or", a, b), shuffles), True

    def _transposed(self, places: dict[int, Place]) -> tuple[Value, bool] | None:
        """Where every 4 or 8 bytes take the same bytes of another tile, as when each tile is one row.

        Transposing 16 bytes of each tile gives four or two such registers, and neighbouring operands want them all.
        """
        size = self.isa.vector_bytes
        if not (found := _alike_in_each_tile(places, size, 8) or _alike_in_each_tile(places, size, 4)):
            return None
        tiles, offsets = found
        unit = size // len(tiles)
        start, *others = {offset - byte for byte, offset in offsets.items()}
        if not others:
            ahead = range(start % LANE128 // unit, LANE128 // unit)  # an aligned window first, since more share it
            if (part := next((each for each in ahead if self._can_load(start - each * unit)), None)) is not None:
                return self._column(tiles, start - part * unit, part), False
        indices: dict[Value, list[int]] = defaultdict(lambda: [ZERO] * size)
        for lane in places:
            offset = offsets[lane % unit]
            window = self._window(offset, offset - offset % LANE128)
            part, byte = divmod(offset - window, unit)
            indices[self._column(tiles, window, part)][lane] = (lane - lane % unit) % LANE128 + byte
        shuffles = (self.build("shuffle", column, self.build.constant(index)) for column, index in indices.items())
        return reduce(lambda a, b: self.build("or", a, b), shuffles), True

    def _column(self, tiles: Sequence[int], window: int, part: int) -> Value:
        """That half or quarter of the 16 bytes at `window`, from each tile."""
        count = len(tiles) * LANE128 // self.isa.vector_bytes
        rows = [self.load([Place(tile, window) for tile in tiles[first::count]]) for first in range(count)]
        if count == 4:
            zip_words = "zip_high" if part >= 2 else "zip_low"
            rows = [self.build(zip_words, *rows[:2]), self.build(zip_words, *rows[2:])]
        return self.build("zip_high64" if part % 2 else "zip_low64", *rows)

    def load(self, windows: list[Place]) -> Value:
        adjoin = len(_starts({number * LANE128: window for number, window in enumerate(windows)})) == 1
        if adjoin and self._plane(windows[0].offset) == self._plane(windows[-1].offset):
            return self.build("load", self._start_of(windows[0]))
        return self.build("load_two" if len(windows) == 2 else "load_four", *map(self._start_of, windows))

    def _plane(self, offset: int) -> range:
        first, *others = self.layout.planes
        return others[0] if others and offset >= first.stop else first

    def _window(self, offset: int, wanted: int) -> int:
        """The start nearest to `wanted` of 16 bytes that lie in the same plane as `offset`."""
        plane = self._plane(offset)
        return min(max(wanted, plane.start), plane.stop - LANE128)

    def _can_load(self, start: int) -> bool:
        return start >= 0 and self._window(start, start) == start

    def _start_of(self, place: Place) -> Address:
        plane = self._plane(place.offset)
        return Address(tile_pointer(place.tile, plane), place.offset - plane.start)


@lru_cache(maxsize=2048)  # every microkernel of a layout asks for the same ones
def _fields(layout: Layout, array: Array, elements: tuple[Element | None, ...]) -> tuple[list[Field], list[int]]:
    by_shift: dict[int, list[Field]] = defaultdict(list)
    flips = [0] * len(elements)
    for lane, element in enumerate(elements):
        if element is None:
            continue
        tile, row = divmod(element.row, layout.rows)
        wanted = row, element.k, slice(8 * element.byte, 8 * element.byte + 8)
        inverted = layout.inverted[array.name][wanted].tolist()
        for bit, address in enumerate(layout.address[array.name][wanted].tolist()):
            place, shift = Place(tile, address // 8), address % 8 - bit
            field = next((f for f in by_shift[shift] if f.places.get(lane, place) == place), None)
            if field is None:
                by_shift[shift].append(field := Field(shift, {}, [0] * len(elements)))
            field.places[lane] = place
            field.masks[lane] |= 1 << bit
            flips[lane] |= inverted[bit] << bit
    return [field for fields in by_shift.values() for field in fields], flips


def _are_contiguous(fields: Sequence[Field]) -> bool:
    """Whether there are several, which split every lane alike into runs of bits, from bit 0 up and with no gap."""
    if len(fields) < 2 or any(len(set(field.masks)) > 1 for field in fields):
        return False
    masks = sorted(field.masks[0] for field in fields)
    return all(mask == (1 << mask.bit_length()) - (1 << below.bit_length()) for below, mask in pairwise([0, *masks]))


def _width(contiguous: Sequence[Field]) -> int:
    """Of the number that they make. The highest comes first."""
    return contiguous[0].masks[0].bit_length()


def _starts_in_byte(contiguous: Sequence[Field]) -> range:
    """The bits at which such numbers are merged: side by side if they fill a byte, and else alone."""
    return range(1) if 8 % _width(contiguous) else range(0, 8, _width(contiguous))


def _start_of_merge(contiguous: Sequence[Field]) -> int:
    """The nearest under its lowest field, which then may need no shift."""
    return max((start for start in _starts_in_byte(contiguous) if start <= contiguous[-1].shift), default=0)


def _alike_in_each_tile(places: dict[int, Place], size: int, unit: int) -> tuple[list[int], dict[int, int]] | None:
    """The tile of each `unit` bytes of a register, and the offset of each byte within those, if they all differ so."""
    offsets = {lane: place.offset for lane, place in places.items() if lane < unit}
    tiles = [places.get(first + min(offsets, default=0), Place(0, 0)).tile for first in range(0, size, unit)]
    alike = {n * unit + byte: Place(tile, offset) for n, tile in enumerate(tiles) for byte, offset in offsets.items()}
    return (tiles, offsets) if places == alike and len(set(tiles)) == len(tiles) else None


def _shifted_byte(byte: int, right: int) -> int:
    """A negative count shifts to the left."""
    return byte >> right if right > 0 else (byte << -right) & 0xFF


def _starts(places: dict[int, Place]) -> set[Place]:
    """Where a plain load would have to start to bring each byte to its lane."""
    return {Place(place.tile, place.offset - lane) for lane, place in places.items()}


def tile_pointer(tile: int, plane: range = range(0)) -> Variable:
    return Variable(f"low{tile}" if plane.start else f"w{tile}", Type.INPUT, READS_WEIGHTS)


def tile_pointers(layout: Layout, tiles: range) -> dict[Variable, int]:
    """Plane by plane, each with the bytes from one block to the next."""
    return {tile_pointer(tile, plane): len(plane) for plane in layout.planes for tile in tiles}

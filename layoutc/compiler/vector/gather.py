"""Brings any bits of the tiles into the bytes of a register, with as few operations as their addresses allow."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from layoutc.compiler.model import Array, Layout
from layoutc.compiler.targets.target import VectorIsa
from layoutc.compiler.vector.ir import Address, Builder, Reads, Value

PART = 16  # bytes that a shuffle can reach
ZERO = 0x80  # the shuffle index that gives 0


class Element(NamedTuple):
    """Eight bits of one number: those from bit 8 * `byte` up."""

    row: int
    k: int
    byte: int = 0


class _Place(NamedTuple):
    tile: int
    offset: int


class _Piece(NamedTuple):
    """Bits that one fetch and one shift bring into place."""

    shift: int  # to the right
    places: dict[int, _Place]  # by byte of the register
    masks: list[int]


class Gatherer:
    """Rows past the layout's own come from further tiles, which the pointers w0, w1... address."""

    def __init__(self, build: Builder, layout: Layout, isa: VectorIsa) -> None:
        self.build, self.layout, self.isa = build, layout, isa

    def bits(self, array: Array, elements: Sequence[Element | None], flip: int = 0) -> Value:
        """One byte for each element (0 for None), xor `flip`."""
        pieces, flips = self._pieces(array, elements)
        value = self._inserted(pieces) or reduce(lambda a, b: self.build("or", a, b), map(self._masked, pieces))
        flips = [stored ^ flip if element else 0 for stored, element in zip(flips, elements, strict=True)]
        return self.build("xor", value, self.build.constant(flips)) if any(flips) else value

    def halves(self, array: Array, rows: Sequence[int], k: int) -> Value:
        """One f16 of each row, as floats."""
        pieces, flips = self._pieces(array, [Element(row, k, byte) for row in rows for byte in (0, 1)])
        if len(pieces) == 1 and not any(flips) and len(starts := _starts(pieces[0].places)) == 1:
            return self.build("load_halves", _address(starts.pop()))
        words = [Element(row, k, byte) if byte < 2 else None for row in rows for byte in range(4)]
        return self.build("halves_to_floats", self.bits(array, words))

    def _pieces(self, array: Array, elements: Sequence[Element | None]) -> tuple[list[_Piece], list[int]]:
        by_shift: dict[int, list[_Piece]] = defaultdict(list)
        flips = [0] * len(elements)
        for lane, element in enumerate(elements):
            if element is None:
                continue
            tile, row = divmod(element.row, self.layout.rows)
            wanted = row, element.k, slice(8 * element.byte, 8 * element.byte + 8)
            inverted = self.layout.inverted[array.name][wanted].tolist()
            for bit, address in enumerate(self.layout.address[array.name][wanted].tolist()):
                place, shift = _Place(tile, address // 8), address % 8 - bit
                piece = next((p for p in by_shift[shift] if p.places.get(lane, place) == place), None)
                if piece is None:
                    by_shift[shift].append(piece := _Piece(shift, {}, [0] * len(elements)))
                piece.places[lane] = place
                piece.masks[lane] |= 1 << bit
                flips[lane] |= inverted[bit] << bit
        return [piece for pieces in by_shift.values() for piece in pieces], flips

    def _masked(self, piece: _Piece) -> Value:
        value, shuffled = self._fetch(piece.places)
        dirty = [0xFF if lane in piece.places or not shuffled else 0 for lane in range(len(piece.masks))]
        if piece.shift:
            direction = "right" if piece.shift > 0 else "left"
            if self.isa.has(f"shift_{direction}8"):
                value = self.build(f"shift_{direction}8", value, abs(piece.shift))
                dirty = [byte << 8 >> 8 + piece.shift & 0xFF for byte in dirty]
            else:
                value = self.build(f"shift_{direction}16", value, abs(piece.shift))
                dirty = [0xFF] * len(dirty)
        return value if dirty == piece.masks else self.build("and", value, self.build.constant(piece.masks))

    def _inserted(self, pieces: list[_Piece]) -> Value | None:
        """Stacks the pieces at the top of each byte, which needs no masks, if every lane is split alike."""
        if len(pieces) < 2 or not self.isa.has("insert_right8") or any(len(set(p.masks)) > 1 for p in pieces):
            return None
        pieces = sorted(pieces, key=lambda piece: -piece.masks[0])
        tops = [piece.masks[0].bit_length() for piece in pieces]
        if any(p.masks[0] != (1 << top) - (1 << low) for p, top, low in zip(pieces, tops, [*tops[1:], 0], strict=True)):
            return None
        stack = None
        for piece, top in zip(pieces, tops, strict=True):
            value, _ = self._fetch(piece.places)
            if gap := 8 - top - piece.shift:
                value = self.build("shift_left8", value, gap)
            stack = value if stack is None else self.build("insert_right8", stack, value, tops[0] - top)
        assert stack is not None
        return self.build("shift_right8", stack, 8 - tops[0]) if tops[0] < 8 else stack

    def _fetch(self, places: dict[int, _Place]) -> tuple[Value, bool]:
        """The bytes at `places`, and whether it took a shuffle, which also clears the other bytes."""
        parts = [
            {lane - first: place for lane, place in places.items() if first <= lane < first + PART}
            for first in range(0, self.isa.vector_bytes, PART)
        ]
        last = self.layout.tile_bytes - PART
        starts = [_starts(part) for part in parts]
        if all(len(found) == 1 and 0 <= min(found).offset <= last for found in starts):
            return self._load([min(found) for found in starts]), False
        shuffles = []
        while any(parts):
            lowest = [min((part or places).values()) for part in parts]
            windows = [_Place(tile, min(offset, last)) for tile, offset in lowest]
            index = [ZERO] * self.isa.vector_bytes
            for number, (part, window) in enumerate(zip(parts, windows, strict=True)):
                for lane, place in list(part.items()):
                    if place.tile == window.tile and place.offset < window.offset + PART:
                        index[number * PART + lane] = part.pop(lane).offset - window.offset
            shuffles.append(self.build("shuffle", self._load(windows), self.build.constant(index)))
        return reduce(lambda a, b: self.build("or", a, b), shuffles), True

    def _load(self, windows: list[_Place]) -> Value:
        if len(_starts({number * PART: window for number, window in enumerate(windows)})) == 1:
            return self.build("load", _address(windows[0]))
        return self.build("load_two" if len(windows) == 2 else "load_four", *map(_address, windows))


def _starts(places: dict[int, _Place]) -> set[_Place]:
    """Where a plain load would have to start to bring each byte to its lane."""
    return {_Place(place.tile, place.offset - lane) for lane, place in places.items()}


def _address(place: _Place) -> Address:
    return Address(f"w{place.tile}", place.offset, Reads.WEIGHTS)

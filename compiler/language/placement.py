"""Walks a layout's sections and works out where each piece goes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from lark import Token

from layoutc.compiler.language import digits, limits, syntax
from layoutc.compiler.language.diagnostics import Diagnostics, Mistake, unknown
from layoutc.compiler.language.digits import Digit
from layoutc.compiler.model import Array, Format


@dataclass(frozen=True)
class Placement:
    """A piece and all its repetitions. Each digit of its array is either pinned or has a stride."""

    where: Token
    array: Array
    pins: Mapping[Digit, int]
    bits: range
    xor: int
    start: int  # this and the strides count bits
    strides: Mapping[Digit, int]


def layout_axes(format: Format, rows: int) -> digits.Axes:
    return {"k": format.k_digits, "r": rows.bit_length() - 1}


def element_digits(array: Array, axes: digits.Axes) -> list[Digit]:
    """The digits that select one of an array's elements in a tile, most significant first."""
    return digits.whole_axis("r", axes) + [Digit("k", place) for place in reversed(array.digits)]


class Placer:
    def __init__(self, format: Format, rows: int, diagnostics: Diagnostics) -> None:
        self.placements: list[Placement] = []
        self._arrays = {array.name: array for array in format.arrays}
        self._axes = layout_axes(format, rows)
        self._diagnostics = diagnostics
        self.end = 0  # in bits

    def place(self, items: Iterable[syntax.Item], repeated: tuple[Digit, ...] = ()) -> None:
        for item in items:
            with self._diagnostics.recovering():
                if isinstance(item, syntax.Group):
                    self.place(item.items, repeated)
                elif isinstance(item, syntax.Repeat):
                    self._repeat(item, repeated)
                else:
                    self._piece(item, repeated)

    def _repeat(self, repeat: syntax.Repeat, repeated: tuple[Digit, ...]) -> None:
        own = digits.resolve(repeat.digits, self._axes)
        if twice := [digit for digit in own if digit in repeated]:
            raise Mistake(repeat.digits[0].first, f"{twice[0]} is already repeated by brackets further out")
        first, start = len(self.placements), self.end
        self.place([repeat.item], (*repeated, *own))
        size = self.end - start
        strides = {digit: size << index for index, digit in enumerate(reversed(own))}
        self.placements[first:] = [
            replace(inner, strides={**inner.strides, **strides}) for inner in self.placements[first:]
        ]
        self.end = start + (size << len(own))

    def _piece(self, piece: syntax.Piece, repeated: tuple[Digit, ...]) -> None:
        name = piece.array
        if len(self.placements) >= limits.PIECES:
            self._diagnostics.stop(name, f"a layout may have at most {limits.PIECES} pieces; repeat them with brackets")
        if name not in self._arrays:
            raise unknown("array", name, self._arrays)
        array = self._arrays[name]
        needed = element_digits(array, self._axes)
        pins = self._pins(piece, needed, repeated)
        if extra := [digit for digit in repeated if digit not in needed]:
            raise Mistake(name, f"{name} does not depend on {self._spell(extra)}, so it would be stored more than once")
        if open_digits := [digit for digit in needed if digit not in pins and digit not in repeated]:
            spelt = self._spell(open_digits)
            ways = f"repeat it with [{spelt}], or pin it as in {name}@{open_digits[0]}=0"
            raise Mistake(name, f"{name} also depends on {spelt}: {ways}")
        bits = _bits(piece, array)
        xor = int(piece.xor or 0)
        if xor >> len(bits):
            raise Mistake(piece.xor or name, f"^{xor} does not fit the {len(bits)}-bit piece that it applies to")
        self.placements.append(Placement(name, array, pins, bits, xor, self.end, {}))
        self.end += len(bits)

    def _pins(self, piece: syntax.Piece, needed: list[Digit], repeated: tuple[Digit, ...]) -> dict[Digit, int]:
        pins: dict[Digit, int] = {}
        for written, number in piece.pins:
            pinned = digits.resolve([written], self._axes)
            if int(number) >> len(pinned):
                raise Mistake(number, f"the greatest value of this pin is {(1 << len(pinned)) - 1}, not {number}")
            for index, digit in enumerate(reversed(pinned)):
                if digit not in needed:
                    raise Mistake(written.first, f"{piece.array} does not depend on {digit}; remove this pin")
                if digit in pins or digit in repeated:
                    raise Mistake(written.first, f"{digit} is already {'pinned' if digit in pins else 'repeated'} here")
                pins[digit] = int(number) >> index & 1
        return pins

    def _spell(self, some: list[Digit]) -> str:
        return digits.spell(some, self._axes)


def _bits(piece: syntax.Piece, array: Array) -> range:
    if piece.bits is None:
        return range(array.bits)
    first, last = piece.bits
    high, low = int(first), int(last or first)
    if low > high:
        raise Mistake(first, f"bits run from high to low: write .{low}:{high}")
    if high >= array.bits:
        raise Mistake(first, f"{array.name} has no bit {high}: its highest is {array.bits - 1}")
    return range(low, high + 1)

"""Builds a layout's address tables, and proves on the way that every bit is stored exactly once."""

from typing import NamedTuple, TypeVar

import numpy as np
from lark import Token
from numpy.typing import NDArray

from layoutc.compiler.language import planes, syntax
from layoutc.compiler.language.diagnostics import Diagnostics, offset_of
from layoutc.compiler.language.digits import Axes
from layoutc.compiler.language.placement import Placement, Placer, element_digits, layout_axes
from layoutc.compiler.model import Array, Format

_Entry = TypeVar("_Entry", bound=np.generic)


class Tables(NamedTuple):
    """As in `Layout`."""

    address: dict[str, NDArray[np.int32]]
    inverted: dict[str, NDArray[np.bool_]]
    low_bits: int


def address_tables(declaration: syntax.LongForm, format: Format, rows: int, diagnostics: Diagnostics) -> Tables | None:
    """None if the layout has errors."""
    errors_before = diagnostics.count
    placer = Placer(format, rows, diagnostics)
    bars = []
    for section in declaration.sections:
        bars += [(section.bar, placer.end)] if section.bar else []
        placer.place(section.items)
    all_placed = diagnostics.count == errors_before
    ledgers = {array.name: _Ledger(array, layout_axes(format, rows), diagnostics) for array in format.arrays}
    for placement in placer.placements:
        ledgers[placement.array.name].enter(placement)
    if all_placed:  # otherwise bits are missing only because of an error that is already on record
        for ledger in ledgers.values():
            ledger.check_complete(declaration.name)
    if diagnostics.count > errors_before:
        return None
    address = {name: ledger.by_weight(ledger.address) for name, ledger in ledgers.items()}
    inverted = {name: ledger.by_weight(ledger.inverted) for name, ledger in ledgers.items()}
    return Tables(address, inverted, planes.low_bits(bars, format, address))


class _Ledger:
    """The bits of one array in a tile: an axis of length 2 for each digit, then one for the bit."""

    def __init__(self, array: Array, axes: Axes, diagnostics: Diagnostics) -> None:
        self._array = array
        self._axes = axes
        self._diagnostics = diagnostics
        self._digits = element_digits(array, axes)
        shape = (2,) * len(self._digits) + (array.bits,)
        self._stored_by = np.full(shape, -1, np.int32)  # the offset of a piece in the text
        self.address = np.zeros(shape, np.int32)
        self.inverted = np.zeros(shape, np.bool_)

    def enter(self, placement: Placement) -> None:
        region = (
            *(placement.pins.get(digit, slice(None)) for digit in self._digits),
            slice(placement.bits.start, placement.bits.stop),
        )
        if self._stored_by[region].max() >= 0:
            clashes = np.zeros_like(self.inverted)
            clashes[region] = self._stored_by[region] >= 0
            first = self._diagnostics.position(int(self._stored_by[clashes][0]))
            self._diagnostics.add(placement.where, f"{self._first_of(clashes)} is stored twice (first at {first})")
        self._stored_by[region] = offset_of(placement.where)
        bits = np.arange(len(placement.bits))
        addresses = placement.start + bits
        for digit in reversed(self._digits):
            if digit in placement.strides:
                addresses = np.add.outer((0, placement.strides[digit]), addresses)
        self.address[region] = addresses
        self.inverted[region] = placement.xor >> bits & 1

    def check_complete(self, layout_name: Token) -> None:
        missing = self._stored_by < 0
        if missing.all():
            self._diagnostics.add(layout_name, f"{self._array.name} is never stored")
        elif count := int(missing.sum()):
            others = f" ({count} bits of {self._array.name} are missing in all)" if count > 1 else ""
            self._diagnostics.add(layout_name, f"{self._first_of(missing)} is never stored{others}")

    def _first_of(self, chosen: NDArray[np.bool_]) -> str:
        *values, bit = np.unravel_index(chosen.argmax(), chosen.shape)
        index = dict.fromkeys((digit.axis for digit in self._digits), 0)
        for digit, value in zip(self._digits, values, strict=True):
            index[digit.axis] |= int(value) << digit.place
        subscript = ", ".join(f"{axis}={value}" for axis, value in index.items())
        return f"bit {bit} of {self._array.name}" + (f"[{subscript}]" if subscript else "")

    def by_weight(self, table: NDArray[_Entry]) -> NDArray[_Entry]:
        """The table as a read-only [row, k, bit]."""
        rows, k_digits, bits = 1 << self._axes["r"], self._axes["k"], self._array.bits
        lengths = [2 if place in self._array.digits else 1 for place in reversed(range(k_digits))]
        spread = np.broadcast_to(table.reshape(rows, *lengths, bits), (rows, *[2] * k_digits, bits))
        result = np.ascontiguousarray(spread).reshape(rows, 1 << k_digits, bits)
        result.flags.writeable = False
        return result

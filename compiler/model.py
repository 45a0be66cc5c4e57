"""What the front end gives every later stage: checked formats, and layouts as address tables."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Kind = Literal["u", "i", "f16", "bf16", "f32", "e8m0", "e4m3", "ue4m3"]

SUPER_BLOCK = 256  # ggml gives a block this long one activation scale, and a shorter one a scale for each SUB_BLOCK
SUB_BLOCK = 32


@dataclass(frozen=True)
class Array:
    """The numbers of one name in a block, such as `u6 sc [k7:5]`."""

    name: str
    kind: Kind
    bits: int
    digits: tuple[int, ...]  # the bits of k that select an element, lowest first

    @property
    def is_float(self) -> bool:
        return self.kind not in ("u", "i")

    @property
    def per_weight(self) -> bool:
        """Neighbouring weights differ in it, so it cannot be hoisted out of a dot product."""
        return 0 in self.digits


@dataclass(frozen=True, order=True)
class Codebook:
    """A table whose entries are rows of `width` integers."""

    levels: tuple[int, ...]  # the integers that occur, rising
    width: int
    picks: bytes  # row by row, the place of each in `levels`

    @cached_property
    def rows(self) -> NDArray[np.int64]:
        return np.array(self.levels, np.int64)[np.frombuffer(self.picks, np.uint8)].reshape(-1, self.width)


@dataclass(frozen=True, order=True)
class Reading:
    """Where in its row of a codebook a weight lies: at the number that some digits of k spell, less `first`."""

    codebook: Codebook
    digits: tuple[int, ...]  # neighbours, lowest first
    first: int

    def column(self, k: int) -> int | None:
        """None outside the row, where the weight is 0."""
        column = (k >> self.digits[0]) % (1 << len(self.digits)) - self.first
        return column if 0 <= column < self.codebook.width else None

    @property
    def has_gaps(self) -> bool:
        return self.first > 0 or (1 << len(self.digits)) - self.first > self.codebook.width


@dataclass(frozen=True)
class Factor:
    """`array + offset`, `table[array] + offset`, or else one of `floats[array]` and `codebook[array][column]`.

    Only integers take an offset. An array that is looked up is unsigned, and has an entry for each of its values.
    """

    array: Array
    offset: int = 0
    table: tuple[int, ...] | None = None
    floats: tuple[float, ...] | None = None
    reading: Reading | None = None

    @property
    def is_float(self) -> bool:
        return self.array.is_float or self.floats is not None

    @property
    def per_weight(self) -> bool:
        return self.array.per_weight or self.reading is not None

    @property
    def digits(self) -> tuple[int, ...]:
        return tuple(sorted({*self.array.digits, *(self.reading.digits if self.reading else ())}))

    @property
    def is_sign(self) -> bool:
        """It is looked up, and is 1 or -1 at every weight."""
        if self.reading:
            return not self.reading.has_gaps and self.reading.codebook.levels == (-1, 1)
        return self.table is not None and {entry + self.offset for entry in self.table} == {-1, 1}

    @property
    def written_table(self) -> Codebook | tuple[float, ...] | None:
        """What it looks up in the formula, if anything."""
        return self.reading.codebook if self.reading else self.table or self.floats

    @property
    def float_table(self) -> tuple[float, ...] | None:
        """Its value for each bit pattern, if it is a table of floats or a float that is simplest as one."""
        return _four_three_floats(self.array.kind) if self.array.kind in ("e4m3", "ue4m3") else self.floats

    def integers(self, k: int) -> NDArray[np.int64]:
        """The value of an integer factor at weight k, for each bit pattern."""
        values = np.arange(1 << self.array.bits, dtype=np.int64)
        if self.reading:
            column = self.reading.column(k)
            return np.zeros_like(values) if column is None else self.reading.codebook.rows[:, column]
        if self.array.kind == "i":
            values[len(values) // 2 :] -= len(values)
        return (values if self.table is None else np.array(self.table, np.int64)) + self.offset

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value of an integer factor."""
        if self.reading:
            levels = self.reading.codebook.levels
            if self.reading.has_gaps:
                levels += (0,)
            return min(levels), max(levels)
        if self.table is not None:
            return min(self.table) + self.offset, max(self.table) + self.offset
        low = -(1 << (self.array.bits - 1)) if self.array.kind == "i" else 0
        return low + self.offset, low + (1 << self.array.bits) - 1 + self.offset


@cache
def _four_three_floats(kind: Kind) -> tuple[float, ...]:
    subnormals = [fraction * 2.0**-9 for fraction in range(8)]
    normals = [(8 + fraction) * 2.0 ** (exponent - 10) for exponent in range(1, 16) for fraction in range(8)]
    sizes = subnormals + normals
    if kind == "ue4m3":
        return (*sizes[:-1], 0.0, *sizes)
    return tuple(sign * size for sign in (1, -1) for size in (*sizes[:-1], float("nan")))


@dataclass(frozen=True)
class Term:
    """A product with at most one per-weight factor, beside a sign."""

    coefficient: float
    factors: tuple[Factor, ...]


@dataclass(frozen=True)
class Format:
    """What the numbers of a block mean: a weight is the sum of the terms."""

    name: str
    block_size: int
    arrays: tuple[Array, ...]
    terms: tuple[Term, ...]

    @property
    def factors(self) -> tuple[Factor, ...]:
        return tuple(factor for term in self.terms for factor in term.factors)

    @property
    def is_floats(self) -> bool:
        """Its weights are plain floats, in pieces of 32, and are not multiplied as integers."""
        array, *others = self.arrays
        if others or self.terms != (Term(1, (Factor(array),)),) or array.kind not in ("f16", "bf16", "f32"):
            return False
        return self.block_size == SUB_BLOCK and len(array.digits) == self.k_digits

    @property
    def k_digits(self) -> int:
        return self.block_size.bit_length() - 1

    @property
    def act_scale_span(self) -> int:
        """How many activations share a scale. Following ggml's rule keeps a model as accurate as it is there."""
        return self.block_size if self.block_size >= SUPER_BLOCK else min(self.block_size, SUB_BLOCK)

    @property
    def act_scale_digits(self) -> tuple[int, ...]:
        """The bits of k that select one of a block's activation scales."""
        return tuple(range(self.act_scale_span.bit_length() - 1, self.k_digits))

    @property
    def block_bytes(self) -> int:
        return sum(array.bits << len(array.digits) for array in self.arrays) // 8


@dataclass(frozen=True, eq=False)
class Layout:
    """Where each bit of `rows` blocks is stored.

    `address[name][row, k, bit]` counts bits from the start of the tile, and repeats along the digits of k that the
    array does not depend on. Where `inverted` is true, the stored bit is the complement.

    With bit planes, a tile ends in the `low_bits` of every weight. A matrix stores what comes before those for all its
    tiles, which is its high plane, and then the rest.
    """

    name: str
    format: Format
    rows: int
    address: Mapping[str, NDArray[np.int32]]
    inverted: Mapping[str, NDArray[np.bool_]]
    source: "Layout | None"  # the one-row layout that this one is packed from; None if this is it
    type_id: int | None  # the GGUF type under which other programs know it
    body: str  # the canonical long form of what stands between its braces
    low_bits: int = 0

    @property
    def tile_bytes(self) -> int:
        return self.rows * self.format.block_bytes

    @property
    def planes(self) -> tuple[range, ...]:
        """The bytes of a tile that lie in each. An ordinary layout is one plane."""
        high = self.tile_bytes - self.rows * self.format.block_size * self.low_bits // 8
        return (range(high), range(high, self.tile_bytes)) if self.low_bits else (range(high),)

    @property
    def is_in_order(self) -> bool:
        """A tile is one row, whose first array lies in the order of k."""
        name = self.format.arrays[0].name
        addresses = self.address[name].ravel()
        return self.rows == 1 and np.array_equal(addresses, np.arange(len(addresses))) and not self.inverted[name].any()

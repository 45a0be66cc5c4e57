"""What the front end gives every later stage: checked formats, and layouts as address tables."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Kind = Literal["u", "i", "f16", "bf16", "f32", "e8m0"]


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


@dataclass(frozen=True)
class Factor:
    """`table[array] + offset`, or `array + offset`. Only integer arrays take a table or an offset."""

    array: Array
    offset: int = 0
    table: tuple[int, ...] | None = None  # 2 ** array.bits entries; the array is unsigned

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value of an integer factor."""
        if self.table is not None:
            return min(self.table) + self.offset, max(self.table) + self.offset
        low = -(1 << self.array.bits - 1) if self.array.kind == "i" else 0
        return low + self.offset, low + (1 << self.array.bits) - 1 + self.offset


@dataclass(frozen=True)
class Term:
    """A product with at most one per-weight factor."""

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
    def k_digits(self) -> int:
        return self.block_size.bit_length() - 1

    @property
    def block_bytes(self) -> int:
        return sum(array.bits << len(array.digits) for array in self.arrays) // 8


@dataclass(frozen=True, eq=False)
class Layout:
    """Where each bit of `rows` blocks is stored.

    `address[name][row, k, bit]` counts bits from the start of the tile, and repeats along the digits of k that the
    array does not depend on. Where `inverted` is true, the stored bit is the complement.
    """

    name: str
    format: Format
    rows: int
    address: Mapping[str, NDArray[np.int32]]
    inverted: Mapping[str, NDArray[np.bool_]]
    source: "Layout | None"  # the one-row layout that this one is packed from; None if this is it
    type_id: int | None  # the GGUF type under which other programs know it
    body: str  # the canonical long form of what stands between its braces

    @property
    def tile_bytes(self) -> int:
        return self.rows * self.format.block_bytes

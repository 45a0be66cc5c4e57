"""How one decoded block lies in memory, as `struct terms`.

Each term of the formula becomes `scale[k] * whole[k]`: the product of its floats and the exact product of its integers,
each stored only as often as it changes.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod

import numpy as np

from layoutc.compiler import reference
from layoutc.compiler.ir.memory import Pointer
from layoutc.compiler.model import Factor, Format, Layout, Term

SUM_DIGITS = 4  # activations come with a sum for every 2 ** SUM_DIGITS of them
ALIGNMENT = 8  # of each array, so that it has the same offset under every ABI


@dataclass(frozen=True)
class Product:
    """One term: its array `whole`, and then its array `scale`."""

    number: int
    term: Term
    whole_digits: range  # the digits of k that select an element of `whole`
    scale_digits: range
    whole_offset: int

    @property
    def integers(self) -> list[Factor]:
        return [factor for factor in self.term.factors if not factor.is_float]

    @property
    def floats(self) -> list[Factor]:
        return [factor for factor in self.term.factors if factor.is_float]

    @property
    def magnitude(self) -> int:
        return prod(max(1, *map(abs, factor.bounds)) for factor in self.integers)

    @property
    def whole_bytes(self) -> int:
        return max(integer_bytes(self.magnitude), 2)

    @property
    def scale_bytes(self) -> int:
        """The greatest power-of-two scale is no float."""
        return 8 if any(factor.array.kind == "e8m0" for factor in self.floats) else 4

    @property
    def scale_offset(self) -> int:
        return self.whole_offset + _aligned(self.whole_bytes << len(self.whole_digits))

    @property
    def end(self) -> int:
        return self.scale_offset + _aligned(self.scale_bytes << len(self.scale_digits))


def products_of(format: Format) -> list[Product]:
    top = format.k_digits
    summed = min(SUM_DIGITS, top)

    def lowest_digit(factors: Iterable[Factor]) -> int:
        return min((digit for factor in factors for digit in factor.digits), default=top)

    products: list[Product] = []
    for number, term in enumerate(format.terms):
        whole_digits = range(summed if lowest_digit(term.factors) >= summed else 0, top)
        scale_digits = range(lowest_digit(factor for factor in term.factors if factor.is_float), top)
        offset = products[-1].end if products else 0
        products.append(Product(number, term, whole_digits, scale_digits, whole_offset=offset))
    return products


def terms_bytes(format: Format) -> int:
    return products_of(format)[-1].end


def integer_bytes(magnitude: int) -> int:
    """The language limits products, so that even a block's sum fits 64 bits."""
    return next(size for size in (1, 2, 4, 8) if magnitude < 1 << (8 * size - 1))


def read_terms(layout: Layout, terms: Pointer, tile: Pointer, row: int) -> None:
    """What the C function of this name does, for the interpreter."""
    block = reference.unpack(layout, tile.read(layout.tile_bytes).reshape(layout.rows, -1))[row : row + 1]
    for product in products_of(layout.format):
        whole = np.ones(layout.format.block_size, np.int64)
        for factor in product.integers:
            whole *= reference.factor_values(layout, factor, block).ravel()
        scale = np.full(layout.format.block_size, float(product.term.coefficient))
        for factor in product.floats:
            scale *= reference.factor_values(layout, factor, block).ravel()
        whole_step, scale_step = 1 << product.whole_digits.start, 1 << product.scale_digits.start
        (terms + product.whole_offset).write(whole[::whole_step].astype(f"i{product.whole_bytes}"))
        (terms + product.scale_offset).write(scale[::scale_step].astype(f"f{product.scale_bytes}"))


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT

"""What a high plane means by itself. It is a matrix in a layout of its own, so it gets kernels like any other."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from layoutc.compiler.model import Array, Factor, Format, Layout, Term


def why_not_split(format: Format) -> str | None:
    """A weight must grow in even steps with one integer, so that its high bits say roughly what it is."""
    factors = [factor for factor in format.factors if factor.per_weight]
    if any(factor.written_table for factor in factors):
        return "its weights are looked up, so their high bits do not say roughly what they are"
    if len(factors) != 1 or factors[0].is_float or len(factors[0].array.digits) < format.k_digits:
        return "its formula must read one integer for each weight, once"
    return "its weights have only one bit" if factors[0].array.bits == 1 else None


def split_factor(format: Format) -> Factor:
    return next(factor for factor in format.factors if factor.per_weight)


def high_bits(layout: Layout) -> int:
    """0 without bit planes."""
    return layout.low_bits and _high_array(layout).bits


@lru_cache(maxsize=64)
def coarse_layout(layout: Layout) -> Layout:
    """Its weights have their low bits at the mean of what those may be."""
    factor, levels = split_factor(layout.format), 1 << layout.low_bits
    coefficient, scales = _step(layout.format)
    others = [term for term in layout.format.terms if factor not in term.factors]
    high = Term(coefficient * levels, (*scales, Factor(_high_array(layout))))
    rest = Term(coefficient * (factor.bounds[0] + (levels - 1) / 2), scales)
    return _of_high_plane(layout, "coarse", (high, rest, *others))


def variance_layout(layout: Layout) -> Layout:
    """Its weights are the variances of what the low bits add, so times x squared it estimates the coarse error."""
    (coefficient, scales), levels = _step(layout.format), 1 << layout.low_bits
    return _of_high_plane(layout, "variance", (Term(coefficient**2 * (levels**2 - 1) / 12, scales + scales),))


def _step(format: Format) -> tuple[float, tuple[Factor, ...]]:
    """What a weight gains with its lowest bit."""
    factor = split_factor(format)
    term = next(term for term in format.terms if factor in term.factors)
    return term.coefficient, tuple(each for each in term.factors if each != factor)


def _high_array(layout: Layout) -> Array:
    array = split_factor(layout.format).array
    return replace(array, kind="u", bits=array.bits - layout.low_bits)


def _of_high_plane(layout: Layout, ending: str, terms: tuple[Term, ...]) -> Layout:
    whole, high = split_factor(layout.format).array, _high_array(layout)
    arrays = tuple(high if array == whole else array for array in layout.format.arrays)
    format = Format(f"{layout.format.name}_{ending}", layout.format.block_size, arrays, terms)
    # With its sign bit flipped, a signed number is an unsigned one less a constant.
    flip = (np.arange(high.bits) == high.bits - 1) & (whole.kind == "i")
    address = {**layout.address, high.name: layout.address[high.name][..., layout.low_bits :]}
    inverted = {**layout.inverted, high.name: layout.inverted[high.name][..., layout.low_bits :] ^ flip}
    return Layout(f"{layout.name}_{ending}", format, layout.rows, address, inverted, _in_order(format), None, body="")


def _in_order(format: Format) -> Layout:
    """A source layout: each array in turn."""
    k, address, start = np.arange(format.block_size), {}, 0
    for array in format.arrays:
        element = sum(((k >> digit & 1) << place for place, digit in enumerate(array.digits)), np.zeros_like(k))
        address[array.name] = (start + element[None, :, None] * array.bits + np.arange(array.bits)).astype(np.int32)
        start += array.bits << len(array.digits)
    inverted = {name: np.zeros(table.shape, np.bool_) for name, table in address.items()}
    return Layout(format.name.lower(), format, 1, address, inverted, source=None, type_id=None, body="")

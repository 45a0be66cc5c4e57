"""Checks bit planes: that a format's weights can be split, and that a layout splits them all alike."""

from collections.abc import Mapping, Sequence

import numpy as np
from lark import Token
from numpy.typing import NDArray

from layoutc.compiler.language.diagnostics import Mistake
from layoutc.compiler.model import Array, Format
from layoutc.compiler.planes import split_factor, why_not_split


def split_array(where: Token, format: Format) -> Array:
    if reason := why_not_split(format):
        raise Mistake(where, f"{format.name} cannot be split into bit planes: {reason}")
    return split_factor(format).array


def high_bits(written: Token, format: Format) -> int:
    array = split_array(written, format)
    if not 0 < int(written) < array.bits:
        raise Mistake(written, f"{array.name} has {array.bits} bits, so high must be from 1 to {array.bits - 1}")
    return int(written)


def low_bits(bars: Sequence[tuple[Token, int]], format: Format, address: Mapping[str, NDArray[np.int32]]) -> int:
    """How many of each weight's bits follow the bar. Each bar comes with the count of bits before it."""
    if not bars:
        return 0
    (bar, start), *others = bars
    if others:
        raise Mistake(others[0][0], "a layout has at most two planes; remove this bar")
    array = split_array(bar, format)
    for name in address:
        if name != array.name and (address[name] >= start).any():
            raise Mistake(bar, f"only low bits of {array.name} may follow the bar; move {name} before it")
    is_low = address[array.name] >= start
    count = int(is_low[0, 0].sum())
    if count == array.bits or (is_low != (np.arange(array.bits) < count)).any():
        raise Mistake(bar, f"the bar must part the same low bits of every {array.name} from its high ones")
    return count

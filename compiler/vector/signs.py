"""Signs that are bits: each is one stored bit, or the parity of several, and a register holds eight operands' worth."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from layoutc.compiler.ir.nodes import Value
from layoutc.compiler.ir.operations import LANE128
from layoutc.compiler.model import Factor
from layoutc.compiler.vector.gather import Element, Gatherer, Place


class SignBits(NamedTuple):
    plane: Value
    bit: int  # of each byte
    negative: bool  # where it is set


def sign_bits(gatherer: Gatherer, sign: Factor, elements: Sequence[Element]) -> SignBits | None:
    """None unless the bits lie alike in their bytes, and only the last of four weights needs a parity."""
    if sign.reading and elements[4].row == elements[0].row:
        return _zipped(gatherer, sign, elements)
    layout, places, kinds = gatherer.layout, [], set()
    for lane, element in enumerate(elements):
        rule = _parity_rule(sign, element.k if sign.reading else 0)
        if rule is None or not rule[0] or (len(rule[0]) > 1 and lane % 4 != 3):
            return None
        tile, row = divmod(element.row, layout.rows)
        addresses = layout.address[sign.array.name][row, element.k, rule[0]].tolist()
        flips = sum(layout.inverted[sign.array.name][row, element.k, rule[0]].tolist()) + rule[1]
        kinds |= {(address % 8, flips % 2 == 0) for address in addresses}
        places.append({Place(tile, address // 8) for address in addresses})
    alike = len(kinds) == 1 and len({len(own) > 1 for own in places[3::4]}) == 1
    return SignBits(_plane(gatherer, places), *kinds.pop()) if alike else None


def _zipped(gatherer: Gatherer, sign: Factor, eights: Sequence[Element]) -> SignBits | None:
    """Parities are found for four rows at once, in half the operations that two rows take."""
    rows = sorted({element.row ^ other for element in eights for other in (0, 2)})
    low, high = (
        sign_bits(gatherer, sign, [Element(row, each.k) for row in rows for each in eights[first : first + 4]])
        for first in (0, 4)
    )
    if low is None or high is None or low[1:] != high[1:]:
        return None
    return low._replace(plane=gatherer.build("zip_high" if eights[0].row & 2 else "zip_low", low.plane, high.plane))


def either(gatherer: Gatherer, bits: SignBits, positive: int, negative: int) -> Value:
    """One of two bytes in each lane. Four operands share the half of a byte that indexes the shuffle."""
    build, size = gatherer.build, gatherer.isa.vector_bytes
    half = build(f"shift_right{gatherer.shifted_bits}", bits.plane, 4) if bits.bit >= 4 else bits.plane
    if bits.bit < 4 or gatherer.shifted_bits > 8:
        half = build("and", half, build.constant([15] * size))
    table = [negative if (lane % LANE128 >> bits.bit % 4 & 1) == bits.negative else positive for lane in range(size)]
    return build("shuffle", build.constant(table), half)


@lru_cache(maxsize=1024)
def _parity_rule(sign: Factor, k: int) -> tuple[list[int], bool] | None:
    """The bits whose parity decides the sign at k, if any do, and whether it is negative without them."""
    negative = sign.integers(k) < 0
    bits = [bit for bit in range(sign.array.bits) if negative[1 << bit] != negative[0]]
    parity = sum((np.arange(len(negative)) >> bit & 1 for bit in bits), int(negative[0])) % 2
    return (bits, bool(negative[0])) if np.all(parity == negative) else None


def _plane(gatherer: Gatherer, places: list[set[Place]]) -> Value:
    """The xor of each lane's bytes. The bytes of a parity are spread over its word, which is then folded."""
    build = gatherer.build
    plane = _only(gatherer, {lane: min(own) for lane, own in enumerate(places) if len(own) == 1})
    parities = [lane for lane, own in enumerate(places) if len(own) > 1]
    if not parities:
        return plane
    folded = plane
    missing = {lane: sorted(places[lane] ^ places[lane - 1] ^ places[lane - 2] ^ places[lane - 3]) for lane in parities}
    for first in range(0, max(map(len, missing.values())), 4):
        spread = {lane - 3 + n: place for lane in parities for n, place in enumerate(missing[lane][first : first + 4])}
        folded = build("xor", folded, _only(gatherer, spread))
    for shift in (16, 8):
        folded = build("xor", folded, build("shift_signed32", folded, shift))
    if gatherer.isa.cheapest({True: {"insert_left32": 1}, False: {"shift_left32": 1, "or": 1}}):
        return build("insert_left32", plane, folded, 24)
    return build("or", plane, build("shift_left32", folded, 24))


def _only(gatherer: Gatherer, places: dict[int, Place]) -> Value:
    value, shuffled = gatherer.fetch(places)
    clean = shuffled or len(places) == gatherer.isa.vector_bytes
    return value if clean else gatherer.build("and", value, gatherer.mask_of_lanes(places))

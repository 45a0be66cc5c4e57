"""The factors of a formula as registers: as bytes, and as scales with one row a lane."""

from collections.abc import Sequence
from functools import cache, reduce

import numpy as np

from layoutc.compiler.ir.graph import Graph
from layoutc.compiler.ir.nodes import Value
from layoutc.compiler.ir.operations import LANE128
from layoutc.compiler.model import Factor, Layout
from layoutc.compiler.targets.target import VectorIsa
from layoutc.compiler.vector.digits import mask_of, positions
from layoutc.compiler.vector.entries import fetched
from layoutc.compiler.vector.gather import ZERO, Element, Gatherer

SMALLEST_POWER = 0x00400000  # 2 ** -127 is subnormal, so it is not just an exponent field
GREATEST_POWER = 0x7F000000  # 2 ** 127
SHIFTED_INTO_HALF = 256  # the bits of a ue4m3, read as the top of an f16, mean this many times less


def is_power(factor: Factor) -> bool:
    """Such a scale spans all of a float's range, so it multiplies last: no step before can overflow or vanish."""
    return factor.array.kind == "e8m0"


def fits_byte(factor: Factor) -> bool:
    if factor.is_float or factor.array.bits > 8:
        return False
    low, high = factor.bounds
    return (low >= 0 and high <= 255) or (low >= -128 and high <= 127)


def _place_among_four(factor: Factor, k: int) -> int:
    lowest = factor.array.digits[:2]
    return positions(lowest).index(k & mask_of(lowest))


class Factors(Gatherer):
    """`vector` numbers the groups of rows that fill the 32-bit lanes of one register."""

    def __init__(self, build: Graph, layout: Layout, isa: VectorIsa) -> None:
        super().__init__(build, layout, isa)
        # Every token asks for the same scales, and gathering them is the slowest part of lowering.
        self.scale, self._floats = cache(self._gather_scale), cache(self._gather_floats)

    def _gather_scale(self, factor: Factor, vector: int, ks: tuple[int, ...]) -> Value:
        """A factor that fits a byte, widened: at one k to 32 bits, or at two neighbouring ones to 16 bits each."""
        picks = [_place_among_four(factor, k) for k in ks]
        signed = not factor.is_float and factor.bounds[0] < 0
        width = 4 // len(ks)
        padding = [ZERO] * (width - 1)
        index = [
            byte
            for lane in range(self.isa.lanes)
            for pick in picks
            for byte in ([*padding, 4 * lane % LANE128 + pick] if signed else [4 * lane % LANE128 + pick, *padding])
        ]
        value = self.build("shuffle", self._four_scales(factor, vector, ks[0]), self.build.constant(index))
        return self.build(f"shift_signed{8 * width}", value, 8 * width - 8) if signed else value

    def spread(self, factor: Factor, negated: bool, elements: Sequence[Element]) -> Value:
        """A scale that fits a byte, for each of an operand's weights, which all lie among four of its own."""
        four = self._four_scales(factor, elements[0].row // self.isa.lanes, elements[0].k)
        if negated:
            four = self.build("subtract8", self.repeated(0), four)
        index = (4 * each.row % LANE128 + _place_among_four(factor, each.k) for each in elements)
        return self.build("shuffle", four, self.build.constant(index))

    def _four_scales(self, factor: Factor, vector: int, k: int) -> Value:
        """In each row's lane, the bytes of the scale at k and of its three neighbours."""
        lowest = factor.array.digits[:2]
        four = [k & ~mask_of(lowest) | low for low in (positions(lowest) * 4)[:4]]
        elements = [Element(row, k) for row in self.rows(vector) for k in four]
        return self._float_codes(factor, elements) if factor.is_float else self.bytes_of(factor, 0, elements)

    def _float_codes(self, factor: Factor, elements: Sequence[Element]) -> Value:
        """The seven bits of each ue4m3. One more than the code for "not a number" leaves 0 in them."""
        codes = self.bits(factor.array, elements)
        carried = self.build("subtract8", codes, self.build("greater8", codes, self.repeated(0x7E)))
        return self.build("and", carried, self.repeated(0x7F))

    def product(self, coefficient: float, factors: Sequence[Factor], vector: int, k: int) -> Value:
        """`coefficient` times factors that are not powers. The coarsest come first, so that their product is shared."""
        coefficient *= SHIFTED_INTO_HALF ** sum(factor.array.kind == "ue4m3" for factor in factors)
        values = [self.build("splat_float", float(coefficient))] if coefficient != 1 or not factors else []
        for factor in sorted(factors, key=lambda each: len(each.array.digits)):
            values.append(self._floats(factor, vector, k & mask_of(factor.array.digits)))
        return reduce(lambda a, b: self.build("float_multiply", a, b), values)

    def whole_product(self, coefficient: float, factors: Sequence[Factor], vector: int, k: int) -> Value:
        """The same of any factors, for a caller that can do without the ends of a float's range."""
        powers, others = list(filter(is_power, factors)), [factor for factor in factors if not is_power(factor)]
        value = self.product(coefficient * 2 ** len(powers), others, vector, k)
        for factor in powers:
            value = self.build("float_multiply", value, self.half_power(factor, vector, k & mask_of(factor.digits)))
        return value

    def half_power(self, factor: Factor, vector: int, k: int) -> Value:
        """Half of each scale, since the greatest, 2 ** 128, is no float."""
        return self._floats(factor, vector, k)

    def rows(self, vector: int) -> range:
        return range(vector * self.isa.lanes, (vector + 1) * self.isa.lanes)

    def bytes_of(self, factor: Factor, bias: int, elements: Sequence[Element]) -> Value:
        if factor.table is not None:
            return self.look_up(
                [entry + factor.offset - bias for entry in factor.table], self.bits(factor.array, elements)
            )
        # With its sign bit flipped, a signed number is an unsigned one less a constant.
        flip = 1 << factor.array.bits - 1 if factor.array.kind == "i" else 0
        addend = (factor.bounds[0] - bias) % 256
        if addend == 128:
            flip, addend = flip ^ 128, 0
        value = self.bits(factor.array, elements, flip)
        return self.add_to_bytes(value, addend)

    def add_to_bytes(self, value: Value, addend: int) -> Value:
        return self.build("add8", value, self.repeated(addend)) if addend % 256 else value

    def look_up(self, table: Sequence[int], index: Value) -> Value:
        def sixteen_entries(first: int) -> Value:
            entries = [*table[first : first + LANE128], *[0] * LANE128][:LANE128]
            return self.build.constant(entries * (self.isa.vector_bytes // LANE128))

        if len(table) <= LANE128:
            return self.build("shuffle", sixteen_entries(0), index)
        found = (
            self.build("look_up", sixteen_entries(i), self.add_to_bytes(index, -i))
            for i in range(0, len(table), LANE128)
        )
        return reduce(lambda a, b: self.build("or", a, b), found)

    def _gather_floats(self, factor: Factor, vector: int, k: int) -> Value:
        array, build = factor.array, self.build
        if array.kind in ("f16", "bf16"):
            return self.halves(array, self.rows(vector), k)
        if array.kind == "ue4m3":
            return build("halves_to_floats", build("shift_left32", self.scale(factor, vector, (k,)), 7))
        if factor.float_table:
            table = np.array(factor.float_table, "<f4").tobytes()
            return build("as_floats", fetched(self, table, array, [Element(row, k) for row in self.rows(vector)]))
        if fits_byte(factor):
            return build("to_floats", self.scale(factor, vector, (k,)))
        if factor.table is not None:
            return build("to_floats", self._wide_entries(factor, factor.table, vector, k))
        lanes = [Element(row, k, b) if 8 * b < array.bits else None for row in self.rows(vector) for b in range(4)]
        words = self.bits(array, lanes)
        if array.kind == "f32":
            return build("as_floats", words)
        if is_power(factor):
            whole = build("as_floats", build("max", build("shift_left32", words, 23), build("splat", SMALLEST_POWER)))
            half = build("as_ints", build("float_multiply", whole, build("splat_float", 0.5)))
            return build("as_floats", build("min", half, build("splat", GREATEST_POWER)))  # in place of infinity
        if array.kind == "i":
            words = build("shift_signed32", build("shift_left32", words, 32 - array.bits), 32 - array.bits)
        return build(
            "to_floats", build("add", words, build("splat", factor.offset % 2**32)) if factor.offset else words
        )

    def _wide_entries(self, factor: Factor, table: Sequence[int], vector: int, k: int) -> Value:
        """Looks up 32-bit entries a byte at a time."""
        index = self.bits(factor.array, [Element(row, k) for row in self.rows(vector) for _ in range(4)])
        found = (
            self.build(
                "and",
                self.look_up([entry + factor.offset >> shift for entry in table], index),
                self.build("splat", 0xFF << shift),
            )
            for shift in range(0, 32, 8)
        )
        return reduce(lambda a, b: self.build("or", a, b), found)

"""An operand as registers of bytes, in the lanes where a dot instruction wants them."""

from collections.abc import Sequence
from functools import reduce

from layoutc.compiler.ir.nodes import Value
from layoutc.compiler.model import Factor
from layoutc.compiler.vector.codebooks import codebook_bytes
from layoutc.compiler.vector.factors import Factors
from layoutc.compiler.vector.gather import Element
from layoutc.compiler.vector.operands import Operand, Piece
from layoutc.compiler.vector.signs import either, sign_bits


class Unpacker:
    """Each method gives `operand - bias`."""

    def __init__(self, factors: Factors) -> None:
        self.factors, self.build = factors, factors.build
        self.unsigned: dict[Value, tuple[Value, Value]] = {}  # for some results, their magnitudes and their signs
        self._negation = factors.isa.cheapest(
            {
                "copy_sign8": {"shuffle": 1, "copy_sign8": 1},
                "multiply8": {"shuffle": 1, "multiply8": 1},
                "negate_if8": {"negate_if8": 1},
            }
        )

    def fours(self, operand: Operand, bias: int, vector: int, ks: Sequence[int]) -> Value:
        """Lane r holds row r at four values of k."""
        return self._bytes(operand, bias, [Element(row, k) for row in self.factors.rows(vector) for k in ks])

    def eights(self, operand: Operand, bias: int, vector: int, ks: Sequence[int]) -> list[Value]:
        """Two rows at eight values of k in each 128-bit lane: rows 0 and 1 of every four, then rows 2 and 3."""
        halves = ([row for row in self.factors.rows(vector) if row & 2 == half] for half in (0, 2))
        return [self._bytes(operand, bias, [Element(row, k) for row in rows for k in ks]) for rows in halves]

    def sixteens(self, operand: Operand, bias: int, vector: int, ks: Sequence[int]) -> list[Value]:
        """A register of 128 bits for each row."""
        return [self._bytes(operand, bias, [Element(row, k) for k in ks]) for row in self.factors.rows(vector)]

    def _bytes(self, operand: Operand, bias: int, elements: Sequence[Element]) -> Value:
        if operand.scale:
            scales = self.factors.spread(operand.scale, operand.negated, elements)
            product = self.build("multiply8", self._bytes(Operand(operand.pieces), 0, elements), scales)
            return self.factors.add_to_bytes(product, -bias)
        ks = {element.k for element in elements}
        pieces = [piece for piece in operand.pieces if any(map(piece.serves, ks))]
        values = [self._piece(piece, 0 if number else -bias, elements) for number, piece in enumerate(pieces)]
        return reduce(lambda a, b: self.build("add8", a, b), values or [self.factors.repeated(-bias)])

    def _piece(self, piece: Piece, addend: int, elements: Sequence[Element]) -> Value:
        if not (piece.size and piece.sign):
            return self._factor(piece.factors[0], piece.multiplier, addend, elements)
        build, size = self.build, self._factor(piece.size, piece.multiplier, 0, elements)
        if self._negation != "negate_if8":
            sign = self._factor(piece.sign, 1, 0, elements)
            signed = build(self._negation, size, sign)
            if piece.size.bounds[0] >= 0 < piece.multiplier:
                self.unsigned[signed] = size, sign
        elif bits := sign_bits(self.factors, piece.sign, elements):
            plane = bits.plane if bits.negative else build("xor", bits.plane, self.factors.repeated(0xFF))
            signed = build("negate_if8", size, plane, self.factors.repeated(1 << bits.bit))
        else:
            signed = build("negate_if8", size, self._factor(piece.sign, 1, 0, elements), self.factors.repeated(0x80))
        return self.factors.add_to_bytes(signed, addend)

    def _factor(self, factor: Factor, multiplier: int, addend: int, elements: Sequence[Element]) -> Value:
        if factor.is_sign and (bits := sign_bits(self.factors, factor, elements)):
            return either(self.factors, bits, addend + multiplier, addend - multiplier)
        if factor.reading:
            return codebook_bytes(self.factors, factor, multiplier, addend, elements)
        if multiplier == 1:
            return self.factors.bytes_of(factor, -addend, elements)
        table = (factor.integers(0) * multiplier + addend).tolist()
        return self.factors.look_up(table, self.factors.bits(factor.array, elements))

"""Divides a formula into products: scales, times at most one operand of a dot instruction."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from layoutc.compiler.model import Factor, Format, Term

_BYTE_MAX = 127


@dataclass(frozen=True)
class Piece:
    """`multiplier * size * sign`, where either factor may be missing."""

    size: Factor | None
    sign: Factor | None = None
    multiplier: int = 1

    @property
    def factors(self) -> tuple[Factor, ...]:
        return tuple(filter(None, (self.size, self.sign)))

    @property
    def bounds(self) -> tuple[int, int]:
        ends = [self.multiplier * end for end in (self.size.bounds if self.size else (1,))]
        ends += [-end for end in ends] if self.sign else []
        return min(ends), max(ends)

    def serves(self, k: int) -> bool:
        return not (self.size and self.size.reading) or self.size.reading.column(k) is not None


@dataclass(frozen=True)
class Operand:
    """A sum of pieces, perhaps times an integer scale, which becomes one byte for each weight."""

    pieces: tuple[Piece, ...]
    scale: Factor | None = None
    negated: bool = False  # of the scale

    @staticmethod
    def of(factor: Factor) -> "Operand":
        return Operand((Piece(factor),))

    @property
    def factors(self) -> tuple[Factor, ...]:
        return tuple(factor for piece in self.pieces for factor in piece.factors)

    @property
    def lone(self) -> Factor | None:
        """Its factor, if it is no more than an array or a table."""
        return self.factors[0] if len(self.factors) == 1 and not (self.factors[0].reading or self.scale) else None

    @property
    def has_codebook(self) -> bool:
        return any(piece.size and piece.size.reading for piece in self.pieces)

    @cached_property
    def bounds(self) -> tuple[int, int]:
        if self.scale:
            sign = -1 if self.negated else 1
            corners = [sign * a * b for a in self.scale.bounds for b in Operand(self.pieces).bounds]
            return min(corners), max(corners)
        top = max(digit for factor in self.factors for digit in (0, *factor.digits))
        ends = [piece.bounds for piece in self.pieces]
        serving = {tuple(piece.serves(k) for piece in self.pieces) for k in range(2 << top)}
        met = [[pair for pair, serves in zip(ends, each, strict=True) if serves] for each in serving]
        return min(sum(low for low, _ in each) for each in met), max(sum(high for _, high in each) for each in met)

    def times(self, multiple: int) -> "Operand":
        return Operand(tuple(replace(piece, multiplier=piece.multiplier * multiple) for piece in self.pieces))

    def place(self, k: int) -> tuple[int, int]:
        """Sorts together the weights that one stored byte holds, so that it need not stay in a register for long."""
        for number, size in enumerate(piece.size for piece in self.pieces):
            if size and size.reading and size.array.per_weight and size.reading.column(k) is not None:
                return number, sum(k & 1 << digit for digit in size.array.digits) // 16
        return 0, 0


@dataclass(frozen=True)
class Product:
    coefficient: float
    scales: tuple[Factor, ...]
    operand: Operand | None = None


def products_of(format: Format) -> list[Product]:
    """Terms join a codebook's if only small integers tell them apart: adding bytes is cheaper than another sum."""
    products: list[Product] = []
    for product in sorted(
        map(_product, format.terms), key=lambda each: not (each.operand and each.operand.has_codebook)
    ):
        for number, earlier in enumerate(products):
            if joined := _joined(earlier, product):
                products[number] = joined
                break
        else:
            products.append(product)
    return products


def folded(product: Product, scales: Iterable[Factor]) -> Product:
    """With one of these scales multiplied into its operand, if the results span a byte. Signed bytes come first."""
    if product.operand is None:
        return product
    finest_first = sorted(scales, key=lambda scale: -len(scale.digits))
    for scale in (scale for scale in finest_first if scale.digits):
        plain, negated = (Operand(product.operand.pieces, scale, negated) for negated in (False, True))
        signed = [each for each in (plain, negated) if each.bounds[0] >= -_BYTE_MAX - 1 and each.bounds[1] <= _BYTE_MAX]
        if plain.bounds[1] - plain.bounds[0] <= 2 * _BYTE_MAX + 1:
            operand, others = (*signed, plain)[0], list(product.scales)
            others.remove(scale)
            return Product(-product.coefficient if operand.negated else product.coefficient, tuple(others), operand)
    return product


def _product(term: Term) -> Product:
    weights = sorted((factor for factor in term.factors if factor.per_weight), key=lambda factor: factor.is_sign)
    scales = tuple(factor for factor in term.factors if not factor.per_weight)
    operand = Operand((Piece(weights[0], weights[1] if weights[1:] else None),)) if weights else None
    return Product(term.coefficient, scales, operand)


def _joined(first: Product, second: Product) -> Product | None:
    if not first.operand or not first.operand.has_codebook or Counter(first.scales) - Counter(second.scales):
        return None
    match list((Counter(second.scales) - Counter(first.scales)).elements()), second.operand:
        case [], Operand(pieces=(piece,)) as operand if operand.has_codebook:
            pass
        case [sign], None if sign.is_sign:
            piece = Piece(None, sign)
        case _:
            return None
    over, under = (second.coefficient / first.coefficient).as_integer_ratio()
    if max(abs(over), under) > _BYTE_MAX:
        return None
    whole = Operand((*first.operand.times(under).pieces, replace(piece, multiplier=over)))
    return Product(first.coefficient / under, first.scales, whole) if max(map(abs, whole.bounds)) <= _BYTE_MAX else None

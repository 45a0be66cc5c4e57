"""Multiplies a formula out to a sum of products. `(array + integer)` stays one factor; all else is distributed."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from lark import Token

from layoutc.compiler.language import limits, syntax
from layoutc.compiler.language.diagnostics import Diagnostics, Mistake, unknown
from layoutc.compiler.model import Array, Factor, Term


class _Symbol(NamedTuple):
    """A factor by name, which is far cheaper to hash and to sort than one that holds its table."""

    array: str
    table: str = ""
    offset: int = 0


_Polynomial = dict[tuple[_Symbol, ...], float]  # the coefficient of each product


@dataclass(frozen=True)
class Expander:
    arrays: Mapping[str, Array | None]
    tables: Mapping[str, tuple[int, ...] | None]
    diagnostics: Diagnostics

    def terms(self, formula: syntax.Formula) -> tuple[Term, ...]:
        errors_before = self.diagnostics.count
        polynomial = self._sum(formula.sum, formula.keyword)
        terms = tuple(Term(coefficient, self._factors(symbols)) for symbols, coefficient in polynomial.items())
        for term in terms:
            _check_term(term, formula.keyword)
        complete = self.diagnostics.count == errors_before and all([*self.arrays.values(), *self.tables.values()])
        if complete and not any(factor.array.per_weight for term in terms for factor in term.factors):
            raise Mistake(formula.keyword, "the formula needs an array that differs between weights, like `u4 q [k];`")
        return terms

    def _factors(self, symbols: tuple[_Symbol, ...]) -> tuple[Factor, ...]:
        """In the order in which their arrays were declared."""
        symbols = tuple(sorted(symbols, key=lambda symbol: (symbol.offset, self.tables.get(symbol.table) or ())))
        return tuple(
            Factor(array, symbol.offset, self.tables.get(symbol.table))
            for array in self.arrays.values()
            for symbol in symbols
            if array and symbol.array == array.name
        )

    def _sum(self, written: syntax.Sum, where: Token) -> _Polynomial:
        total: _Polynomial = {}
        for sign, operands in written.products:
            product: _Polynomial = {(): float(sign)}
            for operand in operands:
                product = _multiply(product, self._operand(operand, where), where)
            total = _collect([*total.items(), *product.items()], where)
        return self._fold_offset(total)

    def _fold_offset(self, polynomial: _Polynomial) -> _Polynomial:
        """Makes one factor of `array + integer` or `integer - array`."""
        if sorted(map(len, polynomial)) != [0, 1]:
            return polynomial
        (symbol,) = max(polynomial, key=len)
        array, sign = self.arrays[symbol.array], polynomial[symbol,]
        offset = symbol.offset + sign * polynomial[()]
        if array and not array.is_float and abs(sign) == 1 and offset.is_integer() and abs(offset) <= limits.CONSTANT:
            return {(symbol._replace(offset=int(offset)),): sign}
        return polynomial

    def _operand(self, operand: Token | syntax.Mention | syntax.Sum, where: Token) -> _Polynomial:
        if isinstance(operand, syntax.Sum):
            return self._sum(operand, where)
        if isinstance(operand, Token):
            return {(): float(operand)}
        with self.diagnostics.recovering():
            if symbol := self._symbol(operand):
                return {(symbol,): 1.0}
        return {}  # the error is on record; zero lets the rest of the formula be checked

    def _symbol(self, variable: syntax.Mention) -> _Symbol | None:
        name = variable.name
        if variable.index is None:
            if name in self.tables:
                raise Mistake(name, f"{name} is a table; say what to look up, as in {name}[q]")
            array = self._array(name)
            return _Symbol(array.name) if array else None
        if name in self.arrays:
            raise Mistake(name, f"{name} is an array and takes no index; write just {name}")
        if name not in self.tables:
            raise unknown("table", name, self.tables)
        table, array = self.tables[name], self._array(variable.index)
        if table is None or array is None:
            return None
        if array.kind != "u":
            raise Mistake(variable.index, f"a table's index must be unsigned (uN), and {array.name} is not")
        if len(table) != 1 << array.bits:
            raise Mistake(name, f"{name} has {len(table)} entries, but {array.name} has {1 << array.bits} values")
        first_alike = next(other for other, entries in self.tables.items() if entries == table)
        return _Symbol(array.name, first_alike)

    def _array(self, name: Token) -> Array | None:
        if name not in self.arrays:
            raise unknown("array", name, self.arrays)
        return self.arrays[name]


def _multiply(left: _Polynomial, right: _Polynomial, where: Token) -> _Polynomial:
    return _collect(((tuple(sorted(a + b)), left[a] * right[b]) for a in left for b in right), where)


def _collect(products: Iterable[tuple[tuple[_Symbol, ...], float]], where: Token) -> _Polynomial:
    total: _Polynomial = {}
    for factors, coefficient in products:
        total[factors] = total.get(factors, 0.0) + coefficient
        if len(factors) > limits.FACTORS:
            raise Mistake(where, f"a term of the formula may have at most {limits.FACTORS} factors")
        if len(total) > limits.TERMS:
            raise Mistake(where, f"the formula, multiplied out, may have at most {limits.TERMS} terms")
    return {factors: coefficient for factors, coefficient in total.items() if coefficient}


def _check_term(term: Term, where: Token) -> None:
    per_weight = [factor.array.name for factor in term.factors if factor.array.per_weight]
    if len(per_weight) > 1:
        cause = f"{' and '.join(per_weight)} differ between weights, and a product may hold only one such"
        raise Mistake(where, f"{cause}; store them as one array, and list the products in a table")
    if not 1 / limits.COEFFICIENT <= abs(term.coefficient) <= limits.COEFFICIENT:
        limit = f"{limits.COEFFICIENT:.1e}"
        raise Mistake(where, f"the coefficient {term.coefficient:g} must lie between 1/{limit} and {limit} in size")
    integers = [factor for factor in term.factors if not factor.array.is_float]
    if math.prod(max(1, *map(abs, factor.bounds)) for factor in integers) > limits.INTEGER_PRODUCT:
        product = "*".join(factor.array.name for factor in integers)
        raise Mistake(where, f"{product} can exceed {limits.INTEGER_PRODUCT}; use narrower integers or a float scale")

"""Multiplies a formula out to a sum of products. `(array + integer)` stays one factor; all else is distributed."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from lark import Token

from layoutc.compiler.language import digits, limits, syntax
from layoutc.compiler.language.diagnostics import Diagnostics, Mistake, unknown
from layoutc.compiler.language.tables import Table, length_of
from layoutc.compiler.model import Array, Codebook, Factor, Reading, Term

_SHUFFLED_BITS = 4  # a table of such an index fits a register


class _Symbol(NamedTuple):
    """A factor by name, which is far cheaper to hash and to sort than one that holds its table."""

    array: str
    table: str = ""
    offset: int = 0
    step: int = 1  # times the array
    digits: tuple[int, ...] = ()  # of a column
    first: int = 0


_Polynomial = dict[tuple[_Symbol, ...], float]  # the coefficient of each product


@dataclass(frozen=True)
class Expander:
    arrays: Mapping[str, Array | None]
    tables: Mapping[str, Table | None]
    axes: digits.Axes
    diagnostics: Diagnostics
    tabulates: bool = False  # even without a codebook

    def terms(self, formula: syntax.Formula) -> tuple[Term, ...]:
        errors_before = self.diagnostics.count
        polynomial = self._sum(formula.sum, formula.keyword)
        merged: dict[tuple[Factor, ...], float] = {}  # two spellings may give one factor
        for symbols, coefficient in polynomial.items():
            factors = self._factors(symbols)
            merged[factors] = merged.get(factors, 0.0) + coefficient
        terms = tuple(Term(coefficient, factors) for factors, coefficient in merged.items() if coefficient)
        if not self.tabulates and self.diagnostics.count == errors_before and any(map(_crowded, terms)):
            return replace(self, tabulates=True).terms(formula)
        for term in terms:
            _check_term(term, formula.keyword)
        looked_up = {factor.written_table for term in terms for factor in term.factors}
        if len(looked_up - {None}) > limits.TABLES:
            cause = "each factor such as (2*s + 1) counts as one"
            raise Mistake(formula.keyword, f"a format may have at most {limits.TABLES} tables, and {cause}")
        complete = self.diagnostics.count == errors_before and all([*self.arrays.values(), *self.tables.values()])
        if complete and not any(factor.per_weight for term in terms for factor in term.factors):
            raise Mistake(formula.keyword, "the formula needs an array that differs between weights, like `u4 q [k];`")
        return terms

    def _factors(self, symbols: tuple[_Symbol, ...]) -> tuple[Factor, ...]:
        """In the order in which their arrays were declared."""

        def order(factor: Factor) -> tuple[object, ...]:
            looked_up = factor.table or (), factor.floats or (), [factor.reading] if factor.reading else []
            return list(self.arrays).index(factor.array.name), factor.offset, *looked_up

        return tuple(sorted(map(self._factor, symbols), key=order))

    def _factor(self, symbol: _Symbol) -> Factor:
        array, table = self.arrays[symbol.array], self.tables.get(symbol.table)
        assert array
        if isinstance(table, Codebook):
            return Factor(array, reading=Reading(table, symbol.digits, symbol.first))
        if symbol.step != 1:
            return Factor(array, table=tuple(symbol.step * each + symbol.offset for each in range(1 << array.bits)))
        return Factor(array, symbol.offset, table.integers, table.floats) if table else Factor(array, symbol.offset)

    def _sum(self, written: syntax.Sum, where: Token) -> _Polynomial:
        total: _Polynomial = {}
        for sign, operands in written.products:
            product: _Polynomial = {(): float(sign)}
            for operand in operands:
                product = _multiply(product, self._operand(operand, where), where)
            total = _collect([*total.items(), *product.items()], where)
        return self._fold_offset(total)

    def _fold_offset(self, polynomial: _Polynomial) -> _Polynomial:
        """Makes one factor of `array + integer`, `integer - array` or `integer*array + integer`."""
        if sorted(map(len, polynomial)) != [0, 1]:
            return polynomial
        (symbol,) = max(polynomial, key=len)
        factor, step, constant = self._factor(symbol), polynomial[symbol,], polynomial[()]
        if factor.is_float or factor.reading or symbol.step != 1:
            return polynomial
        offset = symbol.offset + step * constant
        if abs(step) == 1 and offset.is_integer() and abs(offset) <= limits.CONSTANT:
            return {(symbol._replace(offset=int(offset)),): step}
        # Released formats keep their terms. So only beside a codebook, or where the formula would be refused otherwise.
        wanted = self.tabulates or any(isinstance(table, Codebook) for table in self.tables.values())
        small = factor == Factor(factor.array) and factor.array.kind == "u" and factor.array.bits <= _SHUFFLED_BITS
        whole = step.is_integer() and constant.is_integer()
        if wanted and small and whole and abs(step) * factor.bounds[1] + abs(constant) <= limits.CONSTANT:
            return {(symbol._replace(offset=int(constant), step=int(step)),): 1.0}
        return polynomial

    def _operand(self, operand: Token | syntax.Mention | syntax.Sum, where: Token) -> _Polynomial:
        if isinstance(operand, syntax.Sum):
            return self._sum(operand, where)
        if isinstance(operand, Token):
            return {(): float(operand)}
        with self.diagnostics.recovering():
            return self._mention(operand)
        return {}  # the error is on record; zero lets the rest of the formula be checked

    def _mention(self, variable: syntax.Mention) -> _Polynomial:
        name = variable.name
        if variable.index is None:
            if name in self.tables:
                raise Mistake(name, f"{name} is a table; say what to look up, as in {name}[q]")
            array = self._array(name)
            return {(_Symbol(array.name),): 1.0} if array else {}
        if name in self.arrays:
            raise Mistake(name, f"{name} is an array and takes no index; write just {name}")
        if name not in self.tables:
            raise unknown("table", name, self.tables)
        table, array = self.tables[name], self._array(variable.index)
        if table is None or array is None:
            return {}
        if array.kind != "u":
            raise Mistake(variable.index, f"a table's index must be unsigned (uN), and {array.name} is not")
        if length_of(table) != 1 << array.bits:
            raise Mistake(name, f"{name} has {length_of(table)} entries, but {array.name} has {1 << array.bits} values")
        first_alike = next(other for other, entries in self.tables.items() if entries == table)
        symbol = _Symbol(array.name, first_alike)
        if isinstance(table, Codebook):
            return {(self._with_column(symbol, table, variable),): 1.0}
        if variable.column:
            raise Mistake(variable.column.digits.first, f"{name} has no rows, so it takes just one index")
        return {(symbol,): table.unit}

    def _with_column(self, symbol: _Symbol, codebook: Codebook, variable: syntax.Mention) -> _Symbol:
        name, column = variable.name, variable.column
        if column is None:
            raise Mistake(name, f"{name} has rows; say which digits pick a number, as in {name}[{symbol.array}][k2:0]")
        places = tuple(sorted(digit.place for digit in digits.resolve([column.digits], self.axes)))
        if not -codebook.width < column.first < 1 << len(places):
            raise Mistake(column.digits.first, f"this lies outside the {codebook.width} columns of {name} for every k")
        return symbol._replace(digits=places, first=column.first)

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


def _crowded(term: Term) -> bool:
    per_weight = [factor for factor in term.factors if factor.per_weight]
    return len(per_weight) > 1 + any(factor.is_sign for factor in per_weight)


def _check_term(term: Term, where: Token) -> None:
    if _crowded(term):
        names = " and ".join(factor.array.name for factor in term.factors if factor.per_weight)
        cause = f"{names} differ between weights, and a product may hold only one such, beside a table of 1 and -1"
        if any(factor.reading for factor in term.factors):
            cause += " (a codebook always counts as one)"
        raise Mistake(where, f"{cause}; store them as one array, and list the products in a table")
    if not 1 / limits.COEFFICIENT <= abs(term.coefficient) <= limits.COEFFICIENT:
        limit = f"{limits.COEFFICIENT:.1e}"
        raise Mistake(where, f"the coefficient {term.coefficient:g} must lie between 1/{limit} and {limit} in size")
    integers = [factor for factor in term.factors if not factor.is_float]
    if math.prod(max(1, *map(abs, factor.bounds)) for factor in integers) > limits.INTEGER_PRODUCT:
        product = "*".join(factor.array.name for factor in integers)
        raise Mistake(where, f"{product} can exceed {limits.INTEGER_PRODUCT}; use narrower integers or a float scale")

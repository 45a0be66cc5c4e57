"""Checks a format's declaration."""

import re
from typing import cast

from lark import Token

from layoutc.compiler.language import digits, limits, syntax
from layoutc.compiler.language.diagnostics import Diagnostics, Mistake, power_of_two, suggestion
from layoutc.compiler.language.formula import Expander
from layoutc.compiler.language.tables import Table, check_codebook, check_table
from layoutc.compiler.model import Array, Codebook, Format, Kind

_FLOAT_BITS = {"f16": 16, "bf16": 16, "f32": 32, "e8m0": 8, "e4m3": 8, "ue4m3": 8}
_RESERVED = ("format", "layout")


def check_format(declaration: syntax.FormatDeclaration, diagnostics: Diagnostics) -> Format | None:
    """The format, or None if it has errors."""
    errors_before = diagnostics.count
    name = declaration.name
    _check_new_name(name, [])
    block_size = power_of_two("the block size", declaration.block_size, limits.MIN_BLOCK_SIZE, limits.BLOCK_SIZE)
    axes = {"k": block_size.bit_length() - 1}
    # None stands for a name whose declaration has an error.
    arrays: dict[str, Array | None] = {}
    tables: dict[str, Table | None] = {}
    for member in declaration.members:
        with diagnostics.recovering():
            if isinstance(member, syntax.Arrays):
                for array_name in member.names:
                    _check_new_name(array_name, [*arrays, *tables])
                    arrays[str(array_name)] = None
                    _check_count(array_name, "arrays", len(arrays), limits.ARRAYS)
                arrays |= _arrays(member, axes)
            elif isinstance(member, syntax.Table | syntax.Codebook):
                _check_new_name(member.name, [*arrays, *tables])
                tables[str(member.name)] = None
                _check_count(member.name, "tables", len(tables), limits.TABLES)
                held = sum(len(table.picks) for table in tables.values() if isinstance(table, Codebook))
                tables[member.name] = (
                    check_codebook(member, held) if isinstance(member, syntax.Codebook) else check_table(member)
                )
    terms = Expander(arrays, tables, axes, diagnostics).terms(_only_formula(declaration))
    if diagnostics.count > errors_before:
        return None
    checked = tuple(array for array in arrays.values() if array)
    bits = sum(array.bits << len(array.digits) for array in checked)
    if bits % 8:
        raise Mistake(name, f"a block of {name} has {bits} bits, not whole bytes; pad it with `u{-bits % 8} spare;`")
    return Format(str(name), block_size, checked, terms)


def _check_new_name(name: Token, taken: list[str]) -> None:
    if name in taken:
        raise Mistake(name, f"{name} is declared twice")
    if name in _RESERVED:
        raise Mistake(name, f"{name} is a keyword; choose another name")


def _check_count(where: Token, what: str, count: int, limit: int) -> None:
    if count > limit:
        raise Mistake(where, f"a format may have at most {limit} {what}")


def _only_formula(declaration: syntax.FormatDeclaration) -> syntax.Formula:
    formulas = [member for member in declaration.members if isinstance(member, syntax.Formula)]
    if not formulas:
        raise Mistake(declaration.name, f"{declaration.name} has no formula; add one such as `value = d*q;`")
    if len(formulas) > 1:
        raise Mistake(formulas[1].keyword, f"{declaration.name} already has a formula")
    return formulas[0]


def _arrays(member: syntax.Arrays, axes: digits.Axes) -> dict[str, Array]:
    kind, bits = _element_type(member.type)
    places = tuple(sorted(digit.place for digit in digits.resolve(member.digits or (), axes)))
    return {str(name): Array(str(name), kind, bits, places) for name in member.names}


def _element_type(word: Token) -> tuple[Kind, int]:
    if word in _FLOAT_BITS:
        return cast(Kind, str(word)), _FLOAT_BITS[word]
    match = re.fullmatch(r"([ui])(\d+)", word)
    if not match:
        ending = suggestion(word, [*_FLOAT_BITS, "u4", "u8", "i8"], f"; the types are uN, iN, {', '.join(_FLOAT_BITS)}")
        raise Mistake(word, f"{word} is not a type{ending}")
    if not 1 <= int(match[2]) <= limits.INTEGER_BITS:
        raise Mistake(word, f"an integer has 1 to {limits.INTEGER_BITS} bits, not {match[2]}")
    return cast(Kind, match[1]), int(match[2])

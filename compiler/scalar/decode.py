"""Evaluates the formula for one row of a tile, as far as it can be without activations, and dequantize_row."""

from collections.abc import Callable, Sequence
from itertools import groupby
from math import isnan

from layoutc.compiler.model import Codebook, Factor, Format, Layout
from layoutc.compiler.scalar.fields import emit_fields, field_name
from layoutc.compiler.scalar.repack import join_tile
from layoutc.compiler.scalar.terms import ALIGNMENT, Product, integer_bytes, products_of
from layoutc.compiler.scalar.text import braces, linear, loop, number_rows, paragraphs

_Table = tuple[float, ...] | Codebook
_Index = Callable[[Sequence[int]], str]  # from an array's digits to the C index of the element in hand
_FLOAT_TYPES = {4: "float", 8: "double"}


def _integer_type(magnitude: int, fewest_bytes: int = 2) -> str:
    return f"int{8 * max(integer_bytes(magnitude), fewest_bytes)}_t"


def emit_dequantize(layout: Layout) -> str:
    format = layout.format
    products = products_of(format)
    tables = list(dict.fromkeys(filter(None, map(_table_of, format.factors))))
    members = [f"_Alignas({ALIGNMENT}) {member};" for each in products for member in _members(each)]
    body = ["struct terms *const t = terms;", "struct fields f;", "read_fields(&f, tile, row);"]
    body += [line for each in products for line in _evaluate(format, each, tables)]
    return paragraphs(
        emit_fields(layout),
        [line for number, table in enumerate(tables) for line in _table(number, table)],
        ["/* A weight is the sum of scale * whole over the terms. */", *braces("struct terms", members, ";")],
        braces("static void read_terms(void *restrict terms, const uint8_t *restrict tile, int row)", body),
        _dequantize_row(layout, products),
    )


def _members(product: Product) -> tuple[str, str]:
    whole = f"int{8 * product.whole_bytes}_t whole{product.number}[{1 << len(product.whole_digits)}]"
    scale = f"{_FLOAT_TYPES[product.scale_bytes]} scale{product.number}[{1 << len(product.scale_digits)}]"
    return whole, scale


def _table_of(factor: Factor) -> _Table | None:
    return factor.reading.codebook if factor.reading else factor.float_table or factor.table


def _table(number: int, table: _Table) -> list[str]:
    entries: Sequence[object]
    if isinstance(table, Codebook):
        kind, entries = _integer_type(max(map(abs, table.levels)), fewest_bytes=1), table.rows.ravel().tolist()
    elif isinstance(table[0], float):
        kind, entries = "float", ['__builtin_nanf("")' if isnan(entry) else f"{entry}f" for entry in table]
    else:
        kind, entries = _integer_type(int(max(map(abs, table)))), list(table)
    return braces(f"static const {kind} codebook{number}[] =", number_rows(entries), ";")


def _evaluate(format: Format, product: Product, tables: list[_Table]) -> list[str]:
    kind, scale_type = f"int{8 * product.whole_bytes}_t", _FLOAT_TYPES[product.scale_bytes]

    def value(factor: Factor, index: _Index) -> str:
        array = factor.array
        stored = f"f.{field_name(format, array)}[{index(array.digits)}]"
        offset, table = factor.offset, _table_of(factor)
        if reading := factor.reading:
            column, width = linear([(1, index(reading.digits)), (-reading.first, "")]), reading.codebook.width
            stored = f"codebook{tables.index(reading.codebook)}[{width} * {stored} + {column}]"
            stored = f"((unsigned)({column}) < {width} ? {stored} : 0)" if reading.has_gaps else stored
        elif table:
            stored = f"codebook{tables.index(table)}[{stored}]"
        elif array.is_float:
            stored = f"{array.kind}_value({stored})"
        elif array.kind == "i":
            sign = 1 << array.bits - 1
            stored, offset = f"({stored} ^ {sign:#x})", offset - sign
        stored = f"(int64_t){stored}" if kind == "int64_t" and not factor.is_float else stored
        return f"({stored} {'-' if offset < 0 else '+'} {abs(offset)})" if offset else stored

    def whole(index: _Index) -> str:
        values = " * ".join(value(factor, index) for factor in product.integers) or "1"
        return f"t->whole{product.number}[{index(product.whole_digits)}] = ({kind})({values});"

    def scale(index: _Index) -> str:
        values = " * ".join([repr(float(product.term.coefficient)), *(value(each, index) for each in product.floats)])
        return f"t->scale{product.number}[{index(product.scale_digits)}] = ({scale_type})({values});"

    columns = [factor.reading.digits for factor in product.integers if factor.reading]
    return [
        *_for_each_k(product.whole_digits, [factor.array.digits for factor in product.integers] + columns, whole),
        *_for_each_k(product.scale_digits, [factor.array.digits for factor in product.floats], scale),
    ]


def _dequantize_row(layout: Layout, products: list[Product]) -> list[str]:
    format = layout.format

    def weight(index: _Index) -> str:
        terms = (
            f"t.scale{each.number}[{index(each.scale_digits)}] * "
            f"(float)t.whole{each.number}[{index(each.whole_digits)}]"
            for each in products
        )
        return f"y[{index(range(format.k_digits))}] = " + " +\n    ".join(terms) + ";"

    read = [digits for each in products for digits in (each.scale_digits, each.whole_digits)]
    if layout.low_bits:
        planes, start, joining = "const void *high, const void *low", "joined", join_tile(layout, "tile")
    else:
        planes, start, joining = "const void *w", f"(const uint8_t *)w + tile * {layout.tile_bytes}", []
    per_block = [
        *joining,
        "struct terms t;",
        f"read_terms(&t, {start}, (int)(row % {layout.rows}));",
        *_for_each_k(range(format.k_digits), read, weight),
        f"y += {format.block_size};",
    ]
    body = [
        f"const int64_t blocks = k / {format.block_size}, first = row / {layout.rows} * blocks;",
        *braces("for (int64_t tile = first; tile < first + blocks; tile++)", per_block),
    ]
    return braces(f"static void dequantize_row(float *y, {planes}, int64_t row, int64_t k)", body)


def _for_each_k(digits: range, read: Sequence[Sequence[int]], statement: Callable[[_Index], str]) -> list[str]:
    """Runs a statement for every value of some top digits of k.

    Along the inner loop each array that it reads is either constant or contiguous, so that it vectorises.
    """
    split = digits.start
    while split < digits.stop and all((split in each) == (digits.start in each) for each in read):
        split += 1
    has_outer = split < digits.stop

    def index(own: Sequence[int]) -> str:
        addends = _gather_digits(own, range(split, digits.stop)) + (["j"] if digits.start in own else [])
        return " + ".join(addends) or "0"

    lines = statement(index).splitlines()
    if split > digits.start:
        lines = loop("j", 1 << split - digits.start, lines)
    return loop("i", 1 << digits.stop - split, lines) if has_outer else lines


def _gather_digits(own: Sequence[int], held: range) -> list[str]:
    """The addends of an element's index that come from `i`, which holds some top digits of k."""
    addends = []
    outer = [(digit - held.start, position) for position, digit in enumerate(own) if digit in held]
    for _, neighbours in groupby(outer, lambda pair: pair[0] - pair[1]):
        span = list(neighbours)
        digit, position = span[0]
        field = f"(i >> {digit})" if digit else "i"
        if digit + len(span) < len(held):
            field = f"({field} & {(1 << len(span)) - 1})"
        addends.append(linear([(1 << position, field)]))
    return addends

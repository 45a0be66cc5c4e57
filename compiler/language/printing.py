"""Writes formats and layout bodies in one fixed style, without their comments."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from textwrap import wrap

from layoutc.compiler.language import digits, syntax
from layoutc.compiler.model import Array, Codebook, Factor, Format, Term

_WIDTH = 100
_INDENT = "  "
_Table = tuple[float, ...] | Codebook
_TableNames = Mapping[_Table, str]


def format_text(format: Format) -> str:
    lines = []
    for (type_name, places), arrays in groupby(format.arrays, lambda array: (_type_name(array), array.digits)):
        spelt = digits.spell((digits.Digit("k", place) for place in reversed(places)), {"k": format.k_digits})
        lines.append(f"{type_name} {', '.join(array.name for array in arrays)}" + (f" [{spelt}]" if spelt else ""))
    tables = _table_names(format)
    lines += [table_text(name, table) for table, name in tables.items()]
    formula = " ".join(_term(term, tables) for term in format.terms)
    lines.append("value = " + (formula[2:] if formula[0] == "+" else f"-{formula[2:]}"))
    return f"format {format.name}[{format.block_size}] {{\n" + "".join(f"{_INDENT}{line};\n" for line in lines) + "}\n"


def table_text(name: str, table: _Table) -> str:
    if not isinstance(table, Codebook):
        return f"table {name} = {' '.join(map(str, table))}"
    picks = table.picks.hex()[1::2]
    rows = " ".join(picks[start : start + table.width] for start in range(0, len(picks), table.width))
    head = f"table {name} of {' '.join(map(str, table.levels))} ="
    return f"\n{_INDENT * 2}".join([head, *wrap(rows, _WIDTH)])


def _type_name(array: Array) -> str:
    return array.kind if array.is_float else f"{array.kind}{array.bits}"


def _table_names(format: Format) -> _TableNames:
    tables = dict.fromkeys(factor.written_table for factor in format.factors if factor.written_table)
    taken = {array.name for array in format.arrays}
    names = (f"T{number or ''}" for number in range(len(taken) + len(tables)))
    return dict(zip(tables, (name for name in names if name not in taken), strict=False))


def _term(term: Term, tables: _TableNames) -> str:
    factors = [_factor(factor, tables) for factor in term.factors]
    if abs(term.coefficient) != 1 or not factors:
        factors.insert(0, repr(abs(term.coefficient)).removesuffix(".0"))
    return ("- " if term.coefficient < 0 else "+ ") + "*".join(factors)


def _factor(factor: Factor, tables: _TableNames) -> str:
    table = factor.written_table
    text = f"{tables[table]}[{factor.array.name}]" if table else factor.array.name
    if reading := factor.reading:
        less = f" {'-' if reading.first > 0 else '+'} {abs(reading.first)}" if reading.first else ""
        return f"{text}[k{reading.digits[-1]}:{reading.digits[0]}{less}]"
    return f"({text} {'-' if factor.offset < 0 else '+'} {abs(factor.offset)})" if factor.offset else text


def body_text(sections: Iterable[syntax.Section], axes: digits.Axes) -> str:
    """What stands between the braces of a layout that has been checked."""
    return "".join(
        f"{'| ' if section.bar else _INDENT}{section.label}:{_items(section.items, axes, _INDENT * 2)};\n"
        for section in sections
    )


def _items(items: Iterable[syntax.Item], axes: digits.Axes, indent: str) -> str:
    """On the current line if they fit, else each on its own."""
    texts = [_item(item, axes, indent) for item in items]
    line = "".join(f" {text}" for text in texts)
    fits = len(indent + line) <= _WIDTH and "\n" not in line
    return line if fits or len(texts) == 1 else "".join(f"\n{indent}{text}" for text in texts)


def _item(item: syntax.Item, axes: digits.Axes, indent: str) -> str:
    if isinstance(item, syntax.Group):
        return f"{{{_items(item.items, axes, indent + _INDENT)} }}"
    if isinstance(item, syntax.Repeat):
        spelt = digits.spell(digits.resolve(item.digits, axes), axes)
        inner = _item(item.item, axes, indent)
        return f"[{spelt}] {inner}" if spelt else inner
    text = str(item.array)
    for written, number in item.pins:
        if spelt := digits.spell(digits.resolve([written], axes), axes):
            text += f"@{spelt}={int(number)}"
    if item.bits:
        text += "." + ":".join(str(int(bit)) for bit in item.bits if bit)
    return f"{text}^{int(item.xor)}" if item.xor else text

"""Transposes a matrix of floats, by squares of four within each 128-bit lane."""

from collections.abc import Sequence
from functools import cache

from layoutc.compiler.ir.body import indices
from layoutc.compiler.ir.nodes import Address, Function, Value, apply
from layoutc.compiler.operators.code import Code, inputs, outputs
from layoutc.compiler.targets.target import VectorIsa

_LOADS = {4: "load", 8: "load_two", 16: "load_four"}  # by lanes


@cache
def transpose(isa: VectorIsa) -> Function:
    """The source's rows are a multiple of the lanes, and its columns a multiple of 4. Neither matrix has gaps."""
    code, (target,), (source,), (rows, columns) = (
        Code(isa),
        outputs("target"),
        inputs("source"),
        indices("rows columns"),
    )
    with code.each("row", 0, rows, isa.lanes) as row, code.each("column", 0, columns, 4) as column:
        starts = [Address(source, ((row + lane) * columns + column) * 4) for lane in range(isa.lanes)]
        for number, result in enumerate(four_columns(code, starts)):
            code.do("store", Address(target, ((column + number) * rows + row) * 4), result)
    return Function("transpose", "target = source, transposed.", (target, source, rows, columns), code.statements)


def four_columns(code: Code, rows: Sequence[Address]) -> list[Value]:
    """From four floats of a row for each lane."""
    a, b, c, d = (code.let("square", apply(_LOADS[code.isa.lanes], *rows[first::4])) for first in range(4))
    pairs = [[code.let("pairs", apply(half, *two)) for two in ((a, b), (c, d))] for half in ("zip_low", "zip_high")]
    return [apply(half, *two) for two in pairs for half in ("zip_low64", "zip_high64")]

"""What happens to a tile's scores, [cell][row], between the two products. Scores count in powers of two."""

from collections.abc import Callable
from functools import partial, reduce

from layoutc.compiler.attention.plan import COLUMN, HIDDEN, MASK_ROW, ROW_BYTES, SLOPE, Kernel, listed
from layoutc.compiler.ir.body import Body, indices
from layoutc.compiler.ir.nodes import Address, Expression, Function, Variable, apply, less, select
from layoutc.compiler.ir.types import Type
from layoutc.compiler.targets.target import VectorIsa
from layoutc.compiler.vector.floats import floats_at, powers_of_two, splat, store, tanh

SCORES, GROUP = Variable("scores", Type.OUTPUT), Variable("group", Type.OUTPUT)
CELLS, MASK = Variable("cells", Type.INPUT), Variable("mask", Type.INPUT)
CAP = Variable("cap", Type.FLOAT)

_MINUS_INFINITY = 0xFC00  # as an f16


def scalar_power(isa: VectorIsa) -> Function:
    body, x = Body(), Variable("x", Type.FLOAT)
    result = apply("first_float", *powers_of_two(body, isa, "power", [splat(x)]))
    return Function("power_of_two", "For work.c, which so needs no libm.", (x,), body.statements, result)


def cap_scores(isa: VectorIsa) -> Function:
    body, (size,) = Body(), indices("bytes")
    with body.each("at", 0, size, isa.vector_bytes) as at:
        score = body.let("score", floats_at(apply, Address(SCORES, at)))
        store(body, Address(SCORES, at), apply("float_multiply", tanh(body, isa, score), splat(CAP)))
    comment = "Soft-capping. The queries were scaled to give tanh's argument."
    return Function("cap_scores", comment, (SCORES, size, CAP), body.statements)


def mask_scores() -> Function:
    body, table = Body(), Variable("table", Type.INPUT)
    rows, first, count = indices("rows first count")
    with body.each("row", 0, rows) as row:
        biases = body.let("biases", Address(MASK, apply("read64", Address(table, row * ROW_BYTES + MASK_ROW))))
        slope = body.let("slope", apply("read_float", Address(table, row * ROW_BYTES + SLOPE)))
        with body.each("cell", first, count) as cell:
            bias = body.let("bias", Address(biases, listed(CELLS, cell, COLUMN)))
            bits, score = body.let("bits", apply("read16", bias)), Address(SCORES, (cell * rows + row) * 4)
            with body.when(less(0, bits)):
                added = apply("scalar_multiply", slope, apply("read_half", bias))
                biased = apply("scalar_add", apply("read_float", score), added)
                body.do("write_float", score, select(apply("index_equal", bits, _MINUS_INFINITY), HIDDEN, biased))
    comment = "Adds the mask to the cells from `first` on. For the others it is all zeros."
    return Function("mask_scores", comment, (SCORES, table, rows, MASK, CELLS, first, count), body.statements)


def soften(kernel: Kernel, isa: VectorIsa) -> Function:
    """Each turn of its loops takes `kernel.chains` registers. They hold different rows, or else different cells."""
    body, (size,), turn = Body(), indices("bytes"), kernel.chains * isa.vector_bytes
    chains = {at: at % kernel.width for at in range(0, turn, isa.vector_bytes)}  # to where its rows' state lies
    columns = range(0, kernel.width, isa.vector_bytes)

    def gathered(operation: str, register: Callable[[int], Expression], column: int) -> Expression:
        return reduce(partial(apply, operation), (register(at) for at in chains if chains[at] == column))

    mosts = {column: Variable(f"most{column}", Type.FLOATS) for column in columns}
    with body.loop("at", 0, size, turn) as loop:
        for column, most in mosts.items():
            score = gathered("float_max", lambda at: floats_at(apply, Address(SCORES, loop.counter + at)), column)
            loop.reduce(most, floats_at(apply, Address(kernel.tops(GROUP), column)), apply("float_max", most, score))
    tops = {column: _across_rows(body, kernel, most) for column, most in mosts.items()}
    falls = (apply("float_subtract", floats_at(apply, Address(kernel.tops(GROUP), at)), tops[at]) for at in columns)
    totals = {column: Variable(f"total{column}", Type.FLOATS) for column in columns}
    kept = {}
    for column, keep in zip(columns, powers_of_two(body, isa, "keep", list(falls)), strict=True):
        store(body, Address(kernel.tops(GROUP), column), tops[column])
        store(body, Address(kernel.keeps(GROUP), column), keep)
        kept[column] = apply("float_multiply", floats_at(apply, Address(kernel.sums(GROUP), column)), keep)
    with body.loop("at", 0, size, turn, unroll=1) as loop:
        homes = {at: Address(SCORES, loop.counter + at) for at in chains}
        exponents = [apply("float_subtract", floats_at(apply, homes[at]), tops[chains[at]]) for at in chains]
        powers = dict(zip(chains, powers_of_two(body, isa, "power", exponents), strict=True))
        for at, power in powers.items():
            store(body, homes[at], power)
        for column, total in totals.items():
            loop.reduce(
                total, kept[column], apply("float_add", total, gathered("float_add", powers.__getitem__, column))
            )
    for column, total in totals.items():
        store(body, Address(kernel.sums(GROUP), column), total)
    comment = "Raises each row's top, and turns the scores into their powers below it."
    return Function(f"soften_{kernel.name}", comment, (SCORES, GROUP, size), body.statements, fills_registers=True)


def _across_rows(body: Body, kernel: Kernel, most: Variable) -> Variable:
    """Gives each lane the greatest of all that belong to its row."""
    distance = kernel.rows
    while distance < kernel.lanes:
        most = body.let(f"most_of_{2 * distance}", apply("float_max", most, apply("butterfly", most, distance)))
        distance *= 2
    return most

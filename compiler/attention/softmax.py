"""What happens to a tile's scores, [cell][row], between the two products. Scores count in powers of two."""

from layoutc.compiler.attention.floats import floats_at, multiply_add, power_of_two, splat, store, tanh
from layoutc.compiler.attention.plan import COLUMN, HIDDEN, MASK_ROW, ROW_BYTES, SLOPE, Kernel, listed
from layoutc.compiler.ir.body import Body, indices
from layoutc.compiler.ir.nodes import Address, Expression, Function, Variable, apply, below, choose
from layoutc.compiler.ir.types import Type
from layoutc.compiler.targets.target import VectorIsa

SCORES, GROUP = Variable("scores", Type.OUTPUT), Variable("group", Type.OUTPUT)
CELLS, MASK = Variable("cells", Type.INPUT), Variable("mask", Type.INPUT)
CAP = Variable("cap", Type.FLOAT)

_MINUS_INFINITY = 0xFC00  # as an f16


def scalar_power(isa: VectorIsa) -> Function:
    body, x = Body(), Variable("x", Type.FLOAT)
    result = apply("first_float", power_of_two(body, isa, "power", splat(x)))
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
            with body.when(below(0, bits)):
                added = apply("float_times", slope, apply("read_half", bias))
                biased = apply("float_plus", apply("read_float", score), added)
                body.do("write_float", score, choose(apply("equal", bits, _MINUS_INFINITY), HIDDEN, biased))
    comment = "Adds the mask to the cells from `first` on. For the others it is all zeros."
    return Function("mask_scores", comment, (SCORES, table, rows, MASK, CELLS, first, count), body.statements)


def soften(kernel: Kernel, isa: VectorIsa) -> Function:
    body, (size,) = Body(), indices("bytes")
    columns = range(0, kernel.width, isa.vector_bytes)
    with body.loop("at", 0, size, kernel.width) as loop:
        for column in columns:
            most, score = (
                Variable(f"most{column}", Type.FLOATS),
                floats_at(apply, Address(SCORES, loop.counter + column)),
            )
            loop.reduce(most, floats_at(apply, Address(kernel.tops(GROUP), column)), apply("float_max", most, score))
    for column in columns:
        _soften_column(body, kernel, isa, column, size)
    comment = "Raises each row's top, and turns the scores into their powers below it."
    return Function(f"soften_{kernel.name}", comment, (SCORES, GROUP, size), body.statements, fills_registers=True)


def _soften_column(body: Body, kernel: Kernel, isa: VectorIsa, column: int, size: Variable) -> None:
    top, distance = Variable(f"most{column}", Type.FLOATS), kernel.rows
    while distance < isa.lanes:
        top = body.let(f"most_of_{2 * distance}", apply("float_max", top, apply("exchange", top, distance)))
        distance *= 2
    tops, sums, keeps = (Address(each(GROUP), column) for each in (kernel.tops, kernel.sums, kernel.keeps))
    keep = power_of_two(body, isa, f"keep{column}", apply("float_subtract", floats_at(apply, tops), top))
    store(body, tops, top)
    store(body, keeps, keep)
    total = Variable(f"total{column}", Type.FLOATS)
    with body.loop("at", column, size, kernel.width, unroll=2) as loop:
        score: Expression = Address(SCORES, loop.counter)
        power = power_of_two(body, isa, "power", apply("float_subtract", floats_at(apply, score), top))
        store(body, score, power)
        loop.reduce(total, apply("zero_floats"), apply("float_add", total, power))
    store(body, sums, multiply_add(apply, isa, total, floats_at(apply, sums), keep))

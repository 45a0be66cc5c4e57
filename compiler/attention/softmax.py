"""What happens to a tile's scores, [cell][row], between the QK and PV products. Scores count in powers of two."""

from collections.abc import Callable
from functools import partial, reduce

from layoutc.compiler.attention.plan import COLUMN, HIDDEN, LOG2_E, MASK_ROW, ROW_BYTES, SLOPE, Kernel, listed
from layoutc.compiler.ir.body import Body, indices
from layoutc.compiler.ir.nodes import Address, Expression, Function, Variable, apply, less, select
from layoutc.compiler.ir.types import Type
from layoutc.compiler.targets.target import VectorIsa
from layoutc.compiler.vector.floats import floats_at, powers_of_two, splat, store, tanh

SCORES, GROUP = Variable("scores", Type.OUTPUT), Variable("group", Type.OUTPUT)
CELLS, MASK = Variable("cells", Type.INPUT), Variable("mask", Type.INPUT)
CAP = Variable("cap", Type.FLOAT)

_MINUS_INFINITY = 0xFC00  # as an f16


def cap_scores(isa: VectorIsa) -> Function:
    body, (size,) = Body(), indices("bytes")
    limit = body.let("limit", splat(apply("scalar_multiply", CAP, LOG2_E)))
    with body.each("at", 0, size, isa.vector_bytes) as at:
        score = body.let("score", floats_at(apply, Address(SCORES, at)))
        store(body, Address(SCORES, at), apply("float_multiply", tanh(body, isa, score), limit))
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


def online_softmax(kernel: Kernel, isa: VectorIsa) -> Function:
    """Its loops take `kernel.chains` registers at a time. They hold different rows, or else different cells."""
    body, (size,), stride = Body(), indices("bytes"), kernel.chains * isa.vector_bytes
    chains = {at: at % kernel.width for at in range(0, stride, isa.vector_bytes)}  # to where its rows' state lies
    columns = range(0, kernel.width, isa.vector_bytes)

    def gathered(operation: str, register: Callable[[int], Expression], column: int) -> Expression:
        return reduce(partial(apply, operation), (register(at) for at in chains if chains[at] == column))

    previous = {column: floats_at(apply, Address(kernel.running_max(GROUP), column)) for column in columns}
    lane_maxes = {column: Variable(f"lane_max{column}", Type.FLOATS) for column in columns}
    with body.loop("at", 0, size, stride) as loop:
        for column, lane_max in lane_maxes.items():
            score = gathered("float_max", lambda at: floats_at(apply, Address(SCORES, loop.counter + at)), column)
            loop.reduce(lane_max, previous[column], apply("float_max", lane_max, score))
    maxes = {column: _across_rows(body, kernel, lane_max) for column, lane_max in lane_maxes.items()}
    falls = [apply("float_subtract", previous[column], maxes[column]) for column in columns]
    totals = {column: Variable(f"total{column}", Type.FLOATS) for column in columns}
    rescaled = {}
    for column, factor in zip(columns, powers_of_two(body, isa, "rescale", falls), strict=True):
        store(body, Address(kernel.running_max(GROUP), column), maxes[column])
        store(body, Address(kernel.rescale(GROUP), column), factor)
        rescaled[column] = apply("float_multiply", floats_at(apply, Address(kernel.running_sum(GROUP), column)), factor)
    with body.loop("at", 0, size, stride, unroll=1) as loop:
        homes = {at: Address(SCORES, loop.counter + at) for at in chains}
        exponents = [apply("float_subtract", floats_at(apply, homes[at]), maxes[chains[at]]) for at in chains]
        powers = dict(zip(chains, powers_of_two(body, isa, "power", exponents), strict=True))
        for at, power in powers.items():
            store(body, homes[at], power)
        for column, total in totals.items():
            added = gathered("float_add", powers.__getitem__, column)
            loop.reduce(total, rescaled[column], apply("float_add", total, added))
    for column, total in totals.items():
        store(body, Address(kernel.running_sum(GROUP), column), total)
    comment = "Raises each row's running max, and replaces each score with 2 ** (score - max)."
    return Function(f"softmax_{kernel.name}", comment, (SCORES, GROUP, size), body.statements, fills_registers=True)


def _across_rows(body: Body, kernel: Kernel, lane_max: Variable) -> Variable:
    """Gives each lane the greatest of all that belong to its row."""
    distance = kernel.rows
    while distance < kernel.lanes:
        other = apply("butterfly", lane_max, distance)
        lane_max = body.let(f"max_of_{2 * distance}", apply("float_max", lane_max, other))
        distance *= 2
    return lane_max

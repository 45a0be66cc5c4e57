"""For a few tokens. Lanes hold neighbouring values of one row, which is converted as it is read."""

from itertools import product

from layoutc.compiler.attention.cache_types import PIECE
from layoutc.compiler.attention.cells import Cells
from layoutc.compiler.attention.sums import Iteration, accumulator, pointer
from layoutc.compiler.floating.plan import JOB, FloatPlan, K, activations, results
from layoutc.compiler.ir.body import Body, indices
from layoutc.compiler.ir.nodes import Address, Function, apply, minimum
from layoutc.compiler.operators.code import Code, inputs, outputs
from layoutc.compiler.vector.access import ACCESS, chosen
from layoutc.compiler.vector.activations import CACHE_LINE
from layoutc.compiler.vector.floats import floats_at
from layoutc.compiler.vector.gather import tile_pointer

STREAMS = 4  # of one row each


def gemv_functions(plan: FloatPlan) -> list[Function]:
    """The last multiplies any range of rows by any number of tokens."""
    microkernels = {tokens: _microkernel(plan, tokens) for tokens in range(1, plan.gemv_tokens + 1)}
    body, (first_row, end_row, tokens) = Body(), indices("first_row end_row tokens")
    length, most = body.let("length", (end_row - first_row + (STREAMS - 1)) // STREAMS), plan.gemv_tokens
    ahead = body.let("ahead", chosen("prefetch") // STREAMS)
    with body.each("row", first_row, first_row + length) as row, body.each("token", 0, tokens, most) as token:
        rows = [body.let(f"row{n}", minimum(row + n * length, end_row - 1)) for n in range(STREAMS)]
        for count, microkernel in microkernels.items():
            with body.when(apply("index_equal", minimum(tokens - token, most), count)):
                of_tokens = (place(token + n) for place in (activations, results) for n in range(count))
                body.call(microkernel, K, ahead, *rows, *map(plan.weights, rows), *of_tokens)
    comment = "Cuts the rows into long streams. Past the last row, the microkernel repeats that one."
    loops = Function("gemv_loops", comment, (*JOB, ACCESS, first_row, end_row, tokens), body.statements)
    return [*microkernels.values(), loops]


def _microkernel(plan: FloatPlan, tokens: int) -> Function:
    isa, code, (ahead,) = plan.isa, Code(plan.isa), indices("ahead")
    rows, weights = indices(_numbered("row", STREAMS)), inputs(_numbered("first_w", STREAMS))
    xs, ys = inputs(_numbered("first_x", tokens)), outputs(_numbered("y", tokens))
    places, chains = list(product(range(STREAMS), range(tokens))), 2 if tokens == 1 else 1  # shorter sums round less
    sums = {(n, t): [accumulator(f"sum{chain}_r{n}_t{t}") for chain in range(chains)] for n, t in places}
    with code.loop("at", 0, K, PIECE, unroll=1) as loop:
        for n, start in enumerate(weights):
            row = code.let(tile_pointer(n).name, Address(start, plan.bytes_of(loop.counter)))
            for line in range(0, plan.layout.format.block_bytes, CACHE_LINE):
                code.do("prefetch_far" if plan.prefetch_level == 2 else "prefetch_near", row, ahead + line)
        pieces = [pointer(code, f"x{token}", Address(x, loop.counter * 4)) for token, x in enumerate(xs)]
        iteration = Iteration(isa, chains * len(sums), f"{PIECE} values")
        cells = Cells(iteration.build, plan.layout, isa)
        for vector, ((n, token), totals) in product(range(PIECE // isa.lanes), sums.items()):
            x = floats_at(iteration.build, Address(pieces[token], vector * isa.vector_bytes))
            iteration.add(totals[vector % chains], cells.floats(n, vector), x)
        iteration.end(code, loop)
    for (n, token), totals in sums.items():
        code.do("write_float", Address(ys[token], rows[n] * 4), apply("first_float", code.sum_of_lanes(*totals)))
    parameters, comment = (K, ahead, *rows, *weights, *xs, *ys), f"{STREAMS} rows x {tokens}."
    return Function(f"gemv_microkernel_{tokens}", comment, parameters, code.statements, fills_registers=True)


def _numbered(name: str, count: int) -> str:
    return " ".join(f"{name}{n}" for n in range(count))

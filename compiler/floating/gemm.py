"""For many tokens. Lanes hold rows, which are converted and transposed once, into a panel that stays in the L2 cache.

A register tile of tokens stays in the L1 cache while it meets each register tile of the panel's rows.
"""

from itertools import product

from layoutc.compiler.attention.cache_types import PIECE
from layoutc.compiler.attention.cells import Cells
from layoutc.compiler.attention.sums import Iteration, accumulator, pointer, scalars_at_once
from layoutc.compiler.floating.plan import JOB, FloatPlan, K, activations, results
from layoutc.compiler.ir.body import Body, indices
from layoutc.compiler.ir.graph import Graph
from layoutc.compiler.ir.nodes import Address, Function, Variable, apply, less, minimum, select
from layoutc.compiler.ir.sequence import Sequencer
from layoutc.compiler.ir.types import Type
from layoutc.compiler.operators.code import Code, add, inputs, outputs
from layoutc.compiler.operators.transposing import four_columns
from layoutc.compiler.vector.access import ACCESS, chosen
from layoutc.compiler.vector.floats import floats_at, store
from layoutc.compiler.vector.gather import tile_pointer

PANEL_ROWS, PANEL_BYTES = 64, 128 * 1024  # at most
_UNROLLED = 4  # values of k in an iteration
_PANEL = Variable("panel", Type.OUTPUT)  # [register tile][k][row]
(_COUNT,) = indices("count")  # KC: values of k


def gemm_functions(plan: FloatPlan) -> list[Function]:
    """The last takes whole register tiles of rows. Past the last token, the microkernel repeats that one."""
    fill, microkernel, body, (rows, tokens) = _fill(plan), _microkernel(plan), Body(), indices("rows tokens")
    spans = minimum(chosen("l2_block_bytes"), PANEL_BYTES) // (4 * PANEL_ROWS * plan.span)
    kc = body.let("kc", select(less(spans, 1), 1, spans) * plan.span)
    with body.each("first", 0, rows, PANEL_ROWS) as first, body.each("at", 0, K, kc) as at:
        end, count = body.let("end", minimum(first + PANEL_ROWS, rows)), body.let("count", minimum(K - at, kc))
        with body.each("row", first, end, plan.rows) as row:
            body.call(fill, Address(_PANEL, (row - first) * count * 4), plan.weights(row, at), plan.bytes_of(K), count)
        # Each call fetches its share of the next rows' weights, in the order of their addresses.
        later = body.let("later", plan.bytes_of(first * K + PANEL_ROWS * (K + at)))
        pace = body.let("pace", plan.bytes_of(plan.rows) // ((tokens + (plan.tokens - 1)) // plan.tokens) + 1)
        with body.each("token", 0, tokens, plan.tokens) as token:
            every = [body.let(f"token{n}", minimum(token + n, tokens - 1)) for n in range(plan.tokens)]
            with body.each("row", first, end, plan.rows) as row:
                of_tokens = *(activations(each, at) for each in every), *(results(each, row) for each in every)
                calls = token // plan.tokens * (PANEL_ROWS // plan.rows) + (row - first) // plan.rows
                fetching = plan.weights(0), later + calls * count * pace, pace
                tile = Address(_PANEL, (row - first) * count * 4)
                body.call(microkernel, tile, count, *fetching, at, tokens - token, *of_tokens)
    comment = "Fills a panel with some rows and KC values of k, and multiplies it by all the tokens."
    return [fill, microkernel, Function("gemm_loops", comment, (*JOB, ACCESS, _PANEL, rows, tokens), body.statements)]


def _fill(plan: FloatPlan) -> Function:
    isa, code, (first,), (stride,) = plan.isa, Code(plan.isa), inputs("first"), indices("stride")
    converted, piece_bytes = code.buffer("converted", isa.lanes * PIECE * 4), PIECE * 4
    with code.each("at", 0, _COUNT, PIECE) as at, code.each("row", 0, plan.rows, isa.lanes) as row:
        with code.each("lane", 0, isa.lanes) as lane:
            code.let(tile_pointer(0).name, Address(first, (row + lane) * stride + plan.bytes_of(at)))
            out, build = pointer(code, "out", Address(converted, lane * piece_bytes)), Graph(isa)
            build.phase = f"{PIECE} values"
            floats = (Cells(build, plan.layout, isa).floats(0, n) for n in range(PIECE // isa.lanes))
            stores = [
                build("store", Address(out, n * isa.vector_bytes), build("as_ints", x)) for n, x in enumerate(floats)
            ]
            code.add(Sequencer(build.needed_for(stores)).statements)
        with code.each("column", 0, PIECE, 4) as column:
            starts = [Address(converted, column * 4 + n * piece_bytes) for n in range(isa.lanes)]
            for n, rows in enumerate(four_columns(code, starts)):
                code.do("store", Address(_PANEL, ((at + column + n) * plan.rows + row) * 4), rows)
    comment = f"Converts and transposes {plan.rows} rows."
    return Function("fill_panel", comment, (_PANEL, first, stride, _COUNT), code.statements, fills_registers=True)


def _microkernel(plan: FloatPlan) -> Function:
    isa, body, depth, row_bytes = plan.isa, Body(), scalars_at_once(plan.isa), 4 * plan.rows
    (panel, matrix), tokens = inputs("panel matrix"), range(plan.tokens)
    ahead, pace, done, wanted = indices("ahead pace done wanted")  # done counts values of k, and wanted tokens
    xs, ys = inputs(" ".join(f"first_x{n}" for n in tokens)), outputs(" ".join(f"y{n}" for n in tokens))
    places = product(tokens, range(0, row_bytes, isa.vector_bytes))
    sums = {(token, at): accumulator(f"sum_r{at // 4}_t{token}") for token, at in places}
    with body.each("first", 0, _COUNT, plan.span) as first:
        with body.loop("at", first, minimum(first + plan.span, _COUNT), depth, unroll=_UNROLLED // depth) as loop:
            weights = pointer(body, "weights", Address(panel, loop.counter * row_bytes))
            body.do("prefetch_far", matrix, ahead + loop.counter * pace)
            values = [pointer(body, f"x{n}", Address(x, loop.counter * 4)) for n, x in enumerate(xs)]
            iteration = Iteration(isa, len(sums), f"{plan.rows} rows")
            for step, ((token, at), total) in product(range(depth), sums.items()):
                rows = floats_at(iteration.build, Address(weights, step * row_bytes + at))
                iteration.add_scaled(total, rows, Address(values[token], 4 * step))
            iteration.end(body, loop)
        for token, y in enumerate(ys):
            with body.when(less(token, wanted)):
                earlier = body.let("earlier", apply("select_input", less(0, done + first), y, bytes(row_bytes)))
                for at in range(0, row_bytes, isa.vector_bytes):
                    store(body, Address(y, at), add(floats_at(apply, Address(earlier, at)), sums[token, at]))
    parameters, comment = (
        (panel, _COUNT, matrix, ahead, pace, done, wanted, *xs, *ys),
        f"{plan.rows} rows of the panel x {plan.tokens}.",
    )
    return Function("gemm_microkernel", comment, parameters, body.statements, fills_registers=True)

"""For many tokens. Lanes hold rows, which are converted once, into a panel that stays in the L2 cache.

A register tile of tokens stays in the L1 cache while it meets each register tile of the panel's rows.
"""

from collections.abc import Mapping
from itertools import product

from layoutc.compiler.attention.sums import Iteration, pointer
from layoutc.compiler.floating.panel import PANEL, fill_panel, filled_rows
from layoutc.compiler.floating.plan import JOB, FloatPlan, K, Operands, activations, results
from layoutc.compiler.ir.body import Body, indices
from layoutc.compiler.ir.dots import sum_register
from layoutc.compiler.ir.nodes import (
    READS_TOKENS,
    Address,
    Function,
    Index,
    Node,
    Variable,
    apply,
    less,
    minimum,
    select,
)
from layoutc.compiler.ir.operations import LANE128
from layoutc.compiler.ir.types import Type
from layoutc.compiler.operators.code import Code, add, broadcast, inputs, load, multiply, outputs
from layoutc.compiler.vector.access import ACCESS, chosen
from layoutc.compiler.vector.floats import floats_at

PANEL_ROWS, PANEL_BYTES = 64, 128 * 1024  # at most
_UNROLLED = 4  # steps in an iteration
_Sums = Mapping[tuple[int, int], Variable]  # by the first token, and the register's place in a step of the panel
_PANEL, _MATRIX = inputs("panel matrix")
_COUNT, _AHEAD, _PACE, _DONE, _WANTED = indices("count ahead pace done wanted")  # `wanted` counts tokens


def gemm_functions(plan: FloatPlan, operands: Operands, suffix: str) -> list[Function]:
    """The last multiplies any rows by any tokens. Past the last token, the microkernel repeats that one."""
    fill, microkernel = fill_panel(plan, operands, suffix), _microkernel(operands, suffix)
    edge, body, (rows, tokens) = _edge(operands, microkernel), Body(), indices("rows tokens")
    tiles, group = PANEL_ROWS // operands.rows, operands.group
    spans = minimum(chosen("l2_block_bytes"), PANEL_BYTES) // (tiles * operands.in_panel(operands.span))
    kc = body.let("kc", select(less(spans, 1), 1, spans) * operands.span)
    with body.each("first", 0, rows, PANEL_ROWS) as first, body.each("at", 0, K, kc) as at:
        end, count = body.let("end", minimum(first + PANEL_ROWS, rows)), body.let("count", minimum(K - at, kc))
        tile_bytes = body.let("tile_bytes", operands.in_panel(count + (operands.span - 1)))

        def tile(row: Index) -> Address:
            return Address(PANEL, (row - first) // operands.rows * tile_bytes)

        with body.each("row", first, end, filled_rows(plan, operands)) as row:
            body.call(fill, tile(row), tile_bytes, plan.weights(0), K, row, rows, at, count)
        # Each call fetches its share of the next rows' weights, in the order of their addresses.
        later = body.let("later", plan.bytes_of(first * K + PANEL_ROWS * (K + at)))
        pace = body.let(
            "pace", plan.bytes_of(operands.rows) // ((tokens + (operands.tokens - 1)) // operands.tokens) + 1
        )
        with body.each("token", 0, tokens, operands.tokens) as token:
            every = [body.let(f"token{n}", minimum(token + n, tokens - 1)) for n in range(operands.tokens)]
            xs = [activations(each // group * group, operands.in_group(at)) for each in every[::group]]
            with body.each("row", first, end, operands.rows) as row:
                calls = token // operands.tokens * tiles + (row - first) // operands.rows
                fetching = plan.weights(0), later + calls * count * pace, pace
                arguments = tile(row), count, *fetching, at, tokens - token, *xs, *(results(n, row) for n in every)
                with body.when(less(rows - row, operands.rows)):
                    body.call(edge, *arguments, rows - row)
                with body.otherwise():
                    body.call(microkernel, *arguments)
    comment = "Fills a panel with some rows and KC values of k, and multiplies it by all the tokens."
    loops = Function(f"gemm_loops{suffix}", comment, (*JOB, ACCESS, PANEL, rows, tokens), body.statements)
    return [fill, microkernel, edge, loops]


def _edge(operands: Operands, microkernel: Function) -> Function:
    body, (rows,), row_bytes = Body(), indices("rows"), 4 * operands.rows
    others, ys = microkernel.parameters[: -operands.tokens], microkernel.parameters[-operands.tokens :]
    spare = body.buffer("spare", operands.tokens * row_bytes)
    places = [Address(spare, n * row_bytes) for n in range(operands.tokens)]
    for place, y in zip(places, ys, strict=True):
        body.do("copy", place, bytes(row_bytes), row_bytes)
        with body.when(less(0, _DONE)):
            body.do("copy", place, y, rows * 4)
    body.call(microkernel, *others, *places)
    for token, (place, y) in enumerate(zip(places, ys, strict=True)):
        with body.when(less(token, _WANTED)):
            body.do("copy", y, place, rows * 4)
    comment, parameters = "For rows that fill no register tile.", (*microkernel.parameters, rows)
    return Function(f"{microkernel.name}_edge", comment, parameters, body.statements, fills_registers=True)


def _microkernel(operands: Operands, suffix: str) -> Function:
    code, groups = Code(operands.isa), range(0, operands.tokens, operands.group)
    xs, ys = inputs(" ".join(f"first_x{n}" for n in groups)), outputs(" ".join(f"y{n}" for n in range(operands.tokens)))
    places = range(0, 4 * operands.rows * operands.group, operands.isa.vector_bytes)
    type = sum_register(operands.dot.sum_type) if operands.dot else Type.FLOATS
    sums = {
        (n, at): Variable(f"sum_r{at // 4 // operands.group}_t{n}", type, READS_TOKENS) for n in groups for at in places
    }
    with code.each("first", 0, _COUNT, operands.span) as first:
        span = code.let("span", Address(_PANEL, operands.in_panel(first)))
        runs = {n: code.let(f"run{n}", Address(x, operands.in_group(first))) for n, x in zip(groups, xs, strict=True)}
        _add_up(code, operands, sums, span, runs, first)
        for token, y in enumerate(ys):
            with code.when(less(token, _WANTED)):
                zeros, place = bytes(4 * operands.rows), token % operands.group
                earlier = code.let("earlier", apply("select_input", less(0, _DONE + first), y, zeros))
                for at in range(0, 4 * operands.rows, operands.isa.vector_bytes):
                    total = _of_token(operands, sums, token, at)
                    if operands.rounds:
                        scaled = multiply(apply("to_floats", total), load(span, at))
                        scale = broadcast(runs[token - place], 4 * place)
                        code.store(y, at, code.multiply_add(load(earlier, at), scaled, scale))
                    else:
                        code.store(y, at, add(load(earlier, at), total))
    parameters = _PANEL, _COUNT, _MATRIX, _AHEAD, _PACE, _DONE, _WANTED, *xs, *ys
    comment = f"{operands.rows} rows of the panel x {operands.tokens}, with {operands.mnemonic}."
    return Function(f"gemm_microkernel{suffix}", comment, parameters, code.statements, fills_registers=True)


def _add_up(
    code: Code, operands: Operands, sums: _Sums, span: Variable, runs: Mapping[int, Variable], first: Variable
) -> None:
    isa, dot, steps, word_bytes = operands.isa, operands.dot, operands.steps, operands.depth * operands.value_bytes
    length = minimum(_COUNT - first, operands.span)
    with code.loop("at", 0, length, steps * operands.depth, unroll=_UNROLLED // steps) as loop:
        byte = loop.counter * operands.value_bytes
        weights = pointer(code, "weights", Address(span, operands.row_scales_bytes + byte * operands.rows))
        code.do("prefetch_far", _MATRIX, _AHEAD + (first + loop.counter) * _PACE)
        offset = operands.token_scales_bytes + byte * operands.group
        xs = {n: pointer(code, f"x{n}", Address(run, offset)) for n, run in runs.items()}
        iteration = Iteration(isa, len(sums), f"{operands.rows} rows")
        build = iteration.build
        for step, ((token, at), total) in product(range(steps), sums.items()):
            rows, x = Address(weights, step * word_bytes * operands.rows + at), Address(xs[token], 0)
            if dot is None:
                iteration.add_scaled(total, floats_at(build, rows), Address(xs[token], 4 * step))
            elif by_lane := isa.by_lane(dot):
                iteration.add_dot(total, by_lane, build("load", rows), build("load", x), step)
            else:
                whole = word_bytes * operands.group == LANE128
                iteration.add_dot(total, dot, build("load", rows), build("load" if whole else "broadcast4", x))
        iteration.end(code, loop, {total: _start(operands, runs[token]) for (token, _), total in sums.items()})


def _start(operands: Operands, run: Variable) -> Node:
    if operands.is_unsigned:
        return apply("broadcast4", Address(run, 4))
    return apply("zero" if operands.rounds else "zero_floats")


def _of_token(operands: Operands, sums: _Sums, token: int, at: int) -> Node:
    """One row in each lane. An instruction that takes two tokens gives them in alternate lanes."""
    if operands.group == 1:
        return sums[token, at]
    halves = [sums[token - token % 2, 2 * at + half] for half in (0, operands.isa.vector_bytes)]
    unzip = "odd_words" if token % 2 else "even_words"
    if operands.rounds:
        return apply(unzip, *halves)
    return apply("as_floats", apply(unzip, *(apply("as_ints", half) for half in halves)))

"""Scores for keys in blocks, by the target's dot instruction. work.c rounds each piece of a query to bytes."""

from collections.abc import Sequence
from itertools import product

from layoutc.compiler.attention import few, many
from layoutc.compiler.attention.cache_types import PIECE
from layoutc.compiler.attention.cells import Cells
from layoutc.compiler.attention.plan import FEW_POINTERS, KEY, AttentionPlan, Kernel
from layoutc.compiler.attention.softmax import GROUP, SCORES
from layoutc.compiler.attention.sums import COUNT, Turn, accumulator, pointer
from layoutc.compiler.ir.body import Body, OpenLoop
from layoutc.compiler.ir.graph import Graph
from layoutc.compiler.ir.nodes import Address, Function, Index, Value, Variable
from layoutc.compiler.ir.operations import LANE128
from layoutc.compiler.vector.floats import store

# A piece of a query is WORDS words of bytes and then these, each in a run of its own: its scale; what to start a sum
# from, to cancel the keys' bias; and the sum of its values, for the terms that are the same for a whole block.
_WORDS = PIECE // 4
_EXTRAS = 3
_SCALE, _START, _SUM = range(_EXTRAS)
_PANEL_SCALES = 64  # a cell's piece in the panel holds its bytes, and from here its two scales


def score_few(plan: AttentionPlan, kernel: Kernel) -> Function:
    """Each part of a register takes a cell, and each row a run of its lanes."""
    isa, body, run = plan.target.isa, Body(), kernel.query_run
    parts = isa.vector_bytes // LANE128
    totals = [accumulator(f"score{number}") for number in range(kernel.cells // parts)]
    together = FEW_POINTERS // parts
    with body.each("cell", 0, COUNT, kernel.cells) as first:
        for start in range(0, len(totals), together):
            # Folding each run into one lane then leaves the cells in order.
            places = product(range(start, start + together), range(parts))
            cells = [(number // run * parts + part) * run + number % run for number, part in places]
            with few.over_pieces(body, plan, kernel, first, cells) as (loop, queries):
                _few_turn(plan, run, queries, totals[start : start + together]).end(body, loop)
        for number, value in enumerate(few.folded("float_add_pairs", totals, run)):
            store(body, Address(SCORES, first * (4 * kernel.rows) + number * isa.vector_bytes), value)
    return few.score_function(kernel, body)


def _few_turn(plan: AttentionPlan, run: int, queries: Variable, totals: Sequence[Variable]) -> Turn:
    isa, steps, parts = plan.target.isa, _WORDS // run, plan.target.isa.vector_bytes // LANE128
    turn = Turn(isa, len(totals), f"a piece of {FEW_POINTERS} cells")
    build, reader = turn.build, Cells(turn.build, plan.key, isa)
    query = [
        build("broadcast16" if parts > 1 else "load", Address(queries, n * LANE128)) for n in range(steps + _EXTRAS)
    ]
    for number, total in enumerate(totals):
        cells = range(number * parts, (number + 1) * parts)
        sums = _start(build, plan, query[steps:])
        for step in range(steps):
            half, place = divmod(step, steps // 2)
            key = reader.integers(plan.key_bias, [(cell, half * LANE128) for cell in cells])
            sums = _dot_repeated(build, plan, sums, query[step], key, place, run)
        _add_terms(turn, total, sums, reader.block_scales(cells), query[steps:])
    return turn


def _dot_repeated(build: Graph, plan: AttentionPlan, sums: Value, query: Value, key: Value, n: int, run: int) -> Value:
    """Every row meets the nth run of words in each part of `key`."""
    isa, dot = plan.target.isa, plan.dot
    assert dot is not None
    if run == 1 and (by_lane := isa.by_lane(dot)):
        return build(by_lane.operation, sums, query, key, n)
    if run < 4:
        key = build("shuffle", key, build.constant(4 * n * run + at % (4 * run) for at in range(isa.vector_bytes)))
    return build(dot.operation, sums, key, query)


def _start(build: Graph, plan: AttentionPlan, extras: Sequence[Value]) -> Value:
    return extras[_START] if plan.key_bias else build("zero")


def _add_terms(turn: Turn, total: Variable, sums: Value, scales: Sequence[Value], extras: Sequence[Value]) -> None:
    build = turn.build
    turn.add(total, build("to_floats", sums), build("float_multiply", scales[0], build("as_floats", extras[_SCALE])))
    for scale in scales[1:]:
        turn.add(total, scale, build("as_floats", extras[_SUM]))


def unpack_keys(plan: AttentionPlan, kernel: Kernel) -> Function:
    width = plan.target.isa.vector_bytes

    def stores(cells: Cells, out: Variable) -> list[Value]:
        build, found = cells.build, []
        for first in range(0, PIECE, width):
            integers = cells.integers(plan.key_bias, [(0, k % PIECE) for k in range(first, first + width, LANE128)])
            found.append(build("store", Address(out, first), integers))
        for number, scale in enumerate(cells.block_scales([0])):
            found.append(build("write_float", Address(out, _PANEL_SCALES + 4 * number), build("first_float", scale)))
        return found

    return many.unpack_function(plan.target.isa, kernel, "keys", plan.key, KEY, stores)


def score_piece(
    body: Body, plan: AttentionPlan, kernel: Kernel, first: Index, pieces: OpenLoop, totals: many.Totals
) -> None:
    isa, dot = plan.target.isa, plan.dot
    assert dot is not None
    keys = pointer(body, "key", many.in_panel(kernel, first, pieces.counter))
    queries = pointer(body, "query", Address(GROUP, pieces.counter * kernel.width + kernel.queries_offset))
    turn = Turn(isa, 2 * len(totals), f"a piece of {kernel.cells} cells")
    build, by_lane = turn.build, isa.by_lane(dot)

    def query(column: int, word: int) -> Value:
        return build("load", Address(queries, word * kernel.width + column))

    extras = {column: [query(column, _WORDS + n) for n in range(_EXTRAS)] for _, column in totals}
    sums = {(cell, column): _start(build, plan, extras[column]) for cell, column in totals}
    for word, (cell, column) in product(range(_WORDS), totals):
        at, previous = 4 * (PIECE * cell + word), sums[cell, column]
        if by_lane:
            key = build("load", Address(keys, at - at % LANE128))
            sums[cell, column] = build(by_lane.operation, previous, query(column, word), key, word % 4, name="sum")
        else:
            key = build("broadcast4", Address(keys, at))
            sums[cell, column] = build(dot.operation, previous, key, query(column, word), name="sum")
        turn.keep_order(sums[cell, column])
    for (cell, column), total in totals.items():
        places = (4 * (PIECE * cell + term) + _PANEL_SCALES for term in range(len(plan.key.format.terms)))
        scales = [build("broadcast_float", Address(keys, at)) for at in places]
        _add_terms(turn, total, sums[cell, column], scales, extras[column])
    turn.end(body, pieces)

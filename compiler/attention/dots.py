"""Scores for keys in blocks, by the target's dot instruction. Each piece of a query is rounded to int8."""

from collections.abc import Sequence
from itertools import product

from layoutc.compiler.attention import decode, prefill
from layoutc.compiler.attention.cache_types import PIECE
from layoutc.compiler.attention.cells import Cells
from layoutc.compiler.attention.plan import DECODE_POINTERS, KEY, AttentionPlan, Kernel
from layoutc.compiler.attention.softmax import GROUP, SCORES
from layoutc.compiler.attention.sums import COUNT, Iteration, accumulator, pointer
from layoutc.compiler.ir.body import Body, OpenLoop
from layoutc.compiler.ir.graph import Graph
from layoutc.compiler.ir.nodes import Address, Function, Index, Value, Variable, apply
from layoutc.compiler.ir.operations import LANE128
from layoutc.compiler.vector.floats import store
from layoutc.compiler.vector.quantiser import rounded_to_int8, scaling_of

# A piece of a query is WORDS words of bytes and then these, each in a chunk of its own: its scale; what to start a sum
# from, to cancel the keys' bias; and the sum of its values, for the terms that are the same for a whole block.
_WORDS = PIECE // 4
_EXTRAS = 3
_SCALE, _START, _SUM = range(_EXTRAS)
_PANEL_SCALES = 64  # a cell's piece in the panel holds its bytes, and from here its two scales


def quantise_piece(
    body: Body, plan: AttentionPlan, kernel: Kernel, staged: Variable, piece: Variable, factor: Variable
) -> None:
    """Writes one row's piece in that form, with `factor` in its scale."""
    isa, chunk_bytes = plan.target.isa, 4 * kernel.query_chunk
    stride, scaling = chunk_bytes * kernel.rows, scaling_of(body, isa, piece, 0, PIECE)
    halves = {k: body.let(f"values{k}", rounded_to_int8(isa, piece, k, scaling.factor)) for k in (0, LANE128)}
    in_order = body.buffer("in_order", PIECE)
    for k, half in halves.items():
        body.do("store16", Address(in_order, k), half)
    for k in range(0, PIECE, chunk_bytes):
        body.do("copy", Address(staged, k * kernel.rows), Address(in_order, k), chunk_bytes)

    # An infinity rounds to any byte, and a cap would then hide it. 0 times it makes the scale a NaN.
    scaled = body.let("scaled", apply("scalar_multiply", scaling.scale, factor))
    scale = body.let("piece_scale", apply("scalar_add", scaled, apply("scalar_multiply", 0.0, scaled)))
    extras = Address(staged, PIECE * kernel.rows)
    # A chunk's lanes are added up in the end: each needs the scale, but only one may hold the start and the sum.
    for at in range(0, chunk_bytes, 4):
        body.do("write_float", Address(extras, _SCALE * stride + at), scale)
    total = apply("sum32", *halves.values())
    if plan.key_bias:
        body.do("write32", Address(extras, _START * stride), total * -plan.key_bias)
    if len(plan.key.format.terms) > 1:
        total_value = apply("scalar_multiply", scale, apply("to_float", total))
        body.do("write_float", Address(extras, _SUM * stride), total_value)


def decode_qk_product(plan: AttentionPlan, kernel: Kernel) -> Function:
    """Each 128-bit lane of a register takes a cell, and each row a chunk of its words."""
    isa, body, chunk = plan.target.isa, Body(), kernel.query_chunk
    lanes128 = isa.vector_bytes // LANE128
    totals = [accumulator(f"score{number}") for number in range(kernel.cells // lanes128)]
    together = DECODE_POINTERS // lanes128
    with body.each("cell", 0, COUNT, kernel.cells) as first:
        for start in range(0, len(totals), together):
            # Folding each chunk into one lane then leaves the cells in order.
            places = product(range(start, start + together), range(lanes128))
            cells = [(number // chunk * lanes128 + lane128) * chunk + number % chunk for number, lane128 in places]
            with decode.over_pieces(body, plan, kernel, first, cells) as (loop, queries):
                _decode_iteration(plan, chunk, queries, totals[start : start + together]).end(body, loop)
        for number, value in enumerate(decode.folded("float_add_pairs", totals, chunk)):
            store(body, Address(SCORES, first * (4 * kernel.rows) + number * isa.vector_bytes), value)
    return decode.qk_function(kernel, body)


def _decode_iteration(plan: AttentionPlan, chunk: int, queries: Variable, totals: Sequence[Variable]) -> Iteration:
    isa, steps, lanes128 = plan.target.isa, _WORDS // chunk, plan.target.isa.vector_bytes // LANE128
    iteration = Iteration(isa, len(totals), f"a piece of {DECODE_POINTERS} cells")
    build, reader = iteration.build, Cells(iteration.build, plan.key, isa)
    load = "broadcast16" if lanes128 > 1 else "load"
    query = [build(load, Address(queries, n * LANE128)) for n in range(steps + _EXTRAS)]
    for number, total in enumerate(totals):
        cells = range(number * lanes128, (number + 1) * lanes128)
        sums = _start(build, plan, query[steps:])
        for step in range(steps):
            half, place = divmod(step, steps // 2)
            key = reader.integers(plan.key_bias, [(cell, half * LANE128) for cell in cells])
            sums = _dot_repeated(build, plan, sums, query[step], key, place, chunk)
        _add_terms(iteration, total, sums, reader.block_scales(cells), query[steps:])
    return iteration


def _dot_repeated(
    build: Graph, plan: AttentionPlan, sums: Value, query: Value, key: Value, n: int, chunk: int
) -> Value:
    """Every row meets the nth chunk of words in each 128-bit lane of `key`."""
    isa, dot = plan.target.isa, plan.dot
    assert dot is not None
    if chunk == 1 and (by_lane := isa.by_lane(dot)):
        return build(by_lane.operation, sums, query, key, n)
    if chunk < 4:
        key = build("shuffle", key, build.constant(4 * n * chunk + at % (4 * chunk) for at in range(isa.vector_bytes)))
    return build(dot.operation, sums, key, query)


def _start(build: Graph, plan: AttentionPlan, extras: Sequence[Value]) -> Value:
    return extras[_START] if plan.key_bias else build("zero")


def _add_terms(
    iteration: Iteration, total: Variable, sums: Value, scales: Sequence[Value], extras: Sequence[Value]
) -> None:
    build = iteration.build
    floats = build("to_floats", sums)
    iteration.add(total, floats, build("float_multiply", scales[0], build("as_floats", extras[_SCALE])))
    for scale in scales[1:]:
        iteration.add(total, scale, build("as_floats", extras[_SUM]))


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

    return prefill.unpack_function(plan.target.isa, kernel, "keys", plan.key, KEY, stores)


def score_piece(
    body: Body, plan: AttentionPlan, kernel: Kernel, first: Index, pieces: OpenLoop, totals: prefill.Totals
) -> None:
    isa, dot = plan.target.isa, plan.dot
    assert dot is not None
    keys = pointer(body, "key", prefill.in_panel(kernel, first, pieces.counter))
    queries = pointer(body, "query", Address(GROUP, pieces.counter * kernel.width + kernel.queries_offset))
    iteration = Iteration(isa, 2 * len(totals), f"a piece of {kernel.cells} cells")
    build, by_lane = iteration.build, isa.by_lane(dot)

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
        iteration.keep_order(sums[cell, column])
    for (cell, column), total in totals.items():
        places = (4 * (PIECE * cell + term) + _PANEL_SCALES for term in range(len(plan.key.format.terms)))
        scales = [build("broadcast_float", Address(keys, at)) for at in places]
        _add_terms(iteration, total, sums[cell, column], scales, extras[column])
    iteration.end(body, pieces)

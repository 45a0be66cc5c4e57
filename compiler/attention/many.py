"""The two products for many queries, which lie in the lanes. A tile's cells are decoded once, into panels of floats."""

from itertools import product

from layoutc.compiler.attention.cache_types import PIECE
from layoutc.compiler.attention.cells import Cells, piece_offset
from layoutc.compiler.attention.floats import floats_at, store
from layoutc.compiler.attention.plan import KEY, VALUE, AttentionPlan, Kernel, listed, padded
from layoutc.compiler.attention.softmax import CELLS, GROUP, SCORES
from layoutc.compiler.attention.sums import Turn, accumulator, pointer
from layoutc.compiler.ir.body import Body, indices
from layoutc.compiler.ir.graph import Graph
from layoutc.compiler.ir.nodes import Address, Function, Index, Variable, apply
from layoutc.compiler.ir.sequence import Sequencer
from layoutc.compiler.ir.types import Type
from layoutc.compiler.model import Layout
from layoutc.compiler.vector.gather import tile_pointer

KEYS, VALUES = Variable("keys", Type.INPUT), Variable("values", Type.INPUT)

_PANEL = Variable("panel", Type.OUTPUT)  # [slot // PIECE][cell][slot % PIECE], so that no stride depends on a size
_DEPTH = 4  # slots in a turn of the scoring loop


def panel_bytes(kernel: Kernel, size: Index) -> Index:
    return padded(size, PIECE) * (4 * kernel.tile)


def _in_panel(kernel: Kernel, cell: Index, slot: Index) -> Address:
    return Address(_PANEL, slot // PIECE * (4 * PIECE * kernel.tile) + slot % PIECE * 4 + cell * (4 * PIECE))


def unpack(plan: AttentionPlan, kernel: Kernel, name: str, layout: Layout, field: int) -> Function:
    isa, body, rows = plan.target.isa, Body(), Variable("rows", Type.INPUT)
    count, size = indices("count size")
    with body.each("cell", 0, count) as cell:
        row = body.let("row", Address(rows, listed(CELLS, cell, field)))
        with body.each("slot", 0, size, PIECE) as slot:
            body.let(tile_pointer(0).name, Address(row, piece_offset(layout, slot, size)))
            out, build = pointer(body, "out", _in_panel(kernel, cell, slot)), Graph(isa)
            cells, build.phase = Cells(build, layout, isa), f"a piece of {layout.name}"
            stores = [
                build("store", Address(out, vector * isa.vector_bytes), build("as_ints", cells.floats(0, vector)))
                for vector in range(PIECE // isa.lanes)
            ]
            body.add(Sequencer(build.needed_for(stores)).statements)
    parameters = _PANEL, rows, CELLS, count, size
    return Function(f"unpack_{name}", f"A tile's {name} as floats.", parameters, body.statements, fills_registers=True)


def score(plan: AttentionPlan, kernel: Kernel) -> Function:
    isa, body = plan.target.isa, Body()
    count, size = indices("count size")
    places = list(product(range(kernel.cells), range(plan.target.vectors)))
    sums = {(cell, vector): accumulator(f"score_c{cell}_v{vector}") for cell, vector in places}
    with body.each("cell", 0, count, kernel.cells) as first:
        with body.loop("slot", 0, padded(size, PIECE), _DEPTH, unroll=1) as loop:
            slot, turn = loop.counter, Turn(isa, f"{_DEPTH} slots of {kernel.cells} cells")
            _prefetch(body, plan, kernel, first, slot)
            keys = pointer(body, "key", _in_panel(kernel, first, slot))
            queries = pointer(body, "query", Address(GROUP, slot * kernel.width + kernel.queries_offset))
            for depth, (cell, vector) in product(range(_DEPTH), places):
                query = floats_at(turn.build, Address(queries, depth * kernel.width + vector * isa.vector_bytes))
                turn.add_scaled(sums[cell, vector], query, Address(keys, 4 * (PIECE * cell + depth)))
            turn.end(body, loop)
        for (cell, vector), total in sums.items():
            store(
                body, Address(SCORES, first * kernel.width + (cell * kernel.width + vector * isa.vector_bytes)), total
            )
    parameters = SCORES, GROUP, _PANEL, count, size, CELLS, KEYS, VALUES
    return Function("score_many", "Each query times each key.", parameters, body.statements, fills_registers=True)


def _prefetch(body: Body, plan: AttentionPlan, kernel: Kernel, first: Index, slot: Index) -> None:
    """A little of the next tile in each turn: a burst would wait for the core's few line buffers."""
    cell = body.let("ahead", first + kernel.tile + slot // _DEPTH % kernel.cells)
    for rows, layout, field in ((KEYS, plan.key, KEY), (VALUES, plan.value, VALUE)):
        body.do("prefetch_far", rows, listed(CELLS, cell, field) + slot * layout.format.block_bytes // PIECE)


def weigh(plan: AttentionPlan, kernel: Kernel) -> Function:
    isa, body, outputs = plan.target.isa, Body(), Variable("outputs", Type.OUTPUT)
    count, size = indices("count size")
    places = list(product(range(plan.target.scalars), range(0, kernel.width, isa.vector_bytes)))
    sums = {(slot, column): accumulator(f"out_s{slot}_v{column // isa.vector_bytes}") for slot, column in places}
    with body.each("slot", 0, padded(size, PIECE), plan.target.scalars) as first:
        out = body.let("out", Address(outputs, first * kernel.width))
        homes = {total: Address(out, slot * kernel.width + column) for (slot, column), total in sums.items()}
        keeps = {total: Address(kernel.keeps(GROUP), column) for (_, column), total in sums.items()}
        kept = {each: apply("float_multiply", *(floats_at(apply, at[each]) for at in (homes, keeps))) for each in homes}
        with body.loop("cell", 0, count, unroll=2) as loop:
            values = pointer(body, "value", _in_panel(kernel, loop.counter, first))
            powers = pointer(body, "power", Address(SCORES, loop.counter * kernel.width))
            turn = Turn(isa, f"{plan.target.scalars} slots of a cell")
            for (slot, column), total in sums.items():
                turn.add_scaled(total, floats_at(turn.build, Address(powers, column)), Address(values, 4 * slot))
            turn.end(body, loop, kept)
        for total, home in homes.items():
            store(body, home, total)
    parameters = outputs, SCORES, GROUP, _PANEL, count, size
    return Function("weigh_many", "Adds each power times its value.", parameters, body.statements, fills_registers=True)

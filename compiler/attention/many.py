"""The two products for many queries, which lie in the lanes. A tile's cells are decoded once, into panels of floats."""

from collections.abc import Mapping
from itertools import product

from layoutc.compiler.attention.cache_types import PIECE
from layoutc.compiler.attention.cells import Cells, piece_offset
from layoutc.compiler.attention.floats import floats_at, store
from layoutc.compiler.attention.plan import KEY, LINE, VALUE, AttentionPlan, Kernel, listed, padded
from layoutc.compiler.attention.softmax import CELLS, GROUP, SCORES
from layoutc.compiler.attention.sums import Turn, accumulator, pointer, scalars_at_once
from layoutc.compiler.ir.body import Body, indices
from layoutc.compiler.ir.graph import Graph
from layoutc.compiler.ir.nodes import Address, Function, Index, Variable, apply
from layoutc.compiler.ir.sequence import Sequencer
from layoutc.compiler.ir.types import Type
from layoutc.compiler.model import Layout
from layoutc.compiler.targets.target import VectorIsa
from layoutc.compiler.vector.gather import tile_pointer

KEYS, VALUES = Variable("keys", Type.INPUT), Variable("values", Type.INPUT)

_PANEL = Variable("panel", Type.OUTPUT)  # [slot // PIECE][cell][slot % PIECE], so that no stride depends on a size
_UNROLLED = 4  # steps of a product, in a turn of its loop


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
            # All are read before any is stored, so that loads and stores can go in pairs.
            floats = [build("as_ints", cells.floats(0, vector), name="floats") for vector in range(PIECE // isa.lanes)]
            stores = [build("store", Address(out, n * isa.vector_bytes), each) for n, each in enumerate(floats)]
            body.add(Sequencer(build.needed_for(stores)).statements)
    parameters = _PANEL, rows, CELLS, count, size
    return Function(f"unpack_{name}", f"A tile's {name} as floats.", parameters, body.statements, fills_registers=True)


def score(plan: AttentionPlan, kernel: Kernel) -> Function:
    isa, body = plan.target.isa, Body()
    count, size, number = indices("count size number")
    places = product(range(kernel.cells), range(0, kernel.width, isa.vector_bytes))
    totals = {(cell, column): accumulator(f"score_c{cell}_v{column // isa.vector_bytes}") for cell, column in places}
    with body.each("cell", 0, count, kernel.cells) as first:
        with body.loop("slot", 0, size, PIECE, unroll=1) as loop:
            with body.when(apply("equal", number, 0)):  # of the group, among those that share the panel
                _prefetch(body, plan, kernel, first, loop.counter)
            for total, latest in _score_piece(body, isa, kernel, first, loop.counter, totals).items():
                loop.reduce(total, apply("zero_floats"), latest)
        for (cell, column), total in totals.items():
            store(body, Address(SCORES, first * kernel.width + (cell * kernel.width + column)), total)
    parameters = SCORES, GROUP, _PANEL, count, size, CELLS, KEYS, VALUES, number
    return Function("score_many", "Each query times each key.", parameters, body.statements, fills_registers=True)


def _score_piece(
    body: Body, isa: VectorIsa, kernel: Kernel, first: Index, slot: Index, totals: Mapping[tuple[int, int], Variable]
) -> Mapping[Variable, Variable]:
    """Gives what becomes of each total."""
    sums = {total: accumulator(f"piece_{total.name}") for total in totals.values()}
    depth = scalars_at_once(isa)
    piece = body.let("piece", _in_panel(kernel, first, slot))
    piece_queries = body.let("queries", Address(GROUP, slot * kernel.width + kernel.queries_offset))
    with body.loop("step", 0, PIECE, depth, unroll=_UNROLLED // depth) as loop:
        keys = pointer(body, "key", Address(piece, loop.counter * 4))
        queries = pointer(body, "query", Address(piece_queries, loop.counter * kernel.width))
        turn = Turn(isa, len(sums), f"{kernel.cells} cells")
        for step, ((cell, column), total) in product(range(depth), totals.items()):
            query = floats_at(turn.build, Address(queries, step * kernel.width + column))
            turn.add_scaled(sums[total], query, Address(keys, 4 * (PIECE * cell + step)))
        turn.end(body, loop, {latest: total for total, latest in sums.items()})
    return sums


def _prefetch(body: Body, plan: AttentionPlan, kernel: Kernel, first: Index, slot: Index) -> None:
    """The same piece of the next tile. All of that at once would wait for the core's few line buffers."""
    for rows, layout, field in ((KEYS, plan.key, KEY), (VALUES, plan.value, VALUE)):
        piece_bytes = layout.format.block_bytes
        for cell, line in product(range(kernel.cells), range(0, piece_bytes, LINE)):
            ahead = listed(CELLS, first + (kernel.tile + cell), field)
            body.do("prefetch_far", Address(rows, slot // PIECE * piece_bytes + line), ahead)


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
        with body.loop("cell", 0, count, unroll=_UNROLLED) as loop:
            values = pointer(body, "value", _in_panel(kernel, loop.counter, first))
            powers = pointer(body, "power", Address(SCORES, loop.counter * kernel.width))
            turn = Turn(isa, len(sums), f"{plan.target.scalars} slots of a cell")
            for (slot, column), total in sums.items():
                turn.add_scaled(total, floats_at(turn.build, Address(powers, column)), Address(values, 4 * slot))
            turn.end(body, loop, kept)
        for total, home in homes.items():
            store(body, home, total)
    parameters = outputs, SCORES, GROUP, _PANEL, count, size
    return Function("weigh_many", "Adds each power times its value.", parameters, body.statements, fills_registers=True)

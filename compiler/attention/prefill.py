"""The prefill kernel's QK and PV products. Lanes hold queries, and a tile's cells are unpacked once, into panels."""

from collections.abc import Callable, Mapping
from itertools import product

from layoutc.compiler.attention.cache_types import PIECE
from layoutc.compiler.attention.cells import Cells, piece_offset
from layoutc.compiler.attention.plan import KEY, LINE, VALUE, AttentionPlan, Kernel, listed, padded
from layoutc.compiler.attention.softmax import CELLS, GROUP, SCORES
from layoutc.compiler.attention.sums import COUNT, SIZE, Iteration, accumulator, pointer, scalars_at_once
from layoutc.compiler.ir.body import Body, OpenLoop, indices
from layoutc.compiler.ir.graph import Graph
from layoutc.compiler.ir.nodes import Address, Function, Index, Value, Variable, apply
from layoutc.compiler.ir.sequence import Sequencer
from layoutc.compiler.ir.types import Type
from layoutc.compiler.model import Layout
from layoutc.compiler.targets.target import VectorIsa
from layoutc.compiler.vector.floats import floats_at, store
from layoutc.compiler.vector.gather import tile_pointer

KEYS, VALUES = Variable("keys", Type.INPUT), Variable("values", Type.INPUT)

_PANEL = Variable("panel", Type.OUTPUT)  # [dim // PIECE][cell][dim % PIECE], so that no stride depends on a size
_UNROLLED = 4  # steps of a product, in an iteration of its loop

Stores = Callable[[Cells, Variable], list[Value]]  # of a piece, to its place in the panel
Totals = Mapping[tuple[int, int], Variable]  # by cell, and by the offset of its rows
PieceScorer = Callable[[Body, AttentionPlan, Kernel, Index, OpenLoop, Totals], None]


def panel_bytes(kernel: Kernel, size: Index) -> Index:
    return padded(size, PIECE) * (4 * kernel.tile)


def in_panel(kernel: Kernel, cell: Index, dim: Index) -> Address:
    return Address(_PANEL, dim // PIECE * (4 * PIECE * kernel.tile) + dim % PIECE * 4 + cell * (4 * PIECE))


def unpack(plan: AttentionPlan, kernel: Kernel, name: str, layout: Layout, field: int) -> Function:
    isa = plan.target.isa

    def stores(cells: Cells, out: Variable) -> list[Value]:
        # All are read before any is stored, so that loads and stores can go in pairs.
        floats = [cells.build("as_ints", cells.floats(0, n), name="floats") for n in range(PIECE // isa.lanes)]
        return [cells.build("store", Address(out, n * isa.vector_bytes), each) for n, each in enumerate(floats)]

    return unpack_function(isa, kernel, name, layout, field, stores)


def unpack_function(isa: VectorIsa, kernel: Kernel, name: str, layout: Layout, field: int, stores: Stores) -> Function:
    body, rows = Body(), Variable("rows", Type.INPUT)
    with body.each("cell", 0, COUNT) as cell:
        row = body.let("row", Address(rows, listed(CELLS, cell, field)))
        with body.each("dim", 0, SIZE, PIECE) as dim:
            body.let(tile_pointer(0).name, Address(row, piece_offset(layout, dim, SIZE)))
            out, build = pointer(body, "out", in_panel(kernel, cell, dim)), Graph(isa)
            build.phase = f"a piece of {layout.name}"
            body.add(Sequencer(build.needed_for(stores(Cells(build, layout, isa), out))).statements)
    parameters, comment = (_PANEL, rows, CELLS, COUNT, SIZE), f"Unpacks a tile's {name} into a panel."
    return Function(f"unpack_{name}", comment, parameters, body.statements, fills_registers=True)


def qk_product(plan: AttentionPlan, kernel: Kernel, score_piece: PieceScorer) -> Function:
    isa, body, (number,) = plan.target.isa, Body(), indices("number")
    places = product(range(kernel.cells), range(0, kernel.width, isa.vector_bytes))
    totals = {(cell, column): accumulator(f"score_c{cell}_v{column // isa.vector_bytes}") for cell, column in places}
    with body.each("cell", 0, COUNT, kernel.cells) as first:
        with body.loop("dim", 0, SIZE, PIECE, unroll=1) as loop:
            with body.when(apply("index_equal", number, 0)):  # of the group, among those that share the panel
                _prefetch(body, plan, kernel, first, loop.counter)
            score_piece(body, plan, kernel, first, loop, totals)
        for (cell, column), total in totals.items():
            store(body, Address(SCORES, first * kernel.width + (cell * kernel.width + column)), total)
    parameters = SCORES, GROUP, _PANEL, COUNT, SIZE, CELLS, KEYS, VALUES, number
    return Function("qk_prefill", "Each query times each key.", parameters, body.statements, fills_registers=True)


def score_piece(body: Body, plan: AttentionPlan, kernel: Kernel, first: Index, outer: OpenLoop, totals: Totals) -> None:
    isa, dim = plan.target.isa, outer.counter
    sums = {total: accumulator(f"piece_{total.name}") for total in totals.values()}
    depth = scalars_at_once(isa)
    piece = body.let("piece", in_panel(kernel, first, dim))
    piece_queries = body.let("queries", Address(GROUP, dim * kernel.width + kernel.queries_offset))
    with body.loop("step", 0, PIECE, depth, unroll=_UNROLLED // depth) as loop:
        keys = pointer(body, "key", Address(piece, loop.counter * 4))
        queries = pointer(body, "query", Address(piece_queries, loop.counter * kernel.width))
        iteration = Iteration(isa, len(sums), f"{kernel.cells} cells")
        for step, ((cell, column), total) in product(range(depth), totals.items()):
            query = floats_at(iteration.build, Address(queries, step * kernel.width + column))
            iteration.add_scaled(sums[total], query, Address(keys, 4 * (PIECE * cell + step)))
        iteration.end(body, loop, {latest: total for total, latest in sums.items()})
    for total, latest in sums.items():
        outer.reduce(total, apply("zero_floats"), latest)


def _prefetch(body: Body, plan: AttentionPlan, kernel: Kernel, first: Index, dim: Index) -> None:
    """The same piece of the next tile. All of that at once would wait for the core's few line buffers."""
    for rows, layout, field in ((KEYS, plan.key, KEY), (VALUES, plan.value, VALUE)):
        piece_bytes = layout.format.block_bytes
        for cell, line in product(range(kernel.cells), range(0, piece_bytes, LINE)):
            ahead = listed(CELLS, first + (kernel.tile + cell), field)
            body.do("prefetch_far", Address(rows, dim // PIECE * piece_bytes + line), ahead)


def pv_product(plan: AttentionPlan, kernel: Kernel) -> Function:
    isa, body, outputs = plan.target.isa, Body(), Variable("outputs", Type.OUTPUT)
    places = list(product(range(plan.target.scalars), range(0, kernel.width, isa.vector_bytes)))
    sums = {(dim, column): accumulator(f"out_d{dim}_v{column // isa.vector_bytes}") for dim, column in places}
    with body.each("dim", 0, padded(SIZE, PIECE), plan.target.scalars) as first:
        out = body.let("out", Address(outputs, first * kernel.width))
        homes = {total: Address(out, dim * kernel.width + column) for (dim, column), total in sums.items()}
        factors = {total: Address(kernel.rescale(GROUP), column) for (_, column), total in sums.items()}
        rescaled = {
            each: apply("float_multiply", *(floats_at(apply, at[each]) for at in (homes, factors))) for each in homes
        }
        with body.loop("cell", 0, COUNT, unroll=_UNROLLED) as loop:
            values = pointer(body, "value", in_panel(kernel, loop.counter, first))
            probabilities = pointer(body, "probability", Address(SCORES, loop.counter * kernel.width))
            iteration = Iteration(isa, len(sums), f"{plan.target.scalars} dims of a cell")
            for (dim, column), total in sums.items():
                probability = floats_at(iteration.build, Address(probabilities, column))
                iteration.add_scaled(total, probability, Address(values, 4 * dim))
            iteration.end(body, loop, rescaled)
        for total, home in homes.items():
            store(body, home, total)
    parameters = outputs, SCORES, GROUP, _PANEL, COUNT, SIZE
    comment = "Rescales the outputs, and adds each probability times its value."
    return Function("pv_prefill", comment, parameters, body.statements, fills_registers=True)

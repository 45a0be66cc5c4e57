"""The decode kernels' QK and PV products. Lanes hold neighbouring values of a cell, which is unpacked in registers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product

from layoutc.compiler.attention.cache_types import PIECE
from layoutc.compiler.attention.cells import Cells, piece_offset
from layoutc.compiler.attention.plan import KEY, LINE, VALUE, AttentionPlan, Kernel, listed
from layoutc.compiler.attention.softmax import CELLS, GROUP, SCORES
from layoutc.compiler.attention.sums import COUNT, SIZE, Iteration, accumulator, pointer
from layoutc.compiler.ir.body import Body, OpenLoop, indices
from layoutc.compiler.ir.nodes import Address, Expression, Function, Index, Variable, apply, select
from layoutc.compiler.ir.operations import LANE128
from layoutc.compiler.ir.types import Type
from layoutc.compiler.model import Layout
from layoutc.compiler.vector.floats import floats_at, store
from layoutc.compiler.vector.gather import tile_pointer

_ROWS = Variable("rows", Type.INPUT)
# While they read a piece of a cell, they prefetch `ahead` + the cell's number * `step` + the piece's offset * `spread`.
_AHEAD, _STEP, _SPREAD = indices("ahead step spread")


def qk_product(plan: AttentionPlan, kernel: Kernel) -> Function:
    isa, body, lanes128 = plan.target.isa, Body(), plan.target.isa.vector_bytes // LANE128
    sums = {(c, r): accumulator(f"score_c{c}_r{r}") for c, r in product(range(kernel.cells), range(kernel.rows))}
    with body.each("cell", 0, COUNT, kernel.cells) as first:
        with over_pieces(body, plan, kernel, first, range(kernel.cells)) as (loop, queries):
            iteration = Iteration(isa, len(sums), f"a piece of {kernel.cells} cells")
            cells = Cells(iteration.build, plan.key, isa)
            for vector, ((cell, row), total) in product(range(PIECE // isa.lanes), sums.items()):
                key_floats = cells.floats(cell, vector)
                query = floats_at(iteration.build, Address(queries, 4 * PIECE * row + vector * isa.vector_bytes))
                iteration.add(total, query, key_floats)
            iteration.end(body, loop)
        scores = folded("float_add_lanes128", folded("float_add_pairs", list(sums.values()), LANE128 // 4), lanes128)
        for number, value in enumerate(scores):
            store(body, Address(SCORES, (first // kernel.cells * len(scores) + number) * isa.vector_bytes), value)
    if (spread := isa.lanes // len(sums)) > 1:  # each sum still lies in that many 128-bit lanes
        with body.each("at", 0, COUNT * (4 * kernel.rows), isa.vector_bytes) as at:
            registers = [floats_at(apply, Address(SCORES, at * spread + n * isa.vector_bytes)) for n in range(spread)]
            store(body, Address(SCORES, at), *folded("float_add_lanes128", registers, spread))
    return qk_function(kernel, body)


def qk_function(kernel: Kernel, body: Body) -> Function:
    parameters = SCORES, GROUP, _ROWS, CELLS, COUNT, SIZE, _AHEAD, _STEP
    comment = "Each query times each key."
    return Function(f"qk_{kernel.name}", comment, parameters, body.statements, fills_registers=True)


@contextmanager
def over_pieces(
    body: Body, plan: AttentionPlan, kernel: Kernel, first: Index, cells: Sequence[int]
) -> Iterator[tuple[OpenLoop, Variable]]:
    """A loop in which w0, w1... address a piece of each cell's key. It also gives the same piece of the queries."""
    keys = [body.let(f"key{cell}", Address(_ROWS, listed(CELLS, first + cell, KEY))) for cell in cells]
    with body.loop("dim", 0, SIZE, PIECE, unroll=1) as loop:
        offset = body.let("offset", piece_offset(plan.key, loop.counter, SIZE))
        for number, (cell, key) in enumerate(zip(cells, keys, strict=True)):
            body.let(tile_pointer(number).name, Address(key, offset))
            _prefetch(body, plan.key, first + cell, offset)
        yield loop, pointer(body, "query", Address(GROUP, loop.counter * (4 * kernel.rows) + kernel.queries_offset))


def folded(operation: str, registers: Sequence[Expression], count: int) -> Sequence[Expression]:
    """Sums `count` neighbours into one, or as many as leave one register."""
    if count == 1 or len(registers) == 1:
        return registers
    halved = [apply(operation, *registers[i : i + 2]) for i in range(0, len(registers), 2)]
    return folded(operation, halved, count // 2)


def _prefetch(body: Body, layout: Layout, cell: Index, offset: Index) -> None:
    for line in range(0, layout.format.block_bytes, LINE):
        body.do("prefetch_far", _ROWS, _AHEAD + offset + cell * _STEP + line)


def lookahead(
    body: Body, plan: AttentionPlan, kernel: Kernel, tile: Variable, head: Index, heads: Index, strides: Sequence[Index]
) -> tuple[tuple[Index, ...], tuple[Index, ...]]:
    """The last arguments of the QK product and of the PV product, which share out the prefetching of the next tile.

    Where that tile is contiguous, each head fetches a stretch of it in the order of addresses, which is up to twice
    as fast. Otherwise each fetches its own rows, at the distance between the first two cells.
    """
    place = head * kernel.tile
    cell = body.let("cell_ahead", place // heads)
    found: list[tuple[Index, ...]] = []
    for name, field, stride in zip(("key", "value"), (KEY, VALUE), strides, strict=True):
        first = body.let(f"next_{name}", listed(tile, kernel.tile, field))
        distance = body.let(f"{name}_distance", listed(tile, kernel.tile + 1, field) - first)
        whole = apply("index_equal", distance, heads * stride)
        stretch = listed(tile, cell + kernel.tile, field) + (place - cell * heads - head) * stride
        if field == KEY:
            found.append((select(whole, stretch, first), select(whole, stride, distance)))
        else:  # the PV product takes one piece of every cell, and then the next
            step = select(whole, plan.value.format.block_bytes, distance)
            found.append((select(whole, stretch, first), step, select(whole, kernel.tile, 1)))
    return found[0], found[1]


def pv_product(plan: AttentionPlan, kernel: Kernel) -> Function:
    isa, body, outputs = plan.target.isa, Body(), Variable("outputs", Type.OUTPUT)
    vectors = range(PIECE // isa.lanes)
    together = isa.registers // 2 // kernel.rows
    with body.each("dim", 0, SIZE, PIECE) as dim:
        offset = body.let("offset", piece_offset(plan.value, dim, SIZE))
        out = body.let("out", Address(outputs, dim * (4 * kernel.rows)))
        for first in vectors[::together]:
            _pv_vectors(body, plan, kernel, vectors[first : first + together], out, offset)
    parameters = outputs, SCORES, GROUP, _ROWS, CELLS, COUNT, SIZE, _AHEAD, _STEP, _SPREAD
    comment = "Rescales the outputs, and adds each probability times its value."
    return Function(f"pv_{kernel.name}", comment, parameters, body.statements, fills_registers=True)


def _pv_vectors(body: Body, plan: AttentionPlan, kernel: Kernel, vectors: range, out: Variable, offset: Index) -> None:
    isa = plan.target.isa
    sums = {(v, r): accumulator(f"out_v{v}_r{r}") for v, r in product(vectors, range(kernel.rows))}
    homes = {total: Address(out, 4 * PIECE * row + vector * isa.vector_bytes) for (vector, row), total in sums.items()}
    factors = {
        total: apply("broadcast_float", Address(kernel.rescale(GROUP), 4 * row)) for (_, row), total in sums.items()
    }
    rescaled = {total: apply("float_multiply", floats_at(apply, home), factors[total]) for total, home in homes.items()}
    with body.loop("cell", 0, COUNT, unroll=2) as loop:
        body.let(tile_pointer(0).name, Address(Address(_ROWS, offset), listed(CELLS, loop.counter, VALUE)))
        if vectors[0] == 0:
            _prefetch(body, plan.value, loop.counter, offset * _SPREAD)
        probabilities = pointer(body, "probability", Address(SCORES, loop.counter * (4 * kernel.rows)))
        iteration = Iteration(isa, len(sums), f"{len(vectors) * isa.lanes} values of a cell")
        cells = Cells(iteration.build, plan.value, isa)
        for (vector, row), total in sums.items():
            probability, in_register = Address(probabilities, 4 * row), kernel.rows % isa.lanes == 0
            iteration.add_scaled(total, cells.floats(0, vector), probability, in_register)
        iteration.end(body, loop, rescaled)
    for total, home in homes.items():
        store(body, home, total)

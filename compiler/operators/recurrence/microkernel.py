"""Takes a tile of the state through one chunk. It is transposed, so rows are lanes and no sum crosses lanes."""

from collections.abc import Callable
from itertools import product

from layoutc.compiler.ir.nodes import Address, Function, Index, Node, Variable, apply
from layoutc.compiler.operators.code import STEP_BYTES, Code, broadcast, inputs, load, multiply, outputs, subtract
from layoutc.compiler.operators.recurrence.chunk import PROBES, RATES, SPAN, Chunk
from layoutc.compiler.operators.recurrence.rule import ROW_BYTES, STRIDES, WIDTH, K, Q, V, Y, of_token
from layoutc.compiler.targets.target import VectorIsa

(TILE,), (RECORD,) = outputs("tile"), inputs("record")
PARAMETERS = Y, STRIDES[Y], V, STRIDES[V], TILE, RECORD, RATES, WIDTH

_COLUMNS = 4  # that one iteration takes: the lanes of a register on NEON
Registers = dict[int, Node]  # by offset within a column of the tile


def tile_rows(isa: VectorIsa) -> int:
    """Its sums fill half the registers."""
    return isa.registers // 2 // PROBES * isa.lanes


def microkernel(isa: VectorIsa, chunk: Chunk) -> Function:
    code = Code(isa)
    for start, token, line in product((Y, V), chunk.tokens, range(0, 4 * tile_rows(isa), STEP_BYTES)):
        code.do("prefetch_far", start, (token + SPAN) * STRIDES[start] + line)
    changes = _solve(code, chunk, _probe(code, chunk))
    _update(code, chunk, changes)
    return Function(
        f"tile_{chunk.rule.name}", "One tile, through one chunk.", PARAMETERS, code.statements, fills_registers=True
    )


def _vectors(code: Code) -> range:
    return range(0, 4 * tile_rows(code.isa), code.isa.vector_bytes)


def _place(code: Code, at: Index, column: int, vector: int) -> Index:
    """In the tile, given that a row of the record has reached the byte `at`."""
    return at * tile_rows(code.isa) + (4 * column * tile_rows(code.isa) + vector)


def _times_column(code: Code, row: Variable, at: Index) -> Callable[[Node, Node, int], Variable]:
    """Gives total + vector * a column's number in that row of the record."""
    if "float_multiply_add_lane" in code.isa.spellings:
        four = code.let("four", load(row, at))
        return lambda total, vector, n: code.let("total", apply("float_multiply_add_lane", total, vector, four, n))
    return lambda total, vector, n: code.let("total", code.multiply_add(total, vector, broadcast(row, at + 4 * n)))


def _probe(code: Code, chunk: Chunk) -> dict[tuple[tuple[Variable, int], int], Node]:
    rows = {
        each: code.let("probe", Address(RECORD, chunk.probe(*each))) for each in product(chunk.probed, chunk.tokens)
    }
    with code.summing([*product(rows, _vectors(code))], ROW_BYTES, 4 * _COLUMNS) as (at, sums):
        adders = {probe: _times_column(code, row, at) for probe, row in rows.items()}
        for column in range(_COLUMNS):
            state = {
                vector: code.let("state", load(TILE, _place(code, at, column, vector))) for vector in _vectors(code)
            }
            for probe, vector in sums:
                sums[probe, vector] = adders[probe](sums[probe, vector], state[vector], column)
    return sums


def _solve(code: Code, chunk: Chunk, probed: dict[tuple[tuple[Variable, int], int], Node]) -> list[Registers]:
    """Writes the outputs, and returns each token's d."""
    changes: list[Registers] = []

    def seen(of: Variable, token: int, vector: int) -> Node:
        total = probed[(of, token), vector]
        for earlier in chunk.earlier(of, token):
            total = code.multiply_add(total, changes[earlier][vector], broadcast(RECORD, chunk.dot(of, token, earlier)))
        return total

    for token in chunk.tokens:
        changes.append({})
        for vector in _vectors(code):
            value = load(of_token(V, token), vector)
            if chunk.rule.is_delta:
                value = subtract(value, seen(K, token, vector))
            changes[token][vector] = code.let("change", multiply(value, broadcast(RATES, 4 * token)))
        outputs = {vector: code.let("output", seen(Q, token, vector)) for vector in _vectors(code)}
        for vector, output in outputs.items():
            code.store(of_token(Y, token), vector, output)
    return changes


def _update(code: Code, chunk: Chunk, changes: list[Registers]) -> None:
    rows = [code.let("update", Address(RECORD, chunk.update(token))) for token in chunk.tokens]
    decays = code.let("decays", Address(RECORD, chunk.decay))
    decay = None if chunk.rule.by_channel else code.let("decay", broadcast(decays, 0))
    with code.loop("at", 0, ROW_BYTES, 4 * _COLUMNS, unroll=1) as loop:
        at = loop.counter
        places = {each: _place(code, at, *each) for each in product(range(_COLUMNS), _vectors(code))}
        states = {
            (column, vector): code.let(
                "state", multiply(load(TILE, place), decay or broadcast(decays, at + 4 * column))
            )
            for (column, vector), place in places.items()
        }
        for row, change in zip(rows, changes, strict=True):
            adder = _times_column(code, row, at)
            states = {(column, vector): adder(old, change[vector], column) for (column, vector), old in states.items()}
        for each, place in places.items():
            code.store(TILE, place, states[each])

"""Fills gemm's panel, whose lanes hold rows. Past the last row, it repeats the last tile."""

from collections.abc import Sequence
from functools import reduce
from itertools import product

from layoutc.compiler.attention.cache_types import PIECE
from layoutc.compiler.attention.cells import Cells
from layoutc.compiler.floating.plan import FloatPlan, Operands
from layoutc.compiler.floating.tiles import Columns
from layoutc.compiler.ir.body import indices
from layoutc.compiler.ir.graph import Graph
from layoutc.compiler.ir.nodes import (
    READS_WEIGHTS,
    Address,
    Function,
    Index,
    Let,
    Node,
    Value,
    Variable,
    apply,
    minimum,
)
from layoutc.compiler.ir.operations import LANE128
from layoutc.compiler.ir.sequence import Sequencer
from layoutc.compiler.ir.types import Type
from layoutc.compiler.operators.code import Code, divide, inputs, multiply
from layoutc.compiler.operators.transposing import four_columns
from layoutc.compiler.vector.floats import Build, splat
from layoutc.compiler.vector.gather import tile_pointer
from layoutc.compiler.vector.plan import ACTIVATION_MAX, UNSIGNED_ZERO
from layoutc.compiler.vector.quantiser import NEGLIGIBLE, rounded, rounded_to_int8, scaling_of

PANEL = Variable("panel", Type.OUTPUT)
(_MATRIX,) = inputs("matrix")
_K, _FIRST_ROW, _ROWS, _FIRST_K, _COUNT, _TILE_BYTES = indices("k first_row rows first_k count tile_bytes")


def filled_rows(plan: FloatPlan, operands: Operands) -> int:
    """By one call: a register tile, or as many as a tile of the layout makes."""
    return max(operands.rows, plan.layout.rows)


def fill_panel(plan: FloatPlan, operands: Operands, suffix: str) -> Function:
    code = Code(plan.isa)
    with code.each("done", 0, _COUNT, operands.span) as done:
        span = code.let("span", Address(PANEL, operands.in_panel(done)))
        length = code.let("length", minimum(_COUNT - done, operands.span))
        filler = _FromRows if plan.layout.is_in_order else _FromTiles
        filler(code, plan, operands, span, code.let("start", _FIRST_K + done), length).write()
    comment = f"Writes {filled_rows(plan, operands)} rows as {operands.element}, in the order of the microkernel."
    parameters = PANEL, _TILE_BYTES, _MATRIX, _K, _FIRST_ROW, _ROWS, _FIRST_K, _COUNT
    return Function(f"fill_panel{suffix}", comment, parameters, code.statements, fills_registers=True)


class _Filler:
    """Of one span."""

    def __init__(
        self, code: Code, plan: FloatPlan, operands: Operands, span: Variable, start: Index, length: Index
    ) -> None:
        self.code, self.plan, self.operands, self.isa = code, plan, operands, plan.isa
        self.span, self.start, self.length = span, start, length

    def tile(self, row: Index, at: Index) -> Address:
        """The block of the tile that holds this row of ours, from this value of the span on."""
        rows = self.plan.layout.rows
        first = minimum(_FIRST_ROW + row, _ROWS - 1) // rows
        return Address(_MATRIX, self.plan.bytes_of(first * _K + self.start + at) * rows)

    def word(self, step: Index, row: Index) -> Address:
        word_bytes = self.operands.depth * self.operands.value_bytes
        return Address(self.span, self.operands.row_scales_bytes + (step * self.operands.rows + row) * word_bytes)

    def add(self, build: Graph, results: Sequence[Value]) -> Sequencer:
        sequence = Sequencer(build.needed_for(results))
        self.code.add(sequence.statements)
        return sequence


class _FromRows(_Filler):
    """Each row is converted along k, and then its words are transposed."""

    def write(self) -> None:
        code, operands, lanes = self.code, self.operands, self.isa.lanes
        row_bytes = operands.span * operands.value_bytes
        staged = code.buffer("staged", lanes * row_bytes)
        with code.each("row", 0, operands.rows, lanes) as row:
            with code.each("lane", 0, lanes) as lane:
                self._stage(code.let("line", Address(staged, lane * row_bytes)), row + lane)
            with code.each("byte", 0, self.length * operands.value_bytes, LANE128) as byte:
                step = byte // (operands.depth * operands.value_bytes)
                self._transpose([Address(staged, byte + n * row_bytes) for n in range(lanes)], step, row)

    def _stage(self, line: Variable, row: Index) -> None:
        code, source = self.code, self.code.let("source", self.tile(row, 0))
        if self.operands.element is self.plan.element:
            with code.each("copied", 0, self.plan.bytes_of(self.length), self.isa.vector_bytes) as at:
                code.do("store", Address(line, at), apply("load", Address(source, at)))
        elif not self.operands.rounds:
            self._convert(line, source)
        else:
            floats = code.buffer("floats_in", 4 * self.operands.span)
            self._convert(floats, source)
            factor, scale = scaling_of(code, self.isa, floats, 0, self.length)
            code.do("write_float", Address(self.span, 4 * row), scale)
            with code.each("within", 0, self.length, LANE128) as at:
                sixteen = code.let("sixteen", Address(floats, 4 * at))
                code.do("store16", Address(line, at), code.let("values", rounded_to_int8(self.isa, sixteen, 0, factor)))

    def _convert(self, floats: Variable, source: Variable) -> None:
        with self.code.each("converted", 0, self.length, PIECE) as at:
            self.code.let(tile_pointer(0).name, Address(source, self.plan.bytes_of(at)))
            out, build = self.code.let("out", Address(floats, 4 * at)), Graph(self.isa)
            build.phase, cells = f"{PIECE} values", Cells(build, self.plan.layout, self.isa)
            values = (build("as_ints", cells.floats(0, n)) for n in range(PIECE // self.isa.lanes))
            self.add(build, [build("store", Address(out, n * self.isa.vector_bytes), x) for n, x in enumerate(values)])

    def _transpose(self, rows: Sequence[Address], step: Index, row: Index) -> None:
        """Sixteen bytes of each."""
        if self.operands.group == 1:
            for n, words in enumerate(four_columns(self.code, rows)):
                self.code.do("store", self.word(step + n, row), _as_taken(apply, self.operands, words))
            return
        for first in range(0, len(rows), 2):
            pair = [self.code.let("square", apply("load", each)) for each in rows[first : first + 2]]
            for n, half in enumerate(("zip_low64", "zip_high64")):
                self.code.do("store", self.word(step + n, row + first), apply(half, *pair))


class _FromTiles(_Filler):
    """Lanes hold rows already, so a word is put together within its lane."""

    def write(self) -> None:
        vectors = range(filled_rows(self.plan, self.operands) // self.isa.lanes)
        factors, depth = self._scale(vectors) if self.operands.rounds else None, self.operands.depth
        with self.code.each("at", 0, self.length, PIECE) as at:
            (build, columns), stores = self._enter(at), []
            for k, vector in product(range(0, PIECE, depth), vectors):
                tile, row = divmod(vector * self.isa.lanes, self.operands.rows)
                out = Address(self.word((at + k) // depth, row), tile * _TILE_BYTES)
                for n, register in enumerate(self._step(columns, vector, k, factors[vector] if factors else None)):
                    stores.append(build("store", Address(out, n * self.isa.vector_bytes), register))
            self.add(build, stores)

    def _enter(self, at: Index) -> tuple[Graph, Columns]:
        for tile, row in enumerate(range(0, filled_rows(self.plan, self.operands), self.plan.layout.rows)):
            self.code.add([Let(tile_pointer(tile), self.tile(row, at))])
        build = Graph(self.isa)
        build.phase = f"{PIECE} values"
        return build, Columns(build, self.plan)

    def _scale(self, vectors: range) -> list[Variable]:
        """Stores each row's scale, and gives the factors from floats to int8."""
        code, bounds = self.code, [Variable(f"most{vector}", Type.FLOATS, READS_WEIGHTS) for vector in vectors]
        with code.loop("at", 0, self.length, PIECE) as loop:
            (build, columns), nexts = self._enter(loop.counter), list[Node](bounds)
            for k in range(PIECE):
                nexts = [build("max_magnitude", nexts[n], build("float_abs", columns.floats(n, k))) for n in vectors]
            results = [each for each in nexts if isinstance(each, Value)]
            sequence = self.add(build, results)
            for bound, result in zip(bounds, results, strict=True):
                loop.reduce(bound, splat(NEGLIGIBLE), sequence.expression(result))
        for vector, bound in enumerate(bounds):
            tile, row = divmod(vector * self.isa.lanes, self.operands.rows)
            code.store(self.span, tile * _TILE_BYTES + 4 * row, multiply(bound, 1 / ACTIVATION_MAX))
        return [code.let("factor", divide(float(ACTIVATION_MAX), bound)) for bound in bounds]

    def _step(self, columns: Columns, vector: int, k: int, factor: Variable | None) -> list[Value]:
        """The registers that one instruction takes. A word of eight bytes needs two lanes."""
        build, operands = columns.build, self.operands
        if not operands.dot:
            return [build("as_ints", columns.floats(vector, k))]
        firsts = range(k, k + operands.depth, 4 // operands.value_bytes)
        lanes = [_four_bytes(columns, vector, at, factor) if factor else columns.pair(vector, at) for at in firsts]
        if len(lanes) == 1:
            return [_as_taken(build, operands, *lanes)]
        return [build("zip_low", *lanes), build("zip_high", *lanes)]


def _four_bytes(columns: Columns, vector: int, k: int, factor: Variable) -> Value:
    build = columns.build
    numbers = [rounded(columns.floats(vector, k + n), factor, build) for n in range(4)]
    lowest, *others = [*(build("and", each, build("splat", 0xFF)) for each in numbers[:3]), numbers[3]]
    shifted = (build("shift_left32", each, 8 * n) for n, each in enumerate(others, 1))
    return reduce(lambda a, b: build("or", a, b), shifted, lowest)


def _as_taken(build: Build, operands: Operands, words: Value) -> Value:
    return build("xor", words, build("splat", UNSIGNED_ZERO * 0x01010101)) if operands.is_unsigned else words

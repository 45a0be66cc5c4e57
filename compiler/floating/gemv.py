"""For a few tokens. Weights are converted as they are read, in several long streams."""

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import product

from layoutc.compiler.attention.cache_types import PIECE
from layoutc.compiler.attention.cells import Cells
from layoutc.compiler.attention.sums import Iteration, accumulator, pointer
from layoutc.compiler.floating.plan import JOB, FloatPlan, K, activations, results
from layoutc.compiler.floating.tiles import Columns
from layoutc.compiler.ir.body import Body, indices
from layoutc.compiler.ir.graph import Graph
from layoutc.compiler.ir.nodes import Address, Do, Function, Index, Node, Value, Variable, apply, minimum
from layoutc.compiler.ir.sequence import Sequencer
from layoutc.compiler.operators.code import Code, add, inputs, outputs
from layoutc.compiler.vector.access import ACCESS, chosen
from layoutc.compiler.vector.activations import CACHE_LINE
from layoutc.compiler.vector.floats import Build, floats_at, multiply_add
from layoutc.compiler.vector.gather import tile_pointer

(_AHEAD,) = indices("ahead")
_SPAN_OF_ONE, _SPAN_OF_SEVERAL = 256, 1024  # values of k. Several tokens leave no registers for their totals


def gemv_functions(plan: FloatPlan) -> list[Function]:
    """The last multiplies any rows by any tokens."""
    microkernels = {tokens: _Microkernel(plan, tokens).function() for tokens in range(1, plan.gemv_tokens + 1)}
    body, (rows, tokens), streams, step = Body(), indices("rows tokens"), plan.streams, plan.layout.rows
    length, most = body.let("length", (rows + (streams * step - 1)) // (streams * step) * step), plan.gemv_tokens
    ahead = body.let("ahead", chosen("prefetch") // streams)
    with body.each("row", 0, length, step) as row, body.each("token", 0, tokens, most) as token:
        firsts = [body.let(f"row{n}", minimum(row + n * length, rows - step)) for n in range(streams)]
        for count, microkernel in microkernels.items():
            with body.when(apply("index_equal", minimum(tokens - token, most), count)):
                of_tokens = (place(token + n) for place in (activations, results) for n in range(count))
                body.call(microkernel, K, ahead, *firsts, *map(plan.weights, firsts), *of_tokens)
    comment = "Cuts the rows into long streams. Past the last tile, the microkernel repeats that one."
    return [*microkernels.values(), Function("gemv_loops", comment, (*JOB, ACCESS, rows, tokens), body.statements)]


class _Microkernel:
    def __init__(self, plan: FloatPlan, tokens: int) -> None:
        self.plan, self.isa, self.tokens, self.code = plan, plan.isa, range(tokens), Code(plan.isa)
        self.rows, self.weights = indices(_numbered("row", plan.streams)), inputs(_numbered("first_w", plan.streams))
        self.xs, self.ys = inputs(_numbered("first_x", tokens)), outputs(_numbered("y", tokens))

    def function(self) -> Function:
        if self.plan.layout.is_in_order:
            self._along_k()
        else:
            self._across_rows()
        name, parameters = f"gemv_microkernel_{len(self.tokens)}", (*self.rows, *self.weights, *self.xs, *self.ys)
        comment = (
            f"{self.plan.streams * self.plan.layout.rows} rows x {len(self.tokens)}, with {self.plan.gemv.mnemonic}."
        )
        return Function(name, comment, (K, _AHEAD, *parameters), self.code.statements, fills_registers=True)

    def _enter(self, at: Variable) -> list[Variable]:
        """Sets the pointers w0, w1... to a block, and gives each token's."""
        plan, code = self.plan, self.code
        for n, start in enumerate(self.weights):
            code.let(tile_pointer(n).name, Address(start, plan.bytes_of(at) * plan.layout.rows))
        return [pointer(code, f"x{n}", Address(x, at * plan.gemv.value_bytes)) for n, x in enumerate(self.xs)]

    def _prefetches(self, build: Build, ks: range) -> list[Value]:
        """Of the lines that are as far into each tile as these values are into a block."""
        plan, operation = self.plan, "prefetch_far" if self.plan.prefetch_level == 2 else "prefetch_near"
        lines = (
            line
            for line in range(0, plan.layout.tile_bytes, CACHE_LINE)
            if line * PIECE // plan.layout.tile_bytes in ks
        )
        return [build(operation, Address(tile_pointer(n), line), _AHEAD) for line in lines for n in range(plan.streams)]

    def _along_k(self) -> None:
        """Lanes hold neighbouring values of one row. Each span is summed afresh, since shorter sums round less."""
        code, span = self.code, _SPAN_OF_ONE if len(self.tokens) == 1 else _SPAN_OF_SEVERAL
        totals = {(n, t): accumulator(f"total_r{n}_t{t}") for n, t in product(range(self.plan.streams), self.tokens)}
        with code.loop("first", 0, K, span, unroll=1) as loop:
            for key, chains in self._sum_span(loop.counter, minimum(loop.counter + span, K)).items():
                loop.reduce(totals[key], apply("zero_floats"), add(totals[key], reduce(add, chains)))
        for (n, token), total in totals.items():
            place = Address(self.ys[token], self.rows[n] * 4)
            code.do("write_float", place, apply("first_float", code.sum_of_lanes(total)))

    def _sum_span(self, first: Index, end: Index) -> Mapping[tuple[int, int], Sequence[Node]]:
        """By stream and token. A single token has two chains, which hide the multiply-add's latency."""
        code, dot, places = self.code, self.plan.gemv.dot, product(range(self.plan.streams), self.tokens)
        offsets = range(0, PIECE * self.plan.gemv.value_bytes, self.isa.vector_bytes)
        chains = min(2 if len(self.tokens) == 1 else 1, len(offsets))
        sums = {(n, t): [accumulator(f"sum{chain}_r{n}_t{t}") for chain in range(chains)] for n, t in places}
        with code.loop("at", first, end, PIECE, unroll=1) as loop:
            pieces, iteration = self._enter(loop.counter), Iteration(self.isa, chains * len(sums), f"{PIECE} values")
            code.add(map(Do, self._prefetches(apply, range(PIECE))))
            build, cells = iteration.build, Cells(iteration.build, self.plan.layout, self.isa)
            for (vector, at), ((n, token), totals) in product(enumerate(offsets), sums.items()):
                total, x = totals[vector % chains], Address(pieces[token], at)
                if dot:
                    iteration.add_dot(total, dot, build("load", Address(tile_pointer(n), at)), build("load", x))
                else:
                    iteration.add(total, cells.floats(n, vector), floats_at(build, x))
            iteration.end(code, loop)
        return sums

    def _across_rows(self) -> None:
        """Lanes hold rows. Each block is summed afresh, so that rounding stays as small as along k."""
        code, operands, tile_rows = self.code, self.plan.gemv, self.plan.layout.rows
        places = product(range(self.plan.streams * tile_rows // self.isa.lanes), self.tokens)
        totals = {(vector, token): accumulator(f"total_v{vector}_t{token}") for vector, token in places}
        with code.loop("at", 0, K, PIECE, unroll=1) as loop:
            pieces, build = self._enter(loop.counter), Graph(self.isa)
            columns, sums, hints = Columns(build, self.plan), dict[tuple[int, int], Value](), []
            for k in range(0, PIECE, operands.depth):
                build.phase = f"k = {k}"
                hints += self._prefetches(build, range(k, k + operands.depth))
                for vector, token in totals:
                    x = Address(pieces[token], k * operands.value_bytes)
                    sums[vector, token] = self._step(columns, sums.get((vector, token)), vector, k, x)
                    sums[vector, token].name = "sum"
            nexts = {total: build("float_add", total, sums[place]) for place, total in totals.items()}
            sequence = Sequencer(build.needed_for([*hints, *nexts.values()]))
            code.add(sequence.statements)
            for total, value in nexts.items():
                loop.reduce(total, apply("zero_floats"), sequence.expression(value))
        found = code.buffer("found", 4 * self.plan.streams * tile_rows)
        for token, y in enumerate(self.ys):
            for vector in (vector for vector, its_token in totals if its_token == token):
                code.store(found, vector * self.isa.vector_bytes, totals[vector, token])
            for n, row in enumerate(self.rows):
                code.do("copy", Address(y, row * 4), Address(found, 4 * n * tile_rows), 4 * tile_rows)

    def _step(self, columns: Columns, total: Value | None, vector: int, k: int, x: Address) -> Value:
        build, dot = columns.build, self.plan.gemv.dot
        if dot is None:
            return multiply_add(build, self.isa, total, columns.floats(vector, k), build("broadcast_float", x))
        pair = build("as_ints", build("broadcast_float", x))
        return build(dot.adding, total or build("zero_floats"), columns.pair(vector, k), pair)


def _numbered(name: str, count: int) -> str:
    return " ".join(f"{name}{n}" for n in range(count))

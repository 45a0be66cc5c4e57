"""A recurrence's entry points: chunks for most of a batch, and steps for the rows and tokens that are left."""

from layoutc.compiler.ir.nodes import Address, Function, Index, Variable, apply, less, minimum
from layoutc.compiler.operators.code import STEP_BYTES, Code, load
from layoutc.compiler.operators.recurrence.by_row import by_row
from layoutc.compiler.operators.recurrence.chunk import PROBES, SPAN, Chunk, recording
from layoutc.compiler.operators.recurrence.microkernel import microkernel, tile_rows
from layoutc.compiler.operators.recurrence.rule import (
    AFTER,
    BEFORE,
    GATE,
    PARAMETERS,
    RATE,
    ROW_BYTES,
    ROWS,
    SCRATCH,
    STRIDES,
    TOKENS,
    WIDTH,
    K,
    Q,
    Rule,
    V,
    Y,
    arguments,
    of_token,
)
from layoutc.compiler.operators.recurrence.stepping import stepping
from layoutc.compiler.operators.transposing import transpose
from layoutc.compiler.targets.target import VectorIsa

_FEWEST_CHUNKED = 8  # tokens; fewer do not repay transposing the state

# Scratch memory holds a chunk's decays by channel, a span's rates and decays, the state, and the span's records.
_RATES = PROBES * ROW_BYTES
_DECAYS = _RATES + 4 * SPAN
_TILES = _DECAYS + 4 * SPAN
_RECORDS = _TILES + ROWS * ROW_BYTES


def delta_net(isa: VectorIsa) -> list[Function]:
    return _entry_points(isa, is_delta=True)


def scan(isa: VectorIsa) -> list[Function]:
    return [*_entry_points(isa, is_delta=False), by_row(isa)]


def _entry_points(isa: VectorIsa, is_delta: bool) -> list[Function]:
    chunk = Chunk(Rule(is_delta, by_channel=False))
    size = _RECORDS + SPAN // len(chunk.tokens) * chunk.size + ROWS * ROW_BYTES  # `by_row` transposes its gates too
    scratch_bytes = Function("scratch_bytes", "For any of the others.", (ROWS, WIDTH), (), size)
    return [*(_recur(isa, Rule(is_delta, by_channel)) for by_channel in (False, True)), scratch_bytes]


def _recur(isa: VectorIsa, rule: Rule) -> Function:
    code, chunk, step = Code(isa), Chunk(rule), stepping(isa, rule)
    rows = code.let("tiled", ROWS - ROWS % tile_rows(isa))
    with code.when(apply("flag_and", less(_FEWEST_CHUNKED - 1, TOKENS), less(0, rows))):
        tokens = code.let("chunked", TOKENS - TOKENS % len(chunk.tokens))
        code.call(_chunks(isa, chunk), *arguments(rows=rows, tokens=tokens))
        with code.when(less(rows, ROWS)):
            code.call(step, *arguments(first_row=rows, rows=ROWS - rows, tokens=tokens))
        code.call(step, *arguments(first_token=tokens, before=AFTER, tokens=TOKENS - tokens))
    with code.otherwise():
        code.call(step, *PARAMETERS)
    return Function(rule.name, "Takes some rows of one head through a batch.", PARAMETERS, code.statements)


def _chunks(isa: VectorIsa, chunk: Chunk) -> Function:
    code, rows, length = Code(isa), tile_rows(isa), len(chunk.tokens)
    rates, decays, tiles, records = (
        code.let(name, Address(SCRATCH, at))
        for name, at in {"span_rates": _RATES, "span_decays": _DECAYS, "tiles": _TILES, "records": _RECORDS}.items()
    )

    def record(token: Index) -> Address:
        return Address(records, token // length * chunk.size)

    with code.each("row", 0, ROWS, rows) as row:
        code.call(transpose(isa), Address(tiles, row * ROW_BYTES), Address(BEFORE, row * ROW_BYTES), rows, WIDTH)
    with code.each("first", 0, TOKENS, SPAN) as first:
        count = code.let("count", minimum(SPAN, TOKENS - first))
        _scalars(code, chunk.rule, first, count, rates, decays)
        with code.each("token", 0, count, length) as token:
            scalars = Address(rates, token * 4), Address(decays, token * 4)
            code.call(recording(isa, chunk), *arguments(first + token), record(token), *scalars)
        with code.each("row", 0, ROWS, rows) as row, code.each("token", 0, count, length) as token:
            _prefetch_next_span(code, first + token, length, row, rows)
            y, v = (Address(of_token(start, first + token), row * 4) for start in (Y, V))
            tile, its_rates = Address(tiles, row * ROW_BYTES), Address(rates, token * 4)
            code.call(microkernel(isa, chunk), y, STRIDES[Y], v, STRIDES[V], tile, record(token), its_rates, WIDTH)
    with code.each("row", 0, ROWS, rows) as row:
        code.call(transpose(isa), Address(AFTER, row * ROW_BYTES), Address(tiles, row * ROW_BYTES), WIDTH, rows)
    return Function(f"chunks_{chunk.rule.name}", "For whole tiles and whole chunks.", PARAMETERS, code.statements)


def _scalars(code: Code, rule: Rule, first: Index, count: Index, rates: Variable, decays: Variable) -> None:
    """A span's rates and decays are gathered, so that lanes hold tokens. The last token fills any spare lanes."""
    with code.each("token", 0, SPAN) as token:
        for source, target in ((RATE, rates), (GATE, decays)):
            number = apply("read_float", of_token(source, first + minimum(token, count - 1)))
            code.do("write_float", Address(target, token * 4), number)
    with code.each("at", 0, 4 * SPAN, code.isa.vector_bytes) as at:
        rate = rule.rate(code, load(rates, at))
        code.store(rates, at, rate)
        code.store(decays, at, rule.decay(code, load(decays, at), rate))


def _prefetch_next_span(code: Code, first: Index, tokens: int, row: Index, rows: int) -> None:
    """Tokens lie too far apart for the hardware to follow. Each tile asks for its share of their keys and queries."""
    share = code.let("share", ROW_BYTES // STEP_BYTES * rows)
    with code.each("line", row // rows * share // ROWS, (row // rows + 1) * share // ROWS) as line:
        for start in (Q, K):
            for token in range(tokens):
                code.do("prefetch_far", start, (first + token + SPAN) * STRIDES[start] + line * STEP_BYTES)

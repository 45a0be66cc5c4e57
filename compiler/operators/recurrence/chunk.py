"""The chunked form's record of a few tokens: all that does not depend on the state, and so serves all its rows.

With S the state before the chunk, and decay(u, t) the product of the decays after token u, up to and with token t:

    d[t] = rate[t] * (v[t] - S @ probe_k[t] - sum(kk[t, u] * d[u] for u < t))
    y[t] = S @ probe_q[t] + sum(qk[t, u] * d[u] for u <= t)
    S = S * decay(start, last) + sum(outer(d[u], update[u]))

A probe is q[t] or k[t] times decay(start, t), and update[u] is k[u] * decay(u, last). qk[t, u] and kk[t, u] are the
dots of q[t] and k[t] with k[u] * decay(u, t). Decays are only ever multiplied, so no gate is too strong.
"""

from dataclasses import dataclass

from layoutc.compiler.ir.nodes import Address, Function, Index, Node, Variable, apply
from layoutc.compiler.operators.code import (
    STEP_BYTES,
    Code,
    Floats,
    add,
    broadcast,
    inputs,
    load,
    multiply,
    outputs,
    subtract,
)
from layoutc.compiler.operators.recurrence.rule import (
    GATE,
    PARAMETERS,
    ROW_BYTES,
    SCRATCH,
    K,
    Q,
    Rule,
    of_token,
    scaled,
)
from layoutc.compiler.targets.target import VectorIsa

PROBES = 8  # the microkernel's register tile is these against some vectors of rows
SPAN = 32  # tokens whose records are made together, and which a tile of the state then meets in the L1 cache
(RECORD,), (RATES, DECAYS) = outputs("record"), inputs("rates decays")

_START = -1  # stands for the token before the chunk
_FLUSH = 2.0**-36  # adding and subtracting it makes what is under 2 ** -60 a zero, before it can become subnormal


@dataclass(frozen=True)
class Chunk:
    rule: Rule

    @property
    def probed(self) -> tuple[Variable, ...]:
        return (Q, K) if self.rule.is_delta else (Q,)

    @property
    def tokens(self) -> range:
        return range(PROBES // len(self.probed))

    def earlier(self, of: Variable, token: int) -> range:
        """The tokens whose changes that one's query or key sees."""
        return range(token + (of is Q))

    # Offsets within a record.
    def dot(self, of: Variable, token: int, earlier: int) -> int:
        return 4 * (self._number(of, token) * len(self.tokens) + earlier)

    def probe(self, of: Variable, token: int) -> Index:
        return self._row(self._number(of, token))

    def update(self, token: int) -> Index:
        return self._row(PROBES + token)

    @property
    def decay(self) -> Index:
        return self._row(PROBES + len(self.tokens))

    @property
    def size(self) -> Index:
        return self.decay + ROW_BYTES

    def _number(self, of: Variable, token: int) -> int:
        return self.probed.index(of) * len(self.tokens) + token

    def _row(self, number: int) -> Index:
        dots = -(-4 * PROBES * len(self.tokens) // STEP_BYTES) * STEP_BYTES
        return number * ROW_BYTES + dots


def recording(isa: VectorIsa, chunk: Chunk) -> Function:
    code = Code(isa)
    scale = chunk.rule.scale(code)
    decays = _ByChannel(code, chunk.rule) if chunk.rule.by_channel else _ByHead(code)
    for token in chunk.tokens:
        decays.reach(token)
        _record_token(code, chunk, token, decays, scale)
    parameters = *PARAMETERS, RECORD, RATES, DECAYS
    return Function(
        f"record_{chunk.rule.name}", "Makes a chunk's record.", parameters, code.statements, fills_registers=True
    )


def _flushed(product: Node) -> Node:
    return subtract(add(product, _FLUSH), _FLUSH)


class _ByHead:
    """decay(u, t) for the token t in hand. Being one number, it can scale a finished dot."""

    def __init__(self, code: Code) -> None:
        self._code = code
        self._since: dict[int, Variable] = {}

    def reach(self, token: int) -> None:
        code = self._code
        decay = code.let("decay", broadcast(DECAYS, 4 * token))
        self._since = {u: code.let("decay", _flushed(multiply(old, decay))) for u, old in self._since.items()}
        self._since[token - 1] = decay

    def since(self, earlier: int, at: Index) -> Node | None:
        return self._since.get(earlier)


class _ByChannel:
    """The same, as rows in scratch memory."""

    def __init__(self, code: Code, rule: Rule) -> None:
        self._code, self._rule, self._token = code, rule, 0

    def reach(self, token: int) -> None:
        code, self._token = self._code, token
        rate = code.let("its_rate", broadcast(RATES, 4 * token))
        with code.each("at", 0, ROW_BYTES, code.isa.vector_bytes) as at:
            decay = self._rule.decay(code, load(of_token(GATE, token), at), rate)
            for earlier in range(_START, token - 1):
                code.store(self._row(earlier), at, _flushed(multiply(load(self._row(earlier), at), decay)))
            code.store(self._row(token - 1), at, decay)

    def since(self, earlier: int, at: Index) -> Node | None:
        return load(self._row(earlier), at) if earlier < self._token else None

    def _row(self, earlier: int) -> Address:
        return Address(SCRATCH, (earlier - _START) * ROW_BYTES)


def _record_token(code: Code, chunk: Chunk, token: int, decays: _ByHead | _ByChannel, scale: Floats | None) -> None:
    by_channel, is_last = chunk.rule.by_channel, token == chunk.tokens[-1]
    pairs = [(of, earlier) for of in chunk.probed for earlier in chunk.earlier(of, token)]
    with code.summing(pairs, ROW_BYTES, code.isa.vector_bytes) as (at, dots):
        keys = [code.let("key", load(of_token(K, earlier), at)) for earlier in range(token + 1)]
        own = {K: keys[token], Q: code.let("query", scaled(load(of_token(Q, token), at), scale))}
        decayed = [scaled(key, decays.since(earlier, at)) for earlier, key in enumerate(keys)]
        if by_channel:
            keys = [code.let("decayed", key) for key in decayed]
        for of, earlier in pairs:
            dots[of, earlier] = code.multiply_add(dots[of, earlier], own[of], keys[earlier])
        for of in chunk.probed:
            code.store(RECORD, chunk.probe(of, token) + at, scaled(own[of], decays.since(_START, at)))
        for earlier, key in enumerate((keys if by_channel else decayed) if is_last else ()):
            code.store(RECORD, chunk.update(earlier) + at, key)
        if is_last:
            code.store(RECORD, chunk.decay + at, decays.since(_START, at) or 1.0)
    for (of, earlier), lanes in dots.items():
        dot = scaled(code.sum_of_lanes(lanes), None if by_channel else decays.since(earlier, 0))
        code.do("write_float", Address(RECORD, chunk.dot(of, token, earlier)), apply("first_float", dot))

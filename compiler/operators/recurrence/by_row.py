"""Mamba's scan, in which every row is a head of its own: it has its own rate, and its own gate for each column."""

from layoutc.compiler.ir.nodes import Address, Function
from layoutc.compiler.operators.code import Code, broadcast, load, multiply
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
    of_token,
)
from layoutc.compiler.operators.transposing import transpose
from layoutc.compiler.targets.target import VectorIsa

_TOKENS_AHEAD = 4


def by_row(isa: VectorIsa) -> Function:
    """The state and the gates are transposed, so that lanes hold rows. Its time goes on a decay for every element."""
    code, rule = Code(isa), Rule(is_delta=False, by_channel=True)
    states, gates = SCRATCH, code.let("gates", Address(SCRATCH, ROWS * ROW_BYTES))
    code.call(transpose(isa), states, BEFORE, ROWS, WIDTH)
    code.call(transpose(isa), gates, GATE, ROWS, WIDTH)
    with code.each("token", 0, TOKENS) as token, code.each("vector", 0, ROWS * 4, isa.vector_bytes) as vector:
        for start in (Y, V, RATE):
            code.do("prefetch_far", start, (token + _TOKENS_AHEAD) * STRIDES[start] + vector)
        rate = rule.rate(code, load(of_token(RATE, token), vector))
        change = code.let("change", multiply(load(of_token(V, token), vector), rate))
        with code.summing([Y], ROW_BYTES, 4) as (at, sums):
            place = code.let("place", at * ROWS + vector)
            decayed = multiply(load(states, place), rule.decay(code, load(gates, place), rate))
            state = code.let("state", code.multiply_add(decayed, change, broadcast(of_token(K, token), at)))
            code.store(states, place, state)
            sums[Y] = code.multiply_add(sums[Y], state, broadcast(of_token(Q, token), at))
        code.store(of_token(Y, token), vector, sums[Y])
    code.call(transpose(isa), AFTER, states, WIDTH, ROWS)
    return Function("by_row", "Takes some rows, each a head, through a batch.", PARAMETERS, code.statements)

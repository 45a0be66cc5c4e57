"""The rule as it is written, a token at a time. Decode reads and writes each row of the state once, where it lies."""

from collections.abc import Callable

from layoutc.compiler.ir.nodes import Address, Function, Index, Node, Variable, apply, less
from layoutc.compiler.operators.code import STEP_BYTES, Code, Floats, broadcast, load, multiply, subtract
from layoutc.compiler.operators.recurrence.rule import (
    AFTER,
    BEFORE,
    GATE,
    PARAMETERS,
    RATE,
    ROW_BYTES,
    ROWS,
    SCRATCH,
    TOKENS,
    K,
    Q,
    Rule,
    V,
    Y,
    of_token,
    scaled,
)
from layoutc.compiler.targets.target import VectorIsa

_TOGETHER = 4  # rows that share each load of a key and a query
_AHEAD = 4096  # bytes of the state, which a step reads from main memory


def stepping(isa: VectorIsa, rule: Rule) -> Function:
    code = Code(isa)
    scale, together = rule.scale(code), code.let("together", ROWS - ROWS % _TOGETHER)
    with code.each("token", 0, TOKENS) as number:
        token = _Token(code, rule, number, scale)
        with code.each("row", 0, together, _TOGETHER) as row:
            token.update([row + each for each in range(_TOGETHER)])
        with code.each("row", together, ROWS) as row:
            token.update([row])
    return Function(f"step_{rule.name}", "A token at a time.", PARAMETERS, code.statements, fills_registers=True)


class _Token:
    def __init__(self, code: Code, rule: Rule, number: Variable, scale: Floats | None) -> None:
        self._code, self._rule, self._scale = code, rule, scale
        self._state = code.let("state", apply("select_input", less(0, number), AFTER, BEFORE))
        self._y, self._q, self._k, self._v = (code.let(f"its_{x.name}", of_token(x, number)) for x in (Y, Q, K, V))
        self._rate = rule.rate(code, broadcast(of_token(RATE, number), 0))
        self._decay = self._decays(of_token(GATE, number))

    def _decays(self, gate: Address) -> Callable[[Index], Node]:
        code, rule = self._code, self._rule
        if not rule.by_channel:
            decay = rule.decay(code, broadcast(gate, 0), self._rate)
            return lambda _: decay
        with code.each("at", 0, ROW_BYTES, code.isa.vector_bytes) as at:
            code.store(SCRATCH, at, rule.decay(code, load(gate, at), self._rate))
        return lambda at: code.let("decay", load(SCRATCH, at))

    def update(self, rows: list[Index]) -> None:
        code = self._code
        old, new = (
            [code.let("start", Address(each, row * ROW_BYTES)) for row in rows] for each in (self._state, AFTER)
        )
        values: list[Node] = [broadcast(self._v, row * 4) for row in rows]
        if self._rule.is_delta:
            values = list(map(subtract, values, self._recalled(old)))
        changes = [code.let("change", multiply(value, self._rate)) for value in values]
        with code.summing(new, ROW_BYTES, STEP_BYTES) as (line, sums):
            for start in () if self._rule.is_delta else old:
                code.do("prefetch_near", start, line + _AHEAD)
            for at in (line + offset for offset in code.registers):
                key, query, decay = (
                    code.let("key", load(self._k, at)),
                    code.let("query", load(self._q, at)),
                    self._decay(at),
                )
                decayed = [code.let("decayed", multiply(load(start, at), decay)) for start in old]
                for start, before, change in zip(new, decayed, changes, strict=True):
                    state = code.let("updated", code.multiply_add(before, change, key))
                    code.store(start, at, state)
                    sums[start] = code.let("output", code.multiply_add(sums[start], state, query))
        for row, total in zip(rows, sums.values(), strict=True):
            output = scaled(code.sum_of_lanes(total), self._scale)
            code.do("write_float", Address(self._y, row * 4), apply("first_float", output))

    def _recalled(self, rows: list[Variable]) -> list[Variable]:
        """What the decayed state gives for the key."""
        code = self._code
        with code.summing(rows, ROW_BYTES, STEP_BYTES) as (line, sums):
            for start in rows:
                code.do("prefetch_near", start, line + _AHEAD)
            for at in (line + offset for offset in code.registers):
                key = code.let("key", multiply(load(self._k, at), self._decay(at)))
                for start in rows:
                    sums[start] = code.let("recalled", code.multiply_add(sums[start], load(start, at), key))
        return [code.sum_of_lanes(total) for total in sums.values()]

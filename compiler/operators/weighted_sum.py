"""The sum over a token's experts of each one's result times its weight."""

from layoutc.compiler.ir.body import Body, indices
from layoutc.compiler.ir.nodes import Address, Function, Index, Variable, apply
from layoutc.compiler.ir.types import Type
from layoutc.compiler.operators.rows import STEP_BYTES, read, registers, written
from layoutc.compiler.targets.target import VectorIsa
from layoutc.compiler.vector.floats import store

_AHEAD = 256  # bytes; the terms are more streams than some cores' prefetchers follow


def weighted_sum(isa: VectorIsa) -> Function:
    """It fuses no multiplication with an addition, so that it rounds as separate passes would."""
    body, (stride, term_count, count) = Body(), indices("stride term_count count")
    y = Variable("y", Type.FLOAT_OUTPUT)
    terms, weights = Variable("terms", Type.FLOAT_INPUT), Variable("weights", Type.FLOAT_INPUT)

    def products(name: str, term: Index, at: Index) -> list[Variable]:
        start = term * stride + at
        body.do("prefetch_near", apply("for_reading", terms), start + _AHEAD)
        weight = body.let(f"{name}_weight", apply("broadcast_float", Address(apply("for_reading", weights), term * 4)))
        return [
            body.let(f"{name}{offset}", apply("float_multiply", read(terms, start + offset), weight))
            for offset in registers(isa)
        ]

    with body.each("at", 0, count * 4, STEP_BYTES) as at:
        firsts, totals = products("first", 0, at), [Variable(f"total{each}", Type.FLOATS) for each in registers(isa)]
        with body.loop("term", 1, term_count) as loop:
            for total, first, product in zip(totals, firsts, products("product", loop.counter, at), strict=True):
                loop.reduce(total, first, apply("float_add", total, product))
        for offset, total in zip(registers(isa), totals, strict=True):
            store(body, written(y, at + offset), total)
    parameters = y, terms, weights, stride, term_count, count
    return Function("weighted_sum", "The sum of each term times its weight.", parameters, body.statements)

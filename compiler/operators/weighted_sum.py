"""The sum over a token's experts of each one's result times its weight."""

from layoutc.compiler.ir.body import indices
from layoutc.compiler.ir.nodes import Function, Index, Variable
from layoutc.compiler.operators.code import STEP_BYTES, Code, add, broadcast, inputs, load, multiply, outputs
from layoutc.compiler.targets.target import VectorIsa

_AHEAD = 256  # bytes; the terms are more streams than some cores' prefetchers follow


def weighted_sum(isa: VectorIsa) -> Function:
    """It fuses no multiplication with an addition, so that it rounds as separate passes would."""
    code, (y,), (terms, weights) = Code(isa), outputs("y"), inputs("terms weights")
    stride, term_count, count = indices("stride term_count count")

    def products(term: Index, at: Index) -> list[Variable]:
        start = term * stride + at
        code.do("prefetch_near", terms, start + _AHEAD)
        weight = code.let("weight", broadcast(weights, term * 4))
        return [code.let("product", multiply(load(terms, start + offset), weight)) for offset in code.registers]

    with code.each("at", 0, count * 4, STEP_BYTES) as at:
        firsts, totals = products(0, at), [code.variable("total") for _ in code.registers]
        with code.loop("term", 1, term_count) as loop:
            for total, first, product in zip(totals, firsts, products(loop.counter, at), strict=True):
                loop.reduce(total, first, add(total, product))
        for offset, total in zip(code.registers, totals, strict=True):
            code.store(y, at + offset, total)
    parameters = y, terms, weights, stride, term_count, count
    return Function("weighted_sum", "The sum of each term times its weight.", parameters, code.statements)

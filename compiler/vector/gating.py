"""A gated activation, for a caller that computes it a token at a time on the way into the quantiser."""

from math import e, log2

from layoutc.compiler.ir.body import Body, indices
from layoutc.compiler.ir.nodes import Address, Function, Variable, apply
from layoutc.compiler.ir.types import Type
from layoutc.compiler.targets.target import VectorIsa
from layoutc.compiler.vector.floats import floats_at, powers_of_two, splat, store

_MOST_POWER = 64.0  # that powers_of_two takes


def swiglu(isa: VectorIsa) -> Function:
    body, (k,) = Body(), indices("k")
    x, gate, up = Variable("x", Type.FLOAT_OUTPUT), Variable("gate", Type.FLOAT_INPUT), Variable("up", Type.FLOAT_INPUT)
    with body.each("at", 0, k * 4, isa.vector_bytes) as at:
        gates, ups = (
            body.let(f"{p.name}s", floats_at(apply, Address(apply("for_reading", p), at))) for p in (gate, up)
        )
        exponent = apply("float_max", splat(-_MOST_POWER), apply("float_multiply", gates, splat(log2(e))))
        (power,) = powers_of_two(body, isa, "power", [apply("float_subtract", apply("zero_floats"), exponent)])
        silu = apply("float_divide", gates, apply("float_add", splat(1.0), power))
        store(body, Address(apply("for_writing", x), at), apply("float_multiply", silu, ups))
    return Function("swiglu", "gate / (1 + e^-gate) * up.", (x, gate, up, k), body.statements)

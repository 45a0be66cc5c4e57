"""RMS norm, and the multiplication by its gains."""

from functools import partial, reduce

from layoutc.compiler.ir.body import Body, indices
from layoutc.compiler.ir.nodes import Function, Node, Variable, apply
from layoutc.compiler.ir.types import Type
from layoutc.compiler.operators.rows import STEP_BYTES, read, registers, written
from layoutc.compiler.targets.target import VectorIsa
from layoutc.compiler.vector.floats import multiply_add, splat, store


def rms_norm(isa: VectorIsa) -> Function:
    body, (count,) = Body(), indices("count")
    y, epsilon = Variable("y", Type.FLOAT_OUTPUT), Variable("epsilon", Type.FLOAT)
    x, gains = Variable("x", Type.FLOAT_INPUT), Variable("gains", Type.FLOAT_INPUT)
    mean = _mean_square(body, isa, x, count)
    root = apply("scalar_square_root", apply("scalar_add", mean, epsilon))
    scale = body.let("scale", splat(apply("scalar_divide", 1.0, root)))
    with body.each("at", 0, count * 4, isa.vector_bytes) as at:
        normed = apply("float_multiply", read(x, at), scale)
        store(body, written(y, at), apply("float_multiply", normed, read(gains, at)))
    return Function(
        "rms_norm", "x / sqrt(mean(x * x) + epsilon) * gains.", (y, x, gains, epsilon, count), body.statements
    )


def _mean_square(body: Body, isa: VectorIsa, x: Variable, count: Variable) -> Variable:
    """Each square is divided before it is added, so that the sum overflows only where the mean does."""
    share = body.let("share", splat(apply("scalar_divide", 1.0, apply("to_float", count))))
    sums = {offset: Variable(f"sum{offset}", Type.FLOATS) for offset in registers(isa)}
    with body.loop("at", 0, count * 4, STEP_BYTES) as loop:
        for offset, total in sums.items():
            values = body.let(f"values{offset}", read(x, loop.counter + offset))
            squares = apply("float_multiply", values, values)
            loop.reduce(total, apply("zero_floats"), multiply_add(apply, isa, total, squares, share))
    totals: list[Node] = [*sums.values()]
    lanes = body.let("lanes", reduce(partial(apply, "float_add"), totals))
    for distance in (1 << bit for bit in range(isa.lanes.bit_length() - 1)):
        lanes = body.let(f"sums_of_{2 * distance}", apply("float_add", lanes, apply("butterfly", lanes, distance)))
    return body.let("mean", apply("first_float", lanes))

"""RoPE, given a row of each pair's cosine and sine, which lie as the pair's own two floats do."""

import numpy as np

from layoutc.compiler.ir.nodes import Function, Node, apply
from layoutc.compiler.operators.code import Code, load, multiply
from layoutc.compiler.operators.rowwise import PARAMETERS, WIDTH, each_row
from layoutc.compiler.targets.target import VectorIsa

_SIGN, _ALL = 0x80000000, 0xFFFFFFFF


def rotate_halves(isa: VectorIsa) -> Function:
    code = Code(isa)
    half = code.let("half", WIDTH * 2)
    with each_row(code) as (y, a, b), code.each("at", 0, half, isa.vector_bytes) as at:
        low, high, cosine, sine = (code.let("x", load(row, at + side)) for row in (a, b) for side in (0, half))
        code.store(y, at, code.multiply_subtract(multiply(low, cosine), high, sine))
        code.store(y, at + half, code.multiply_add(multiply(low, sine), high, cosine))
    return Function("rotate_halves", "A pair has a float in each half of the row.", PARAMETERS, code.statements)


def rotate_neighbours(isa: VectorIsa) -> Function:
    code = Code(isa)

    def bitwise(operation: str, x: Node, y: Node) -> Node:
        return apply("as_floats", apply(operation, apply("as_ints", x), apply("as_ints", y)))

    def pattern(even: int, odd: int) -> Node:
        return apply("as_floats", apply("load", np.tile(np.array([even, odd], "<u4"), isa.lanes // 2).tobytes()))

    def in_both_lanes(angles: Node, mask: Node) -> Node:
        kept = code.let("kept", bitwise("and", angles, mask))
        return bitwise("or", kept, apply("butterfly", kept, 1))

    with each_row(code) as (y, a, b), code.each("at", 0, WIDTH * 4, isa.vector_bytes) as at:
        x, angles = code.let("x", load(a, at)), code.let("angles", load(b, at))
        cosines = in_both_lanes(angles, pattern(_ALL, 0))
        sines = bitwise("xor", in_both_lanes(angles, pattern(0, _ALL)), pattern(_SIGN, 0))
        code.store(y, at, code.multiply_add(multiply(x, cosines), apply("butterfly", x, 1), sines))
    return Function("rotate_neighbours", "A pair's floats lie side by side.", PARAMETERS, code.statements)

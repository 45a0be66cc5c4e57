"""Arithmetic on registers of floats, in whichever operations a target has."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from layoutc.compiler.ir.body import Body
from layoutc.compiler.ir.nodes import Expression, Node, Value, Variable, apply
from layoutc.compiler.targets.target import VectorIsa

Build = Callable[..., Value]  # a Graph, or `apply`

_FLOOR = 64  # 2 ** -64 and less count as 0: beside a 1 they are nothing, and no product with them becomes subnormal
_ROUNDER = 1.5 * 2**23 + _FLOOR  # adding it leaves the nearest integer, plus _FLOOR, in a float's lowest bits

# 2 ** f is 1 + f * p(f). Fitting p keeps that exact at 0.
_FRACTIONS = np.polynomial.chebyshev.chebpts1(64) / 2
_FITTED = np.polynomial.polynomial.polyfit(_FRACTIONS, np.expm1(np.log(2) * _FRACTIONS) / _FRACTIONS, 4)
_POLYNOMIAL = [1.0, *(float(np.float32(each)) for each in _FITTED)]


def floats_at(build: Build, address: Expression) -> Value:
    return build("as_floats", build("load", address))


def store(body: Body, address: Expression, value: Expression) -> None:
    body.do("store", address, apply("as_ints", value))


def splat(number: Expression) -> Value:
    return apply("splat_float", number)


def multiply_add(build: Build, isa: VectorIsa, total: Node | None, a: Node, b: Node) -> Value:
    if total is None:
        return build("float_multiply", a, b)
    if isa.cheapest({True: {"float_multiply_add": 1}, False: {"float_multiply": 1, "float_add": 1}}):
        return build("float_multiply_add", total, a, b)
    return build("float_add", total, build("float_multiply", a, b))


def powers_of_two(body: Body, isa: VectorIsa, name: str, xs: Sequence[Expression]) -> list[Variable]:
    """2 ** x within 4e-7, for x up to 190. It is exactly 1 at 0 and 0 from -64 down, and a NaN stays one.

    They go in step, as each is one long chain, and a small core does not look far enough ahead to overlap two.
    """

    def step(what: str, values: Iterable[Expression]) -> list[Variable]:
        return [body.let(f"{name}{number}_{what}", value) for number, value in enumerate(values)]

    clamped = step("clamped", (apply("float_max", splat(-float(_FLOOR)), x) for x in xs))
    rounded = step("rounded", (apply("float_add", x, splat(_ROUNDER)) for x in clamped))
    whole = step("whole", (apply("float_subtract", x, splat(_ROUNDER)) for x in rounded))
    rests = step("rest", map(partial(apply, "float_subtract"), clamped, whole))
    highest, *lower = (splat(each * 2.0 ** (127 - _FLOOR)) for each in reversed(_POLYNOMIAL))
    sums: Sequence[Node] = [highest] * len(xs)
    for degree, coefficient in enumerate(lower, 1):
        sums = step(f"degree{degree}", map(partial(multiply_add, apply, isa, coefficient), sums, rests))
    exponents = (apply("as_floats", apply("shift_left32", apply("as_ints", x), 23)) for x in rounded)
    return step("result", map(partial(apply, "float_multiply"), sums, exponents))


def tanh(body: Body, isa: VectorIsa, doubled: Variable) -> Value:
    """Of x, given 2 x / ln 2."""
    size = body.let("size", apply("float_abs", doubled))
    (power,) = powers_of_two(body, isa, "power", [apply("float_subtract", apply("zero_floats"), size)])
    positive = apply("float_divide", apply("float_subtract", splat(1.0), power), apply("float_add", splat(1.0), power))
    sign = apply("xor", apply("as_ints", doubled), apply("as_ints", size))
    return apply("as_floats", apply("xor", apply("as_ints", positive), sign))

"""Activation functions of one register, each within a few units in the last place of its largest term."""

from collections.abc import Sequence
from math import e, log, log2, pi, sqrt

from layoutc.compiler.ir.nodes import Node, Variable, apply
from layoutc.compiler.operators.code import (
    Code,
    Floats,
    add,
    at_least,
    at_most,
    divide,
    multiply,
    negate,
    register,
    subtract,
)
from layoutc.compiler.vector.floats import powers_of_two

_OVERFLOWING = 129.0  # 2 to this power is infinite
_LOG_SERIES = [2 / odd for odd in range(1, 15, 2)]  # ln((1 + z) / (1 - z)) / z, in powers of z * z
_ERFC_RATE = 0.3275911  # with the next, from Abramowitz and Stegun, 7.1.26
_ERFC_SERIES = [0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]
_SATURATED = 20.0  # GELU is 0 or x from this size on


def exponential(code: Code, x: Floats, factor: float = 1) -> Variable:
    """e ** (factor * x). What is under 2 ** -64 is 0, so that no later product becomes subnormal and slow."""
    exponent = negate(at_least(-_OVERFLOWING, multiply(x, -factor * log2(e))))
    return powers_of_two(code, code.isa, "power", [exponent])[0]


def times_sigmoid(code: Code, factor: Floats, x: Floats) -> Node:
    return divide(factor, add(1.0, exponential(code, x, -1)))


def sigmoid(code: Code, x: Node) -> Node:
    return times_sigmoid(code, 1.0, x)


def silu(code: Code, x: Node) -> Node:
    return times_sigmoid(code, x, x)


def relu(code: Code, x: Node) -> Node:
    return at_least(0.0, x)


def gelu(code: Code, x: Node) -> Node:
    """The form with tanh, since (1 + tanh(u)) / 2 is the sigmoid of 2 u."""
    slope = 2 * sqrt(2 / pi)
    x = code.let("bounded", at_least(-_SATURATED, x))  # or minus infinity would give a NaN
    return times_sigmoid(code, x, multiply(x, code.multiply_add(slope, multiply(x, x), 0.044715 * slope)))


def gelu_quick(code: Code, x: Node) -> Node:
    return times_sigmoid(code, x, multiply(x, 1.702))


def gelu_erf(code: Code, x: Node) -> Node:
    size = code.let("magnitude", at_most(_SATURATED, apply("float_abs", x)))
    t = code.let("t", divide(1.0, code.multiply_add(1.0, size, _ERFC_RATE / sqrt(2))))
    erfc = multiply(_polynomial(code, _ERFC_SERIES, t), exponential(code, multiply(size, size), -0.5))
    return code.multiply_add(relu(code, x), multiply(size, -0.5), erfc)


def softplus(code: Code, x: Node) -> Node:
    """ln(1 + e ** x), as max(x, 0) + ln(1 + e ** -|x|)."""
    small = exponential(code, apply("float_abs", x), -1)
    z = code.let("z", divide(small, add(2.0, small)))
    return code.multiply_add(relu(code, x), z, _polynomial(code, _LOG_SERIES, code.let("square", multiply(z, z))))


def logarithm(code: Code, x: Floats) -> Node:
    """Of a positive number. An infinity or a NaN gives a NaN."""
    x = code.let("positive", register(x))
    exponent, fraction = (apply("and", apply("as_ints", x), apply("splat", mask)) for mask in (0xFF << 23, 2**23 - 1))
    mantissa = code.let("mantissa", apply("as_floats", apply("or", fraction, apply("splat", 127 << 23))))
    z = code.let("z", divide(subtract(mantissa, 1.0), add(mantissa, 1.0)))
    whole = multiply(code.multiply_add(-127.0, apply("to_floats", exponent), 2.0**-23), log(2))
    series = _polynomial(code, _LOG_SERIES, code.let("square", multiply(z, z)))
    return add(code.multiply_add(whole, z, series), subtract(x, x))


def _polynomial(code: Code, coefficients: Sequence[float], x: Variable) -> Floats:
    total: Floats = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = code.multiply_add(coefficient, total, x)
    return total

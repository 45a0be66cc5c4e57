"""Operators that take each row of floats by itself: arithmetic, activations, gates and norms."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from layoutc.compiler.ir.body import indices
from layoutc.compiler.ir.nodes import Address, Function, Index, Node, Value, Variable, apply, less
from layoutc.compiler.ir.types import Type
from layoutc.compiler.operators import nonlinear
from layoutc.compiler.operators.code import (
    STEP_BYTES,
    Code,
    Pointer,
    add,
    at_least,
    at_most,
    broadcast,
    divide,
    inputs,
    load,
    multiply,
    negate,
    outputs,
    subtract,
)
from layoutc.compiler.targets.target import VectorIsa

(Y,), (A, B) = outputs("y"), inputs("a b")
Y_STRIDE, A_STRIDE, B_STRIDE, ROWS, WIDTH, SIZE = indices("y_stride a_stride b_stride rows width size")
FIRST, SECOND = Variable("first", Type.FLOAT), Variable("second", Type.FLOAT)  # the node's own numbers
PARAMETERS = Y, Y_STRIDE, A, A_STRIDE, B, B_STRIDE, ROWS, WIDTH, FIRST, SECOND

Activation = Callable[[Code, Node], Node]


class Formula(NamedTuple):
    words: str
    of: Callable[[Code, Node, Node], Node]
    b_is_a_row: bool = True


def _alone(activation: Activation) -> Formula:
    return Formula(f"{activation.__name__}(a)", lambda code, a, _: activation(code, a), b_is_a_row=False)


def _gate(activation: Activation) -> Formula:
    return Formula(f"{activation.__name__}(a) * b", lambda code, a, b: multiply(activation(code, a), b))


def _swiglu_oai(code: Code, a: Node, b: Node) -> Node:
    gate, up = code.let("gate", at_most(SECOND, a)), at_most(SECOND, at_least(negate(SECOND), b))
    return multiply(nonlinear.times_sigmoid(code, gate, multiply(gate, FIRST)), add(up, 1.0))


FORMULAS = {
    "copy": Formula("a", lambda code, a, _: a, b_is_a_row=False),
    "scale": Formula("a * first + second", lambda code, a, _: code.multiply_add(SECOND, a, FIRST), b_is_a_row=False),
    "add": Formula("a + b", lambda code, a, b: add(a, b)),
    "multiply": Formula("a * b", lambda code, a, b: multiply(a, b)),
    "multiply_by_one": Formula("a * b[0]", lambda code, a, _: multiply(a, broadcast(B, 0)), b_is_a_row=False),
    "sigmoid": _alone(nonlinear.sigmoid),
    "silu": _alone(nonlinear.silu),
    "softplus": _alone(nonlinear.softplus),
    "gelu": _alone(nonlinear.gelu),
    "gelu_erf": _alone(nonlinear.gelu_erf),
    "swiglu": _gate(nonlinear.silu),
    "geglu": _gate(nonlinear.gelu),
    "geglu_erf": _gate(nonlinear.gelu_erf),
    "geglu_quick": _gate(nonlinear.gelu_quick),
    "swiglu_oai": Formula("swiglu with the slope `first`, on a and b + 1, each within `second`", _swiglu_oai),
}


def row_functions(isa: VectorIsa) -> list[Function]:
    elementwise = (_elementwise(isa, name, formula) for name, formula in FORMULAS.items())
    return [*elementwise, *(_norm(isa, name, *norm) for name, norm in _NORMS.items())]


@contextmanager
def each_row(code: Code) -> Iterator[tuple[Variable, Variable, Variable]]:
    with code.each("row", 0, ROWS) as row:
        y, a, b = (
            code.let(f"{start.name}_row", Address(start, row * stride))
            for start, stride in ((Y, Y_STRIDE), (A, A_STRIDE), (B, B_STRIDE))
        )
        yield y, a, b


def _elementwise(isa: VectorIsa, name: str, formula: Formula) -> Function:
    steps, code = _whole_steps(isa, name, formula), Code(isa)
    whole = code.let("whole", WIDTH * 4 // STEP_BYTES * STEP_BYTES)
    rest = code.let("rest", WIDTH * 4 - whole)
    with each_row(code) as (y, a, b):
        code.call(steps, y, a, b, whole, FIRST, SECOND)
        with code.when(less(0, rest)):
            last_a = _padded(code, "last_a", Address(a, whole), rest)
            last_b = _padded(code, "last_b", Address(b, whole), rest) if formula.b_is_a_row else b
            code.call(steps, last_a, last_a, last_b, STEP_BYTES, FIRST, SECOND)
            code.do("copy", Address(y, whole), last_a, rest)
    return Function(name, f"y = {formula.words}.", PARAMETERS, code.statements)


def _whole_steps(isa: VectorIsa, name: str, formula: Formula) -> Function:
    code = Code(isa)
    with code.each("at", 0, SIZE, STEP_BYTES) as at:
        results = [
            code.let("result", formula.of(code, code.let("x", load(A, at + offset)), load(B, at + offset)))
            for offset in code.registers
        ]
        for offset, result in zip(code.registers, results, strict=True):
            code.store(Y, at + offset, result)
    return Function(f"{name}_steps", "For whole steps.", (Y, A, B, SIZE, FIRST, SECOND), code.statements)


def _padded(code: Code, name: str, start: Pointer, size: Index) -> Variable:
    buffer = code.buffer(name, STEP_BYTES)
    for offset in code.registers:
        code.store(buffer, offset, 0.0)
    code.do("copy", buffer, start, size)
    return buffer


Normed = Callable[[Node, Node], Node]  # from a register of a, and one of b


def _mean(code: Code, a: Variable, term: Callable[[Node], Node]) -> Variable:
    """Each term is divided before it is added, so that the sum overflows only where the mean does."""
    share = code.let("share", divide(1.0, apply("to_float", WIDTH)))
    with code.summing([*code.registers], WIDTH * 4, STEP_BYTES) as (at, sums):
        for offset in code.registers:
            sums[offset] = code.multiply_add(sums[offset], term(load(a, at + offset)), share)
    return code.sum_of_lanes(*sums.values())


def _square(code: Code, x: Node) -> Node:
    x = code.let("x", x)
    return multiply(x, x)


def _root(x: Node) -> Value:
    return apply("scalar_square_root", apply("first_float", x))


def _rms_norm(code: Code, a: Variable) -> Normed:
    scale = code.let("factor", apply("scalar_divide", 1.0, _root(add(_mean(code, a, partial(_square, code)), FIRST))))
    return lambda x, _: multiply(x, scale)


def _rms_norm_multiply(code: Code, a: Variable) -> Normed:
    normed = _rms_norm(code, a)
    return lambda x, gains: multiply(normed(x, gains), gains)


def _l2_norm(code: Code, a: Variable) -> Normed:
    length = multiply(
        _root(_mean(code, a, partial(_square, code))), apply("scalar_square_root", apply("to_float", WIDTH))
    )
    scale = code.let("factor", divide(1.0, at_least(FIRST, length)))
    return lambda x, _: multiply(x, scale)


def _layer_norm(code: Code, a: Variable) -> Normed:
    start = code.let("start", broadcast(a, 0))  # so that a constant row gives zeros, and not its magnified rounding
    mean = code.let("mean", add(start, _mean(code, a, lambda x: subtract(x, start))))
    variance = _mean(code, a, lambda x: _square(code, subtract(x, mean)))
    scale = code.let("factor", apply("scalar_divide", 1.0, _root(add(variance, FIRST))))
    return lambda x, _: multiply(subtract(x, mean), scale)


_NORMS = {
    "rms_norm": ("a / sqrt(mean(a * a) + first)", _rms_norm),
    "rms_norm_multiply": ("a / sqrt(mean(a * a) + first) * b", _rms_norm_multiply),
    "l2_norm": ("a / max(sqrt(sum(a * a)), first)", _l2_norm),
    "layer_norm": ("(a - mean(a)) / sqrt(variance(a) + first)", _layer_norm),
}


def _norm(isa: VectorIsa, name: str, words: str, measure: Callable[[Code, Variable], Normed]) -> Function:
    code = Code(isa)
    with each_row(code) as (y, a, b):
        normed = measure(code, a)
        with code.each("at", 0, WIDTH * 4, STEP_BYTES) as at:
            for offset in code.registers:
                code.store(y, at + offset, normed(load(a, at + offset), load(b, at + offset)))
    return Function(name, f"y = {words}.", PARAMETERS, code.statements)

"""The arithmetic that decides which rows of an output head to finish, and corrects the others.

A head's result y becomes the logit `slope * y`, or under a cap, `cap * tanh(slope * y / cap)`. Rows come in segments.
Each segment leaves its sums in a record, and records are added up in order, so threads change no result.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from layoutc.compiler.ir.body import indices
from layoutc.compiler.ir.nodes import Address, Function, Node, Variable, apply
from layoutc.compiler.ir.types import Type
from layoutc.compiler.operators.code import (
    STEP_BYTES,
    Code,
    Floats,
    add,
    at_least,
    at_most,
    broadcast,
    divide,
    inputs,
    load,
    multiply,
    outputs,
    register,
    subtract,
)
from layoutc.compiler.operators.nonlinear import exponential, logarithm, sigmoid
from layoutc.compiler.targets.target import VectorIsa

# An unfinished row adds about half its probability times its variance to the KL divergence. Holding that product
# under one bound, for all rows and tokens, gives the least divergence for the bytes that are read.
TOLERANCE = 2.0**-16
DEVIATIONS = 4.5  # a row that lies within so many of the best rows may be one of them

_ALMOST_ONE = 1 - 2.0**-20
_TINY = 2.0**-100
RECORD, LINE = outputs("record line")
COARSE, VARIANCES, RECORDS = inputs("coarse variances records")
COUNT, STRIDE, SEGMENTS = indices("count stride segments")
SLOPE, CAP, CENTRE = (Variable(name, Type.FLOAT) for name in ("slope", "cap", "centre"))


def head_functions(isa: VectorIsa) -> list[Function]:
    return [_weigh(isa), _threshold(isa), _compare(isa), _fit(isa), _correct(isa)]


def _weigh(isa: VectorIsa) -> Function:
    code = Code(isa)

    def under(logit: Callable[[Node], Node]) -> None:
        top = code.let("top", logit(_greatest(code, COARSE)))
        with code.summing(["mass", "variance"], COUNT * 4, isa.vector_bytes) as (at, sums):
            sums["mass"] = add(sums["mass"], exponential(code, subtract(logit(load(COARSE, at)), top)))
            sums["variance"] = add(sums["variance"], load(VARIANCES, at))
        _write(code, RECORD, top, *map(code.sum_of_lanes, sums.values()))

    with _when_capped(code):
        under(partial(_capped, code))
    with code.otherwise():
        under(partial(multiply, SLOPE))
    comment = "The greatest logit, the sum of e to each logit less that, and the sum of the variances."
    return Function("weigh", comment, (RECORD, COARSE, VARIANCES, COUNT, SLOPE, CAP), code.statements)


def _threshold(isa: VectorIsa) -> Function:
    code, (out,), (x,), (k,) = Code(isa), outputs("out"), inputs("x"), indices("k")
    top = code.variable("top")
    with code.loop("at", 0, SEGMENTS * STRIDE, STRIDE) as loop:
        loop.reduce(top, broadcast(RECORDS, 0), at_least(top, broadcast(RECORDS, loop.counter)))
    with code.summing(["mass", "variance"], SEGMENTS * STRIDE, STRIDE) as (at, sums):
        its_top, mass, variance = (broadcast(RECORDS, at + 4 * field) for field in range(3))
        sums["mass"] = code.multiply_add(sums["mass"], mass, exponential(code, subtract(its_top, top)))
        sums["variance"] = add(sums["variance"], variance)
    with code.summing(["squares"], k * 4, isa.vector_bytes) as (at, energy):
        energy["squares"] = code.multiply_add(energy["squares"], load(x, at), load(x, at))
    means = multiply(divide(code.sum_of_lanes(energy["squares"]), apply("to_float", k)), _per_row(sums["variance"]))
    noise = multiply(means, multiply(SLOPE, SLOPE))
    logit = code.let("logit", add(top, logarithm(code, divide(multiply(sums["mass"], TOLERANCE), add(noise, _TINY)))))
    with _when_capped(code):
        tanh = code.let("tanh", at_most(_ALMOST_ONE, at_least(-_ALMOST_ONE, divide(logit, CAP))))
        doubled = logarithm(code, divide(add(1.0, tanh), subtract(1.0, tanh)))
        _write(code, out, divide(multiply(doubled, multiply(CAP, 0.5)), SLOPE))
    with code.otherwise():
        _write(code, out, divide(logit, SLOPE))
    comment = "The result from which a row's probability times the mean variance of a logit passes the tolerance."
    return Function("threshold", comment, (out, RECORDS, STRIDE, SEGMENTS, COUNT, x, k, SLOPE, CAP), code.statements)


def _compare(isa: VectorIsa) -> Function:
    code, (exact,) = Code(isa), inputs("exact")
    with code.summing(["c", "e", "cc", "ce", "ee", "variance"], COUNT * 4, isa.vector_bytes) as (at, sums):
        c = code.let("c", subtract(load(COARSE, at), CENTRE))
        e = code.let("e", subtract(load(exact, at), load(COARSE, at)))
        terms = c, e, multiply(c, c), multiply(c, e), multiply(e, e), load(VARIANCES, at)
        sums.update({key: add(sums[key], term) for key, term in zip(sums, terms, strict=True)})
    _write(code, RECORD, *map(code.sum_of_lanes, sums.values()))
    comment = "Sums of c, which is coarse less the centre, of the error e, of their products, and of the variances."
    return Function("compare", comment, (RECORD, exact, COARSE, VARIANCES, COUNT, CENTRE), code.statements)


def _fit(isa: VectorIsa) -> Function:
    """The low bits are not quite uniform, and x has a mean, so the coarse results have a bias."""
    code = Code(isa)
    with code.summing([*range(6)], SEGMENTS * STRIDE, STRIDE) as (at, sums):
        sums.update({field: add(sums[field], broadcast(RECORDS, at + 4 * field)) for field in sums})
    c, e, cc, ce, ee, variance = (code.let("mean", _per_row(each)) for each in sums.values())
    covariance = code.let("covariance", code.multiply_subtract(ce, c, e))
    gain = code.let("gain", divide(covariance, at_least(_TINY, code.multiply_subtract(cc, c, c))))
    unexplained = at_least(0.0, code.multiply_subtract(code.multiply_subtract(ee, e, e), gain, covariance))
    reach = divide(multiply(unexplained, DEVIATIONS**2), at_least(_TINY, variance))
    _write(code, LINE, code.multiply_subtract(e, gain, c), gain, reach)
    comment = "The least-squares line from c to e, and what turns a row's variance into the square of its reach."
    return Function("fit", comment, (LINE, RECORDS, STRIDE, SEGMENTS, COUNT), code.statements)


def _correct(isa: VectorIsa) -> Function:
    code, (y, margins), (line,), least = Code(isa), outputs("y margins"), inputs("line"), Variable("least", Type.FLOAT)
    offset, gain, reach = (code.let(name, broadcast(line, 4 * n)) for n, name in enumerate(("offset", "gain", "reach")))
    with code.each("at", 0, COUNT * 4, isa.vector_bytes) as at:
        coarse = code.let("coarse", load(y, at))
        corrected = code.let("corrected", add(coarse, code.multiply_add(offset, gain, subtract(coarse, CENTRE))))
        gap = code.let("gap", at_least(0.0, subtract(least, corrected)))
        code.store(y, at, corrected)
        code.store(margins, at, code.multiply_subtract(multiply(reach, load(VARIANCES, at)), gap, gap))
    comment = "Adds the line to y. A margin is negative where the row cannot reach `least`."
    return Function("correct", comment, (y, margins, VARIANCES, COUNT, line, CENTRE, least), code.statements)


@contextmanager
def _when_capped(code: Code) -> Iterator[None]:
    with code.when(apply("scalar_less", 0.0, CAP)):
        yield


def _capped(code: Code, y: Node) -> Node:
    doubled = code.let("doubled", multiply(y, divide(add(SLOPE, SLOPE), CAP)))
    return multiply(code.multiply_add(-1.0, sigmoid(code, doubled), 2.0), CAP)


def _greatest(code: Code, start: Variable) -> Variable:
    """Of COUNT floats, in every lane."""
    most = code.variable("most")
    with code.loop("at", 0, COUNT * 4, STEP_BYTES) as loop:
        first, *others = (load(start, loop.counter + offset) for offset in code.registers)
        for other in others:
            first = at_least(first, other)
        loop.reduce(most, load(start, 0), at_least(most, first))
    return code.across_lanes("float_max", most)


def _per_row(total: Node) -> Node:
    return divide(total, apply("to_float", COUNT))


def _write(code: Code, record: Variable, *fields: Floats) -> None:
    for number, field in enumerate(fields):
        code.do("write_float", Address(record, 4 * number), apply("first_float", register(field)))

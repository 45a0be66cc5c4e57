"""The IR's own tools, on programs small enough to read."""

import numpy as np
import pytest

from layoutc.compiler.ir.body import Body, indices
from layoutc.compiler.ir.checker import MalformedProgram, check
from layoutc.compiler.ir.interpreter import run
from layoutc.compiler.ir.nodes import Address, Function, Program, Variable, apply
from layoutc.compiler.ir.printer import Printer
from layoutc.compiler.ir.types import Type
from layoutc.compiler.targets import target_named

NEON = target_named("neon").isa
Y, X, (N,) = Variable("y", Type.OUTPUT), Variable("x", Type.INPUT), indices("n")
ZERO = apply("zero")


def program_of(write):
    write(body := Body())
    return Program(NEON, (Function("f", "Adds up registers.", (Y, X, N), body.statements),))


def add_up(body):
    total = Variable("total", Type.INTS)
    with body.loop("i", 0, N) as loop:
        loop.reduce(total, ZERO, apply("add", total, apply("load", Address(X, (N - (loop.counter + 1)) * 16))))
    body.do("store", Y, total)


def test_a_reduction_is_checked_printed_and_run():
    check(program := program_of(add_up))
    assert Printer().program(program).splitlines() == [
        "# Adds up registers.",
        "function f(y: output, x: input, n: index):",
        "    reduce total: ints from zero()",
        "    for i from 0 until n:",
        "        next total = add(total, load(x + (n - (i + 1)) * 16))",
        "    store(y, total)",
    ]
    y, x = np.zeros(4, np.int32), np.arange(12, dtype=np.int32)
    run(program, "f", y, x, 3)
    assert y.tolist() == [12, 15, 18, 21]


def test_the_interpreter_stops_at_the_end_of_an_array():
    with pytest.raises(IndexError, match="16 bytes at 48"):
        run(program_of(add_up), "f", np.zeros(4, np.int32), np.zeros(12, np.int32), 4)


def use_after_its_loop(body):
    with body.each("i", 0, N) as counter:
        pass
    body.do("write8", Y, counter)


def count_down_in_twos(body):
    with body.each("i", N, 0, -2):
        pass


MALFORMED = {
    "store takes": lambda body: body.do("store", Y, apply("zero_floats")),
    r"not \(INPUT, INTS\)": lambda body: body.do("store", X, ZERO),
    "and takes": lambda body: body.let("a", apply("and", ZERO)),
    "IMMEDIATE": lambda body: body.let("a", apply("shift_left8", ZERO, N)),
    "lacks short_dot": lambda body: body.let("a", apply("short_dot", ZERO, ZERO)),
    "a statement": lambda body: body.do("zero"),
    "defined twice": lambda body: body.let("n", 1),
    "no INDEX called i": use_after_its_loop,
    "steps by -2": count_down_in_twos,
    "does not come before": lambda body: body.call(Function("g", "", (), ())),
}


@pytest.mark.parametrize(("words", "write"), MALFORMED.items(), ids=MALFORMED)
def test_the_checker_names_the_fault(words, write):
    with pytest.raises(MalformedProgram, match=words):
        check(program_of(write))

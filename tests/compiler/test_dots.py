"""A dot instruction's element types decide its place in the IR, its meaning, and whether the planner may take it."""

from dataclasses import replace

import numpy as np
import pytest

from layoutc.compiler.ir.body import Body
from layoutc.compiler.ir.checker import MalformedProgram, check
from layoutc.compiler.ir.graph import Graph
from layoutc.compiler.ir.interpreter import run
from layoutc.compiler.ir.nodes import Function, Program, Variable
from layoutc.compiler.ir.types import Type
from layoutc.compiler.targets import target_named
from layoutc.compiler.targets.element_types import ElementType
from layoutc.compiler.targets.target import Dot
from layoutc.compiler.vector.plan import make_plan
from tests.support.kernel_checks import layout_named

TARGET = target_named("neon-dotprod")
Y, W, X = Variable("y", Type.OUTPUT), Variable("w", Type.INPUT), Variable("x", Type.INPUT)


def float_dot(element, activations="k0 r0 r1", **others):
    """Two products for each row, as BFDOT has."""
    types = {"weight_type": element, "activation_type": element, "sum_type": ElementType.F32}
    return Dot("FDOT", "float_dot", "", weights="k0 r0 r1", activations=activations, **types, **others)


def one_instruction(dot, start, *immediate):
    isa, body = replace(TARGET.isa, dots=(dot,)), Body()
    build = Graph(isa)
    sums = build(dot.operation, build(*start), build("load", W), build("load", X), *immediate)
    body.do("store", Y, build("as_ints", sums) if dot.sum_type.is_float else sums)
    return Program(isa, (Function("f", "", (Y, W, X), body.statements),))


def stored(numbers, element):
    if element is ElementType.F16:
        return numbers.astype("f2")
    return (numbers.astype("f4").view("u4") >> 16).astype("u2")


@pytest.mark.parametrize("element", [ElementType.F16, ElementType.BF16])
def test_a_dot_of_floats_is_interpreted(element):
    check(program := one_instruction(float_dot(element), ("splat_float", 0.25)))
    w, x, y = np.arange(8) - 2.5, np.array([1, 2, -4, 8, 0.5, 3, 100, -1]), np.zeros(4, np.float32)
    run(program, "f", y, stored(w, element), stored(x, element))
    assert y.tolist() == (0.25 + (w * x).reshape(4, 2).sum(axis=1)).tolist()


def test_an_immediate_picks_its_activations_and_no_others():
    program = one_instruction(float_dot(ElementType.F16, "k0 n0 n1"), ("zero_floats",), 2)
    w, x, y = np.arange(8, dtype="f2"), np.full(8, np.inf, "f2"), np.zeros(4, np.float32)
    x[4:6] = 1, 10
    run(program, "f", y, w, x)
    assert y.tolist() == [10, 32, 54, 76]


@pytest.mark.parametrize(("element", "weight"), [(ElementType.I8, -1), (ElementType.U8, 255)])
def test_the_weights_type_says_what_a_byte_means(element, weight):
    program, y = one_instruction(Dot("DOT", "dot", "", weight_type=element), ("zero",)), np.zeros(4, np.int32)
    run(program, "f", y, np.full(16, 0xFF, np.uint8), np.full(16, -3, np.int8))
    assert y.tolist() == [4 * weight * -3] * 4


def test_the_checker_holds_sums_to_their_type():
    with pytest.raises(MalformedProgram, match=r"float_dot takes \(FLOATS, INTS, INTS\)"):
        check(one_instruction(float_dot(ElementType.BF16), ("zero",)))


def test_a_record_must_agree_with_itself():
    with pytest.raises(ValueError, match=r"i16 \[r0 r1\] is not one 128-bit lane"):
        Dot("DOT", "dot", "", sum_type=ElementType.I16)
    with pytest.raises(ValueError, match="i8 cannot be summed as f32"):
        Dot("DOT", "dot", "", sum_type=ElementType.F32)


def test_quantised_weights_never_meet_a_dot_of_floats_however_cheap():
    cheap = float_dot(ElementType.BF16, cost=0.1)
    isa = replace(TARGET.isa, dots=(cheap, *TARGET.isa.dots))
    plan = make_plan(layout_named("Q4_0", TARGET.name), isa, TARGET.schedule)
    assert {kernel.dot.mnemonic for kernel in (*plan.gemvs, plan.gemm)} == {"SDOT"}
    assert isa.cheapest_dot(1, 4, ElementType.BF16) is cheap

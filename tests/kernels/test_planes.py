"""The kernels of layouts with bit planes, and of their high planes."""

import numpy as np
import pytest

from layoutc.compiler.generate import generate
from layoutc.compiler.ir.checker import check
from layoutc.compiler.language import interleave
from layoutc.compiler.language.builtin import source_layout
from layoutc.compiler.planes import coarse_layout, variance_layout
from layoutc.compiler.reference import random_blocks
from layoutc.compiler.targets import TARGET_NAMES
from layoutc.runtime.check import check_kernels
from layoutc.runtime.hardware.defaults import head_formats, head_layout
from layoutc.runtime.kernels import build
from tests.kernels.test_interpreter import interpreted
from tests.support.kernel_checks import MANY, Case, check_layout, check_token_counts
from tests.support.strategies import last_layout

# Building takes most of the time, so formats and compilers take turns.
TURNS = list(zip(TARGET_NAMES, head_formats() * 2, ("clang", "gcc") * 4, strict=False))


@pytest.mark.qemu
@pytest.mark.toolchains
@pytest.mark.parametrize(("target", "format", "compiler"), TURNS)
def test_a_head_on_every_target(target, format, compiler):
    layout = head_layout(source_layout(format), target)
    check_layout(layout, target, compiler)
    for derived in (coarse_layout(layout), variance_layout(layout)):
        check_layout(derived, target, compiler, [check_token_counts])


@pytest.mark.parametrize("format", head_formats())
def test_arm_merges_the_planes_before_it_masks(format):
    layout = head_layout(source_layout(format), "neon-dotprod")
    case, generated = Case(layout, 8, 256, 1), generate(layout, "neon-dotprod")
    assert generated.operations["gemv"]["insert_bits"] > 0
    case.expect(interpreted(generated.program, case, 1)[1], "neon-dotprod")


@pytest.mark.parametrize("target", ["neon-i8mm", "avx2", "avx512-vnni"])
@pytest.mark.parametrize(("rows", "high"), [(1, 4), (2, 5), (16, 1)])
def test_no_load_spans_both_planes(target, rows, high):
    """The interpreter checks every access, and neither plane here is a whole number of registers."""
    layout = interleave(source_layout("Q8_0"), rows, 4, high=high)
    case, program = Case(layout, 48, 64, MANY), generate(layout, target).program
    check(program)
    for tokens in (1, MANY):
        case.expect(interpreted(program, case, tokens)[1], target)


def test_a_plane_that_fills_no_register_gets_portable_c():
    kernels = build(last_layout("layout thin = interleave Q4_0 rows 2 chunk 4 high 3;"))
    check_kernels(kernels)
    assert kernels.target == "portable" or "fill no register" in kernels.warnings[0]


def test_planes_can_be_rounded_too():
    check_kernels(build(head_layout(source_layout("Q4_K"), "avx2"), fast=True))


def test_a_stack_of_matrices_is_refused():
    kernels = build(last_layout("layout thin = interleave Q4_0 rows 2 chunk 4 high 3;"))
    with pytest.raises(ValueError, match="one matrix at a time"):
        kernels.pack(np.zeros((3, 2, 18), np.uint8))


def test_a_slice_of_planes_is_refused_unless_it_was_packed_by_itself():
    kernels = build(last_layout("layout thin = interleave Q4_0 rows 2 chunk 4 high 3;"))
    blocks = random_blocks(kernels.layout, 8, 64, np.random.default_rng(0))
    packed, x = kernels.pack(blocks), np.ones((1, 64), np.float32)
    for use in (kernels.unpack, kernels.dequantize, lambda part: kernels.matmul(part, x)):
        with pytest.raises(ValueError, match="pack them by themselves"):
            use(packed[:4])
    expected = kernels.matmul(packed[:], x)
    kernels.pack(blocks[4:], out=packed[4:])
    assert np.array_equal(kernels.matmul(packed[4:], x), expected[:, 4:])
    for spoilt in (packed, packed[:4], packed[2:6]):
        with pytest.raises(ValueError, match="pack them by themselves"):
            kernels.matmul(spoilt, x)
    assert np.array_equal(kernels.matmul(kernels.pack(blocks, out=packed), x), expected)


def test_each_matrix_that_is_packed_into_a_stack_stays_whole():
    kernels = build(last_layout("layout thin = interleave Q4_0 rows 2 chunk 4 high 3;"))
    blocks = random_blocks(kernels.layout, 8, 64, np.random.default_rng(0)).reshape(2, 4, -1)
    stack = np.empty_like(blocks)
    for expert, packed in zip(blocks, stack, strict=True):
        kernels.pack(expert, out=packed)
    assert np.array_equal([kernels.unpack(packed) for packed in stack], blocks)
    with pytest.raises(ValueError, match="one matrix at a time"):
        kernels.unpack(stack)
    rows = stack.reshape(8, -1)
    for cut in (stack[0, :2], stack[1, 2:], stack[1, ::-1], stack[0].reshape(2, -1), rows, rows[::2]):
        with pytest.raises(ValueError, match="pack them by themselves"):
            kernels.unpack(cut)

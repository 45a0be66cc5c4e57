"""Products on weights that are floats, against f64."""

import numpy as np
import pytest

from layoutc.compiler.generate import generate
from layoutc.compiler.ir.checker import check
from layoutc.compiler.ir.dots import bfloats
from layoutc.compiler.ir.interpreter import run
from layoutc.compiler.language import interleave
from layoutc.compiler.language.builtin import source_layout
from layoutc.compiler.targets import target_named
from layoutc.runtime.check import within_int8_rounding
from tests.support.harness import Machine, compile_c, compiler_named, instructions
from tests.support.kernel_checks import (
    Case,
    check_descriptor,
    check_empty_work,
    check_lookups,
    check_repacking,
    check_shapes,
    odd_rows,
)

TURNS = [
    ("neon-bf16", "BF16", "clang"),
    ("neon-bf16", "BF16:16:2", "gcc"),
    ("neon-bf16", "F16", "gcc"),
    ("neon-dotprod", "BF16", "gcc"),
    ("neon", "F16:8:1", "clang"),
    ("avx512-bf16", "BF16", "clang"),
    ("avx512-bf16", "BF16:16:2", "clang"),
    ("avx512-vnni", "F32", "gcc"),
    ("avx512-vnni", "F16:8:1", "clang"),
    ("avx-vnni", "F16", "clang"),
    ("avx2", "BF16", "gcc"),
    ("portable", "F16:4:1", "gcc"),
    ("portable", "F16", "gcc"),
]


def layout_named(name):
    format, *factors = name.split(":")
    return interleave(source_layout(format), *map(int, factors)) if factors else source_layout(format)


def check_batches(machine, case):
    """No choice of a caller changes a bit, and a NaN stays in its own token."""
    y = machine.matmul(case.packed, case.x)
    for l2_block_bytes in (1, 20_000, 1 << 30):
        assert np.array_equal(machine.matmul_as(case.packed, case.x, (1, 0, 1, 1, l2_block_bytes)), y)
    x = case.x.copy()
    x[29, 100] = np.nan
    spoilt = machine.matmul(case.packed, x)
    assert np.isnan(spoilt[29]).all() and np.array_equal(np.delete(spoilt, 29, 0), np.delete(y, 29, 0))
    return y


@pytest.mark.qemu
@pytest.mark.toolchains
@pytest.mark.parametrize(("target", "name", "compiler"), TURNS)
def test_on_every_target(target, name, compiler):
    with Machine(layout_named(name), target, compiler, fast=True) as machine:
        for each in (check_repacking, check_lookups, check_empty_work):
            each(machine)
        case = Case(machine.layout, 64 + odd_rows(machine), 608, 35)
        case.run(machine, token_counts=(*range(1, 10), 23, 24, 31))
        for k in (1024, 1120):  # gemv's sums end with a whole span, and with part of one
            Case(machine.layout, odd_rows(machine), k, 3).run(machine, token_counts=(1, 2, 3))
        y = check_batches(machine, case)
        rounds = "matmul_rounded" in machine.text.source
        assert rounds == (target not in ("neon", "avx2", "portable") and name != "F32")
        assert within_int8_rounding(y, machine.layout, case.blocks, case.x)
        assert np.allclose(y, case.y, rtol=0, atol=1e-5 * abs(y).max()) != rounds


@pytest.mark.qemu
@pytest.mark.toolchains
@pytest.mark.parametrize(("target", "name"), [("neon-bf16", "BF16"), ("avx2", "F16"), ("avx2", "BF16:8:2")])
def test_any_shape(target, name):
    with Machine(layout_named(name), target) as machine:
        check_shapes(machine)
        check_batches(machine, Case(machine.layout, odd_rows(machine), 608, 31))
        if target == "avx2":
            check_descriptor(machine)


def interpreted(program, case, suffix):
    tokens = len(case.x)
    act = np.full(run(program, "act_size", tokens, case.k), 0xFF, np.uint8)
    y = np.full((tokens, case.rows), np.nan, np.float32)
    run(program, f"quantize{suffix}", act, case.x, case.k, None, tokens, case.k)
    run(program, f"matmul{suffix}", y, case.rows, None, case.packed, act, case.rows, tokens, case.k)
    return y


@pytest.mark.parametrize(
    ("name", "target"),
    [("BF16", "neon"), ("F16:4:2", "avx2"), ("F32", "avx512-vnni"), ("BF16:4:4", "neon"), ("BF16", "neon-bf16")],
)
def test_activations_are_rounded_only_for_a_dot_instruction(name, target):
    layout, x = layout_named(name), np.random.default_rng(0).standard_normal((7, 32), np.float32)
    rounded = (bfloats(x).astype("u4") << 16).view("f4") if target == "neon-bf16" else x
    case, program = Case(layout, 17 * layout.rows, 32, 7, x=rounded), generate(layout, target).program
    check(program)
    case.x = x
    for suffix in ("", "_batched"):
        case.expect(interpreted(program, case, suffix), target)


@pytest.mark.toolchains
@pytest.mark.parametrize(
    ("target", "format", "wanted"),
    [
        ("neon-bf16", "BF16", {"bfdot", "bfmmla"}),
        ("neon-bf16", "F16", {"fmlal", "fmlal2"}),
        ("avx512-bf16", "BF16", {"vdpbf16ps"}),
    ],
)
def test_an_extension_builds_with_its_instructions(target, format, wanted):
    record = target_named(target)
    source, compiler = generate(source_layout(format), target).source, compiler_named("zig", record.architecture)
    assert wanted <= instructions(compile_c(source, compiler, ["-O1", "-c", *record.flags], ".o"))

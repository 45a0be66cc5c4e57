"""--fast, and the choices of access. Both live in the same kernels, so each is built once."""

import numpy as np
import pytest
from hypothesis import Phase, given, note, settings

from layoutc.compiler import reference
from layoutc.compiler.generate import generate
from layoutc.compiler.ir.checker import check
from layoutc.compiler.ir.interpreter import run
from layoutc.compiler.vector.nest import FEWEST_ROUNDED
from layoutc.runtime import load
from layoutc.runtime.check import check_kernels, within_int8_rounding, within_rounding
from tests.support.harness import Machine
from tests.support.kernel_checks import Case, layout_named, odd_rows, with_patterns
from tests.support.strategies import SEEDS, last_layout, random_shorthand

BATCH = 43  # leaves tokens over on every target
CASES = [
    ("Q4_K", "neon-i8mm", "clang"),
    ("Q2_K", "neon-i8mm", "gcc"),
    ("Q8_0", "neon-i8mm", "gcc"),
    ("Q6_K", "neon-dotprod", "gcc"),
    ("Q5_1", "neon-dotprod", "clang"),
    ("MXFP4", "neon-dotprod", "clang"),
    ("IQ3_XXS", "neon-i8mm", "clang"),
    ("Q5_K", "avx-vnni", "gcc"),
    ("Q4_K", "avx512-vnni", "clang"),
    ("Q8_0", "avx512-vnni", "gcc"),
]
# Streams, prefetch, its level, panel and L2 block: from less than any unit to more than there is room for.
ACCESSES = [(1, 0, 1, 1, 1), (2, 512, 2, 4096, 1 << 30), (4, 1 << 20, 1, 1 << 30, 20_000), (3, 64, 2, 20_000, 100_000)]


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def machine(request):
    format, target, compiler = request.param
    with Machine(layout_named(format, target), target, compiler, fast=True) as machine:
        yield machine


def emulated(test):
    return pytest.mark.qemu(pytest.mark.toolchains(test))


def long_case(machine, **given):
    """Of several runs, the last of which is short where the blocks allow that."""
    size = machine.layout.format.block_size
    return Case(machine.layout, odd_rows(machine), 3 * max(size, 256) + size % 256 * 3, BATCH, **given)


def assert_rounded(machine, case):
    y = machine.matmul(case.packed, case.x)
    assert within_int8_rounding(y, case.layout, case.blocks, case.x)
    return y


@emulated
def test_a_large_batch_is_rounded_and_a_small_one_is_exact(machine):
    case = long_case(machine)
    y = assert_rounded(machine, case)
    assert not within_rounding(y, case.y, case.sizes)
    assert np.median(np.linalg.norm(y - case.y, axis=0) / np.linalg.norm(case.y, axis=0)) < 0.025
    case.run(machine, token_counts=(1, 2, FEWEST_ROUNDED - 1))


@emulated
def test_no_access_changes_a_bit(machine):
    case = long_case(machine)
    for tokens in (1, 2, 5, 19, BATCH):
        usual = machine.matmul(case.packed, case.x[:tokens])
        for access in ACCESSES:
            assert np.array_equal(machine.matmul_as(case.packed, case.x[:tokens], access), usual), (tokens, access)


@emulated
def test_an_outlier_harms_only_its_own_run(machine):
    layout, plain = machine.layout, long_case(machine)
    x, blocks = plain.x.copy(), plain.blocks.copy()
    x[::2, 5] *= 1000
    scales = {array.name: 0x7000 if array.kind == "f16" else 140 for array in layout.format.arrays if array.is_float}
    first = np.s_[::3, : layout.format.block_bytes]
    blocks[first] = with_patterns(layout, blocks[first], scales)
    assert_rounded(machine, long_case(machine, blocks=blocks, x=x))
    x[:, :256] = 0
    assert np.array_equal(*(machine.matmul(reference.pack(layout, each), x) for each in (blocks, plain.blocks)))


@emulated
@pytest.mark.parametrize("byte", [0x00, 0xFF, 0x80, 0x7F])
def test_weights_at_the_ends_of_their_range_do_not_wrap(machine, byte):
    layout, plain = machine.layout, long_case(machine)
    per_weight = {factor.array.name: byte for factor in layout.format.factors if factor.per_weight}
    blocks, x = with_patterns(layout, plain.blocks, per_weight), np.ones_like(plain.x)
    y, weights = machine.matmul(reference.pack(layout, blocks), x), reference.dequantize(layout, blocks)
    # Equal weights round alike, so their errors add up.
    assert (abs(y - weights.sum(axis=1, dtype=float)) <= plain.k * plain.limits.max(axis=1) / 127).all()


@emulated
def test_zeros_stay_zeros_and_a_nan_spoils_its_own_token_alone(machine):
    case = long_case(machine)
    x, usual = case.x.copy(), machine.matmul(case.packed, case.x)
    x[0, -1], x[1, 300], x[2] = np.nan, np.inf, 0
    y = machine.matmul(case.packed, x)
    assert not np.isfinite(y[:2]).any() and not y[2].any() and np.array_equal(y[3:], usual[3:])
    halves = {array.name: 0 for array in case.layout.format.arrays if array.kind == "f16"}
    if halves:
        empty = reference.pack(case.layout, with_patterns(case.layout, case.blocks, halves))
        assert abs(machine.matmul(empty, case.x)).max() < 1e-25


@emulated
@pytest.mark.parametrize(("target", "rows", "chunk"), [("neon-i8mm", 8, 8), ("avx-vnni", 8, 4)])
@settings(max_examples=3, phases=[Phase.generate])
@given(SEEDS)
def test_a_random_format(target, rows, chunk, seed):
    note(text := random_shorthand(f"fast {target} {seed}", rows, chunk))
    with Machine(last_layout(text), target, "gcc", fast=True, flags=["-O1"]) as machine:
        assert_rounded(machine, long_case(machine))


@pytest.mark.parametrize("target", ["neon-i8mm", "avx-vnni"])
def test_the_interpreter_rounds_too(target):
    layout = layout_named("Q4_1", target)
    program, case = generate(layout, target, fast=True).program, Case(layout, 2 * layout.rows, 64, 36)
    check(program)
    act, y = np.full(run(program, "act_size", 36, 64), 0xFF, np.uint8), np.full((36, case.rows), np.nan, np.float32)
    run(program, "quantize_in_runs", act, case.x, 64, None, 36, 64)
    run(program, "matmul_rounded", y, case.rows, None, case.packed, act, case.rows, 36, 64)
    assert within_int8_rounding(y, layout, case.blocks, case.x) and not within_rounding(y, case.y, case.sizes)
    assert not within_int8_rounding(y * 1.1, layout, case.blocks, case.x)


@pytest.mark.parametrize(("format", "target"), [("Q4_0", "avx2"), ("Q4_0", "portable"), ("Q3_K", "neon-dotprod")])
def test_nothing_is_rounded_where_that_gains_nothing(format, target):
    layout = layout_named(format, target)
    assert generate(layout, target, fast=True).source == generate(layout, target).source


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:q4k_x4")
def test_load_and_compile_take_it(cli, tmp_path):
    check_kernels(load("q4k_x4.layout", fast=True))
    result = cli("compile", "q4k_x4.layout", "--fast", "--target", "neon-dotprod", "--target", "portable")
    assert (
        "int8" in result.stdout
        and "rounded_gemm_microkernel" in (tmp_path / "generated/neon-dotprod/q4k_x4.c").read_text()
    )

"""The interpreter, the reference and the compiled C agree. Where two differ, the third says which stage is wrong."""

import numpy as np
import pytest
from hypothesis import Phase, given, note, reject, settings

from layoutc.compiler.generate import generate
from layoutc.compiler.ir.checker import check
from layoutc.compiler.ir.interpreter import run
from layoutc.compiler.language.builtin import source_layouts
from layoutc.compiler.scalar.portable import portable_activations
from layoutc.compiler.schedule import Schedule
from layoutc.compiler.targets import TARGET_NAMES, target_named
from layoutc.compiler.targets.portable import PLAIN_C
from tests.support.harness import Machine
from tests.support.kernel_checks import MANY, VECTOR_TARGETS, Case, layout_named
from tests.support.strategies import SEEDS, last_layout, random_shorthand, random_wild_layout


def interpreted(program, case, tokens):
    act = np.full(run(program, "act_size", tokens, case.k), 0xFF, np.uint8)
    y = np.full((tokens, case.rows), np.nan, np.float32)
    run(program, "quantize", act, case.x, case.k, None, tokens, case.k)
    run(program, "matmul", y, case.rows, None, case.packed, act, case.rows, tokens, case.k)
    return act, y


def check_all_three(layout, target, **options):
    program = generate(layout, target, options.get("schedule")).program
    if program.isa is PLAIN_C:  # a random layout may be fit only for that, which is too slow to interpret at this size
        reject()
    check(program)
    with Machine(layout, target, "gcc", flags=["-O1"], **options) as machine:
        case = Case(layout, machine.facts.row_step + layout.rows, 2 * layout.format.block_size, MANY)
        for tokens in (1, 2, MANY):
            act, y = interpreted(program, case, tokens)
            case.expect(y, f"{machine}: interpreted")
            assert np.array_equal(act, machine.quantize(case.x[:tokens]))
            assert np.array_equal(y, machine.matmul(case.packed, case.x[:tokens]))


@pytest.mark.parametrize("target", VECTOR_TARGETS)
def test_any_host_can_interpret_any_target(target):
    layout = layout_named("Q5_1", target)
    case = Case(layout, 3 * layout.rows, 64, MANY)
    case.expect(interpreted(generate(layout, target).program, case, MANY)[1], target)


PORTABLE_FORMATS = {
    "sums of activations": "[64] { f16 d, m; u2 s [k5:4]; u4 q [k]; value = d*s*q - m; } ALL d m [k5:4] s [k] q",
    "64-bit sums": "[16] { i16 s; i16 q [k]; u1 t; u7 pad; value = s*q*(t + 1); } ALL s [k] q t pad",
    "scales in doubles": "[8] { e8m0 e [k2:1]; i4 q [k]; value = e*q; } ALL [k2:1] e [k] q",
}


@pytest.mark.toolchains
@pytest.mark.parametrize("format", PORTABLE_FORMATS.values(), ids=PORTABLE_FORMATS)
def test_the_portable_kernel(format):
    text = f"format F{format.replace('ALL', 'layout f of F { all:')}; }} layout g = interleave F rows 2 chunk 4;"
    layout = last_layout(text)
    check(program := generate(layout, "portable").program)
    case = Case(layout, 2 * layout.rows, 2 * layout.format.block_size, 3)
    act, y = interpreted(program, case, 3)
    case.expect(y, "interpreted")
    with Machine(layout, "portable", "gcc") as machine:
        assert np.array_equal(act, machine.quantize(case.x))
        assert np.array_equal(y, machine.matmul(case.packed, case.x))


def test_scales_round_to_even_and_keep_their_range():
    program = generate(layout_named("Q8_0", "portable"), "portable").program
    step = 2.0**-10  # of an f16, from 1 up
    before = [1 + step / 2, 1 + 3 * step / 2, 1 + step / 2 + 2.0**-23, 2 - step / 4, 2.0**100, np.inf]
    act = np.zeros((len(before), run(program, "act_size", 1, 32)), np.uint8)
    scales = act.view(np.float32)[:, portable_activations(layout_named("Q8_0", "portable").format).scale(0) // 4]
    scales[:] = before
    run(program, "round_scales", act, len(before), 32)
    assert scales.tolist() == [1, 1 + 2 * step, 1 + step, 2, 2.0**100, np.inf]


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGET_NAMES)
def test_every_default_kernel_is_well_formed(target):
    for source in source_layouts().values():
        check(generate(layout_named(source.format.name, target), target).program)


@pytest.mark.qemu
@pytest.mark.toolchains
@pytest.mark.parametrize("target", VECTOR_TARGETS)
def test_a_panel_of_one_block(target):
    """So that later panels add to the results of earlier ones."""
    check_all_three(
        layout_named("Q4_1", target),
        target,
        schedule=Schedule(gemv_vectors=2, gemm_vectors=1, gemm_tokens=2, panel_bytes=1, prefetch=64),
    )


@pytest.mark.qemu
@pytest.mark.toolchains
@pytest.mark.parametrize(("format", "target"), [("Q4_K", "neon-dotprod"), ("Q6_K", "avx2")])
def test_integer_scales(format, target):
    check_all_three(layout_named(format, target), target)


@pytest.mark.parametrize("target", ["neon-dotprod", "avx2"])
def test_tokens_may_be_gathered_and_scattered(target):
    layout = layout_named("Q4_1", target)
    program, case = (
        generate(
            layout, target, Schedule(gemv_vectors=1, gemm_vectors=1, gemm_tokens=2, panel_bytes=1, prefetch=0)
        ).program,
        Case(layout, layout.rows, 64, MANY),
    )
    order = np.random.default_rng(0).permutation(MANY)
    act, y = np.zeros(run(program, "act_size", MANY, case.k), np.uint8), np.zeros((MANY, case.rows), np.float32)
    run(program, "quantize", act, case.x, case.k, order, MANY, case.k)
    run(program, "matmul", y, case.rows, order, case.packed, act, case.rows, MANY, case.k)
    case.expect(y, target)


@pytest.mark.qemu
@pytest.mark.toolchains
@pytest.mark.parametrize("target", VECTOR_TARGETS)
@settings(max_examples=2, phases=[Phase.generate])
@given(SEEDS)
def test_a_random_format(target, seed):
    note(text := random_shorthand(f"{target} {seed}", target_named(target).rows, target_named(target).chunk))
    check_all_three(last_layout(text), target)


@pytest.mark.qemu
@pytest.mark.toolchains
@pytest.mark.parametrize("target", ["neon-i8mm", "avx2"])
@settings(max_examples=2, phases=[Phase.generate])
@given(SEEDS)
def test_a_random_layout_of_a_random_format(target, seed):
    note(text := random_wild_layout(f"{target} {seed}"))
    check_all_three(last_layout(text), target)

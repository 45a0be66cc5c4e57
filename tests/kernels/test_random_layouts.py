"""Layouts and formats that nobody has seen."""

import pytest
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st

from layoutc.compiler.targets import TARGET_NAMES
from tests.support.harness import instructions
from tests.support.kernel_checks import GENERAL_CHECKS, check_layout
from tests.support.strategies import (
    SEEDS,
    last_layout,
    random_builtin_layout,
    random_codebook_layout,
    random_shorthand,
    random_wild_layout,
)

pytestmark = pytest.mark.toolchains

QUICK_BUILD = ("-O1",)


def examples(count):
    """A smaller seed gives no simpler layout, so there is nothing to shrink."""
    return settings(max_examples=count, phases=[Phase.generate])


def check_text(text, target, flags=QUICK_BUILD):
    note(text)
    return check_layout(last_layout(text), target, "gcc", GENERAL_CHECKS, flags=flags)


# The target is part of each seed, so that no two targets spend their few examples on the same layouts.
@pytest.mark.qemu
@pytest.mark.parametrize("target", TARGET_NAMES)
@examples(2)
@given(SEEDS)
def test_random_layout_of_a_builtin_format(target, seed):
    check_text(random_builtin_layout(f"{target} {seed}"), target)


@pytest.mark.qemu
@pytest.mark.parametrize("target", TARGET_NAMES)
@examples(3)
@given(SEEDS)
def test_random_layout_of_a_random_format(target, seed):
    check_text(random_wild_layout(f"{target} {seed}"), target)


@pytest.mark.qemu
@pytest.mark.parametrize("target", TARGET_NAMES)
@examples(2)
@given(SEEDS)
def test_random_format_with_codebooks(target, seed):
    check_text(random_codebook_layout(f"{target} {seed}"), target)


@examples(12)
@given(SEEDS)
def test_scalar_code_takes_every_freedom_of_the_language(seed):
    check_text(random_wild_layout(seed, rows=(2, 4, 16, 32)), "portable")


@pytest.mark.qemu
@pytest.mark.parametrize(
    ("target", "rows", "chunk", "wanted"),
    [
        ("neon-i8mm", (4, 8), 8, {"sdot", "smmla"}),
        ("neon-dotprod", (4, 8), 4, {"sdot"}),
        ("neon", (4, 8), 4, set()),
        ("avx2", (8,), 4, set()),
        ("avx-vnni", (8,), 4, set()),
        ("avx512-vnni", (16,), 4, set()),
    ],
)
@examples(3)
@given(SEEDS, st.data())
def test_random_format_through_the_shorthand(target, rows, chunk, wanted, seed, data):
    machine = check_text(random_shorthand(f"{target} {seed}", data.draw(st.sampled_from(rows)), chunk), target)
    assert not machine.text.warnings
    assert wanted <= instructions(machine.library)

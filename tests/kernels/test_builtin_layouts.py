"""Every format's default layouts, and other projects' layouts, on every target."""

import pytest

from layoutc.compiler.language.builtin import source_layouts
from layoutc.compiler.targets import TARGET_NAMES
from layoutc.runtime.sources import read_layouts
from tests.support.folders import ROOT
from tests.support.kernel_checks import check_layout, layout_named

FORMATS = sorted(source.format.name for source in source_layouts().values())
KNOWN = {layout.name: layout for layout in read_layouts(ROOT / "tests/data/known.layout")}
COMPILERS = ("clang", "gcc")


def with_compilers(names, both=()):
    """Building takes most of the time, so the compilers take turns: each name and each target meets both."""
    return [
        (name, target, compiler)
        for row, name in enumerate(names)
        for column, target in enumerate(TARGET_NAMES)
        for compiler in (COMPILERS if name in both else [COMPILERS[(row + column) % 2]])
    ]


@pytest.mark.parametrize(("format", "target", "compiler"), with_compilers(FORMATS, both=("Q4_K", "Q6_K")))
def test_default_layout(format, target, compiler):
    machine = check_layout(layout_named(format, target), target, compiler)
    assert not machine.text.warnings


@pytest.mark.parametrize(("name", "target", "compiler"), with_compilers(KNOWN))
def test_known_layout(name, target, compiler):
    check_layout(KNOWN[name], target, compiler)


@pytest.mark.parametrize("target", TARGET_NAMES)
def test_a_layout_chosen_for_another_cpu(target):
    """A rewritten file runs anywhere: here Arm's meets x86, and x86's meets Arm."""
    check_layout(layout_named("Q6_K", "avx512-vnni" if "neon" in target else "neon-i8mm"), target)

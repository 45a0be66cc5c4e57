"""Every format's default layout on every target, and other projects' layouts."""

import pytest

from layoutc.compiler.language.builtin import source_layout, source_layouts
from layoutc.compiler.targets import TARGET_NAMES
from layoutc.runtime.sources import read_layouts
from tests.support.folders import ROOT
from tests.support.kernel_checks import check_layout, layout_named

pytestmark = [pytest.mark.qemu, pytest.mark.toolchains]

FORMATS = sorted(source.format.name for source in source_layouts().values())
KNOWN = {layout.name: layout for layout in read_layouts(ROOT / "tests/data/known.layout")}
COMPILERS = ("clang", "gcc")


def with_compilers(names, every=1):
    """Building takes most of the time, so the compilers take turns, and a name may meet only every nth target."""
    return [
        (name, target, COMPILERS[(row + column) // every % 2])
        for row, name in enumerate(names)
        for column, target in enumerate(TARGET_NAMES)
        if (row + column + 1) % every == 0
    ]


@pytest.mark.parametrize(("format", "target", "compiler"), with_compilers(FORMATS))
def test_default_layout(format, target, compiler):
    machine = check_layout(layout_named(format, target), target, compiler)
    assert not machine.text.warnings


@pytest.mark.parametrize(("format", "target", "compiler"), with_compilers(FORMATS, every=7))
def test_source_layout(format, target, compiler):
    check_layout(source_layout(format), target, compiler)


@pytest.mark.parametrize(("name", "target", "compiler"), with_compilers(KNOWN, every=2))
def test_known_layout(name, target, compiler):
    check_layout(KNOWN[name], target, compiler)


@pytest.mark.parametrize("target", TARGET_NAMES)
def test_a_layout_chosen_for_another_cpu(target):
    """A rewritten file runs anywhere: here Arm's meets x86, and x86's meets Arm."""
    check_layout(layout_named("Q6_K", "avx512-vnni" if "neon" in target else "neon-i8mm"), target)

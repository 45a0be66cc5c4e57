"""Products on weights that are floats, against f64."""

import numpy as np
import pytest

from layoutc.compiler.generate import generate
from layoutc.compiler.ir.checker import check
from layoutc.compiler.language.builtin import source_layout
from layoutc.compiler.targets import TARGET_NAMES
from layoutc.grammars import builtin_texts
from tests.kernels.test_interpreter import interpreted
from tests.support.harness import Machine
from tests.support.kernel_checks import Case, check_descriptor, check_empty_work, check_lookups, check_shapes, odd_rows

TURNS = list(zip(TARGET_NAMES, ("BF16", "F16", "BF16", "F32") * 2, ("clang", "gcc") * 4, strict=False))


@pytest.mark.qemu
@pytest.mark.toolchains
@pytest.mark.parametrize(("target", "format", "compiler"), TURNS)
def test_on_every_target(target, format, compiler):
    with Machine(source_layout(format), target, compiler) as machine:
        for each in (check_lookups, check_shapes, check_descriptor, check_empty_work):
            each(machine)
        case = Case(machine.layout, 64 + odd_rows(machine), 608, 31)
        case.run(machine, token_counts=(*range(1, 9), 23, 24, 31))
        y = machine.matmul(case.packed, case.x)
        for l2_block_bytes in (1, 20_000, 1 << 30):
            assert np.array_equal(machine.matmul_as(case.packed, case.x, (1, 0, 1, 1, l2_block_bytes)), y)
        case.x[29, 100] = np.nan
        spoilt = machine.matmul(case.packed, case.x)
        assert np.isnan(spoilt[29]).all() and np.array_equal(np.delete(spoilt, 29, 0), np.delete(y, 29, 0))


@pytest.mark.parametrize(
    ("format", "target"), [*zip(builtin_texts("floats"), ("neon", "avx2", "avx512-vnni"), strict=True)]
)
def test_the_interpreter_agrees(format, target):
    layout = source_layout(format)
    case, program = Case(layout, 67, 32, 25), generate(layout, target).program
    check(program)
    for tokens in (1, 7, 25):
        case.expect(interpreted(program, case, tokens)[1], target)

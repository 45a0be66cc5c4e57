"""Attention's IR means what its formats say, on any host."""

import numpy as np
import pytest

from layoutc.compiler.attention.cache_types import PIECE, CacheTypes, cache_type_names
from layoutc.compiler.attention.generate import generate_attention
from layoutc.compiler.attention.reference import decoded, random_rows
from layoutc.compiler.ir.interpreter import run
from layoutc.compiler.targets import ATTENTION_TARGETS
from tests.support.attention import FLOAT_TARGETS


@pytest.mark.parametrize("name", cache_type_names())
@pytest.mark.parametrize("target", FLOAT_TARGETS)
def test_cells_are_decoded_as_the_reference_does(target, name):
    program = generate_attention(CacheTypes(name, name), target, "code").program
    rows = np.ascontiguousarray(random_rows(name, 3, PIECE, np.random.default_rng(0)))
    cells = np.repeat(np.arange(3) * rows.shape[1], 3)
    panel = np.zeros((3, PIECE), np.float32)
    run(program, "unpack_values", panel, rows, cells, 3, PIECE)
    assert panel == pytest.approx(decoded(name, rows), rel=1e-6, abs=1e-7)


@pytest.mark.parametrize("target", ATTENTION_TARGETS)
def test_the_power_of_two(target):
    program = generate_attention(CacheTypes("f16", "f16"), target, "code").program
    exponents = np.linspace(-63, 1, 301, dtype=np.float32)
    powers = [run(program, "power_of_two", x) for x in exponents]
    assert powers == pytest.approx(np.exp2(exponents.astype(np.float64)), rel=4e-7, abs=0)
    assert [run(program, "power_of_two", x) for x in (0.0, -64.0, -np.inf)] == [1, 0, 0]

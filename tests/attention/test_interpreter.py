"""Attention's IR means what its formats say, on any host."""

import numpy as np
import pytest

from layoutc.compiler.attention import merging, staging
from layoutc.compiler.attention.cache_types import PIECE, CacheTypes, cache_type_names
from layoutc.compiler.attention.generate import generate_attention
from layoutc.compiler.attention.reference import alibi_slopes, dequantized, random_rows
from layoutc.compiler.ir.body import Body
from layoutc.compiler.ir.interpreter import run
from layoutc.compiler.ir.nodes import Function, Program, Variable, apply
from layoutc.compiler.ir.types import Type
from layoutc.compiler.targets import FLOAT_TARGETS
from layoutc.compiler.vector.floats import powers_of_two, splat
from tests.support.attention import UNDOTTED_TARGETS


@pytest.mark.parametrize("name", cache_type_names())
@pytest.mark.parametrize("target", UNDOTTED_TARGETS)
def test_cells_are_unpacked_as_the_reference_does(target, name):
    program = generate_attention(CacheTypes(name, name), target, "code").program
    rows = np.ascontiguousarray(random_rows(name, 3, PIECE, np.random.default_rng(0)))
    cells = np.repeat(np.arange(3) * rows.shape[1], 3)
    panel = np.zeros((3, PIECE), np.float32)
    run(program, "unpack_values", panel, rows, cells, 3, PIECE)
    assert panel == pytest.approx(dequantized(name, rows), rel=1e-6, abs=1e-7)


@pytest.mark.parametrize("target", FLOAT_TARGETS)
def test_the_power_of_two(target):
    isa, body, exponent = FLOAT_TARGETS[target].isa, Body(), Variable("x", Type.FLOAT)
    result = apply("first_float", *powers_of_two(body, isa, "power", [splat(exponent)]))
    program = Program(isa, (Function("power_of_two", "", (exponent,), body.statements, result),))
    exponents = np.linspace(-63, 1, 301, dtype=np.float32)
    powers = [run(program, "power_of_two", x) for x in exponents]
    assert powers == pytest.approx(np.exp2(exponents.astype(np.float64)), rel=4e-7, abs=0)
    assert [run(program, "power_of_two", x) for x in (0.0, -64.0, -np.inf)] == [1, 0, 0]


@pytest.mark.parametrize("max_bias", [0.0, 8.0, 32.0])
def test_the_slopes_of_twelve_heads(max_bias):
    isa, slopes = FLOAT_TARGETS["portable"].isa, np.zeros((12, 1), np.float32)
    for head, slope in enumerate(slopes):
        run(Program(isa, (staging.write_slope(isa),)), "write_slope", slope, np.float32(max_bias), head, 8)
    assert slopes[:, 0] * np.log(2) == pytest.approx(alibi_slopes(12, max_bias), rel=1e-6, abs=0)


@pytest.mark.parametrize("sink", [-np.inf, 2.0])
@pytest.mark.parametrize("target", UNDOTTED_TARGETS)
def test_splits_merge_into_the_softmax_over_all_their_cells(target, sink):
    isa, rng, size = FLOAT_TARGETS[target].isa, np.random.default_rng(0), 43
    scores, values = 3 * rng.standard_normal((3, 5)), rng.standard_normal((3, 5, size))  # [split, cell]
    maxes = scores.max(axis=1)
    powers = np.exp2(scores - maxes[:, None])
    partials = np.column_stack([maxes, powers.sum(axis=1), np.einsum("sc,scd->sd", powers, values)])
    out = np.full(size, np.nan, np.float32)
    run(Program(isa, (merging.merge(isa),)), "merge_partials", out, partials.astype("f4"), 3, size, np.float32(sink))
    meant = np.einsum("sc,scd->d", np.exp2(scores), values) / (np.exp2(scores).sum() + np.exp(sink))
    assert out == pytest.approx(meant, abs=1e-5)

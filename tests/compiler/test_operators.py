"""The operators against numpy in f64: as IR for every instruction set, and as C for this CPU."""

import ctypes
from functools import cache, partial, reduce

import numpy as np
import pytest

from layoutc.compiler.ir.checker import check
from layoutc.compiler.ir.interpreter import run
from layoutc.compiler.operators import convolution, reference
from layoutc.compiler.operators.generate import operator_program
from layoutc.compiler.operators.head import DEVIATIONS, TOLERANCE
from layoutc.compiler.operators.rowwise import FORMULAS
from layoutc.runtime.hardware.cpu import runnable_float_targets
from layoutc.runtime.objects import OperatorObject
from layoutc.runtime.toolchain import find_compiler
from tests.support.harness import compile_c

# The other targets differ from these only in their integer dots.
INTERPRETED = [("ir", name) for name in ("neon", "avx2", "avx512", "portable")]
COMPILED = [("c", name) for name in runnable_float_targets()]
NORMS = ("rms_norm", "rms_norm_multiply", "l2_norm", "layer_norm")
everywhere = pytest.mark.parametrize("way", [*INTERPRETED, *COMPILED], ids="-".join)
compiled = pytest.mark.parametrize("way", COMPILED, ids="-".join)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@cache
def operator(name, way):
    """Its entry points, by name."""
    program, entries = operator_program(name, way[1])
    if way[0] == "ir":
        check(program)
        return {entry: partial(run, program, entry) for entry in entries}
    kernel = OperatorObject(name, way[1])
    exports = (f"void *const *const entry_{entry} = (void *)&{kernel.symbol}.{entry};" for entry in entries)
    source = "\n".join([kernel.source(), *exports])
    library = ctypes.CDLL(compile_c(source, find_compiler(), [*kernel.flags, "-O3", "-shared", "-fPIC"], ".so"))
    as_c = {np.ndarray: lambda array: array.ctypes, np.float32: ctypes.c_float, int: ctypes.c_int64}

    def call(entry, *given):
        address = ctypes.POINTER(ctypes.c_void_p).in_dll(library, f"entry_{entry}")[0]
        return ctypes.CFUNCTYPE(ctypes.c_int64)(address)(*(as_c[type(each)](each) for each in given))

    return {entry: partial(call, entry) for entry in entries}


def strided(*arrays):
    return [each for array in arrays for each in (array, array.strides[0])]


def unwritten(*shape):
    return np.full(shape, np.nan, np.float32)


def assert_near(found, expected, tolerance=2e-6):
    assert abs(found - expected).max() <= tolerance * abs(expected).max()


@everywhere
@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_on_rows_of_any_width(rng, way, name):
    for rows, width in ((1, 1), (2, 16), (3, 37)):
        a, b = 3 * rng.standard_normal((2, rows, 40), np.float32)
        y = unwritten(rows, 41)
        operator("rowwise", way)[name](*strided(y, a, b), rows, width, np.float32(1.7), np.float32(2))
        expected = reference.rows(name, a, b, np.float32(1.7), 2)[:, :width]
        np.testing.assert_allclose(y[:, :width], expected, rtol=2e-6, atol=3e-6)
        assert np.isnan(y[:, width:]).all()


@compiled
@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_on_extreme_numbers(way, name):
    sizes = np.geomspace(1e-30, 1e30, 400), np.linspace(0, 140, 400)
    a = np.float32([[*(sign * size for sign in (1, -1) for size in np.concatenate(sizes)), np.nan]])
    b, y = np.ones_like(a), np.empty_like(a)
    operator("rowwise", way)[name](*strided(y, a, b), 1, a.size, np.float32(1.7), np.float32(7))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(y, reference.rows(name, a, b, np.float32(1.7), 7), rtol=2e-6, atol=6e-7)


@everywhere
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_in_place(rng, way, name):
    for width, size, mean in ((16, 1, 0), (80, 1e-3, 0), (1024, 1e18, 0), (32, 0, 0), (48, 1, 10)):
        a, b = np.float32(size * rng.standard_normal((2, width)) + mean), rng.standard_normal((2, width), np.float32)
        expected = reference.rows(name, a, b, np.float32(1e-5))
        operator("rowwise", way)[name](*strided(a, a, b), 2, width, np.float32(1e-5), np.float32(0))
        assert_near(a, expected)


@everywhere
def test_the_layer_norm_of_a_constant_row_is_zeros(way):
    a = np.full((1, 768), 3.3, np.float32)
    operator("rowwise", way)["layer_norm"](*strided(a, a, a), 1, 768, np.float32(1e-12), np.float32(0))
    assert not a.any()


@everywhere
@pytest.mark.parametrize("name", ["gelu", "gelu_erf", "sigmoid", "softplus"])
def test_infinities_give_an_activations_limits(way, name):
    a = np.float32([[-np.inf, np.inf]])
    operator("rowwise", way)[name](*strided(a, a, a), 1, 2, np.float32(0), np.float32(0))
    assert a.tolist() == [[0, 1 if name == "sigmoid" else np.inf]]


@everywhere
@pytest.mark.parametrize("name", ["rotate_halves", "rotate_neighbours"])
def test_a_rotation_in_place(rng, way, name):
    a, b = rng.standard_normal((2, 3, 96), np.float32)
    expected = reference.rows(name, a, b)
    operator("rowwise", way)[name](*strided(a, a, b), 3, 96, np.float32(0), np.float32(0))
    assert_near(a, expected)


@everywhere
def test_the_weighted_sum_rounds_as_separate_passes_do(rng, way):
    for term_count, count in ((1, 16), (2, 48), (8, 176)):
        terms, weights = rng.standard_normal((term_count, 200), np.float32), rng.random(term_count, np.float32)
        y = unwritten(count)
        operator("weighted_sum", way)["weighted_sum"](y, terms, weights, terms.strides[0], term_count, count)
        assert np.array_equal(y, reduce(np.add, terms[:, :count] * weights[:, None]))


@everywhere
@pytest.mark.parametrize("taps", convolution.TAP_COUNTS)
def test_the_convolution_in_place(rng, way, taps):
    for tokens, channels, has_bias, has_silu in ((1, 512, 1, 0), (2, 16, 0, 1), (7, 48, 1, 1), (5, 32, 0, 0)):
        shapes = (tokens, channels), (channels, taps - 1), (channels, taps), (channels,)
        x, history, weights, bias = (rng.standard_normal(shape, np.float32) for shape in shapes)
        y, after = reference.convolve(x, history, weights)
        y = reference.rows("silu" if has_silu else "copy", y + has_bias * bias, y)
        sizes, scratch = (channels, tokens, taps, has_bias, has_silu), unwritten(convolution.SCRATCH_BYTES // 4)
        operator("convolution", way)["convolve"](*strided(x, x), history, history, weights, bias, *sizes, scratch)
        assert_near(x, y)
        assert np.array_equal(history, after)


RECURRENCES = [("delta_net", "by_head"), ("delta_net", "by_channel")]
RECURRENCES += [("scan", entry) for entry in ("by_head", "by_channel", "by_row")]
recurrences = pytest.mark.parametrize(("name", "entry"), RECURRENCES)


def head(rng, name, entry, rows, width, tokens):
    """A state, q, k, v, gates and rates, as the reference takes them."""
    state, q, k, v = map(rng.standard_normal, ((rows, width), (tokens, width), (tokens, width), (tokens, rows)))
    columns = 1 if entry == "by_head" else width
    gate = -rng.random((tokens if name == "delta_net" else rows if entry == "by_row" else 1, columns)) / 4
    rate = rng.random((tokens, rows if entry == "by_row" else 1))
    return [np.float32(each) for each in (state, q, k / np.linalg.norm(k, axis=1, keepdims=True), v, gate, rate)]


def recur(way, name, entry, state, q, k, v, gate, rate, in_place=False):
    functions, y, after = operator(name, way), np.full_like(v, np.nan), state.copy()
    scratch = unwritten(functions["scratch_bytes"](*state.shape) // 4)
    gates = gate, gate.strides[0] if name == "delta_net" else 0
    sizes = *state.shape, len(q)
    functions[entry](*strided(y, q, k, v), *gates, *strided(rate), after, after if in_place else state, *sizes, scratch)
    return y, after


def assert_follows_the_rule(way, name, entry, given, **options):
    y, after = recur(way, name, entry, *given, **options)
    expected, states = getattr(reference, name)(*given)
    assert_near(y, expected, 5e-6)
    assert_near(after, states[-1], 5e-6)


@everywhere
@recurrences
def test_a_recurrence_by_steps_and_by_chunks(rng, way, name, entry):
    for rows, width, tokens, in_place in ((5, 32, 1, True), (6, 16, 3, False), (35, 16, 41, True), (32, 32, 8, False)):
        rows = -(-rows // 16) * 16 if entry == "by_row" else rows
        assert_follows_the_rule(way, name, entry, head(rng, name, entry, rows, width, tokens), in_place=in_place)


@compiled
@recurrences
@pytest.mark.parametrize("gates", ["usual", "none", "extreme"])
def test_a_long_sequence(rng, way, name, entry, gates):
    *rest, gate, rate = head(rng, name, entry, 80, 48, 2051)
    if gates == "extreme":
        gate = np.float32(
            rng.choice([-1e-3, -1, -30, -90, -1e4, -np.inf if name == "delta_net" else -1e30], gate.shape)
        )
        rate = rate if name == "delta_net" else np.float32(rng.choice([-100, -20, 0, 25, 1000], rate.shape))
    assert_follows_the_rule(way, name, entry, [*rest, gate * (gates != "none"), rate])


@compiled
@recurrences
def test_a_nan_reaches_no_earlier_token(rng, way, name, entry):
    given = head(rng, name, entry, 32, 32, 24)
    sound, _ = recur(way, name, entry, *given)
    for array in (*given[1:4], given[5]):
        array[14] = np.nan
    y, _ = recur(way, name, entry, *given)
    assert np.array_equal(y[:14], sound[:14]) and np.isnan(y[14:]).all()


@compiled
@pytest.mark.parametrize(("name", "entry"), RECURRENCES[:4])
def test_a_row_has_the_same_bits_however_the_head_is_divided(rng, way, name, entry):
    state, q, k, v, gate, rate = head(rng, name, entry, 83, 32, 19)
    whole = recur(way, name, entry, state, q, k, v, gate, rate)
    y, after = recur(way, name, entry, state[64:], q, k, v[:, 64:].copy(), gate, rate)
    assert np.array_equal(y, whole[0][:, 64:]) and np.array_equal(after, whole[1][64:])


@everywhere
@pytest.mark.parametrize(("slope", "cap"), [(1, 0), (0.125, 0), (1, 12), (0.5, 30)])
def test_a_heads_threshold(rng, way, slope, cap):
    code, numbers = operator("head", way), (np.float32(slope), np.float32(cap))
    coarse, x = 4 * rng.standard_normal((3, 48), np.float32), rng.standard_normal(32, np.float32)
    variances, records, found = rng.uniform(0, 0.5, (3, 48)).astype(np.float32), unwritten(3, 8), unwritten(1)

    def threshold():
        for each in zip(records, coarse, variances, strict=True):
            code["weigh"](*each, 48, *numbers)
        code["threshold"](found, *strided(records), 3, coarse.size, x, len(x), *numbers)
        return reference.logits(found[0], slope, cap)

    expected = reference.head_threshold(coarse.ravel().astype(float), variances, x, slope, cap, TOLERANCE)
    assert threshold() == pytest.approx(expected, abs=1e-3)
    coarse[1, 7] = np.nan
    assert np.isnan(threshold())


@everywhere
def test_a_heads_correction(rng, way):
    code, centre, least = operator("head", way), np.float32(-98), np.float32(-96)
    finished, y = 3 * rng.standard_normal((2, 2, 32), np.float32) - 100
    exact = 0.9 * finished - 9 + rng.standard_normal((2, 32), np.float32) / 4
    variances, records, line = rng.uniform(1, 2, (2, 32)).astype(np.float32), unwritten(2, 8), unwritten(3)
    expected, scale = reference.head_correction(exact.ravel().astype(float), finished.ravel(), variances, y)
    for each in zip(records, exact, finished, variances, strict=True):
        code["compare"](*each, 32, centre)
    code["fit"](line, *strided(records), 2, exact.size)
    code["correct"](y, margins := unwritten(2, 32), variances, y.size, line, centre, least)
    np.testing.assert_allclose(y, expected, atol=1e-4)
    may_reach = expected + DEVIATIONS * np.sqrt(scale * variances) >= least
    assert np.array_equal(margins >= 0, may_reach) and 0 < may_reach.mean() < 1

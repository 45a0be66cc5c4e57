"""The small operators against numpy: as IR for every target, and as C for this CPU."""

import ctypes
from functools import partial, reduce

import numpy as np
import pytest

from layoutc.compiler.ir.checker import check
from layoutc.compiler.ir.interpreter import run
from layoutc.compiler.operators.generate import operator_program
from layoutc.compiler.targets import FLOAT_TARGETS
from layoutc.runtime.hardware.cpu import runnable_float_targets
from layoutc.runtime.objects import OperatorObject
from layoutc.runtime.toolchain import find_compiler

WAYS = [*(("ir", name) for name in FLOAT_TARGETS), *(("c", name) for name in runnable_float_targets())]
FUNCTION = 4  # the word of struct layoutc_operator
rng = np.random.default_rng(0)


def operator(name, way, target):
    if way == "ir":
        check(program := operator_program(name, target))
        return partial(run, program, name)
    kernel = OperatorObject(name, target)
    words = (ctypes.c_void_p * (FUNCTION + 1)).in_dll(ctypes.CDLL(kernel.library(find_compiler())), kernel.symbol)
    as_c = {np.ndarray: lambda array: array.ctypes, np.float32: ctypes.c_float, int: ctypes.c_int64}
    return lambda *given: ctypes.CFUNCTYPE(None)(words[FUNCTION])(*(as_c[type(each)](each) for each in given))


@pytest.mark.parametrize(("way", "target"), WAYS)
def test_rms_norm(way, target):
    rms_norm, epsilon = operator("rms_norm", way, target), np.float32(1e-5)
    for count, size in ((16, 1), (80, 1e-3), (1024, 1e18), (32, 0)):
        x, gains = (np.float32(scale * rng.standard_normal(count)) for scale in (size, 1))
        expected = x / np.sqrt(np.mean(x.astype(np.float64) ** 2) + epsilon) * gains
        rms_norm(x, x, gains, epsilon, count)
        np.testing.assert_allclose(x, expected, rtol=1e-6)


@pytest.mark.parametrize(("way", "target"), WAYS)
def test_the_weighted_sum_rounds_as_separate_passes_do(way, target):
    weighted_sum = operator("weighted_sum", way, target)
    for term_count, count in ((1, 16), (2, 48), (8, 176)):
        terms, weights = rng.standard_normal((term_count, 200), np.float32), rng.random(term_count, np.float32)
        y = np.full(count, np.nan, np.float32)
        weighted_sum(y, terms, weights, terms.strides[0], term_count, count)
        assert np.array_equal(y, reduce(np.add, terms[:, :count] * weights[:, None]))

"""Heads under LAYOUTC_FAST_HEAD, in hand-built graphs. They run as those of scenarios.py do."""

import ctypes
import sys
from ctypes import c_size_t
from functools import cache

import numpy as np

from tests.bridge.ggml import File, call, compute, context, from_array, op
from tests.bridge.scenarios import assert_product, matrices, model, read_back, rng

HEAD, K, ROWS, BEST = "blk.0.ffn_up.weight", 512, 16384 + 87, 40  # its name tells nothing, and its end fills no tile


@cache
def loaded():
    """As llama.cpp's loader does it."""
    own = context(no_alloc=True)
    weights = op("set_name", op("dup_tensor", own, File(sys.argv[3], load=False)[HEAD]), HEAD)
    call("ggml_backend_alloc_ctx_tensors_from_buft", own, call("ggml_backend_cpu_buffer_type"))
    ctypes.memmove(weights.data, model()[HEAD].data, call("ggml_nbytes", weights, result=c_size_t))
    return weights, own


def inputs(tokens, spread=4):
    """They give results with about that standard deviation."""
    return rng.standard_normal((tokens, K), np.float32) * np.float32(spread / matrices(HEAD).std() / np.sqrt(K))


def logits(x, follow=lambda ctx, y: y, threads=2, name="result_output"):
    ctx = context()
    node = op("set_name", follow(ctx, op("mul_mat", ctx, loaded()[0], from_array(ctx, x))), name)
    call("ggml_set_output", node)
    result = compute(ctx, node, threads)[0, 0].copy()
    call("ggml_free", ctx)
    return result


def exact(x, follow=lambda ctx, y: y):
    return logits(x, follow, name="an embedding")


def assert_good(found, wanted):
    best = np.argsort(wanted)[:, -BEST:]
    assert np.array_equal(np.take_along_axis(found, best, 1), np.take_along_axis(wanted, best, 1))
    assert np.array_equal(np.sort(found)[:, -BEST:], np.sort(wanted)[:, -BEST:])
    ours, theirs = (each - np.logaddexp.reduce(each, 1, keepdims=True, dtype=float) for each in (found, wanted))
    assert (np.exp(theirs) * (theirs - ours)).sum(axis=1).max() < 0.01


def assert_fast(found, wanted):
    assert_good(found, wanted)
    assert (found != wanted).mean() > 0.2


def few_tokens():
    for tokens in (1, 2, 3, 4, 1):
        found = logits(x := inputs(tokens, spread=6))
        assert_fast(found, exact(x))
    for threads in (1, 3, 37):
        assert np.array_equal(logits(x, threads=threads), found)


def other_uses():
    """The planes serve them all, exactly."""
    logits(inputs(1))
    for tokens in (5, 40):
        x = rng.integers(-127, 128, (tokens, K)).astype(np.float32)
        x[:, ::32] = 127
        assert_product(logits(x), matrices(HEAD)[0], x)
    ctx, rows = context(), np.array([0, 9001, ROWS - 4, ROWS - 1], np.int32)
    found = compute(ctx, op("get_rows", ctx, loaded()[0], from_array(ctx, rows)))
    np.testing.assert_allclose(found[0, 0], matrices(HEAD)[0][rows], rtol=1e-6)
    plain = File(sys.argv[2])[HEAD]
    assert read_back(loaded()[0], 0, ROWS * plain.nb[1]).tobytes() == ctypes.string_at(plain.data, ROWS * plain.nb[1])


def followed():
    def scaled(ctx, y):
        return op("scale", ctx, y, 1 / 8)

    def capped(ctx, y):
        return op("scale", ctx, op("tanh", ctx, op("scale", ctx, y, 1 / 30)), 30.0)

    for follow, spread in ((scaled, 48), (capped, 6), (capped, 12)):
        assert_fast(logits(x := inputs(1, spread), follow), exact(x, follow))
    bias = rng.standard_normal(ROWS, np.float32)
    for follow in (
        lambda ctx, y: op("add", ctx, y, from_array(ctx, bias)),
        lambda ctx, y: op("scale", ctx, y, -1.0),
        lambda ctx, y: (call("ggml_set_output", y), scaled(ctx, y))[1],
    ):
        assert np.array_equal(logits(x, follow), exact(x, follow))


def odd_inputs():
    x = inputs(2)
    logits(x)
    assert not logits(np.zeros((1, K), np.float32)).any()
    for spread in (1e6, 0.01, 1e-10):
        assert_good(logits(x[:1] * np.float32(spread)), exact(x[:1] * np.float32(spread)))
    for bad in (np.nan, np.inf):
        x[0, 5] = bad
        found = logits(x)
        assert not np.isfinite(found[0]).any()
        assert_good(found[1:], exact(x)[1:])


def hopeless():
    """A step that finishes every row reads half as much again as an exact one."""
    for _ in range(80):
        logits(np.zeros((1, K), np.float32))
    call("ggml_free", loaded()[1])


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[4:])

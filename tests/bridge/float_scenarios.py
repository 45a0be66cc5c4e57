"""Weights that are floats, in hand-built graphs. They run as those of scenarios.py do, and save their errors."""

import sys

import gguf
import numpy as np

from tests.bridge.ggml import compute, context, from_array, new_tensor, op
from tests.bridge.scenarios import rng

ROUNDING_SHAPES = (512, 384), (512, 1024), (531, 1056), (512, 4096), (128, 14336)


def weights_of(ctx, type, *shape):
    """With their values."""
    kind = gguf.GGMLQuantizationType[type]
    stored = gguf.quants.quantize(rng.standard_normal(shape, np.float32), kind)
    tensor = new_tensor(ctx, shape, int(kind))
    bits = f"u{gguf.GGML_QUANT_SIZES[kind][1]}"
    tensor.array(bits)[...] = stored.view(bits)
    return tensor, gguf.quants.dequantize(stored, kind).astype(np.float64)


def error(found, expected):
    return np.linalg.norm(found.reshape(expected.shape) - expected) / np.linalg.norm(expected)


def dense(type, rows, k, tokens, threads):
    ctx, x = context(), rng.standard_normal((tokens, k), np.float32)
    weights, values = weights_of(ctx, type, rows, k)
    return error(compute(ctx, op("mul_mat", ctx, weights, from_array(ctx, x)), threads), x @ values.T)


def experts(type, tokens):
    ctx, x = context(), rng.standard_normal((tokens, 1, 96), np.float32)
    (weights, values), ids = weights_of(ctx, type, 4, 80, 96), rng.random((tokens, 4)).argsort()[:, :2].astype(np.int32)
    node = op("mul_mat_id", ctx, weights, from_array(ctx, x), from_array(ctx, ids))
    return error(compute(ctx, node, 3), np.einsum("terk,tk->ter", values[ids], x[:, 0]))


def errors(type):
    """A row for single tokens, one for batches, and one for what is ggml's."""
    singles = [dense(type, 531, 1056, 1, threads) for threads in (1, 2, 9)] + [experts(type, 1)]
    batches = [dense(type, 531, 1056, *each) for each in ((3, 2), (29, 1), (200, 7))] + [experts(type, 90)]
    np.save("errors.npy", [singles, batches, [dense(type, 64, k, n, 2) for k in (72, 1000) for n in (1, 40)]])


def rounding(type):
    np.save("errors.npy", [[dense(type, *shape, tokens, 2) for tokens in (1, 8, 64)] for shape in ROUNDING_SHAPES])


def any_threads(type):
    ctx = context()
    for rows, tokens in ((576, 1), (576, 23), (576, 40), (64, 512)):
        x = from_array(ctx, rng.standard_normal((tokens, 96), np.float32))
        node = op("mul_mat", ctx, weights_of(ctx, type, rows, 96)[0], x)
        alone = compute(ctx, node, 1).copy()
        assert all(np.array_equal(compute(ctx, node, threads), alone) for threads in (2, 8, 29))


def hinted(type):
    """ggml then computes a Hadamard transform, and never reads the weights."""
    ctx = context()
    weights, _ = weights_of(ctx, type, 64, 64)
    node = op("mul_mat", ctx, weights, from_array(ctx, np.ones((1, 64), np.float32)))
    node.op_params[1] = 1
    np.testing.assert_allclose(compute(ctx, node).ravel(), [8] + [0] * 63, atol=1e-6)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[4:])

"""What each operator computes, in numpy and in f64."""

from collections.abc import Callable
from math import erf, pi, sqrt

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]  # f32 is taken too


def sigmoid(x: Array) -> Array:
    return np.exp(-softplus(-x))


def softplus(x: Array) -> Array:
    return np.logaddexp(0, x)


def gelu(x: Array) -> Array:
    tanh: Array = np.tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))
    return x * (1 + tanh) / 2


def gelu_erf(x: Array) -> Array:
    return x * (1 + np.asarray(np.vectorize(erf)(x / sqrt(2)), np.float64)) / 2


def _rms_norm(x: Array, epsilon: float) -> Array:
    root: Array = np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon)
    return x / root


def _swiglu_oai(a: Array, b: Array, slope: float, limit: float) -> Array:
    gate = np.minimum(a, limit)
    return gate * sigmoid(slope * gate) * (np.clip(b, -limit, limit) + 1)


def _rotate(a: Array, b: Array, firsts: slice, seconds: slice) -> Array:
    y, product = np.empty_like(a), (a[..., firsts] + 1j * a[..., seconds]) * (b[..., firsts] + 1j * b[..., seconds])
    y[..., firsts], y[..., seconds] = product.real, product.imag
    return y


def _halves(a: Array) -> tuple[slice, slice]:
    return slice(a.shape[-1] // 2), slice(a.shape[-1] // 2, None)


_ROWS: dict[str, Callable[[Array, Array, float, float], Array]] = {
    "copy": lambda a, b, first, second: a,
    "scale": lambda a, b, first, second: a * first + second,
    "add": lambda a, b, first, second: a + b,
    "multiply": lambda a, b, first, second: a * b,
    "multiply_by_one": lambda a, b, first, second: a * b[..., :1],
    "sigmoid": lambda a, b, first, second: sigmoid(a),
    "silu": lambda a, b, first, second: a * sigmoid(a),
    "softplus": lambda a, b, first, second: softplus(a),
    "gelu": lambda a, b, first, second: gelu(a),
    "gelu_erf": lambda a, b, first, second: gelu_erf(a),
    "swiglu": lambda a, b, first, second: a * sigmoid(a) * b,
    "geglu": lambda a, b, first, second: gelu(a) * b,
    "geglu_erf": lambda a, b, first, second: gelu_erf(a) * b,
    "geglu_quick": lambda a, b, first, second: a * sigmoid(1.702 * a) * b,
    "swiglu_oai": _swiglu_oai,
    "rms_norm": lambda a, b, first, second: _rms_norm(a, first),
    "rms_norm_multiply": lambda a, b, first, second: _rms_norm(a, first) * b,
    "l2_norm": lambda a, b, first, second: a / np.maximum(np.linalg.norm(a, axis=-1, keepdims=True), first),
    "layer_norm": lambda a, b, first, second: _rms_norm(a - a.mean(axis=-1, keepdims=True), first),
    "rotate_halves": lambda a, b, first, second: _rotate(a, b, *_halves(a)),
    "rotate_neighbours": lambda a, b, first, second: _rotate(a, b, slice(0, None, 2), slice(1, None, 2)),
}


def rows(name: str, a: Array, b: Array, first: float = 0, second: float = 0) -> Array:
    return _ROWS[name](a.astype(np.float64), b.astype(np.float64), first, second)


def convolve(x: Array, history: Array, weights: Array) -> tuple[Array, Array]:
    """x is [token][channel], and the others [channel][tap]. Returns y before any bias, and the next history."""
    both = np.concatenate([history, x.T], axis=1).astype(np.float64)
    windows = np.lib.stride_tricks.sliding_window_view(both, weights.shape[1], axis=1)
    return np.einsum("ctw,cw->tc", windows, weights), both[:, len(x) :]


def delta_net(state: Array, q: Array, k: Array, v: Array, gate: Array, rate: Array) -> tuple[Array, Array]:
    """For one head. All but the state have a token first. Returns y, and the state after each token."""
    y, states = _recur(state, q, k, v, np.exp(gate.astype(np.float64)), rate, is_delta=True)
    return y / sqrt(k.shape[-1]), states


def scan(state: Array, q: Array, k: Array, v: Array, gate: Array, rate: Array) -> tuple[Array, Array]:
    """The same, but one gate serves all tokens. A token has one rate, or one for each row."""
    rate = softplus(rate.astype(np.float64))
    return _recur(state, q, k, v, np.exp(rate[..., None] * gate), rate, is_delta=False)


def _recur(
    state: Array, q: Array, k: Array, v: Array, decay: Array, rate: Array, is_delta: bool
) -> tuple[Array, Array]:
    states = []
    for token in range(len(q)):
        state = state * decay[token]
        change = rate[token] * (v[token] - state @ k[token] if is_delta else v[token])
        states.append(state := state + np.outer(change, k[token]))
    return np.einsum("trc,tc->tr", states, q), np.array(states)


def logits(y: Array, slope: float, cap: float) -> Array:
    return cap * np.tanh(slope * y / cap) if cap else slope * y


def head_threshold(coarse: Array, variances: Array, x: Array, slope: float, cap: float, tolerance: float) -> float:
    """As a logit."""
    noise = slope**2 * np.mean(x**2) * np.mean(variances)
    return float(np.logaddexp.reduce(logits(coarse, slope, cap)) + np.log(tolerance / noise))


def head_correction(exact: Array, finished: Array, variances: Array, coarse: Array) -> tuple[Array, float]:
    """`finished` are the coarse results of the exact ones. Gives `coarse` corrected, and a variance's scale."""
    line = np.polynomial.Polynomial.fit(finished, exact, 1)
    return line(coarse), float(np.mean((exact - line(finished)) ** 2) / np.mean(variances))

"""What attention must compute, in float64. attention.h says what each field means."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from layoutc.compiler import reference
from layoutc.compiler.attention.cache_types import PIECE, CacheTypes, cache_layout
from layoutc.compiler.ir.memory import Bytes


@dataclass(frozen=True)
class Problem:
    """Each array is contiguous along its last axis, and may have any strides along the others."""

    types: CacheTypes
    queries: NDArray[np.float32]  # [stream, head, token, value]
    keys: Bytes  # [stream, head, row, byte]
    values: Bytes
    scale: float
    mask: NDArray[np.float16] | None = None  # [stream, head, token, cell]
    cell_rows: NDArray[np.int32] | None = None  # [stream, cell]
    sinks: NDArray[np.float32] | None = None
    cap: float = 0
    max_bias: float = 0

    @property
    def cells(self) -> int:
        return int(self.keys.shape[2] if self.cell_rows is None else self.cell_rows.shape[1])

    @property
    def out_shape(self) -> tuple[int, int, int, int]:
        streams, heads, tokens, _ = self.queries.shape
        return streams, tokens, heads, self.values.shape[3] * PIECE // cache_layout(self.types.value).tile_bytes


def random_rows(cache_type: str, rows: int, size: int, rng: "np.random.Generator") -> Bytes:
    layout = cache_layout(cache_type)
    return reference.random_blocks(layout, rows, size + PIECE, rng)[:, : size * layout.tile_bytes // PIECE]


def dequantized(cache_type: str, rows: Bytes) -> NDArray[np.float64]:
    layout = cache_layout(cache_type)
    whole = np.pad(rows, ((0, 0), (0, -rows.shape[1] % layout.tile_bytes)))
    return reference.dequantize(layout, whole)[:, : rows.shape[1] * PIECE // layout.tile_bytes].astype(np.float64)


def rounded_to_bytes(queries: NDArray[np.float32]) -> NDArray[np.float32]:
    """What becomes of queries where the keys are multiplied by the dot instruction."""
    pieces = queries.reshape(*queries.shape[:-1], -1, PIECE)
    largest = abs(pieces).max(axis=-1, keepdims=True)
    inverses = np.divide(127, largest, out=np.zeros_like(largest), where=largest >= 2.0**-120)
    return np.asarray(np.rint(pieces * inverses) * (largest / 127), np.float32).reshape(queries.shape)


def alibi_slopes(heads: int, max_bias: float) -> NDArray[np.float64]:
    """A geometric series for the greatest power of two of heads. The other heads take the steps between."""
    regular = 1 << heads.bit_length() - 1
    steps = np.concatenate([np.arange(regular) + 1, np.arange(heads - regular) + 0.5])
    return np.asarray(np.exp2(-max_bias * steps / regular))


def attend(problem: Problem) -> NDArray[np.float64]:
    streams, tokens, heads, _ = problem.out_shape
    cache_streams, cache_heads = problem.keys.shape[:2]
    out, slopes = np.zeros(problem.out_shape), alibi_slopes(heads, problem.max_bias)
    mask = np.zeros((1, 1, tokens, problem.cells)) if problem.mask is None else problem.mask.astype(np.float64)
    for stream, cache_head in np.ndindex(streams, cache_heads):
        rows = np.arange(problem.cells) if problem.cell_rows is None else problem.cell_rows[stream]
        keys, values = (
            dequantized(name, cache[stream // (streams // cache_streams), cache_head, rows])
            for name, cache in zip(problem.types, (problem.keys, problem.values), strict=True)
        )
        for head in np.arange(heads).reshape(cache_heads, -1)[cache_head]:
            bias = mask[stream % mask.shape[0], head % mask.shape[1]]
            visible = (bias != -np.inf) & (rows >= 0)
            seen = visible.any(axis=0)
            scores = problem.scale * problem.queries[stream, head].astype(np.float64) @ keys[seen].T
            if problem.cap:
                scores = problem.cap * np.tanh(scores / problem.cap)
            scores = np.where(visible[:, seen], scores + slopes[head] * bias[:, seen], -np.inf)
            sink = -np.inf if problem.sinks is None else float(problem.sinks[head])
            row_max = scores.max(axis=1, keepdims=True, initial=max(sink, -1e300))
            powers = np.exp(scores - row_max)
            total = powers.sum(axis=1, keepdims=True) + np.exp(sink - row_max)
            out[stream, :, head] = powers @ values[seen] / np.where(total == 0, 1, total)
    return out

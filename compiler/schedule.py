"""The choices that change a kernel's speed, and the order of its float additions, but no integer sum."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """Rows are counted in vectors of 32-bit sums: 4 rows on NEON, 8 on AVX2, 16 on AVX-512.

    Counts are at least 1, and are rounded up to whole tiles of rows and whole groups of tokens.
    """

    gemv_vectors: int  # rows that one token meets at a time
    gemm_vectors: int  # rows of the register tile
    gemm_tokens: int  # tokens of the register tile
    panel_bytes: int  # unpacked weights that gemm keeps in the L1 cache
    prefetch: int  # bytes ahead of the weights being read, shared among their streams
    prefetch_level: int = 1  # the cache that they are fetched into for one token or two: 1 or 2
    rounded_vectors: int = 2  # the register tile over a panel of rounded weights, which needs no room for scales
    rounded_tokens: int = 4

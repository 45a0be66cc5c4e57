"""Compares compiled kernels with the numpy reference, on seeded random weights."""

from dataclasses import replace
from math import prod

import numpy as np
from numpy.typing import NDArray

from layoutc.compiler import reference
from layoutc.compiler.model import Layout, Term
from layoutc.compiler.vector.plan import RUN
from layoutc.errors import LayoutcError
from layoutc.runtime.emulated import EmulatedKernels
from layoutc.runtime.kernels import Bytes, Floats, Kernels

TOKENS = (1, 2, 3, 4, 8, 19)
TILES, BLOCKS = 5, 3
ROUNDING = 2.0**-19  # of the sum of magnitudes: sixteen steps of a float32
WHAT_IS_CHECKED = (
    f"pack and unpack byte for byte; row look-ups, and matmul of {TOKENS[0]} to {TOKENS[-1]} tokens, to float rounding"
)
LARGE_BATCH = 45
ALSO_WITH_FAST = f"; and of {LARGE_BATCH} tokens, to int8 rounding"
_DEVIATIONS = 7  # of a sum of independent rounding errors


def check_kernels(kernels: Kernels | EmulatedKernels) -> None:
    """Raises LayoutcError at the first difference."""
    layout, rng = kernels.layout, np.random.default_rng(0)
    k = BLOCKS * layout.format.block_size
    blocks = reference.random_blocks(layout, TILES * layout.rows, k, rng)
    packed = reference.pack(layout, blocks)
    limits = weight_limits(layout, blocks)

    def require(what: str, agrees: bool) -> None:
        if not agrees:
            raise LayoutcError(
                f"{layout.name} on {kernels.target}: {what} differs from the reference. This is a bug in layoutc or "
                "in the C compiler: please report it with the layout file, and try another compiler through CC."
            )

    require("pack", np.array_equal(kernels.pack(blocks), packed))
    require("unpack", np.array_equal(kernels.unpack(packed), blocks))
    require("a row look-up", within_rounding(kernels.dequantize(packed), reference.dequantize(layout, blocks), limits))
    x = rng.standard_normal((max(TOKENS), k), np.float32)
    wanted, sizes = reference.matmul(layout, blocks, x), np.abs(x) @ limits.T
    for count in TOKENS:
        y = kernels.matmul(packed, x[:count])
        require(f"matmul of {count} tokens", within_rounding(y, wanted[:count], sizes[:count]))
    if kernels._rounds:
        x = rng.standard_normal((LARGE_BATCH, k), np.float32)
        require(f"matmul of {LARGE_BATCH} tokens", within_int8_rounding(kernels.matmul(packed, x), layout, blocks, x))


def within_int8_rounding(got: Floats, layout: Layout, blocks: Bytes, x: Floats) -> bool:
    """Each weight and activation may be off by about half a step of its run, of which 127 span the largest."""
    weights, run = reference.dequantize(layout, blocks).astype(np.float64), max(RUN, layout.format.block_size)

    def steps(values: NDArray[np.floating]) -> NDArray[np.float64]:
        most = np.maximum.reduceat(np.abs(values, dtype=np.float64), range(0, x.shape[1], run), axis=1)
        return np.repeat(most / 127, run, axis=1)[:, : x.shape[1]].astype(np.float64)

    exact = x.astype(np.float64)
    variance = (exact**2 @ steps(weight_limits(layout, blocks)).T ** 2 + steps(exact) ** 2 @ weights.T**2) / 12
    return bool((np.abs(got - exact @ weights.T) <= _DEVIATIONS * np.sqrt(variance)).all())


def weight_limits(layout: Layout, blocks: Bytes) -> NDArray[np.float64]:
    """The most that each weight's terms could add up to under its scales, [rows, k].

    Rounding errors are relative to this, not to the weight, whose terms may cancel.
    """
    limits = []
    for term in layout.format.terms:
        floats = tuple(factor for factor in term.factors if factor.is_float)
        largest = prod(max(map(abs, factor.bounds)) for factor in term.factors if not factor.is_float)
        scales = replace(layout, format=replace(layout.format, terms=(Term(term.coefficient, floats),)))
        limits.append(np.abs(reference.dequantize(scales, blocks), dtype=np.float64) * float(largest))
    total: NDArray[np.float64] = np.sum(limits, axis=0)
    return total


def within_rounding(got: Floats, wanted: Floats, sizes: NDArray[np.float64]) -> bool:
    with np.errstate(invalid="ignore"):
        return bool(((got == wanted) | (np.abs(got.astype(np.float64) - wanted) <= ROUNDING * sizes)).all())

"""What every kernel must compute, in numpy, from the address tables alone.

`blocks` are in the order of the layout's source, and `packed` in its own. Both are uint8 [rows, bytes per row].
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutc.compiler.ir.memory import Bytes
from layoutc.compiler.model import Array, Factor, Layout
from layoutc.compiler.permutation import repack
from layoutc.errors import LayoutcError

__all__ = ["dequantize", "matmul", "pack", "quantize", "random_blocks", "unpack"]

_SMALLEST_MAGNITUDE = 2.0**-120  # a little under it, 127 / magnitude overflows
_EXPONENT_BIAS = 127


def pack(layout: Layout, blocks: Bytes, out: Bytes | None = None) -> Bytes:
    return _repacked(layout, blocks, out, packing=True)


def unpack(layout: Layout, packed: Bytes, out: Bytes | None = None) -> Bytes:
    return _repacked(layout, packed, out, packing=False)


def _repacked(layout: Layout, data: Bytes, out: Bytes | None, *, packing: bool) -> Bytes:
    _check_shape(layout, data, layout.rows)
    if out is None:
        out = np.empty(data.shape, np.uint8)
    elif (out.shape, out.dtype) != (data.shape, data.dtype) or not out.flags.c_contiguous:
        raise LayoutcError(f"{layout.name}: `out` must be a contiguous uint8 array of shape {data.shape}")
    if not data.size:
        return out
    if not layout.low_bits:
        repack(layout, np.ascontiguousarray(data), out, packing=packing)
    elif packing:
        tiles = _repacked(replace(layout, low_bits=0), data, None, packing=True).reshape(-1, layout.tile_bytes)
        for plane, part in zip(planes_of(layout, out), layout.planes, strict=True):
            plane.reshape(len(tiles), -1)[:] = tiles[:, part.start : part.stop]
    else:
        count = data.size // layout.tile_bytes
        tiles = np.hstack([plane.reshape(count, -1) for plane in planes_of(layout, data)])
        repack(layout, tiles.reshape(data.shape), out, packing=False)
    return out


def planes_of(layout: Layout, packed: Bytes) -> list[Bytes]:
    """Each as [rows, its bytes per row]."""
    count = packed.size // layout.tile_bytes
    return [packed.ravel()[count * each.start : count * each.stop].reshape(len(packed), -1) for each in layout.planes]


def _check_shape(layout: Layout, data: Bytes, rows: int) -> None:
    size = layout.format.block_bytes
    if data.dtype != np.uint8 or data.ndim != 2 or len(data) % rows or data.shape[1] % size:
        wanted = f"uint8 [a multiple of {rows} rows, a multiple of {size} bytes]"
        raise LayoutcError(f"{layout.name} needs {wanted}, not {data.dtype} {list(data.shape)}")


def dequantize(layout: Layout, blocks: Bytes) -> NDArray[np.float32]:
    """The weights, as [rows, k]."""
    with np.errstate(invalid="ignore", over="ignore"):
        weights = _weights(layout, blocks)
        return weights.astype(np.float32).reshape(len(blocks), weights.shape[1] * weights.shape[2])


def quantize(x: NDArray[np.float32], block_size: int) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Activations [tokens, k] as int8 [tokens, k] and scales [tokens, blocks]. Every step rounds to float32."""
    blocks = np.asarray(x, np.float32).reshape(*x.shape[:-1], x.shape[-1] // block_size, block_size)
    magnitude = np.abs(blocks).max(axis=-1, keepdims=True)
    negligible = magnitude < _SMALLEST_MAGNITUDE
    with np.errstate(all="ignore"):
        scales = np.where(negligible, np.float32(0), magnitude / np.float32(127))
        rounded = np.rint(blocks * (np.float32(127) / magnitude))
    quants = np.where(negligible | ~np.isfinite(magnitude), 0, rounded)
    return quants.astype(np.int8).reshape(x.shape), scales[..., 0]


def matmul(layout: Layout, blocks: Bytes, x: NDArray[np.float32]) -> NDArray[np.float32]:
    """[tokens, k] to [tokens, rows]. Sums run in float64, which holds a block's integer sums exactly."""
    if layout.format.is_floats:
        with np.errstate(invalid="ignore", over="ignore"):
            return (x.astype(np.float64) @ dequantize(layout, blocks).T).astype(np.float32)
    span = layout.format.act_scale_span
    quants, scales = quantize(x, span)
    activations = quants.reshape(*scales.shape, span).astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        weights = _weights(layout, blocks).reshape(len(blocks), scales.shape[1], span)
        sums = np.einsum("tbk,rbk->trb", activations, weights)
        y: NDArray[np.float32] = (sums * scales[:, None, :]).sum(axis=-1).astype(np.float32)
    return y


def factor_values(layout: Layout, factor: Factor, blocks: Bytes) -> NDArray[Any]:
    """What one factor of the formula is for each weight: [rows, blocks, block size]."""
    size = layout.format.block_bytes
    by_block = blocks.reshape(len(blocks), blocks.shape[1] // size, size)
    return _pattern_values(factor, _read(layout.source or layout, factor.array, by_block))


def _weights(layout: Layout, blocks: Bytes) -> NDArray[np.float64]:
    """[rows, blocks, block size]."""
    _check_shape(layout, blocks, 1)
    format = layout.format
    weights = np.zeros((len(blocks), blocks.shape[1] // format.block_bytes, format.block_size))
    for term in format.terms:
        product = np.full(weights.shape, term.coefficient)
        for factor in term.factors:
            product *= factor_values(layout, factor, blocks)
        weights += product
    return weights


def _elements(source: Layout, array: Array) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The first k of each element of an array, and the element of each k."""
    _, first, element = np.unique(source.address[array.name][0, :, 0], return_index=True, return_inverse=True)
    return first, element


def _read(source: Layout, array: Array, by_block: Bytes) -> NDArray[np.uint32]:
    """The bit pattern that each weight sees."""
    first, element = _elements(source, array)
    patterns = np.zeros((*by_block.shape[:2], len(first)), np.uint32)
    for bit in range(array.bits):
        address = source.address[array.name][0, first, bit]
        stored = by_block[..., address >> 3] >> (address & 7).astype(np.uint8) & 1
        patterns |= (stored ^ source.inverted[array.name][0, first, bit]).astype(np.uint32) << bit
    return patterns.take(element, axis=-1)


def _pattern_values(factor: Factor, patterns: NDArray[np.uint32]) -> NDArray[Any]:
    array = factor.array
    if array.kind == "e8m0":
        return np.exp2(patterns.astype(np.float64) - _EXPONENT_BIAS)
    if array.kind == "bf16":
        return (patterns << 16).view("f4")
    if factor.float_table:
        return np.array(factor.float_table).take(patterns)
    if array.is_float:
        return patterns.astype(f"u{array.bits // 8}").view(f"f{array.bits // 8}")
    if factor.reading:
        ks = np.arange(patterns.shape[-1])
        return np.array([factor.integers(k) for k in ks.tolist()])[ks, patterns]
    return factor.integers(0).take(patterns)


def random_blocks(layout: Layout, rows: int, k: int, rng: "np.random.Generator", exact: bool = False) -> Bytes:
    """Random integers under finite scales. If `exact`, the scales are powers of two, so small sums never round."""
    format, source = layout.format, layout.source or layout
    count = k // format.block_size
    by_block = rng.integers(0, 256, (rows, count, format.block_bytes), np.uint8)
    for array in format.arrays:
        if array.is_float:
            first, _ = _elements(source, array)
            patterns = _random_scales(array, (rows, count, len(first)), rng, exact)
            for (element, bit), address in np.ndenumerate(source.address[array.name][0, first]):
                stored = (patterns[..., element] >> bit & 1) ^ source.inverted[array.name][0, first[element], bit]
                byte, shift = divmod(int(address), 8)
                by_block[..., byte] = by_block[..., byte] & (255 ^ 1 << shift) | stored << shift
    return by_block.reshape(rows, count * format.block_bytes)


def _random_scales(array: Array, shape: tuple[int, ...], rng: "np.random.Generator", exact: bool) -> NDArray[Any]:
    """Bit patterns."""
    exponents = rng.integers(-1, 2, shape) if exact else rng.integers(-10, -5, shape)
    if array.kind == "e8m0":
        return exponents + _EXPONENT_BIAS
    if array.bits == 8:  # four bits of exponent, and three more
        signs = rng.integers(0, 2, shape) << 7
        return signs | (exponents + 7 << 3 if exact else rng.integers(0, 48, shape))
    values = rng.choice((-1.0, 1.0), shape) * np.exp2(exponents) * (1 if exact else rng.uniform(1, 2, shape))
    size = 2 if array.kind == "f16" else 4
    patterns: NDArray[Any] = values.astype(f"f{size}").view(f"u{size}") >> 8 * size - array.bits
    return patterns

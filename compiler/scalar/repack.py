"""pack and unpack: a layout's address table composed with that of its source."""

import numpy as np

from layoutc.compiler.model import Layout
from layoutc.compiler.scalar.moves import emit_move
from layoutc.compiler.scalar.text import braces, paragraphs
from layoutc.compiler.scalar.words import Move


def emit_repack(layout: Layout) -> str:
    source = layout.source or layout
    block = layout.format.block_bytes
    tile, plain = f"(row * blocks + block * {layout.rows}) * {block}", f"row * stride + block * {block}"
    return paragraphs(
        ["/* Repacking permutes the bits of each tile. Plain rows lie `stride` bytes apart. */"],
        _function("pack", layout, _move(layout, source, layout.rows), tile, plain),
        _function("unpack", layout, _move(source, layout, layout.rows), plain, tile),
    )


def _function(name: str, layout: Layout, move: Move, to: str, start: str) -> list[str]:
    per_tile = braces(
        f"static void {name}_tile(uint8_t *restrict to, const uint8_t *restrict from, int64_t stride)",
        [*(["(void)stride;"] if layout.rows == 1 else []), *emit_move(move, "to", "from")],
    )
    body = [
        f"const int64_t blocks = k / {layout.format.block_size}, stride = blocks * {layout.format.block_bytes};",
        f"for (int64_t row = 0; row < rows; row += {layout.rows})",
        "    for (int64_t block = 0; block < blocks; block++)",
        f"        {name}_tile((uint8_t *)dst + {to},",
        f"            (const uint8_t *)src + {start}, stride);",
    ]
    return [*per_tile, "", *braces(f"static void {name}(void *dst, const void *src, int64_t rows, int64_t k)", body)]


def _move(to: Layout, start: Layout, rows: int) -> Move:
    """Fills `rows` blocks of one layout from the other."""
    origin = np.empty(8 * rows * to.format.block_bytes, np.int64)
    flip = np.empty(origin.shape, np.bool_)
    kind = np.empty(origin.shape, np.int64)
    kinds = [(array.is_float, array.digits) for array in to.format.arrays]
    for array, key in zip(to.format.arrays, kinds, strict=True):
        # A one-row layout stands for `rows` tiles, one after the other.
        there, here = (
            side.address[array.name] + (8 * side.tile_bytes * (np.arange(rows) // side.rows))[:, None, None]
            for side in (to, start)
        )
        origin[there] = here
        flip[there] = to.inverted[array.name] ^ start.inverted[array.name]
        kind[there] = kinds.index(key)
    shape = (-1, 8 * to.tile_bytes)
    breaks = np.flatnonzero(np.diff(kind[: 8 * to.tile_bytes : 8])) + 1
    return Move(origin.reshape(shape), flip.reshape(shape), start.tile_bytes, breaks.tolist())

"""pack and unpack: a layout's address table composed with that of its source."""

from collections.abc import Iterator

import numpy as np

from layoutc.compiler.model import Layout
from layoutc.compiler.scalar.moves import emit_move
from layoutc.compiler.scalar.text import braces, paragraphs
from layoutc.compiler.scalar.words import Move


def emit_repack(layout: Layout) -> str:
    source = layout.source or layout
    comment = "/* Repacking permutes the bits of each tile. Plain rows lie `stride` bytes apart. */"
    return paragraphs(
        [comment],
        _of_tile("pack", layout, _move(layout, source, layout.rows)),
        _of_tile("unpack", layout, _move(source, layout, layout.rows)),
        *(_with_planes(layout) if layout.low_bits else _without_planes(layout)),
    )


def _of_tile(name: str, layout: Layout, move: Move) -> list[str]:
    return braces(
        f"static void {name}_tile(uint8_t *restrict to, const uint8_t *restrict from, int64_t stride)",
        [*(["(void)stride;"] if layout.rows == 1 else []), *emit_move(move, "to", "from")],
    )


def _of_matrix(head: str, layout: Layout, per_tile: list[str]) -> list[str]:
    block = layout.format.block_bytes
    places = f"const int64_t tile = row / {layout.rows} * blocks + block, plain = row * stride + block * {block};"
    along_k = braces("for (int64_t block = 0; block < blocks; block++)", [places, *per_tile])
    body = [
        f"const int64_t blocks = k / {layout.format.block_size}, stride = blocks * {block};",
        *braces(f"for (int64_t row = 0; row < rows; row += {layout.rows})", along_k),
    ]
    return braces(f"static void {head}, int64_t rows, int64_t k)", body)


def _without_planes(layout: Layout) -> Iterator[list[str]]:
    tile = f"tile * {layout.tile_bytes}"
    for name, to, start in (("pack", tile, "plain"), ("unpack", "plain", tile)):
        call = f"{name}_tile((uint8_t *)dst + {to}, (const uint8_t *)src + {start}, stride);"
        yield _of_matrix(f"{name}(void *dst, const void *src", layout, [call])


def _with_planes(layout: Layout) -> Iterator[list[str]]:
    high, low = map(len, layout.planes)
    joined = f"uint8_t joined[{layout.tile_bytes}];"
    splitting = [
        "pack_tile(joined, (const uint8_t *)src + plain, stride);",
        f"memcpy((uint8_t *)high + tile * {high}, joined, {high});",
        f"memcpy((uint8_t *)low + tile * {low}, joined + {high}, {low});",
    ]
    yield _of_matrix("pack_planes(void *high, void *low, const void *src", layout, [joined, *splitting])
    joining = [*join_tile(layout, "tile"), "unpack_tile((uint8_t *)dst + plain, joined, stride);"]
    yield _of_matrix("unpack_planes(void *dst, const void *high, const void *low", layout, joining)

    size = f"const int64_t high = rows / {layout.rows} * (k / {layout.format.block_size}) * {high};"
    for name, planes in (
        ("pack", "dst, (uint8_t *)dst + high, src"),
        ("unpack", "dst, src, (const uint8_t *)src + high"),
    ):
        head = f"static void {name}(void *dst, const void *src, int64_t rows, int64_t k)"
        yield braces(head, [size, f"{name}_planes({planes}, rows, k);"])


def join_tile(layout: Layout, number: str) -> list[str]:
    """Copies that tile from the planes `high` and `low` into `joined`."""
    high, low = map(len, layout.planes)
    return [
        f"uint8_t joined[{layout.tile_bytes}];",
        f"memcpy(joined, (const uint8_t *)high + {number} * {high}, {high});",
        f"memcpy(joined + {high}, (const uint8_t *)low + {number} * {low}, {low});",
    ]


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

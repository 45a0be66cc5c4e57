"""Repacking in numpy. Bits that travel together move as one masked word, in many tiles at once."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutc.compiler.model import Layout

Words = NDArray[np.unsignedinteger[Any]]

_BATCH_BYTES = 1 << 18  # with its temporaries, a batch stays in the second-level cache
_TRANSPOSE_COST = 12  # of a word, in and out, where moving one byte costs 1


@dataclass(frozen=True)
class _Moves:
    """`output[to] |= (input[origin] << left >> right) & mask`, with no word twice in `to`."""

    to: NDArray[np.intp]
    origin: NDArray[np.intp]
    left: Words
    right: Words
    mask: Words


@dataclass(frozen=True)
class _Permutation:
    word: np.dtype[Any]
    rounds: tuple[_Moves, ...]  # the first writes every word, in order
    xor: Words

    @property
    def cost(self) -> int:
        return sum(len(moves.to) for moves in self.rounds) * self.word.itemsize + len(self.xor) * _TRANSPOSE_COST

    def apply(self, words: Words) -> Words:
        """From and to [word of the tile, tile], so that each numpy loop runs along many tiles."""
        output = _moved(words, self.rounds[0])
        for moves in self.rounds[1:]:
            output[moves.to] |= _moved(words, moves)
        output ^= self.xor
        return output


def _moved(words: Words, moves: _Moves) -> Words:
    moved = words[moves.origin]
    moved <<= moves.left
    moved >>= moves.right
    moved &= moves.mask
    return moved


def repack(layout: Layout, data: NDArray[np.uint8], out: NDArray[np.uint8], *, packing: bool) -> None:
    """Both arrays are contiguous, hold whole tiles, and have the shape [rows, bytes per row]."""
    permutation = _permutation(layout, packing)
    groups, blocks = len(data) // layout.rows, data.shape[1] // layout.format.block_bytes
    block_words = layout.format.block_bytes // permutation.word.itemsize

    def by_word(array: NDArray[np.uint8], packed: bool) -> Words:
        """A view as [row, word, row group, block], whose first two axes count through a tile."""
        words = array.view(permutation.word)
        if packed:
            return words.reshape(groups, blocks, layout.rows, block_words).transpose(2, 3, 0, 1)
        return words.reshape(groups, layout.rows, blocks, block_words).transpose(1, 3, 0, 2)

    before, after = by_word(data, not packing), by_word(out, packing)
    step = max(_BATCH_BYTES // (blocks * layout.tile_bytes), 1)
    for group in range(0, groups, step):
        batch = before[:, :, group : group + step]
        words = np.ascontiguousarray(batch).reshape(layout.rows * block_words, -1)
        after[:, :, group : group + step] = permutation.apply(words).reshape(batch.shape)


@lru_cache(maxsize=64)
def _permutation(layout: Layout, packing: bool) -> _Permutation:
    source = layout.source or layout
    origin = np.empty(8 * layout.tile_bytes, np.intp)  # of each bit of the output
    inverted = np.empty(len(origin), np.bool_)
    block_starts = 8 * layout.format.block_bytes * np.arange(layout.rows)[:, None, None]
    for name, packed in layout.address.items():
        plain = block_starts + source.address[name]
        before, after = (plain, packed) if packing else (packed, plain)
        origin[after] = before
        inverted[after] = layout.inverted[name] ^ source.inverted[name]
    xor = np.packbits(inverted, bitorder="little")
    words = [np.dtype(f"<u{size}") for size in (1, 2, 4, 8) if layout.format.block_bytes % size == 0]
    candidates = (_Permutation(word, _rounds(origin, word), xor.view(word)[:, None]) for word in words)
    return min(candidates, key=lambda candidate: candidate.cost)


def _rounds(origin: NDArray[np.intp], word: np.dtype[Any]) -> tuple[_Moves, ...]:
    width = 8 * word.itemsize
    to_word, to_bit = np.divmod(np.arange(len(origin)), width)
    from_word, from_bit = np.divmod(origin, width)
    shape = (len(origin), len(origin), 2 * width)
    keys = np.ravel_multi_index((to_word, from_word, to_bit - from_bit + width), shape)
    _, first, move = np.unique(keys, return_index=True, return_inverse=True)
    masks = np.zeros(len(first), word)
    np.bitwise_or.at(masks, move, word.type(1) << to_bit.astype(word))
    to, shift = to_word[first], (to_bit - from_bit)[first]
    columns = [column.astype(word)[:, None] for column in (shift.clip(min=0), (-shift).clip(min=0), masks)]
    turn = np.arange(len(to)) - np.searchsorted(to, to)  # among the moves into the same word
    rounds = (turn == number for number in range(turn.max() + 1))
    return tuple(_Moves(to[now], from_word[first[now]], *(column[now] for column in columns)) for now in rounds)

"""Turns "this bit comes from there" into few operations on whole words."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

WORD_BYTES = 8
STRAY_BITS = 2  # so few, moving together, are worth sharing a multiplication with others
ZERO = -1  # as the origin of a bit: it is cleared


class Place(NamedTuple):
    row: int
    byte: int


class Extract(NamedTuple):
    """`(load & keep)` is shifted left by each of `shifts` (right if negative); `mask` takes the wanted bits."""

    size: int
    keep: int
    shifts: tuple[int, ...]
    mask: int


class Recipe(NamedTuple):
    """How a word is made, wherever it is: its extracts ORed together, then xor `flip`."""

    size: int
    extracts: tuple[Extract, ...]
    flip: int


class Word(NamedTuple):
    recipe: Recipe
    places: tuple[Place, ...]  # where it is stored, then where each extract is loaded

    @property
    def cost(self) -> int:
        return 2 + sum(3 if len(extract.shifts) == 1 else 5 for extract in self.recipe.extracts)


@dataclass(frozen=True)
class Move:
    """Fills rows of bytes from rows of `source_bytes` bytes, outside which nothing may be read."""

    origin: NDArray[np.int64]  # [row, bit]: a bit number that counts on through the source's rows, or ZERO
    flip: NDArray[np.bool_]
    source_bytes: int
    breaks: Sequence[int] = ()  # bytes of a row at which another kind of data begins


def words_of(move: Move) -> Iterator[Word]:
    edges = [0, *move.breaks, move.origin.shape[1] // 8]
    for row in range(len(move.origin)):
        maker = _RowMaker(row, move.origin[row].tolist(), move.flip[row].tolist(), move.source_bytes)
        for start, stop in pairwise(edges):
            while start < stop:
                size = _widest(stop - start)
                yield from maker.cheapest(start, size)
                start += size


def _widest(limit: int) -> int:
    return min(WORD_BYTES, 1 << limit.bit_length() - 1)


_Bits = list[tuple[int, int]]  # (bit of a source row, bit of the word), in the source's order


@dataclass(frozen=True)
class _RowMaker:
    row: int
    origin: list[int]
    flip: list[bool]
    source_bytes: int

    def cheapest(self, start: int, size: int) -> list[Word]:
        """One word, or its halves if they take no more operations, as they may where products gather stray bits."""
        whole = self._word(start, size)
        strays = sum(extract.mask.bit_count() <= STRAY_BITS * len(extract.shifts) for extract in whole.recipe.extracts)
        if size == 1 or strays <= 1:
            return [whole]
        halves = self.cheapest(start, size // 2) + self.cheapest(start + size // 2, size // 2)
        return halves if sum(word.cost for word in halves) <= whole.cost else [whole]

    def _word(self, start: int, size: int) -> Word:
        its_bits = slice(8 * start, 8 * (start + size))
        spans: dict[tuple[int, int], _Bits] = defaultdict(list)
        for bit, origin in enumerate(self.origin[its_bits]):
            if origin != ZERO:
                row, source = divmod(origin, 8 * self.source_bytes)
                spans[row, bit - source].append((source, bit))
        groups: list[tuple[int, _Bits]] = []
        for (row, _), span in spans.items():
            for bits in self._loadable(span):
                self._join(groups, row, bits)
        loads = [self._load(row, bits) for row, bits in groups]
        flip = sum(1 << bit for bit, flipped in enumerate(self.flip[its_bits]) if flipped)
        recipe = Recipe(size, tuple(extract for extract, _ in loads), flip)
        return Word(recipe, (Place(self.row, start), *(place for _, place in loads)))

    def _loadable(self, span: _Bits) -> Iterator[_Bits]:
        """Cuts a span of bits that move the same distance, so that one load holds each piece."""
        while span:
            end = 8 * (span[0][0] // 8 + _widest(self.source_bytes))
            yield [pair for pair in span if pair[0] < end]
            span = [pair for pair in span if pair[0] >= end]

    def _join(self, groups: list[tuple[int, _Bits]], row: int, bits: _Bits) -> None:
        """Adds bits to a group that one multiplication can still move, or else starts a group."""
        for index, (other_row, others) in enumerate(groups):
            if other_row == row and len(bits) <= STRAY_BITS and self._multipliable(joined := sorted(others + bits)):
                groups[index] = row, joined
                return
        groups.append((row, bits))

    def _multipliable(self, bits: _Bits) -> bool:
        """A product is a sum of shifted copies: none may meet another, and all must fit 64 bits."""
        if bits[-1][0] // 8 - bits[0][0] // 8 >= _widest(self.source_bytes):
            return False
        shifts = {bit - source for source, bit in bits}
        if bits[-1][0] - 8 * self._window(bits)[0] + max(shifts) - min(shifts) >= 64:
            return False
        return len({source + shift for source, _ in bits for shift in shifts}) == len(bits) * len(shifts)

    def _window(self, bits: _Bits) -> tuple[int, int]:
        """The first byte and the size of the smallest load that holds the bits."""
        first, last = bits[0][0] // 8, bits[-1][0] // 8
        size = 1 << (last - first).bit_length()
        return min(first, self.source_bytes - size), size

    def _load(self, row: int, bits: _Bits) -> tuple[Extract, Place]:
        first, size = self._window(bits)
        keep = sum(1 << source - 8 * first for source, _ in bits)
        shifts = tuple(sorted({bit - source + 8 * first for source, bit in bits}))
        return Extract(size, keep, shifts, sum(1 << bit for _, bit in bits)), Place(row, first)

"""How quantised activations lie in memory. The plan chooses it, quantiser.py writes it, and the kernels read it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from layoutc.compiler.ir.nodes import Index
from layoutc.compiler.model import Format
from layoutc.compiler.vector.digits import Digits, positions

CACHE_LINE = 64
PLANE_SHIFT = 7  # a sum is 128 * high + low, and both fit a signed byte


@dataclass(frozen=True)
class Sums:
    """Sums of a block's activations, one for each position of `outer` and, within it, of `middle`.

    words: int32, times `multiplier`, plus `addend`. floats: f32, times `multiplier`. shorts: int16.
    pairs: two int16, times `multiplier`: over the lower pair of every four activations, and over the upper.
    planes: high bytes, then low ones, for each `outer`.
    run: int32, times `multiplier`, over a whole run of blocks, in the first of them.
    """

    encoding: Literal["words", "pairs", "floats", "shorts", "planes", "run"]
    outer: Digits
    middle: Digits
    multiplier: float = 1
    addend: int = 0

    @property
    def size(self) -> int:
        return (4 if self.encoding in ("words", "pairs", "floats", "run") else 2) << len(self.outer + self.middle)

    def number(self, outer_k: int, middle_k: int) -> int:
        return positions(self.outer).index(outer_k) << len(self.middle) | positions(self.middle).index(middle_k)

    def plane(self, outer_k: int, low: bool) -> int:
        """The index of a plane's first byte."""
        high_plane = 2 * self.number(outer_k, 0)
        return high_plane + (1 << len(self.middle)) if low else high_plane


@dataclass(frozen=True)
class Activations:
    """A group of tokens is stored block by block: int8 values, then sums, then the f32 scales.

    The tokens of a group alternate every eight bytes in values and planes, and every word elsewhere.
    """

    block_size: int
    scale_span: int  # the values that share a scale
    group: int
    alignment: int  # of each block
    sums: tuple[Sums, ...]

    @staticmethod
    def holding(format: Format, group: int, alignment: int, sums: Iterable[Sums]) -> "Activations":
        # Planes are loaded like the values, in aligned vectors, so they come first.
        ordered = sorted(dict.fromkeys(sums), key=lambda each: each.encoding != "planes")
        return Activations(format.block_size, format.act_scale_span, group, alignment, tuple(ordered))

    def offset(self, sums: Sums | None) -> int:
        """Where these sums start in a block; for None, the scales."""
        earlier = self.sums if sums is None else self.sums[: self.sums.index(sums)]
        sizes = (max(each.size, 16) if each.encoding == "planes" else each.size for each in earlier)
        return self.group * (self.block_size + sum(sizes))

    @property
    def scales(self) -> int:
        """Of one token in a block."""
        return self.block_size // self.scale_span

    def scale(self, k: int) -> int:
        """Where the first token's scale for value k stands in a block."""
        return self.offset(None) + 4 * self.group * (k // self.scale_span)

    @property
    def block_bytes(self) -> int:
        return -(-self.scale(self.block_size) // self.alignment) * self.alignment

    def byte(self, index: int) -> int:
        """Where the first token's byte `index` stands in values or planes."""
        return index // 8 * 8 * self.group + index % 8

    def word(self, sums: Sums, number: int) -> int:
        return self.offset(sums) + 4 * self.group * number

    def group_bytes(self, k: Index) -> Index:
        return (k // self.block_size * self.block_bytes + (CACHE_LINE - 1)) // CACHE_LINE * CACHE_LINE

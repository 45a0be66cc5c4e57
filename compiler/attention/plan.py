"""The kernels of one program, and where their data lies. work.c is given the same numbers."""

import math
from dataclasses import dataclass

from layoutc.compiler.attention.cache_types import PIECE, CacheTypes, cache_layout
from layoutc.compiler.ir.nodes import Address, Index, Value, Variable, apply, minimum
from layoutc.compiler.model import Layout
from layoutc.compiler.targets import FLOAT_TARGETS, FloatTarget
from layoutc.compiler.targets.element_types import ElementType
from layoutc.compiler.targets.target import Dot

LINE = 64
HIDDEN = -3e38  # the score of a cell that a query cannot see
NO_SCORE = -1e30  # a running max starts here, so that a hidden cell has no weight even if no other is seen
LOG2_E = math.log2(math.e)  # scores count in powers of two

# A tile lists its cells, each as the offsets of its key, of its value and of its column in the mask.
KEY, VALUE, COLUMN, CELL_BYTES = 0, 8, 16, 24
# A group lists its rows, each as the offset of its row of the mask, and the float by which that is multiplied.
MASK_ROW, SLOPE, ROW_BYTES = 0, 8, 16

DECODE_POINTERS = 4  # to cells whose keys are read together
_DECODE_ROWS = (1, 2, 4)
_DECODE_SUMS = 8  # enough to hide a multiply-add's latency, and few enough to leave registers for unpacking blocks
_DECODE_CHAINS = 4


@dataclass(frozen=True)
class Kernel:
    """It takes a group of `rows` queries of one KV head at a time. A group's state is the following, in order.

    running max  the greatest score so far; lane i belongs to row i % rows
    running sum  likewise, the sum of 2 ** (score - running max)
    rescale      likewise, the factor by which the latest tile's greater max shrinks the earlier outputs
    rows         see ROW_BYTES
    queries      [piece][word // query_chunk][row][word % query_chunk]; a word is a float, or see dots.py
    outputs      [dim // chunk][row][dim % chunk], in floats

    A dim is a position within a head. Heads are padded to whole pieces.
    """

    rows: int
    lanes: int
    cells: int  # that are scored together
    tile: int  # cells between two steps of the softmax
    dots: bool  # scores come from the dot instruction

    @property
    def is_prefill(self) -> bool:
        """Its lanes hold queries. A decode kernel's lanes hold neighbouring values of one cell."""
        return self.rows not in _DECODE_ROWS

    @property
    def name(self) -> str:
        return "prefill" if self.is_prefill else f"decode{self.rows}"

    @property
    def chunk(self) -> int:
        """How many floats of one row lie side by side."""
        return 1 if self.is_prefill else PIECE

    @property
    def query_chunk(self) -> int:
        return max(1, 4 // self.rows) if self.dots else self.chunk

    @property
    def width(self) -> int:
        """The bytes of whole registers that hold something for each row."""
        return 4 * max(self.rows, self.lanes)

    @property
    def chains(self) -> int:
        """How many registers of scores the softmax takes at once."""
        return self.rows // self.lanes if self.is_prefill else min(_DECODE_CHAINS, self.tile * self.rows // self.lanes)

    @property
    def step(self) -> int:
        """A tile's cells are padded to a multiple of this."""
        return max(self.cells, self.chains * self.lanes // self.rows)

    @property
    def scores_bytes(self) -> int:
        """With room for sums that are not yet folded into one lane."""
        return 4 * self.tile * max(self.rows, self.lanes // self.cells)

    def running_max(self, group: Variable) -> Address:
        return Address(group, 0)

    def running_sum(self, group: Variable) -> Address:
        return Address(group, self.width)

    def rescale(self, group: Variable) -> Address:
        return Address(group, 2 * self.width)

    @property
    def rows_offset(self) -> int:
        return 3 * self.width

    @property
    def queries_offset(self) -> int:
        return round_up(self.rows_offset + self.rows * ROW_BYTES, LINE)

    def outputs(self, group: Variable, key_size: Index) -> Address:
        return Address(group, padded(key_size, PIECE) * (4 * self.rows) + self.queries_offset)


@dataclass(frozen=True)
class AttentionPlan:
    key: Layout
    value: Layout
    target: FloatTarget

    @property
    def dot(self) -> Dot | None:
        """For keys in blocks. One with 16-bit sums would overflow, and is no faster than floats."""
        on_bytes = self.target.isa.dots_for(ElementType.I8)
        dots = (dot for dot in on_bytes if not dot.narrow and dot.tokens == 1 and not dot.by_lane)
        return next(dots, None) if has_blocks(self.key) else None

    @property
    def key_bias(self) -> int:
        """What is added to the keys' integers, for an instruction that takes them unsigned."""
        factors = (factor for term in self.key.format.terms for factor in term.factors if factor.array.per_weight)
        return max(-factor.bounds[0] for factor in factors) if self.dot and self.dot.unsigned_weights else 0

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        target, lanes, dots = self.target, self.target.isa.lanes, self.dot is not None
        sums = _DECODE_SUMS if has_blocks(self.key) else target.isa.registers // 2
        cells = {n: max(DECODE_POINTERS, lanes // n) if dots else min(DECODE_POINTERS, sums // n) for n in _DECODE_ROWS}
        decode = (Kernel(rows, lanes, cells[rows], 32, dots) for rows in _DECODE_ROWS)
        # With dots, each sum takes one register of integers and one of floats.
        return *decode, Kernel(target.vectors * lanes, lanes, target.scalars // (1 + dots), 64, dots)


def plan_for(types: CacheTypes, target: str) -> AttentionPlan:
    return AttentionPlan(cache_layout(types.key), cache_layout(types.value), FLOAT_TARGETS[target])


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def padded(count: Index, step: int) -> Index:
    return (count + (step - 1)) // step * step


def piece_start(dim: Index, size: Index) -> Index:
    """Where the piece from `dim` on starts in a head of `size` values. The last may overlap the one before."""
    return minimum(dim, size - PIECE)


def listed(cells: Variable, cell: Index, field: int) -> Value:
    return apply("read64", Address(cells, cell * CELL_BYTES + field))


def has_blocks(layout: Layout) -> bool:
    """Without them a row may have any length: its last piece then overlaps the one before."""
    return not all(array.per_weight for array in layout.format.arrays)

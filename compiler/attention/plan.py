"""The kernels of one program, and where their data lies. work.c is given the same numbers."""

from dataclasses import dataclass

from layoutc.compiler.attention.cache_types import PIECE, CacheTypes, cache_layout
from layoutc.compiler.ir.nodes import Address, Index, Value, Variable, apply
from layoutc.compiler.model import Layout
from layoutc.compiler.targets import ATTENTION_TARGETS, AttentionTarget

LINE = 64
HIDDEN = -3e38  # the score of a cell that a query cannot see

# A tile lists its cells, each as the offsets of its key, of its value and of its column in the mask.
KEY, VALUE, COLUMN, CELL_BYTES = 0, 8, 16, 24
# A group lists its rows, each as the offset of its row of the mask, and the float by which that is multiplied.
MASK_ROW, SLOPE, ROW_BYTES = 0, 8, 16

_FEW_ROWS = (1, 2, 4)
_FEW_SUMS = 8  # enough to hide a multiply-add's latency, and few enough to leave registers for decoding blocks
_FEW_CELLS = 4  # each takes a pointer
_FEW_CHAINS = 4


@dataclass(frozen=True)
class Kernel:
    """It takes a group of `rows` queries of one KV head at a time. A group's state is the following, in order.

    tops, sums  the greatest score so far and the sum of the powers; lane i belongs to row i % rows
    keeps       likewise, what the latest tile's greater top leaves of earlier outputs
    rows        see ROW_BYTES
    queries     [slot // run][row][slot % run], in floats
    outputs     likewise
    """

    rows: int
    lanes: int
    cells: int  # that are scored together
    tile: int  # cells between two steps of the softmax

    @property
    def many(self) -> bool:
        """Its lanes hold queries. The others' lanes hold neighbouring values of one cell."""
        return self.rows not in _FEW_ROWS

    @property
    def name(self) -> str:
        return "many" if self.many else f"few{self.rows}"

    @property
    def run(self) -> int:
        return 1 if self.many else PIECE

    @property
    def width(self) -> int:
        """The bytes of whole registers that hold something for each row."""
        return 4 * max(self.rows, self.lanes)

    @property
    def chains(self) -> int:
        """How many registers of scores the softmax takes at once."""
        return self.rows // self.lanes if self.many else min(_FEW_CHAINS, self.tile * self.rows // self.lanes)

    @property
    def step(self) -> int:
        """A tile's cells are padded to a multiple of this."""
        return max(self.cells, self.chains * self.lanes // self.rows)

    @property
    def scores_bytes(self) -> int:
        """With room for sums that are not yet folded into one lane."""
        return 4 * self.tile * max(self.rows, self.lanes // self.cells)

    def tops(self, group: Variable) -> Address:
        return Address(group, 0)

    def sums(self, group: Variable) -> Address:
        return Address(group, self.width)

    def keeps(self, group: Variable) -> Address:
        return Address(group, 2 * self.width)

    @property
    def rows_offset(self) -> int:
        return 3 * self.width

    @property
    def queries_offset(self) -> int:
        return round_up(self.rows_offset + self.rows * ROW_BYTES, LINE)


@dataclass(frozen=True)
class AttentionPlan:
    key: Layout
    value: Layout
    target: AttentionTarget

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        target, lanes = self.target, self.target.isa.lanes
        sums = _FEW_SUMS if has_blocks(self.key) else target.isa.registers // 2
        few = (Kernel(rows, lanes, min(_FEW_CELLS, sums // rows), tile=32) for rows in _FEW_ROWS)
        return *few, Kernel(target.vectors * lanes, lanes, target.scalars, tile=64)


def plan_for(types: CacheTypes, target: str) -> AttentionPlan:
    return AttentionPlan(cache_layout(types.key), cache_layout(types.value), ATTENTION_TARGETS[target])


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def padded(count: Index, step: int) -> Index:
    return (count + (step - 1)) // step * step


def listed(cells: Variable, cell: Index, field: int) -> Value:
    return apply("read64", Address(cells, cell * CELL_BYTES + field))


def has_blocks(layout: Layout) -> bool:
    """Without them a row may have any length: its last piece then overlaps the one before."""
    return not all(array.per_weight for array in layout.format.arrays)

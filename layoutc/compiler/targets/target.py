"""What the compiler needs to know about an instruction set."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from layoutc.compiler.schedule import Schedule


@dataclass(frozen=True)
class DotUnit:
    """An instruction that multiplies bytes and sums neighbouring products."""

    instruction: str
    tokens: int = 1  # with 2, it multiplies two rows by two tokens over eight k; with 1, a lane sums four k
    unsigned_weights: bool = False
    narrow: bool = False  # it sums in 16 bits, two products a lane, and must be widened before it overflows
    running_sums: bool = False  # clearing an accumulator costs a vector slot, so it pays not to


@dataclass(frozen=True)
class VectorIsa:
    vector_bytes: int
    lane_unit: DotUnit
    matrix_unit: DotUnit | None
    accumulators: int  # how many sums to keep in registers beside operands and totals
    stream_tokens: tuple[int, ...]  # token counts that get a kernel which unpacks in registers
    integer_scales: bool  # multiplying sums by a scale is no dearer in integers than in floats
    slow_decoder: bool  # straight-line code that outgrows the cache of decoded instructions starves the units
    chunk: int  # the interleave to recommend
    prelude: str  # includes, the types `ints`, `floats` and `bytes16`, and the quantiser's primitives
    spellings: Mapping[str, str] = field(repr=False)  # C for each operation of the IR that it has

    @property
    def lanes(self) -> int:
        return self.vector_bytes // 4

    def has(self, operation: str) -> bool:
        return operation in self.spellings


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str | None
    features: frozenset[str]
    flags: tuple[str, ...]
    schedule: Schedule
    isa: VectorIsa | None

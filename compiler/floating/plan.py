"""The register tiles of a product on floats, and the arguments that its functions share."""

from dataclasses import dataclass

from layoutc.compiler.attention.cache_types import PIECE
from layoutc.compiler.attention.sums import scalars_at_once
from layoutc.compiler.ir.body import indices
from layoutc.compiler.ir.nodes import Address, Index, Variable, apply
from layoutc.compiler.ir.types import Type
from layoutc.compiler.model import Layout
from layoutc.compiler.targets.target import VectorIsa
from layoutc.compiler.vector.activations import CACHE_LINE

Y, Y_INDEX = Variable("y", Type.FLOAT_OUTPUT), Variable("y_index", Type.INDICES)
W, ACT = Variable("w", Type.ANY_INPUT), Variable("act", Type.ANY_INPUT)
Y_STRIDE, K = indices("y_stride k")
JOB = Y, Y_STRIDE, Y_INDEX, W, ACT, K  # the first parameters of the loops


def token_bytes(k: Index) -> Index:
    """With a line to spare, so that the tokens of a register tile fall in different sets of the cache."""
    return k * 4 + CACHE_LINE


def activations(token: Index, k: Index = 0) -> Address:
    return Address(apply("for_reading", ACT), token * token_bytes(K) + k * 4)


def results(token: Index, row: Index = 0) -> Address:
    return Address(apply("for_writing", Y), (apply("indexed", Y_INDEX, token) * Y_STRIDE + row) * 4)


@dataclass(frozen=True)
class FloatPlan:
    layout: Layout
    isa: VectorIsa
    prefetch_level: int

    @property
    def vectors(self) -> int:
        """Of rows, in gemm's register tile. Its sums leave room for these, and for the activations."""
        return self.isa.registers // 8

    @property
    def rows(self) -> int:
        return self.vectors * self.isa.lanes

    @property
    def tokens(self) -> int:
        """Each needs a register of its own where one load brings several of its values."""
        return 6 if scalars_at_once(self.isa) == 1 else 4

    @property
    def gemv_tokens(self) -> int:
        return min(self.tokens, self.isa.registers // 5)

    @property
    def span(self) -> int:
        """The values of k that gemm sums afresh. A dot product along the lanes would round as often, for k = 1024."""
        return 1024 // self.isa.lanes

    def bytes_of(self, k: Index) -> Index:
        return k * (self.layout.format.block_bytes // PIECE)

    def weights(self, row: Index, k: Index = 0) -> Address:
        return Address(apply("for_reading", W), self.bytes_of(row * K + k))

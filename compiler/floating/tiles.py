"""The weights of an interleaved layout, as registers with one row in each lane."""

from layoutc.compiler.floating.plan import FloatPlan
from layoutc.compiler.ir.graph import Graph
from layoutc.compiler.ir.nodes import Value
from layoutc.compiler.vector.factors import Factors
from layoutc.compiler.vector.gather import Element


class Columns(Factors):
    """The pointers w0, w1... each address one block of a tile."""

    def __init__(self, build: Graph, plan: FloatPlan) -> None:
        super().__init__(build, plan.layout, plan.isa)
        (self._factor,), self._plan = plan.layout.format.factors, plan

    def floats(self, vector: int, k: int) -> Value:
        if self._plan.is_paired and self._factor.array.kind == "bf16":  # the upper half of an f32
            build, pair = self.build, self.pair(vector, k - k % 2)
            upper = build("and", pair, build("splat", 0xFFFF0000)) if k % 2 else build("shift_left32", pair, 16)
            return build("as_floats", upper)
        return self.product(1, [self._factor], vector, k)

    def pair(self, vector: int, k: int) -> Value:
        """The bits of two neighbours of 16 bits."""
        elements = [Element(row, k + byte // 2, byte % 2) for row in self.rows(vector) for byte in range(4)]
        return self.bits(self._factor.array, elements)

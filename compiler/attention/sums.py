"""The inner loop of a product: sums that stay in registers from iteration to iteration."""

from collections.abc import Mapping

from layoutc.compiler.ir.body import Body, OpenLoop, indices
from layoutc.compiler.ir.graph import Graph
from layoutc.compiler.ir.nodes import READS_TOKENS, Address, Expression, Node, Value, Variable, apply
from layoutc.compiler.ir.sequence import Sequencer
from layoutc.compiler.ir.types import Type
from layoutc.compiler.targets.target import Dot, VectorIsa
from layoutc.compiler.vector.floats import floats_at, multiply_add

COUNT, SIZE = indices("count size")  # of the cells that a product takes, and of each

_SPARE = 4  # with so few registers left, a load that a C compiler moves up spills a sum, and halves the speed


def accumulator(name: str) -> Variable:
    return Variable(name, Type.FLOATS, READS_TOKENS)


def pointer(body: Body, name: str, address: Expression) -> Variable:
    """A graph gives a variable only to what depends on memory, so this one says that it does."""
    return Variable(name, body.let(name, address).type, READS_TOKENS)


def scalars_at_once(isa: VectorIsa) -> int:
    """How many neighbouring floats one load brings, where each is to multiply a whole register."""
    by_lane = {"float_multiply_add_lane": 1, "load": 1 / isa.lanes}
    return isa.cheapest({isa.lanes: by_lane, 1: {"float_multiply": 1, "broadcast_float": 1}})


class Iteration:
    """Collects one iteration's additions to the accumulators."""

    def __init__(self, isa: VectorIsa, sums: int, comment: str) -> None:
        self.isa, self.build = isa, Graph(isa)
        self.build.phase = comment
        self._crowded = isa.registers - sums <= _SPARE
        self._latest: dict[Variable, Value] = {}
        self._barriers: list[Value] = []

    def add(self, total: Variable, a: Node, b: Node) -> None:
        self._note(total, multiply_add(self.build, self.isa, self._latest.get(total, total), a, b))

    def add_scaled(self, total: Variable, a: Node, scalar: Address, in_register: bool = True) -> None:
        """Adds `a` times the float at `scalar`. `in_register` allows reading the 16 bytes around that."""
        assert isinstance(scalar.offset, int)
        if in_register and scalars_at_once(self.isa) > 1:
            first, lane = divmod(scalar.offset // 4, self.isa.lanes)
            scalars = floats_at(self.build, Address(scalar.base, first * self.isa.vector_bytes))
            self._note(total, self.build("float_multiply_add_lane", self._latest.get(total, total), a, scalars, lane))
        else:
            self.add(total, a, self.build("broadcast_float", scalar))

    def add_dot(self, total: Variable, dot: Dot, *operands: Expression) -> None:
        self._note(total, self.build(dot.adding, self._latest.get(total, total), *operands))

    def keep_order(self, value: Value) -> None:
        if self._crowded:
            self._barriers.append(self.build("compiler_barrier", value))

    def end(self, body: Body, loop: OpenLoop, initial: Mapping[Variable, Expression] | None = None) -> None:
        """Writes the rest of the loop's body. Without `initial`, the sums start from zero."""
        sequencer = Sequencer(self.build.needed_for([*self._latest.values(), *self._barriers]))
        body.add(sequencer.statements)
        for total, value in self._latest.items():
            loop.reduce(total, initial[total] if initial else apply("zero_floats"), sequencer.expression(value))

    def _note(self, total: Variable, value: Value) -> None:
        value.name, self._latest[total] = total.name, value
        self.keep_order(value)

"""Straight-line code as a graph of values, which share common subexpressions. sequence.py makes statements of it."""

from collections.abc import Iterable, Iterator

from layoutc.compiler.ir.nodes import READS_NOTHING, Expression, Value
from layoutc.compiler.ir.operations import operations_of
from layoutc.compiler.targets.target import VectorIsa


class GraphFull(Exception):
    pass


class Graph:
    """Calling it gives a value. It remembers their order, which is the one in which they should run."""

    def __init__(self, isa: VectorIsa, room: int | None = None) -> None:
        self._operations, self._room = operations_of(isa), room
        self._values: list[Value] = []
        self._shared: dict[tuple[str, tuple[Expression, ...]], Value] = {}
        self.phase = ""

    def __call__(self, operation: str, *arguments: Expression, name: str = "") -> Value:
        key = operation, arguments
        if (value := self._shared.get(key)) is None:
            if len(self._values) == self._room:
                raise GraphFull
            assert operation in self._operations, f"the target lacks {operation}"
            reads = READS_NOTHING
            for argument in arguments:
                reads |= getattr(argument, "reads", READS_NOTHING)
            self._values.append(value := Value(self._operations[operation], arguments, reads, name, self.phase))
            self._shared[key] = value
        return value

    def forget(self) -> None:
        """Later values share nothing with those so far."""
        self._shared.clear()

    def constant(self, data: Iterable[int]) -> Value:
        """A register of bytes, each taken modulo 256."""
        constant = bytes(byte & 0xFF for byte in data)
        if constant == constant[:4] * (len(constant) // 4):
            return self("splat", int.from_bytes(constant[:4], "little"))
        return self("load", constant)

    def needed_for(self, results: Iterable[Value]) -> list[Value]:
        """The results and all that they depend on, in order."""
        needed = set(results)
        for value in reversed(self._values):
            if value in needed:
                needed.update(inputs(value))
        return [value for value in self._values if value in needed]


def inputs(value: Value) -> Iterator[Value]:
    return (argument for argument in value.arguments if isinstance(argument, Value))

"""Writes the statements of a function in the order in which they run."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from layoutc.compiler.ir.nodes import (
    Buffer,
    Call,
    Do,
    Expression,
    External,
    Function,
    If,
    Index,
    Let,
    Loop,
    Reduction,
    Statement,
    Statements,
    Variable,
    apply,
    type_of,
)
from layoutc.compiler.ir.types import Type


@dataclass
class OpenLoop:
    counter: Variable
    reductions: list[Reduction] = field(default_factory=list)

    def reduce(self, variable: Variable, initial: Expression, next: Expression) -> None:
        self.reductions.append(Reduction(variable, initial, next))


class Body:
    def __init__(self) -> None:
        self._open: list[Statement] = []

    @property
    def statements(self) -> Statements:
        return tuple(self._open)

    def add(self, statements: Iterable[Statement]) -> None:
        self._open += statements

    def let(self, name: str, value: Expression) -> Variable:
        type = type_of(value)
        variable = Variable(name, Type.INDEX if type is Type.IMMEDIATE else type)
        self._open.append(Let(variable, value))
        return variable

    def do(self, operation: str, *arguments: Expression) -> None:
        self._open.append(Do(apply(operation, *arguments)))

    def call(self, function: Function | External, *arguments: Expression) -> None:
        self._open.append(Call(function, arguments))

    def buffer(self, name: str, size: int) -> Variable:
        self._open.append(buffer := Buffer(Variable(name, Type.OUTPUT), size))
        return buffer.variable

    @contextmanager
    def loop(
        self, name: str, start: Index, stop: Index, step: Index = 1, unroll: int | None = None
    ) -> Iterator[OpenLoop]:
        loop = OpenLoop(Variable(name, Type.INDEX))
        with self._nested() as body:
            yield loop
        self._open.append(Loop(loop.counter, start, stop, step, tuple(body), tuple(loop.reductions), unroll))

    @contextmanager
    def each(self, name: str, start: Index, stop: Index, step: Index = 1) -> Iterator[Variable]:
        """A loop without reductions."""
        with self.loop(name, start, stop, step) as loop:
            yield loop.counter

    @contextmanager
    def when(self, condition: Expression) -> Iterator[None]:
        with self._nested() as then:
            yield
        self._open.append(If(condition, tuple(then)))

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """Follows a `when`."""
        choice = self._open.pop()
        assert isinstance(choice, If)
        with self._nested() as otherwise:
            yield
        self._open.append(replace(choice, otherwise=tuple(otherwise)))

    @contextmanager
    def _nested(self) -> Iterator[list[Statement]]:
        outer, self._open = self._open, []
        yield self._open
        self._open = outer


def indices(names: str) -> tuple[Variable, ...]:
    return tuple(Variable(name, Type.INDEX) for name in names.split())

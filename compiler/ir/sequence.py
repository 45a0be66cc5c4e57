"""Makes statements of a graph's values."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from layoutc.compiler.ir.graph import inputs
from layoutc.compiler.ir.nodes import (
    READS_TOKENS,
    Address,
    Comment,
    Do,
    Expression,
    Let,
    Loop,
    Reduction,
    Statement,
    Value,
    Variable,
    apply,
)
from layoutc.compiler.ir.reroll import Phase, Rerolled, phases_of, reroll
from layoutc.compiler.ir.types import Type

_ITERATION = Variable("iteration", Type.INDEX)


class Sequencer:
    """A value gets a variable if it has a name or several uses. The others stand where they are used."""

    def __init__(self, values: Sequence[Value], periods: Sequence[int] = ()) -> None:
        """`periods`: how many phases an iteration of a loop may take. With none, the code stays straight."""
        self._variables: dict[Value, Variable] = {}
        self._numbers: Counter[str] = Counter()
        self._strides: Mapping[Address, int] = {}
        self._users: dict[Value, list[Value]] = defaultdict(list)
        for value in values:
            for argument in inputs(value):
                self._users[argument].append(value)
        phases = phases_of(values)
        self.statements: list[Statement] = []
        for piece in reroll(phases, periods) if periods else phases:
            self.statements += [self._loop(piece)] if isinstance(piece, Rerolled) else self._phases(piece)

    def expression(self, expression: Expression) -> Expression:
        """In terms of the variables."""
        if isinstance(expression, Value):
            return self._variables.get(expression) or self._spelt_out(expression)
        if self._strides and isinstance(expression, Address):
            return Address(expression, _ITERATION * self._strides[expression])
        return expression

    def _spelt_out(self, value: Value) -> Value:
        return Value(value.operation, tuple(map(self.expression, value.arguments)))

    def _phases(self, values: Sequence[Value]) -> list[Statement]:
        found: list[Statement] = []
        for phase in phases_of(values):
            if statements := list(self._statements(phase)):
                found += [Comment(phase[0].phase), *statements]
        return found

    def _statements(self, phase: Phase) -> Iterator[Statement]:
        results = []
        for value in phase:
            users = self._users[value]
            if value.operation.result is Type.VOID:
                yield Do(self._spelt_out(value))
            elif value.reads and (value.name or len(users) > 1):
                definition = self._spelt_out(value)
                yield Let(variable := self._new_variable(value), definition)
                if value.name and users and users[-1].phase != value.phase and Type.REGISTER.accepts(variable.type):
                    results.append(variable)
        yield from (Do(apply("compiler_barrier", result)) for result in results)

    def _loop(self, loop: Rerolled) -> Loop:
        initials = [self.expression(each.initial) for each in loop.carried]
        variables = [self._new_variable(each.final) for each in loop.carried]
        outside = dict(self._variables)
        self._variables |= {each.initial: outside[each.final] for each in loop.carried}
        self._strides = loop.strides
        body = self._phases(loop.body)
        reductions = map(Reduction, variables, initials, [self.expression(each.next) for each in loop.carried])
        self._variables, self._strides = outside, {}
        return Loop(_ITERATION, 0, loop.count, 1, tuple(body), tuple(reductions), unroll=1)

    def _new_variable(self, value: Value) -> Variable:
        stem = value.name or ("act" if value.reads & READS_TOKENS else "weights")
        self._variables[value] = Variable(f"{stem}_{self._numbers[stem]}", value.operation.result)
        self._numbers[stem] += 1
        return self._variables[value]

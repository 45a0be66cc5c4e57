"""What the operators are written in: statements that know their target, and arithmetic on registers of floats."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import TypeVar

from layoutc.compiler.ir.body import Body
from layoutc.compiler.ir.nodes import Address, Expression, Index, Node, Value, Variable, apply, type_of
from layoutc.compiler.ir.types import Type
from layoutc.compiler.targets.target import VectorIsa
from layoutc.compiler.vector.floats import floats_at, multiply_add, splat, store

STEP_BYTES = 64  # a cache line, which holds LAYOUTC_OPERATOR_STEP floats
Floats = Node | float  # a number stands for itself in every lane
Pointer = Variable | Value | Address
_Key = TypeVar("_Key")


class Code(Body):
    """It numbers a name that is used again, so that a formula can be applied any number of times."""

    def __init__(self, isa: VectorIsa) -> None:
        super().__init__()
        self.isa = isa
        self.registers = range(0, STEP_BYTES, isa.vector_bytes)  # where each lies within a step
        self._uses: Counter[str] = Counter()

    def let(self, name: str, value: Expression) -> Variable:
        return super().let(self._numbered(name), value)

    def variable(self, name: str) -> Variable:
        """For a loop to reduce."""
        return Variable(self._numbered(name), Type.FLOATS)

    @contextmanager
    def summing(self, keys: list[_Key], stop: Index, step: Index) -> Iterator[tuple[Variable, dict[_Key, Node]]]:
        """A loop over bytes, with a sum for each key. The caller replaces each sum with its next value."""
        variables = {key: self.variable("sum") for key in keys}
        sums: dict[_Key, Node] = dict(variables)
        with self.loop("at", 0, stop, step, unroll=1) as loop:
            yield loop.counter, sums
            for key, variable in variables.items():
                loop.reduce(variable, apply("zero_floats"), sums[key])
        sums.update(variables)

    def store(self, pointer: Pointer, at: Index, value: Floats) -> None:
        store(self, Address(pointer, at), register(value))

    def multiply_add(self, total: Floats, a: Floats, b: Floats) -> Value:
        return multiply_add(apply, self.isa, register(total), register(a), register(b))

    def multiply_subtract(self, total: Floats, a: Floats, b: Floats) -> Value:
        if "float_multiply_subtract" in self.isa.spellings:
            return apply("float_multiply_subtract", *map(register, (total, a, b)))
        return subtract(total, multiply(a, b))

    def sum_of_lanes(self, *registers: Node) -> Variable:
        """In every lane."""
        return self.across_lanes("float_add", reduce(partial(apply, "float_add"), registers))

    def across_lanes(self, operation: str, register: Node) -> Variable:
        lanes = self.let("lanes", register)
        for distance in (1 << bit for bit in range(self.isa.lanes.bit_length() - 1)):
            lanes = self.let("lanes", apply(operation, lanes, apply("butterfly", lanes, distance)))
        return lanes

    def _numbered(self, name: str) -> str:
        self._uses[name] += 1
        return name if self._uses[name] == 1 else f"{name}_{self._uses[name]}"


def inputs(names: str) -> tuple[Variable, ...]:
    return tuple(Variable(name, Type.INPUT) for name in names.split())


def outputs(names: str) -> tuple[Variable, ...]:
    return tuple(Variable(name, Type.OUTPUT) for name in names.split())


def register(value: Floats) -> Node:
    return splat(value) if isinstance(value, float) or type_of(value) is Type.FLOAT else value


def load(pointer: Pointer, at: Index) -> Value:
    return floats_at(apply, Address(pointer, at))


def broadcast(pointer: Pointer, at: Index) -> Value:
    return apply("broadcast_float", Address(pointer, at))


def add(a: Floats, b: Floats) -> Value:
    return apply("float_add", register(a), register(b))


def subtract(a: Floats, b: Floats) -> Value:
    return apply("float_subtract", register(a), register(b))


def multiply(a: Floats, b: Floats) -> Value:
    return apply("float_multiply", register(a), register(b))


def divide(a: Floats, b: Floats) -> Value:
    return apply("float_divide", register(a), register(b))


def negate(a: Floats) -> Value:
    return subtract(0.0, a)


def at_least(bound: Floats, x: Floats) -> Value:
    """A NaN stays one."""
    return apply("float_max", register(bound), register(x))


def at_most(bound: Floats, x: Floats) -> Value:
    return negate(at_least(negate(bound), negate(x)))

"""What a program is made of: expressions, statements and functions. Only a loop changes a variable."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from layoutc.compiler.ir.operations import OPERATIONS, Operation
from layoutc.compiler.ir.types import Type
from layoutc.compiler.targets.target import VectorIsa

# What a value depends on, as bits. One that reads no tokens can be computed once for them all.
READS_NOTHING, READS_WEIGHTS, READS_TOKENS = 0, 1, 2


class Node:
    """Python's operators build arithmetic on indices."""

    __slots__ = ()
    reads: int

    def __add__(self, other: "Index") -> "Index":
        return self if other == 0 else apply("index_add", self, other)

    def __sub__(self, other: "Index") -> "Index":
        return self if other == 0 else apply("index_subtract", self, other)

    def __mul__(self, other: "Index") -> "Index":
        return self if other == 1 else 0 if other == 0 else apply("index_multiply", self, other)

    def __floordiv__(self, other: "Index") -> "Index":
        return self if other == 1 else apply("index_divide", self, other)

    def __mod__(self, other: "Index") -> "Index":
        return 0 if other == 1 else apply("index_modulo", self, other)

    def __rsub__(self, other: int) -> "Index":
        return apply("index_subtract", other, self)

    def __rfloordiv__(self, other: int) -> "Index":
        return apply("index_divide", other, self)

    def __radd__(self, other: int) -> "Index":
        return self + other

    def __rmul__(self, other: int) -> "Index":
        return self * other


@dataclass(frozen=True, slots=True)
class Variable(Node):
    name: str
    type: Type
    reads: int = READS_NOTHING


@dataclass(eq=False, slots=True)
class Value(Node):
    """An operation's result. The last three fields serve while it is piece of a graph: see graph.py."""

    operation: Operation
    arguments: "tuple[Expression, ...]"
    reads: int = READS_NOTHING
    name: str = ""  # a value with a name gets a variable of its own
    phase: str = ""  # the comment above it


@dataclass(frozen=True, slots=True)
class Address:
    base: "Variable | Value | Address"
    offset: "Index"  # in bytes

    @property
    def reads(self) -> int:
        return self.base.reads


Index: TypeAlias = Node | int
Expression: TypeAlias = Node | Address | bytes | int | float  # bytes stand for the address of that constant


def apply(name: str, *arguments: Expression) -> Value:
    return Value(OPERATIONS[name], arguments)


def less(a: Expression, b: Expression) -> Value:
    return apply("scalar_less" if type_of(a) is Type.FLOAT else "index_less", a, b)


def between(low: int, index: Index, high: int) -> Value:
    return (
        apply("index_equal", index, low)
        if low == high
        else apply("flag_and", less(low - 1, index), less(index, high + 1))
    )


def select(condition: Expression, then: Expression, otherwise: Expression) -> Value:
    kind = {Type.FLOAT: "float", Type.OUTPUT: "output"}.get(type_of(then), "index")
    return apply(f"select_{kind}", condition, then, otherwise)


def minimum(a: Index, b: Index) -> Index:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else apply("index_min", a, b)


def type_of(expression: Expression) -> Type:
    match expression:
        case Value():
            return expression.operation.result
        case Variable():
            return expression.type
        case Address():
            return Type.INPUT if type_of(expression.base) is Type.INPUT else Type.OUTPUT
        case bytes():
            return Type.INPUT
        case float():
            return Type.FLOAT
        case _:
            return Type.IMMEDIATE


@dataclass(frozen=True, slots=True)
class Let:
    variable: Variable
    value: Expression


@dataclass(frozen=True, slots=True)
class Do:
    """A store or a hint."""

    effect: Value


@dataclass(frozen=True)
class Comment:
    text: str


@dataclass(frozen=True)
class Buffer:
    """Memory on the stack, aligned to a cache line, with nothing in it yet."""

    variable: Variable
    size: int


@dataclass(frozen=True)
class Reduction:
    """A variable that each iteration of a loop takes from the one before, and that outlives the loop."""

    variable: Variable
    initial: Expression
    next: (
        Expression  # evaluated at the end of an iteration, after the reductions before this one have their next values
    )


@dataclass(frozen=True)
class Loop:
    """Counts as Python's `range` does. A step is positive, or -1."""

    counter: Variable
    start: Index
    stop: Index
    step: Index
    body: "Statements"
    reductions: tuple[Reduction, ...] = ()
    unroll: int | None = None  # None leaves it to the C compiler


@dataclass(frozen=True)
class If:
    condition: Expression
    then: "Statements"
    otherwise: "Statements" = ()


@dataclass(frozen=True, eq=False)
class External:
    """A C function that the file defines before the program. The interpreter calls its meaning instead."""

    name: str
    parameters: tuple[Variable, ...]
    meaning: Callable[..., None]


@dataclass(frozen=True)
class Call:
    function: "Function | External"
    arguments: tuple[Expression, ...]


Statement: TypeAlias = Let | Do | Comment | Buffer | Loop | If | Call
Statements: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    comment: str
    parameters: tuple[Variable, ...]
    body: Statements
    result: Expression | None = None
    fills_registers: bool = False  # so it is never merged into its caller


@dataclass(frozen=True)
class Program:
    isa: VectorIsa
    functions: tuple[Function, ...]  # each after those that it calls

    def __getitem__(self, name: str) -> Function:
        return next(function for function in self.functions if function.name == name)

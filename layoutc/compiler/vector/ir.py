"""The vector IR: pure operations on whole registers, in the order in which they should run."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Flag, auto
from typing import Literal, NamedTuple

Type = Literal["ints", "floats", "narrow", "void"]

# An integer sum that starts from the bits of ORIGIN is the float ORIGIN + sum / ORIGIN_STEPS, while it stays under
# ORIGIN_RANGE. A subtraction then does a conversion's work, in half the slots and on any pipe.
ORIGIN, ORIGIN_BITS, ORIGIN_STEPS, ORIGIN_RANGE = 12.0, 0x41400000, 2**20, 2**22

MOST_VALUES = 12_000  # of one kernel, which is straight-line code: past this a C compiler takes minutes


class NotVectorisable(Exception):
    """The layout is legal, but only portable C can serve it."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}, so it runs as portable C; {remedy}")


class TooLarge(NotVectorisable):
    def __init__(self, cause: str) -> None:
        super().__init__(cause, "use the `interleave` shorthand, with fewer rows, smaller blocks or fewer terms")


class Operation(NamedTuple):
    result: Type
    parameters: str
    meaning: str


# `ints` is a register of bytes or integer lanes; lanes are 32 bits wide unless the name ends in 8 or 16.
# A part is 16 bytes of a register: x86 shuffles stay within one.
OPERATIONS = {
    "zero": Operation("ints", "", "zeros"),
    "zero_floats": Operation("floats", "", "zeros"),
    "origin": Operation("ints", "", "the bits of ORIGIN in every lane"),
    "splat": Operation("ints", "word", "one word in every lane"),
    "splat_float": Operation("floats", "number", "one number in every lane"),
    "load": Operation("ints", "p", "a register of bytes"),
    "load_two": Operation("ints", "p, q", "each part from its own address"),
    "load_four": Operation("ints", "p, q, r, s", "each part from its own address"),
    "load_halves": Operation("floats", "p", "one f16 a lane"),
    "broadcast4": Operation("ints", "p", "four bytes, repeated"),
    "broadcast8": Operation("ints", "p", "eight bytes, repeated"),
    "repeat4": Operation("ints", "a, n", "the nth four bytes, repeated"),
    "repeat8": Operation("ints", "a, n", "the nth eight bytes, repeated"),
    "store": Operation("void", "p, a", "a register of bytes"),
    "as_floats": Operation("floats", "a", "the same bits"),
    "as_ints": Operation("ints", "a", "the same bits"),
    "and": Operation("ints", "a, b", "a & b"),
    "or": Operation("ints", "a, b", "a | b"),
    "xor": Operation("ints", "a, b", "a ^ b"),
    "add8": Operation("ints", "a, b", "a + b"),
    "absolute8": Operation("ints", "a", "|a|"),
    "copy_sign8": Operation("ints", "a, b", "a times the sign of b"),
    "shift_left8": Operation("ints", "a, n", "a << n"),
    "shift_right8": Operation("ints", "a, n", "a >> n"),
    "shift_left16": Operation("ints", "a, n", "a << n"),
    "shift_right16": Operation("ints", "a, n", "a >> n"),
    "shift_left32": Operation("ints", "a, n", "a << n"),
    "shift_signed16": Operation("ints", "a, n", "a >> n, keeping the sign"),
    "shift_signed32": Operation("ints", "a, n", "a >> n, keeping the sign"),
    "insert_right8": Operation("ints", "a, b, n", "the top n bits of a, then b >> n"),
    "shuffle": Operation("ints", "a, index", "a[index] within a part; an index of 128 gives 0"),
    "look_up": Operation("ints", "a, index", "a[index] within a part; any index past 15 gives 0"),
    "even_words": Operation("ints", "a, b", "a0 a2 b0 b2 in each part"),
    "odd_words": Operation("ints", "a, b", "a1 a3 b1 b3 in each part"),
    "zip_low": Operation("ints", "a, b", "a0 b0 a1 b1"),
    "zip_high": Operation("ints", "a, b", "a2 b2 a3 b3"),
    "add_pairs": Operation("ints", "a, b", "a0+a1 a2+a3 b0+b1 b2+b3"),
    "add": Operation("ints", "a, b", "a + b"),
    "subtract": Operation("ints", "a, b", "a - b"),
    "max": Operation("ints", "a, b", "the greater"),
    "min": Operation("ints", "a, b", "the lesser"),
    "multiply": Operation("ints", "a, b", "a * b"),
    "multiply_add": Operation("ints", "sum, a, b", "sum + a * b"),
    "dot": Operation("ints", "sum, w, x", "sum + the four byte products of each lane"),
    "dot_lane": Operation("ints", "sum, w, x, n", "the same, with lane n of x for every lane"),
    "matrix_dot": Operation("ints", "sum, w, x", "sum + (2 rows x 8 bytes) times (2 tokens x 8 bytes)"),
    "narrow_dot": Operation("narrow", "w, x", "byte products, in two 16-bit sums a lane"),
    "narrow_dot_add": Operation("narrow", "sum, w, x", "sum + the same"),
    "widen": Operation("ints", "a", "the two 16-bit sums of each lane, added"),
    "widen_add": Operation("ints", "sum, a", "sum + the same"),
    "short_dot": Operation("ints", "a, b", "the two 16-bit products of each lane, added"),
    "short_dot_add": Operation("ints", "sum, a, b", "sum + the same"),
    "to_floats": Operation("floats", "a", "converted"),
    "halves_to_floats": Operation("floats", "a", "the f16 in the low half of each lane"),
    "float_add": Operation("floats", "a, b", "a + b"),
    "float_subtract": Operation("floats", "a, b", "a - b"),
    "float_multiply": Operation("floats", "a, b", "a * b"),
    "float_multiply_add": Operation("floats", "sum, a, b", "sum + a * b"),
    "float_multiply_subtract": Operation("floats", "sum, a, b", "sum - a * b"),
}


class Reads(Flag):
    """What a value depends on. One that reads no tokens can be computed once for them all."""

    NOTHING = 0
    WEIGHTS = auto()
    TOKENS = auto()


@dataclass(frozen=True)
class Address:
    pointer: str
    offset: int
    reads: Reads


@dataclass(frozen=True)
class Variable:
    """A float register that lives across blocks."""

    name: str
    reads = Reads.TOKENS


@dataclass(frozen=True, eq=False)
class Value:
    operation: str
    arguments: "tuple[Argument, ...]"
    reads: Reads
    name: str  # a value with a name gets a line of its own
    phase: str  # the comment above it


Argument = Value | Address | Variable | bytes | int | float  # bytes are the address of that constant


class Builder:
    """Makes values, sharing common subexpressions, and remembers their order."""

    def __init__(self, room: int = MOST_VALUES) -> None:
        self._room = room
        self._values: list[Value] = []
        self._shared: dict[tuple[str, tuple[Argument, ...]], Value] = {}
        self.phase = ""

    def __call__(self, operation: str, *arguments: Argument, name: str = "") -> Value:
        key = operation, arguments
        if (value := self._shared.get(key)) is None:
            if len(self._values) >= self._room:
                raise TooLarge("its kernels would take too long to compile")
            reads = Reads.NOTHING
            for argument in arguments:
                reads |= getattr(argument, "reads", Reads.NOTHING)
            self._values.append(value := Value(operation, arguments, reads, name, self.phase))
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

"""All that layoutc knows about an instruction set, as data. Importing this loads no numpy."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import Literal, NamedTuple, TypeVar

from layoutc.compiler.schedule import Schedule
from layoutc.compiler.targets.element_types import ElementType

Option = TypeVar("Option")


class X86Feature(NamedTuple):
    name: str  # as in the C compiler's flag
    numpy: str | None  # in its table of CPU features, if it is there
    leaf: int  # of CPUID
    subleaf: int
    register: Literal["eax", "ebx", "ecx", "edx"]
    bit: int
    state: int  # the bits of XCR0 that say that the system saves its registers


class ArmFeature(NamedTuple):
    name: str
    hwcap: int  # Linux's entry in the auxiliary vector
    bit: int
    sysctl: str  # on macOS


@dataclass(frozen=True)
class Dot:
    """An instruction that multiplies weights by activations, and adds the products to sums.

    Each of its three registers has an element type, and digits that say what the bits of an element's number stand
    for, lowest first, within a 128-bit lane: digits of k, of the row (r), of the token (t), or of the instruction's
    immediate (n). Its meaning follows: elements are multiplied where their digits agree, and a digit that the sums
    lack is summed over.
    """

    mnemonic: str
    operation: str  # its name in the IR
    spelling: str
    weights: str = "k0 k1 r0 r1"
    activations: str = "k0 k1 r0 r1"
    sums: str = "r0 r1"
    weight_type: ElementType = ElementType.I8
    activation_type: ElementType = ElementType.I8
    sum_type: ElementType = ElementType.I32
    cost: float = 1
    first: str | None = None  # spells it without sums to add to, if that is cheaper than clearing them

    def __post_init__(self) -> None:
        registers = (
            (self.weights, self.weight_type),
            (self.activations, self.activation_type),
            (self.sums, self.sum_type),
        )
        for digits, element in registers:
            if element.bits << len(digits.split()) != 128:
                raise ValueError(f"{self.mnemonic}: {element} [{digits}] is not one 128-bit lane")
            if element.is_float != self.sum_type.is_float:
                raise ValueError(f"{self.mnemonic}: {element} cannot be summed as {self.sum_type}")

    @cached_property
    def tokens(self) -> int:
        return 1 << self.sums.count("t")

    @cached_property
    def depth(self) -> int:
        """How many values of k it takes from a row."""
        return 1 << self.weights.count("k")

    @cached_property
    def products_per_sum(self) -> int:
        """That one instruction adds to each sum."""
        return self.depth >> self.sums.count("k")

    @cached_property
    def unsigned_weights(self) -> bool:
        return self.weight_type.kind == "unsigned"

    @cached_property
    def narrow(self) -> bool:
        """Its sums have 16 bits, and must be widened before they overflow."""
        return self.sum_type is ElementType.I16

    @cached_property
    def by_lane(self) -> bool:
        """Its immediate picks one lane of activations for all the rows."""
        return "n" in self.activations

    @property
    def adding(self) -> str:
        """The operation that adds to sums."""
        return f"{self.operation}_add" if self.first else self.operation


@dataclass(frozen=True, eq=False)
class VectorIsa:
    vector_bytes: int
    registers: int
    dots: tuple[Dot, ...]
    accumulators: int  # how many sums to keep in registers beside operands and totals
    gemv_tokens: tuple[int, ...]  # the counts of tokens that each get a gemv microkernel
    integer_scales: bool  # multiplying sums by a scale is no dearer in integers than in floats
    slow_decoder: bool  # straight-line code that outgrows the cache of decoded instructions starves the units
    prelude: str = field(repr=False)  # includes, the types of registers, HIDE(v), and what the spellings call
    others: Mapping[str, str] = field(repr=False)  # C for each operation of the IR that it has, beside the dots
    costs: Mapping[str, float] = field(repr=False)  # of those that do not take one issue slot of a vector pipe

    @property
    def lanes(self) -> int:
        return self.vector_bytes // 4

    @cached_property
    def spellings(self) -> Mapping[str, str]:
        firsts = {dot.operation: dot.first for dot in self.dots if dot.first}
        return {**self.others, **firsts, **{dot.adding: dot.spelling for dot in self.dots}}

    def cheapest(self, options: Mapping[Option, Mapping[str, float]]) -> Option:
        """Each option counts the operations that it needs. Of those that can be spelt, the first of the cheapest."""
        costs = {**self.costs, **{dot.adding: dot.cost for dot in self.dots}}
        possible = {option: needs for option, needs in options.items() if needs.keys() <= self.spellings.keys()}
        return min(possible, key=lambda option: sum(costs.get(name, 1) * n for name, n in possible[option].items()))

    def dots_for(self, activations: ElementType) -> tuple[Dot, ...]:
        return tuple(dot for dot in self.dots if dot.activation_type is activations)

    def cheapest_dot(self, most_tokens: int, most_depth: int, activations: ElementType = ElementType.I8) -> Dot:
        fitting = (dot for dot in self.dots_for(activations) if dot.tokens <= most_tokens and dot.depth <= most_depth)
        return min((dot for dot in fitting if not dot.by_lane), key=lambda dot: dot.cost / dot.tokens)

    def by_lane(self, plain: Dot) -> Dot | None:
        """The same instruction in a form that saves repeating the activations."""
        shape = attrgetter("weights", "weight_type", "sums", "sum_type")
        alike = (dot for dot in self.dots_for(plain.activation_type) if shape(dot) == shape(plain))
        return next((dot for dot in alike if dot.by_lane), None)

    @property
    def has_byte_dots(self) -> bool:
        """As SDOT and VNNI are. Sums of 16 bits have no room for the products of two whole bytes."""
        return any(not dot.narrow for dot in self.dots_for(ElementType.I8))

    @property
    def chunk(self) -> int:
        """How many quantised weights of a row should lie side by side."""
        return max(dot.depth for dot in self.dots_for(ElementType.I8))


def butterfly_spelling(lanes: int) -> str:
    return f"__builtin_shufflevector(a, a, {', '.join(f'{lane} ^ n' for lane in range(lanes))})"


def fetch_arguments(count: int, first: int = 0) -> str:
    return ", ".join(f"i{number}" for number in range(first, first + count))


def fold_spelling(lanes: int, unit: int) -> str:
    """Adds neighbouring units of that many lanes."""
    halves = ([lane for lane in range(2 * lanes) if lane // unit % 2 == odd] for odd in (0, 1))
    return " + ".join(f"__builtin_shufflevector(a, b, {', '.join(map(str, half))})" for half in halves)


@dataclass(frozen=True)
class FloatTarget:
    """For attention and the small operators. They need less than matmul does, so more CPUs can run them."""

    name: str
    architecture: str | None
    needs: tuple[X86Feature | ArmFeature, ...]
    flags: tuple[str, ...]
    isa: VectorIsa
    scalars: int  # a product of matrices keeps scalars x vectors sums in registers
    vectors: int


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str | None
    needs: tuple[X86Feature | ArmFeature, ...]
    flags: tuple[str, ...]
    rows: int  # of its default layouts
    schedule: Schedule
    core: str  # whose costs stand for a CPU of which only the target is known
    isa: VectorIsa | None
    float_targets: tuple[FloatTarget, ...]  # the best first
    extension: "Target | None" = None  # the same with dot instructions on floats, for weights of their types

    @property
    def features(self) -> frozenset[str]:
        return frozenset(feature.name for feature in self.needs)

    @property
    def serves_plain(self) -> bool:
        """Whether plain models get its kernels. Plain C is not reliably faster than ggml's own code."""
        return self.isa is not None

    @property
    def chunk(self) -> int:
        """Of its default layouts."""
        return self.isa.chunk if self.isa else 4

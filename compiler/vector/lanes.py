"""Puts rows, tokens and k into the lanes where a dot instruction wants them, and multiplies.

Nothing here knows an instruction by name: all follows from the digits in its record, targets.target.Dot.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from layoutc.compiler.ir.graph import Graph
from layoutc.compiler.ir.nodes import READS_TOKENS, Address, Node, Value, Variable, type_of
from layoutc.compiler.ir.operations import LANE128, WORD_SHUFFLES
from layoutc.compiler.ir.types import Type
from layoutc.compiler.vector.factors import Factors
from layoutc.compiler.vector.operands import Operand
from layoutc.compiler.vector.plan import KernelPlan, Microkernel
from layoutc.compiler.vector.unpacking import Unpacker

_LONG_SUM = 32  # steps, which repay the two operations that another sum costs


class Accumulator(NamedTuple):
    """The sums of a vector of rows (in longer chunks, of a half or a quarter) against the instruction's tokens."""

    vector: int
    half: int
    token: int  # the first


Registers = dict[Accumulator, Value]


class DotStep(NamedTuple):
    """One instruction's worth of a dot product."""

    operands: Callable[[int], Sequence[Value]]  # by vector, then by half
    activations: int  # their offset in the block
    chunk: int


def group_pointer(group: int) -> Variable:
    return Variable(f"x{group}", Type.INPUT, READS_TOKENS)


class Lanes:
    """The accumulators that share the registers at one time."""

    def __init__(
        self,
        build: Graph,
        plan: KernelPlan,
        kernel: Microkernel,
        vectors: range,
        groups: Callable[[int], Variable] = group_pointer,
    ) -> None:
        self._groups = groups
        self.build, self.plan, self.kernel, self.dot = build, plan, kernel, kernel.dot
        self.factors = Factors(build, plan.layout, plan.isa)
        self._unpacker = Unpacker(self.factors)
        self._by_lane = plan.isa.by_lane(self.dot)
        self._adds_pairs = plan.isa.cheapest({True: {"add_pairs": 1}, False: {"even_words": 2, "add": 1}})
        tokens = range(0, kernel.tokens, self.dot.tokens)
        self._products = [Accumulator(v, half, t) for t in tokens for v in vectors for half in range(kernel.chunk // 4)]
        # Where the instruction is shallower than the chunk, halves are partial sums, and are added before any scale.
        self.accumulators = [acc for acc in self._products if acc.half < self.dot.depth // 4]
        # What each word of a 128-bit lane holds, once it is widened: a row, counted within the half, and a token.
        digits = self.dot.sums.split()[-2:]
        self._words = [(_number("r", digits, word), _number("t", digits, word)) for word in range(4)]

    def begin(self, phase: str) -> None:
        self.build.phase = f"rows from {self.accumulators[0].vector * self.plan.isa.lanes}: {phase}"

    def name(self, role: str, acc: Accumulator) -> str:
        return f"{role}_r{acc.vector * self.plan.isa.lanes + acc.half * LANE128 // self.kernel.chunk}_t{acc.token}"

    def accumulate(self, registers: Registers, acc: Accumulator, role: str, operation: str, *arguments: Node) -> None:
        name = self.name(role, acc)
        if acc in registers:
            registers[acc] = self.build(f"{operation}_add", registers[acc], *arguments, name=name)
        else:
            registers[acc] = self.build(operation, *arguments, name=name)

    # Products

    def steps(self, operand: Operand, bias: int, ks: list[int], offsets: list[int]) -> list[DotStep]:
        build, unpacker, per_weight = self.build, self._unpacker, operand.factors[0].per_weight
        stored_chunk = self.plan.stored_chunk if per_weight else 4
        chunk = self.kernel.chunk if per_weight else self.dot.depth

        def step(first: int) -> DotStep:
            @cache
            def operands(vector: int) -> Sequence[Value]:
                if chunk == LANE128:
                    return unpacker.sixteens(operand, bias, vector, ks[first : first + chunk])
                if stored_chunk == 8:
                    halves = unpacker.eights(operand, bias, vector, ks[first & ~7 :][:8])
                    return halves if chunk == 8 else [build("odd_words" if first & 4 else "even_words", *halves)]
                fours = [unpacker.fours(operand, bias, vector, ks[i : i + 4]) for i in range(first, first + chunk, 4)]
                return fours if chunk == 4 else [build("zip_low", *fours), build("zip_high", *fours)]

            return DotStep(operands, offsets[first], chunk)

        return [step(first) for first in sorted(range(0, len(ks), chunk), key=lambda at: operand.place(ks[at]))]

    def sums(self, start: Registers, steps: list[DotStep], narrow_steps: int, sign_trick: bool) -> Registers:
        """`start` plus the products, in 32 bits. An accumulator that `start` lacks counts as zero."""
        partial = steps[0].chunk > self.dot.depth
        sums = {} if partial else dict(start)
        if self.dot.narrow:
            for narrow in self.narrow_sums({}, steps, narrow_steps, sign_trick):
                for acc, value in narrow.items():
                    self.accumulate(sums, acc, "sum", "widen", value)
        else:
            sums = self.wide_sums(sums, steps)
        if not partial:
            return sums
        parts = range(steps[0].chunk // 4)
        whole = {acc: self._add_across([sums[acc._replace(half=part)] for part in parts]) for acc in self.accumulators}
        return {acc: self.build("add", start[acc], value) if start else value for acc, value in whole.items()}

    def wide_sums(self, start: Mapping[Accumulator, Node], steps: list[DotStep]) -> Registers:
        """In a long sum for one token, operands stay unshifted, and have a sum for each shift."""
        build = self.build
        by_shift: dict[int, Registers] = {0: {}}
        over_panel = self.kernel is self.plan.gemm or self.kernel is self.plan.rounded
        lazy = self.kernel.tokens == 1 and not over_panel and len(steps) >= _LONG_SUM
        for step in steps:
            for acc, shifted in self._operands(step):
                operand, shift = self._unshifted(shifted) if lazy else (shifted, 0)
                operation, *activations = self._activations(acc, step)
                sums = by_shift.setdefault(shift, {})
                previous = sums.get(acc) or (not shift and start.get(acc)) or build("zero")
                sums[acc] = build(operation, previous, operand, *activations, name=self.name("sum", acc))
        totals = by_shift.pop(0)
        for shift, sums in by_shift.items():
            for acc, value in sums.items():
                earlier = totals.get(acc) or start.get(acc) or build("zero")
                totals[acc] = build("add", earlier, build("shift_signed32", value, shift))
        return totals

    def _unshifted(self, operand: Value) -> tuple[Value, int]:
        """For `x >> n & mask`, `x & mask << n` and n, if that leaves the sign bits clear."""
        match operand.operation.name, operand.arguments:
            case "and", (Value(arguments=(Value() as x, int(n))) as shifted, Value(arguments=(int(mask),))):
                if shifted.operation.name.startswith("shift_right") and max(mask.to_bytes(4, "little")) << n < 128:
                    return self.build("and", x, self.build("splat", mask << n)), n
        return operand, 0

    def narrow_sums(
        self, start: Registers, steps: list[DotStep], narrow_steps: int, sign_trick: bool
    ) -> Iterator[Registers]:
        """16-bit sums of `narrow_steps` steps each. The first go on from `start`."""
        for first in range(0, len(steps), narrow_steps):
            narrow = {} if first else dict(start)
            for step in steps[first : first + narrow_steps]:
                for acc, operand in self._operands(step):
                    activations = self._repeated(acc, step.activations, step.chunk)
                    if sign_trick:
                        known = self._unpacker.unsigned.get(operand)
                        activations = self.build("copy_sign8", activations, known[1] if known else operand)
                        operand = known[0] if known else self.build("absolute8", operand)
                    self.accumulate(narrow, acc, "narrow", self.dot.operation, operand, activations)
            yield narrow

    def _operands(self, step: DotStep) -> Iterator[tuple[Accumulator, Value]]:
        return ((acc, step.operands(acc.vector)[acc.half]) for acc in self._products if acc.half < step.chunk // 4)

    def _activations(self, acc: Accumulator, step: DotStep) -> tuple[str, Value] | tuple[str, Value, int]:
        """The form of the instruction that takes the step's activations most cheaply, and its arguments."""
        offset = step.activations
        # A lone token fills every place of its group, so for it too a load gives the same bytes over again.
        if step.chunk * self.plan.activations.group == LANE128:
            return self.dot.operation, self._aligned_load(acc, offset)
        if step.chunk == LANE128:
            halves = (self._aligned_load(acc, offset + self.plan.activations.byte(k)) for k in (0, 8))
            return self.dot.operation, self.build("zip_low64", *halves)
        if self._by_lane and step.chunk == self._by_lane.depth:
            return self._by_lane.operation, self._aligned_load(acc, offset), offset % LANE128 // step.chunk
        return self.dot.operation, self._repeated(acc, offset, step.chunk)

    def _add_across(self, partials: Sequence[Value]) -> Value:
        """One sum for each row, from two or four registers of partial ones."""
        while len(partials) > 1:
            partials = [self._add_pairs(a, b) for a, b in zip(partials[::2], partials[1::2], strict=True)]
        return partials[0]

    def _add_pairs(self, a: Value, b: Value) -> Value:
        if self._adds_pairs:
            return self.build("add_pairs", a, b)
        return self.build("add", self.build("even_words", a, b), self.build("odd_words", a, b))

    # Between the lanes of sums and those of rows or tokens

    def of_rows(self, by_row: Node, acc: Accumulator) -> Node:
        """From a register with one row in each lane, the row of each of the accumulator's sums."""
        picks = tuple(2 * acc.half + row for row, _ in self._words)
        if picks == (0, 1, 2, 3):
            return by_row
        shuffle = next(name for name, its in WORD_SHUFFLES.items() if tuple(pick % 4 for pick in its) == picks)
        return self._shuffled(shuffle, by_row, by_row)

    def of_tokens(self, acc: Accumulator, offset: int) -> Value:
        """From the activations' word at `offset`, the token of each of the accumulator's sums."""
        return self._repeated(acc, offset, 4 * self.dot.tokens)

    def add_times_tokens(self, acc: Accumulator, total: Node, value: Node, offset: int) -> Value:
        """`total` plus `value` times the activations' float at `offset`."""
        if self.dot.tokens == 1 and "float_multiply_add_lane" in self.plan.isa.spellings:
            four = self.build("as_floats", self._aligned_load(acc, offset))
            return self.build("float_multiply_add_lane", total, value, four, offset % LANE128 // 4)
        return self.build("float_multiply_add", total, value, self.build("as_floats", self.of_tokens(acc, offset)))

    def by_token(self, sums: Mapping[Accumulator, Node]) -> dict[tuple[int, int], Node]:
        """Registers with one row in each lane, by token and vector."""
        rows = {}
        for acc in (acc for acc in self.accumulators if not acc.half):
            halves = [sums[each] for each in self.accumulators if each._replace(half=0) == acc]
            for token in range(self.dot.tokens):
                picks = tuple(word for word in range(4 * len(halves)) if self._words[word % 4][1] == token)
                shuffle = next((name for name, its in WORD_SHUFFLES.items() if its == picks), None)
                rows[acc.token + token, acc.vector] = self._shuffled(shuffle, *halves) if shuffle else halves[0]
        return rows

    def by_accumulator(self, rows: Callable[[int, int], Node]) -> dict[Accumulator, Node]:
        """The reverse, from the register of each token and vector."""
        sums = {}
        for acc in self.accumulators:
            tokens = [rows(acc.token + token, acc.vector) for token in range(self.dot.tokens)]
            picks = tuple(4 * token + 2 * acc.half + row for row, token in self._words)
            shuffle = next((name for name, its in WORD_SHUFFLES.items() if its == picks), None)
            sums[acc] = self._shuffled(shuffle, *tokens) if shuffle else tokens[0]
        return sums

    def _shuffled(self, shuffle: str, *registers: Node) -> Value:
        if type_of(registers[0]) is Type.INTS:
            return self.build(shuffle, *registers)
        return self.build("as_floats", self.build(shuffle, *(self.build("as_ints", each) for each in registers)))

    def _repeated(self, acc: Accumulator, offset: int, size: int) -> Value:
        if self.plan.repeats_in_registers:
            return self.build(f"repeat{size}", self._aligned_load(acc, offset), offset % LANE128 // size)
        return self.build(f"broadcast{size}", self._address(acc, offset))

    def _aligned_load(self, acc: Accumulator, offset: int) -> Value:
        return self.build("load", self._address(acc, offset - offset % LANE128))

    def _address(self, acc: Accumulator, offset: int) -> Address:
        return Address(self._groups(acc.token // self.plan.activations.group), offset)


def _number(letter: str, digits: Sequence[str], lane: int) -> int:
    """The row or the token of a lane."""
    return sum((lane >> place & 1) << int(digit[1:]) for place, digit in enumerate(digits) if digit[0] == letter)

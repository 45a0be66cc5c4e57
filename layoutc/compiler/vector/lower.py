"""Lowers one block of a planned kernel to the vector IR."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from layoutc.compiler.model import Factor
from layoutc.compiler.vector.activations import PLANE_SHIFT
from layoutc.compiler.vector.digits import mask_of, positions
from layoutc.compiler.vector.factors import Factors, is_power
from layoutc.compiler.vector.gather import PART
from layoutc.compiler.vector.ir import MOST_VALUES, ORIGIN, ORIGIN_STEPS, Address, Builder, Reads, Value, Variable
from layoutc.compiler.vector.plan import DotTerm, Kernel, Nest, Plan, SumTerm


class Slot(NamedTuple):
    """An accumulator: a vector of rows (or, in chunks of 8, one half of them) against a token or a pair."""

    vector: int
    half: int
    token: int


Registers = dict[Slot, Value]
_Powers = tuple[tuple[Factor, int], ...]  # power-of-two scales, each with the k of its element


@dataclass(frozen=True)
class Block:
    """One block's work, as new values for the variables, and the rows that those give in the end."""

    values: list[Value]
    updates: dict[Variable, Value]
    outputs: dict[tuple[int, int], Value]  # by token and vector


class _Step(NamedTuple):
    """One instruction's worth of a dot product."""

    operands: Callable[[int], Sequence[Value]]  # by vector, then by half
    activations: int  # their offset in the block


def lower(plan: Plan, kernel: Kernel) -> Block:
    block = Block([], {}, {})
    for first in range(0, kernel.vectors, kernel.pass_vectors):
        build = Builder(MOST_VALUES - len(block.values))  # passes share nothing: loading again is cheaper than keeping
        one_pass = _Pass(build, plan, kernel, range(first, min(first + kernel.pass_vectors, kernel.vectors)))
        updates = one_pass.updates()
        block.values.extend(build.needed_for(updates.values()))
        block.updates.update(updates)
        block.outputs.update(one_pass.outputs())
    return block


class _Pass:
    """The accumulators that share the registers at one time."""

    def __init__(self, build: Builder, plan: Plan, kernel: Kernel, vectors: range) -> None:
        self.build, self.plan, self.kernel, self.unit = build, plan, kernel, kernel.unit
        self.factors = Factors(build, plan.layout, plan.isa)
        self.matrix = kernel.unit.tokens == 2
        self.widens_by_multiplying = self.unit.narrow and plan.isa.has("short_dot") and kernel.chunk == 4
        tokens = range(0, kernel.tokens, kernel.unit.tokens)
        self.products = [Slot(v, half, t) for t in tokens for v in vectors for half in range(kernel.chunk // 4)]
        # Outside the matrix unit, the halves are partial sums, and are added before they are scaled.
        self.slots = [slot for slot in self.products if self.matrix or not slot.half]

    def updates(self) -> dict[Variable, Value]:
        results: Registers = {}
        block: Registers = {}  # a sum of products that all lack the same powers
        powers: _Powers = ()
        last_sums = None
        for term in self.kernel.terms:
            if isinstance(term, DotTerm) and last_sums != (last_sums := (term.operand, term.nest.inner)):
                # Other sums have only their loads in common with the last ones, and keeping those would spill them all.
                self.build.forget()
            for outer_k in positions(term.nest.outer):
                wanted = tuple((f, outer_k & mask_of(f.array.digits)) for f in term.nest.floats if is_power(f))
                if block and wanted != powers:
                    results, block = self._add_block(results, block, powers), {}
                powers = wanted
                totals = self._dot_term(term, outer_k) if isinstance(term, DotTerm) else self._sum_term(term, outer_k)
                for slot in self.slots:
                    block[slot] = self._add_scaled(block.get(slot), totals[slot], term.nest, slot, outer_k)
        return {self._variable(slot): value for slot, value in self._add_block(results, block, powers).items()}

    def _add_block(self, results: Registers, block: Registers, powers: _Powers) -> Registers:
        """Scales by the activations' scale and then the powers, and adds to the results so far or the variables."""
        self._begin("the activations' scale")
        offset = self.plan.activations.offset(None)

        def added(slot: Slot) -> Value:
            value, scale = block[slot], self.build("as_floats", self._word(slot, offset))
            for factor, k in powers:
                value = self.build("float_multiply", value, scale)
                scale = self._spread_floats(self.factors.half_power(factor, slot.vector, k), slot)
            return self.build("float_multiply_add", results.get(slot) or self._variable(slot), value, scale)

        return {slot: added(slot) for slot in self.slots}

    def outputs(self) -> dict[tuple[int, int], Value]:
        rows = {slot: self.build("as_ints", self._result(slot)) for slot in self.slots}
        if not self.matrix:
            return {(slot.token, slot.vector): value for slot, value in rows.items()}
        return {
            (slot.token + slot.half, slot.vector): self.build(
                ("even_words", "odd_words")[slot.half], rows[slot._replace(half=0)], rows[slot._replace(half=1)]
            )
            for slot in self.slots
        }

    def _result(self, slot: Slot) -> Value | Variable:
        if self.kernel.from_origin:
            return self.build("float_multiply", self._variable(slot), self.build("splat_float", float(ORIGIN_STEPS)))
        return self._variable(slot)

    def _begin(self, phase: str) -> None:
        self.build.phase = f"rows from {self.slots[0].vector * self.plan.isa.lanes}: {phase}"

    # Terms

    def _dot_term(self, term: DotTerm, outer_k: int) -> Registers:
        nest, middles = term.nest, positions(term.nest.middle)
        running = self.unit.running_sums and self.kernel.unpacked and term.start is None
        totals: Registers = {}
        sums: Registers = {}
        for middle_k, next_k in zip(middles, [*middles[1:], None], strict=True):
            k = outer_k | middle_k
            self._begin(f"{1 << len(nest.inner)} weights from k = {k}")
            ks = [k | inner_k for inner_k in positions(nest.inner)]
            steps = self._steps(term.operand, term.bias, ks, [self.plan.activations.byte(k) for k in ks])
            if term.start is not None:
                offset = self.plan.activations.word(term.start, term.start.number(outer_k, middle_k))
                sums = {slot: self._word(slot, offset) for slot in self.slots}
            elif self.kernel.from_origin:
                sums = {slot: self.build("origin") for slot in self.slots}
            elif not running:
                sums = {}
            starts_narrow = term.start is not None and term.start.encoding == "pairs"
            if starts_narrow or (nest.scale and self.widens_by_multiplying):
                for narrow in self._narrow_runs(steps, term.run, term.sign_trick, sums):
                    self._widen_scaled(totals, narrow, nest.scale, k)
                continue
            sums = self._dot(sums, steps, term.run, term.sign_trick)
            if nest.scale is None:
                totals = sums
                continue
            for slot in self.slots:
                scale = self.factors.scale(nest.scale, slot.vector, (k,))
                if running and next_k is not None:
                    # Sums that are never cleared: the total is the sum of (scale - next scale) * running sum.
                    scale = self.build(
                        "subtract", scale, self.factors.scale(nest.scale, slot.vector, (outer_k | next_k,))
                    )
                self._accumulate(totals, slot, "total", "multiply", sums[slot], self._spread(scale, slot))
        if self.kernel.from_origin:
            origin = self.build("splat_float", ORIGIN)
            return {
                slot: self.build("float_subtract", self.build("as_floats", totals[slot]), origin) for slot in totals
            }
        return {slot: self.build("to_floats", totals[slot]) for slot in self.slots}

    def _sum_term(self, term: SumTerm, outer_k: int) -> Registers:
        self._begin("a term that needs only sums of activations")
        activations, sums, scale = self.plan.activations, term.sums, term.nest.scale
        if scale is None:
            offset = activations.word(sums, sums.number(outer_k, 0))
            return {slot: self.build("as_floats", self._word(slot, offset)) for slot in self.slots}
        ks = [outer_k | middle_k for middle_k in positions(term.nest.middle)]
        totals: Registers = {}
        if sums.encoding == "shorts":
            for index in range(0, len(ks), 2):
                offset = activations.offset(sums) + 2 * (sums.number(outer_k, 0) + index)
                for slot in self.slots:
                    scales = self.factors.scale(scale, slot.vector, tuple(ks[index : index + 2]))
                    self._accumulate(totals, slot, "total", "short_dot", scales, self._word(slot, offset))
        else:
            for low in (False, True):
                totals = {slot: self.build("shift_left32", total, PLANE_SHIFT) for slot, total in totals.items()}
                first = sums.plane(outer_k, low)
                offsets = [activations.offset(sums) + activations.byte(first + index) for index in range(len(ks))]
                totals = self._dot(totals, self._steps(scale, 0, ks, offsets), term.run, False)
        return {slot: self.build("to_floats", totals[slot]) for slot in self.slots}

    def _add_scaled(self, block: Value | None, total: Value, nest: Nest, slot: Slot, k: int) -> Value:
        floats = [factor for factor in nest.floats if not is_power(factor)]
        coefficient = nest.coefficient * 2 ** (len(nest.floats) - len(floats))  # the powers come halved
        name = self._name("block", slot)
        if block is None and coefficient == 1 and not floats:
            return self.build("as_floats", self.build("as_ints", total), name=name)  # a name keeps it in its phase
        subtract = block is not None and coefficient < 0
        scale = self.factors.product(-coefficient if subtract else coefficient, floats, slot.vector, k)
        scale = self._spread_floats(scale, slot)
        if block is None:
            return self.build("float_multiply", total, scale, name=name)
        return self.build(
            "float_multiply_subtract" if subtract else "float_multiply_add", block, total, scale, name=name
        )

    # Dot products

    def _steps(self, factor: Factor, bias: int, ks: list[int], offsets: list[int]) -> list[_Step]:
        build, factors = self.build, self.factors
        stored_chunk = self.plan.stored_chunk if factor.array.per_weight else 4
        chunk = self.kernel.chunk if factor.array.per_weight or self.matrix else 4

        def step(first: int) -> _Step:
            @cache
            def operands(vector: int) -> Sequence[Value]:
                if stored_chunk == 8:
                    halves = factors.operand_halves(factor, bias, vector, ks[first & ~7 :][:8])
                    return halves if chunk == 8 else [build("odd_words" if first & 4 else "even_words", *halves)]
                fours = [factors.operand(factor, bias, vector, ks[i : i + 4]) for i in range(first, first + chunk, 4)]
                return fours if chunk == 4 else [build("zip_low", *fours), build("zip_high", *fours)]

            return _Step(operands, offsets[first])

        return [step(first) for first in range(0, len(ks), chunk)]

    def _dot(self, start: Registers, steps: list[_Step], run: int, sign_trick: bool) -> Registers:
        """`start` plus the products, in 32 bits. A slot that `start` lacks counts as zero."""
        partial = not self.matrix and len(steps[0].operands(self.slots[0].vector)) == 2
        sums = {} if partial else dict(start)
        if self.unit.narrow:
            for narrow in self._narrow_runs(steps, run, sign_trick, {}):
                for slot, value in narrow.items():
                    self._accumulate(sums, slot, "sum", "widen", value)
        else:
            for step in steps:
                for slot, operand, halved in self._operands(step):
                    operation, *activations = self._activations(slot, step.activations, halved)
                    previous = sums.get(slot) or self.build("zero")
                    sums[slot] = self.build(operation, previous, operand, *activations, name=self._name("sum", slot))
        if not partial:
            return sums
        whole = {slot: self._add_pairs(sums[slot], sums[slot._replace(half=1)]) for slot in self.slots}
        return {slot: self.build("add", start[slot], value) if start else value for slot, value in whole.items()}

    def _narrow_runs(self, steps: list[_Step], run: int, sign_trick: bool, start: Registers) -> Iterator[Registers]:
        for first in range(0, len(steps), run):
            narrow = {} if first else dict(start)
            for step in steps[first : first + run]:
                for slot, operand, halved in self._operands(step):
                    activations = self._broadcast(slot, step.activations, 8 if halved else 4)
                    if sign_trick:
                        activations = self.build("copy_sign8", activations, operand)
                        operand = self.build("absolute8", operand)
                    self._accumulate(narrow, slot, "narrow", "narrow_dot", operand, activations)
            yield narrow

    def _widen_scaled(self, totals: Registers, narrow: Registers, scale: Factor | None, k: int) -> None:
        for slot in self.slots:
            if scale is None:
                self._accumulate(totals, slot, "total", "widen", narrow[slot])
            else:
                twice = self.factors.scale(scale, slot.vector, (k, k))
                self._accumulate(totals, slot, "total", "short_dot", narrow[slot], twice)

    def _operands(self, step: _Step) -> Iterator[tuple[Slot, Value, bool]]:
        for slot in self.products:
            operands = step.operands(slot.vector)
            if slot.half < len(operands):
                yield slot, operands[slot.half], len(operands) == 2

    def _activations(self, slot: Slot, offset: int, halved: bool) -> tuple[str, Value] | tuple[str, Value, int]:
        """The wide dot instruction that takes the activations at `offset` most cheaply, and its arguments."""
        # A lone token fills both places of a pair, so for it too a load gives the same eight bytes twice.
        if halved and self.plan.activations.group == 2:
            return "matrix_dot" if self.matrix else "dot", self._aligned_load(slot, offset)
        if not halved and self.plan.isa.has("dot_lane"):
            return "dot_lane", self._aligned_load(slot, offset), offset % PART // 4
        return "dot", self._broadcast(slot, offset, 8 if halved else 4)

    # Lanes

    def _accumulate(self, registers: Registers, slot: Slot, role: str, operation: str, *arguments: Value) -> None:
        name = self._name(role, slot)
        if slot in registers:
            registers[slot] = self.build(f"{operation}_add", registers[slot], *arguments, name=name)
        else:
            registers[slot] = self.build(operation, *arguments, name=name)

    def _add_pairs(self, a: Value, b: Value) -> Value:
        if self.plan.isa.has("add_pairs"):
            return self.build("add_pairs", a, b)
        return self.build("add", self.build("even_words", a, b), self.build("odd_words", a, b))

    def _spread(self, by_row: Value, slot: Slot) -> Value:
        """Repeats each row's lane for the tokens of the slot."""
        return self.build(("zip_low", "zip_high")[slot.half], by_row, by_row) if self.matrix else by_row

    def _spread_floats(self, by_row: Value, slot: Slot) -> Value:
        return self.build("as_floats", self._spread(self.build("as_ints", by_row), slot)) if self.matrix else by_row

    def _word(self, slot: Slot, offset: int) -> Value:
        """Each token's word at `offset`, repeated for the rows of the slot."""
        return self._broadcast(slot, offset, 4 * self.unit.tokens)

    def _broadcast(self, slot: Slot, offset: int, size: int) -> Value:
        if self.plan.isa.has(f"repeat{size}"):
            return self.build(f"repeat{size}", self._aligned_load(slot, offset), offset % PART // size)
        return self.build(f"broadcast{size}", self._address(slot, offset))

    def _aligned_load(self, slot: Slot, offset: int) -> Value:
        return self.build("load", self._address(slot, offset - offset % PART))

    def _address(self, slot: Slot, offset: int) -> Address:
        return Address(f"x{slot.token // self.plan.activations.group}", offset, Reads.TOKENS)

    def _name(self, role: str, slot: Slot) -> str:
        return f"{role}_r{slot.vector * self.plan.isa.lanes + 2 * slot.half}_t{slot.token}"

    def _variable(self, slot: Slot) -> Variable:
        return Variable(self._name("y", slot))

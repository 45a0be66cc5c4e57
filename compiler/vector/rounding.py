"""Fills a panel with weights rounded to int8, with one scale for each row's run of k. rounded_gemm.py multiplies it.

Where no scale changes, a weight is a line in each operand: `base + slope * q`. A first pass over a run notes the slopes
and bases, and bounds the weights by them. A second draws each line in 16-bit fixed point, and keeps the high bytes.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from layoutc.compiler.ir.body import Body
from layoutc.compiler.ir.graph import Graph, GraphFull
from layoutc.compiler.ir.nodes import READS_WEIGHTS, Address, Function, Index, Node, Value, Variable, apply, minimum
from layoutc.compiler.ir.operations import LANE128, MAGIC_BIAS, MAGIC_BIAS_STEPS
from layoutc.compiler.ir.sequence import Sequencer
from layoutc.compiler.ir.types import Type
from layoutc.compiler.vector.block import MOST_VALUES
from layoutc.compiler.vector.digits import digits_of, positions, without
from layoutc.compiler.vector.gather import tile_pointers
from layoutc.compiler.vector.lanes import Accumulator, Lanes
from layoutc.compiler.vector.microkernels import BLOCKS, DONE, MOST_PANEL_BYTES
from layoutc.compiler.vector.operands import Operand
from layoutc.compiler.vector.plan import UNSIGNED_ZERO, KernelPlan, Microkernel

LEAST_BOUND = 2.0**-100  # so that a run of zeros has a scale, and its inverse is a float
MOST_NOTES = 8 * 1024  # bytes, on the stack
_ONE = 256  # in fixed point
_ROUNDER = 1.5 * 2**23  # a float that is added to this ends, rounded, in the low bits of the sum
_NOTES, _VALUES = (Variable(name, Type.OUTPUT, READS_WEIGHTS) for name in ("notes", "values"))


@dataclass(frozen=True)
class RoundedPanel:
    """A run holds registers of scales, and then its values in the order in which the dot instructions take them."""

    plan: KernelPlan
    kernel: Microkernel

    @property
    def halves(self) -> range:
        return range(self.kernel.chunk // 4)

    @property
    def run_bytes(self) -> int:
        return self.first_value + self.plan.run_blocks * self.bytes_of(self.plan.layout.format.block_size)

    @property
    def first_value(self) -> int:
        return self.scale(Accumulator(self.kernel.vectors, 0, 0))

    def bytes_of(self, weights: int) -> int:
        return weights * self.plan.rows(self.kernel)

    def scale(self, acc: Accumulator) -> int:
        """For sums that start from the magic bias, the register after it holds that bias, scaled and negated."""
        registers_each = 2 if self.kernel.magic_biased else 1
        return self._register(acc.vector, acc.half) * registers_each

    def value(self, k: int, vector: int, half: int) -> int:
        return self.bytes_of(k) + self._register(vector, half)

    def _register(self, vector: int, half: int) -> int:
        return (vector * len(self.halves) + half) * self.plan.isa.vector_bytes


def fill_rounded(panel: RoundedPanel) -> Function | None:
    """Takes the count of blocks, the panel, and a pointer for each tile. None if it is too large to be worth it."""
    plan, body, rounder = panel.plan, Body(), _Rounder(panel)
    if panel.run_bytes > MOST_PANEL_BYTES or plan.run_blocks * rounder.notes_bytes > MOST_NOTES:
        return None
    try:
        (bounding, bounds), rounding = rounder.first_pass(), rounder.second_pass()
    except GraphFull:
        return None
    whole = Variable("panel", Type.OUTPUT)  # were it the sole way there, clang would leave all stores until last
    strides = tile_pointers(plan.layout, plan.tiles(panel.kernel))
    tiles = {tile: Variable(f"first_{tile.name}", Type.INPUT) for tile in strides}
    all_notes = body.buffer("all_notes", plan.run_blocks * rounder.notes_bytes)

    def enter(block: Index) -> None:
        for tile, first in tiles.items():
            body.let(tile.name, Address(first, (DONE + block) * strides[tile]))
        body.let(_NOTES.name, Address(all_notes, block * rounder.notes_bytes))

    with body.each(DONE.name, 0, BLOCKS, plan.run_blocks):
        run = body.let("run", Address(whole, DONE // plan.run_blocks * panel.run_bytes))
        with body.loop("block", 0, blocks_of_run(plan), unroll=1) as loop:
            enter(loop.counter)
            body.add(bounding.statements)
            for vector, bound in enumerate(bounds):
                loop.reduce(_most(vector), apply("splat_float", LEAST_BOUND), bounding.expression(bound))
        rounder.write_scales(body, run)
        with body.loop("block", 0, blocks_of_run(plan), unroll=1) as loop:
            enter(loop.counter)
            values = panel.first_value + loop.counter * panel.bytes_of(plan.layout.format.block_size)
            body.let(_VALUES.name, Address(run, values))
            body.add(rounding.statements)
    comment = f"Rounds {plan.rows(panel.kernel)} rows to int8, in the order in which their microkernel reads them."
    return Function("fill_rounded", comment, (BLOCKS, whole, *tiles.values()), body.statements, fills_registers=True)


def blocks_of_run(plan: KernelPlan) -> Index:
    """A row's last run may be short."""
    return minimum(BLOCKS - DONE, plan.run_blocks) if plan.run_blocks > 1 else 1


class _Rounder:
    """The graphs of one block. A stretch is a set of weights over which no scale changes, known by its first k."""

    def __init__(self, panel: RoundedPanel) -> None:
        self.panel, self.plan, products = panel, panel.plan, panel.plan.products
        self.sloped = [(product, product.operand) for product in products if product.operand]
        self.level = [product for product in products if not product.operand]
        scaled = digits_of(scale for product in products for scale in product.scales)
        self.stretches = positions(scaled)
        self.within = positions(without(range(self.plan.layout.format.k_digits), scaled))
        self.has_base = bool(self.level) or any(_pivot(operand) for _, operand in self.sloped)
        self.notes_bytes = self._note(panel.kernel.vectors, self.stretches[0], 0)
        # A lone slope bounds its weights by itself, times a constant that can wait for the end of the run.
        self.lone = len(products) == 1 and not self.has_base

    def first_pass(self) -> tuple[Sequencer, list[Value]]:
        """With the next value of each vector's bound."""
        lanes = self._lanes()
        build = lanes.build
        stores: list[Value] = []
        bounds: list[Value] = []
        for vector in range(self.panel.kernel.vectors):
            most: Node = _most(vector)
            for k in self.stretches:
                build.phase = f"rows from {vector * self.plan.isa.lanes}: the bound from k = {k}"
                slopes, base = self._line(lanes, vector, k)
                for number, value in enumerate([*slopes, *filter(None, [base])]):
                    stores.append(
                        build("store", Address(_NOTES, self._note(vector, k, number)), build("as_ints", value))
                    )
                most = build("max_magnitude", most, self._bound(build, slopes, base), name=f"bound{vector}")
            assert isinstance(most, Value)
            bounds.append(most)
        return Sequencer(build.needed_for([*stores, *bounds])), bounds

    def write_scales(self, body: Body, run: Variable) -> None:
        lanes = self._lanes()
        build, size = lanes.build, max(map(abs, self.sloped[0][1].bounds)) if self.lone else 1
        # Slopes and bases are each off by half a unit, so a weight is off by up to (reach + 1) / 2 of them. Rounding
        # leaves _ONE / 2 spare; for each further half of _ONE, the limit gives up a whole step.
        reach = sum(max(abs(end - _pivot(operand)) for end in operand.bounds) for _, operand in self.sloped)
        limit = 127 - (reach + 2) // _ONE
        for vector in range(self.panel.kernel.vectors):
            exact = build("as_ints", build("float_multiply", _most(vector), build("splat_float", size / limit)))
            # Without its last two bits, the scale times the magic bias is a float too.
            scale = body.let(f"scale{vector}", build("as_floats", build("and", exact, build("splat", 2**32 - 4))))
            body.let(_factor(vector).name, build("float_divide", build("splat_float", float(_ONE)), scale))
            if self.panel.kernel.magic_biased:
                scale = body.let(
                    f"step{vector}", build("float_multiply", scale, build("splat_float", float(MAGIC_BIAS_STEPS)))
                )
            for acc in (Accumulator(vector, half, 0) for half in self.panel.halves):
                scales, place = lanes.of_rows(scale, acc), self.panel.scale(acc)
                body.do("store", Address(run, place), build("as_ints", scales))
                if self.panel.kernel.magic_biased:
                    bias = build("float_multiply", scales, build("splat_float", -MAGIC_BIAS))
                    body.do("store", Address(run, place + self.plan.isa.vector_bytes), build("as_ints", bias))

    def second_pass(self) -> Sequencer:
        lanes = self._lanes()
        stores: list[Value] = []
        for k in self.stretches:
            lanes.build.phase = f"{len(self.within)} weights from k = {k}"
            for vector in range(self.panel.kernel.vectors):
                stores += self._rounded(lanes, vector, k)
        return Sequencer(lanes.build.needed_for(stores))

    def _line(self, lanes: Lanes, vector: int, k: int) -> tuple[list[Value], Value | None]:
        """The slope in each operand, and the weight where all are at their pivots, unless that is 0."""
        build, product = lanes.build, lanes.factors.whole_product
        slopes = [product(each.coefficient, each.scales, vector, k) for each, _ in self.sloped]
        addends = [product(each.coefficient, each.scales, vector, k) for each in self.level]
        for slope, (_, operand) in zip(slopes, self.sloped, strict=True):
            if pivot := _pivot(operand):
                addends.append(build("float_multiply", slope, build("splat_float", float(pivot))))
        return slopes, reduce(lambda a, b: build("float_add", a, b), addends) if addends else None

    def _bound(self, build: Graph, slopes: Sequence[Value], base: Value | None) -> Value:
        """The size of the weight in the middle of all the operands' ranges, plus how far it can move from there."""
        if self.lone:
            return build("float_abs", slopes[0])
        ranges = [
            (slope, operand.bounds, _pivot(operand)) for slope, (_, operand) in zip(slopes, self.sloped, strict=True)
        ]
        bound = base or build("zero_floats")
        for slope, (low, high), pivot in ranges:
            bound = build("float_multiply_add", bound, slope, build("splat_float", (low + high) / 2 - pivot))
        bound = build("float_abs", bound)
        for slope, (low, high), _ in ranges:
            bound = build(
                "float_multiply_add", bound, build("float_abs", slope), build("splat_float", (high - low) / 2)
            )
        return bound

    def _rounded(self, lanes: Lanes, vector: int, k: int) -> Iterator[Value]:
        """The stores of one stretch. Operands are unsigned here: each counts from the low end of its range."""
        build, ks = lanes.build, [k | each for each in self.within]

        def fixed(number: int, addend: int) -> Value:
            noted = build("as_floats", build("load_again", Address(_NOTES, self._note(vector, k, number))))
            rounder = apply(
                "as_floats", apply("load_again", struct.pack("<f", _ROUNDER + addend) * self.plan.isa.lanes)
            )
            return build("as_ints", build("float_multiply_add", rounder, noted, _factor(vector)))

        slopes = [fixed(number, 0) for number in range(len(self.sloped))]
        zero = _ONE // 2  # so that dropping the low byte rounds to nearest
        if self.panel.kernel.dot.unsigned_weights:
            zero += _ONE * UNSIGNED_ZERO
        base = fixed(len(slopes), zero) if self.has_base else build("splat", zero)
        for slope, (_, operand) in zip(slopes, self.sloped, strict=True):
            if below := operand.bounds[0] - _pivot(operand):
                base = build("multiply_add", base, slope, build("splat", below % 2**32))
        each_operand = [lanes.steps(operand, operand.bounds[0], ks, ks) for _, operand in self.sloped]
        by_k = [{step.activations: step for step in steps} for steps in each_operand]
        for first in by_k[0]:
            for half in self.panel.halves:
                even = odd = self._spread(build, base, half)
                for slope, steps in zip(slopes, by_k, strict=True):
                    bytes_, times = steps[first].operands(vector)[half], self._spread(build, slope, half)
                    even = build("multiply_add16", even, build("and", bytes_, build("splat", 0x00FF00FF)), times)
                    odd = build("multiply_add16", odd, build("shift_right16", bytes_, 8), times)
                place = Address(_VALUES, self.panel.value(first, vector, half))
                yield build("store", place, build("high_bytes", even, odd))

    def _spread(self, build: Graph, by_row: Value, half: int) -> Value:
        """The low 16 bits of each row's lane, wherever an operand holds that row."""
        rows = (2 * half + byte % LANE128 // self.panel.kernel.chunk for byte in range(self.plan.isa.vector_bytes))
        return build("shuffle", by_row, build.constant(4 * row + byte % 2 for byte, row in enumerate(rows)))

    def _note(self, vector: int, k: int, number: int) -> int:
        stretch = vector * len(self.stretches) + self.stretches.index(k)
        notes_each = len(self.sloped) + (1 if self.has_base else 0)
        return (stretch * notes_each + number) * self.plan.isa.vector_bytes

    def _lanes(self) -> Lanes:
        kernel = self.panel.kernel
        return Lanes(Graph(self.plan.isa, MOST_VALUES), self.plan, kernel, range(kernel.vectors))


def _pivot(operand: Operand) -> int:
    """The point of its range that is nearest to 0. A rounded slope does no harm there."""
    low, high = operand.bounds
    return min(max(low, 0), high)


def _most(vector: int) -> Variable:
    return Variable(f"most{vector}", Type.FLOATS, READS_WEIGHTS)


def _factor(vector: int) -> Variable:
    """From weights to fixed point."""
    return Variable(f"factor{vector}", Type.FLOATS, READS_WEIGHTS)

"""Decides how each term of the formula is computed: lanes, loop nest, accumulator widths and activation layout."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from layoutc.compiler.model import Factor, Layout, Term
from layoutc.compiler.schedule import Schedule
from layoutc.compiler.targets.target import DotUnit, VectorIsa
from layoutc.compiler.vector.activations import Activations, Sums
from layoutc.compiler.vector.digits import Digits, digits_of, without
from layoutc.compiler.vector.factors import Factors, fits_byte
from layoutc.compiler.vector.gather import PART
from layoutc.compiler.vector.ir import ORIGIN_BITS, ORIGIN_RANGE, ORIGIN_STEPS, Builder, NotVectorisable

ACTIVATION_MAX = 127
INT16_MAX = 2**15 - 1
INT32_MAX = 2**31 - 1


@dataclass(frozen=True)
class Nest:
    """coefficient * sum over `outer` of (floats * sum over `middle` of (scale * an integer sum over `inner`))."""

    coefficient: float
    floats: tuple[Factor, ...]
    scale: Factor | None
    outer: Digits
    middle: Digits
    inner: Digits


@dataclass(frozen=True)
class DotTerm:
    """The inner sum is a dot product of `operand - bias` with the activations, which `start` makes up to size."""

    nest: Nest
    operand: Factor
    bias: int
    start: Sums | None
    sign_trick: bool  # an unsigned unit takes |w|, and the activations take w's sign
    run: int  # steps that a narrow sum survives


@dataclass(frozen=True)
class SumTerm:
    """A term without a per-weight factor: the quantiser supplies the inner sum."""

    nest: Nest
    sums: Sums
    run: int


@dataclass(frozen=True)
class Kernel:
    """One function: `vectors` of rows against `tokens`, in passes of `pass_vectors`, which fit the registers."""

    unit: DotUnit
    chunk: int  # values of k that one instruction takes from a row
    tokens: int
    vectors: int
    pass_vectors: int
    unpacked: bool  # it reads a panel of weights unpacked beforehand
    from_origin: bool  # its sums need no conversion to floats: see ir.ORIGIN
    terms: tuple[DotTerm | SumTerm, ...]


@dataclass(frozen=True)
class Plan:
    layout: Layout
    isa: VectorIsa
    schedule: Schedule
    stored_chunk: int  # the chunk in which the tile gives operands most cheaply
    shuffled: bool  # and even those need shuffles
    activations: Activations
    streams: tuple[Kernel, ...]  # for a few tokens, fewest first
    tile: Kernel  # for many


def make_plan(layout: Layout, isa: VectorIsa, schedule: Schedule) -> Plan:
    _check_vectorisable(layout)
    scaled = digits_of(f for term in layout.format.terms if _operand(term) for f in _scales(term))
    chunks = (4,) if 2 in scaled else (4, 8)
    shuffles, _, stored_chunk = min((*_operand_cost(layout, isa, chunk), chunk) for chunk in chunks)
    matrix_unit = isa.matrix_unit if 8 in chunks else None
    group = matrix_unit.tokens if matrix_unit else 1

    def kernel(tokens: int, vectors: int, accumulators: int, unpacked: bool) -> Kernel:
        unit = matrix_unit if matrix_unit and tokens > 1 else isa.lane_unit
        # One token meets each operand once, so adding up two partial sums a row beats regrouping the operands.
        chunk = 8 if unit.tokens == 2 else stored_chunk if tokens == 1 and not unpacked else 4
        terms = _TermPlanner(layout, isa, unit, chunk, group, unpacked).terms()
        from_origin = isa.has("origin") and all(map(_suits_origin, terms))
        if from_origin:
            terms = tuple(map(_from_origin, terms))
        vectors = _round_up(vectors, max(layout.rows // isa.lanes, 1))  # whole tiles
        pass_vectors = max(min(vectors, accumulators // (tokens if unit.tokens == 2 else tokens * chunk // 4)), 1)
        return Kernel(unit, chunk, tokens, vectors, pass_vectors, unpacked, from_origin, terms)

    def stream(tokens: int) -> Kernel:
        # Memory is faster in several streams of rows, but past two passes the code outgrows the decoder's cache.
        two_passes = 1 << (2 * isa.accumulators // tokens).bit_length() - 1
        return kernel(tokens, min(schedule.gemv_vectors, two_passes), isa.accumulators, False)

    streams = tuple(map(stream, isa.stream_tokens))
    tile_tokens = _round_up(schedule.gemm_tokens, group)
    tile = kernel(tile_tokens, schedule.gemm_vectors, tile_tokens * schedule.gemm_vectors, True)
    wanted = (term.sums if isinstance(term, SumTerm) else term.start for k in (tile, *streams) for term in k.terms)
    alignment = PART if isa.has("repeat4") else 4  # the widest load of activations
    activations = Activations.holding(layout.format.block_size, group, alignment, filter(None, wanted))
    return Plan(layout, isa, schedule, stored_chunk, shuffles > 0, activations, streams, tile)


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def _operand(term: Term) -> Factor | None:
    return next((factor for factor in term.factors if factor.array.per_weight), None)


def _scales(term: Term) -> tuple[Factor, ...]:
    return tuple(factor for factor in term.factors if not factor.array.per_weight)


def _check_vectorisable(layout: Layout) -> None:
    size = layout.format.block_size
    if size < PART:
        raise NotVectorisable("its blocks fill no register", f"use blocks of at least {PART} weights")
    if layout.tile_bytes < PART:
        raise NotVectorisable("its tiles fill no register", f"use enough rows for {PART} bytes")
    for term in layout.format.terms:
        if (operand := _operand(term)) is None:
            continue
        name, (low, high) = operand.array.name, operand.bounds
        if operand.array.bits > 8 or high - low > 255:
            raise NotVectorisable("dot instructions take bytes", f"let the values of {name} span one byte at most")
        if 1 in digits_of(_scales(term)):
            raise NotVectorisable("dot instructions sum 4 weights", f"let no scale of {name} depend on k1")
        if max(-low, high) * ACTIVATION_MAX * size > INT32_MAX:
            raise NotVectorisable("a block's sum could overflow 32 bits", f"bring the values of {name} nearer to zero")


def _suits_origin(term: DotTerm | SumTerm) -> bool:
    """Results are tiny until the end, so the scales must leave room below them: an f16 does."""
    nest = term.nest
    if nest.scale or abs(nest.coefficient) < 2**-16 or [f.array.kind for f in nest.floats] not in (["f16"], []):
        return False
    magnitude = max(map(abs, term.operand.bounds)) if isinstance(term, DotTerm) else 0
    return magnitude * ACTIVATION_MAX << len(nest.inner) < ORIGIN_RANGE


def _from_origin(term: DotTerm | SumTerm) -> DotTerm | SumTerm:
    if isinstance(term, SumTerm):
        return replace(term, sums=replace(term.sums, multiplier=1 / ORIGIN_STEPS))
    return replace(term, start=term.start and replace(term.start, addend=ORIGIN_BITS))


def _operand_cost(layout: Layout, isa: VectorIsa, chunk: int) -> tuple[int, int]:
    """Shuffles, and operations in all, that gather eight weights of a vector of rows in this chunk."""
    build = Builder()
    factors = Factors(build, layout, isa)
    results = []
    for operand in filter(None, map(_operand, layout.format.terms)):
        raw = Factor(operand.array)
        if chunk == 8:
            results += factors.operand_halves(raw, 0, 0, range(8))
        else:
            results += [factors.operand(raw, 0, 0, range(first, first + 4)) for first in (0, 4)]
    operations = [value.operation for value in build.needed_for(results)]
    return operations.count("shuffle"), len(operations)


@dataclass(frozen=True)
class _TermPlanner:
    layout: Layout
    isa: VectorIsa
    unit: DotUnit
    chunk: int
    group: int
    unpacked: bool

    def terms(self) -> tuple[DotTerm | SumTerm, ...]:
        planned: list[DotTerm | SumTerm] = []
        for term in self.layout.format.terms:
            operand = _operand(term)
            planned += self._dot_term(term, operand) if operand else [self._sum_term(term)]
        return tuple(sorted(planned, key=lambda term: isinstance(term, SumTerm)))

    def _nest(self, term: Term, magnitude: int, integer_scale: bool) -> Nest:
        """Keeps the finest scale in integers if the total is sure to fit 32 bits."""
        scales, every = _scales(term), range(self.layout.format.k_digits)
        inner = without(every, digits_of(scales))
        for scale in sorted(filter(fits_byte, scales), key=lambda factor: -len(factor.array.digits)):
            floats = list(scales)
            floats.remove(scale)
            middle = without(scale.array.digits, digits_of(floats))
            largest = magnitude * ACTIVATION_MAX * max(map(abs, scale.bounds)) << len(inner + middle)
            if integer_scale and middle and largest <= INT32_MAX:
                return Nest(term.coefficient, tuple(floats), scale, digits_of(floats), middle, inner)
        return Nest(term.coefficient, scales, None, digits_of(scales), (), inner)

    def _bias(self, operand: Factor) -> tuple[int, bool]:
        """What to take from the operand so that the unit accepts it, and whether that needs the sign trick."""
        low, high = operand.bounds
        if self.unit.unsigned_weights and (high - low <= 127 or not self.unit.narrow):
            return low, False
        if not self.unpacked and operand.table is None and operand.array.kind == "u" and high - low <= 127:
            return low, False  # as stored: one correction a sum is cheaper than one an operand
        return (0 if low >= -128 and high <= 127 else low + 128), self.unit.unsigned_weights

    def _dot_term(self, term: Term, operand: Factor) -> Iterator[DotTerm | SumTerm]:
        bias, sign_trick = self._bias(operand)
        magnitude = max(abs(bound - bias) for bound in operand.bounds)
        true_magnitude = max(map(abs, operand.bounds))
        nest = self._nest(term, max(magnitude, true_magnitude), self.isa.integer_scales)
        dot = DotTerm(nest, operand, bias, None, sign_trick, _run(magnitude))
        steps = (1 << len(nest.inner)) // 4
        widens_by_multiplying = self.unit.narrow and self.isa.has("short_dot")
        if widens_by_multiplying and not sign_trick and self.chunk == 4 and dot.run < steps <= _run(true_magnitude):
            # With the bias back in them from the start, the 16-bit sums may wrap on the way, but end in range.
            yield replace(dot, start=Sums("pairs", nest.outer, nest.middle, bias), run=steps)
        elif bias and nest.scale and widens_by_multiplying:
            # The step that widens also scales, so there is no sum to start from the bias.
            yield dot
            yield self._sum_term(Term(term.coefficient * bias, _scales(term)))
        else:
            yield replace(dot, start=Sums("words", nest.outer, nest.middle, bias)) if bias else dot

    def _sum_term(self, term: Term) -> SumTerm:
        nest = self._nest(term, 1, True)
        if nest.scale is not None:
            largest_sum = ACTIVATION_MAX << len(nest.inner)
            neighbours = nest.middle[0] in nest.scale.array.digits[:2]
            if self.isa.has("short_dot") and largest_sum <= INT16_MAX and neighbours:
                return SumTerm(nest, Sums("shorts", nest.outer, nest.middle), 0)
            fits_planes = largest_sum <= 127 * 128 and nest.scale.bounds[1] <= 127
            if fits_planes and not self.unit.unsigned_weights and 1 << len(nest.middle) >= 4 * self.group:
                return SumTerm(nest, Sums("planes", nest.outer, nest.middle), _run(max(map(abs, nest.scale.bounds))))
        nest = self._nest(term, 1, False)
        return SumTerm(nest, Sums("floats", nest.outer, ()), 0)


def _run(magnitude: int) -> int:
    return INT16_MAX // (2 * max(magnitude, 1) * ACTIVATION_MAX)

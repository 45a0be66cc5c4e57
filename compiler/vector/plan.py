"""Decides how each term of the formula is computed: lanes, loop nest, accumulator widths and activation layout."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial

from layoutc.compiler.ir.graph import Graph
from layoutc.compiler.ir.operations import LANE128, MAGIC_BIAS_BITS, MAGIC_BIAS_RANGE, MAGIC_BIAS_STEPS
from layoutc.compiler.model import Factor, Layout
from layoutc.compiler.schedule import Schedule
from layoutc.compiler.targets.target import Dot, VectorIsa
from layoutc.compiler.vector.activations import PLANE_SHIFT, Activations, Sums
from layoutc.compiler.vector.codebooks import cheapest_multiple, is_fetched
from layoutc.compiler.vector.digits import Digits, digits_of, without
from layoutc.compiler.vector.factors import Factors, fits_byte
from layoutc.compiler.vector.operands import Operand, Product, folded, products_of
from layoutc.compiler.vector.refusals import NotVectorisable
from layoutc.compiler.vector.unpacking import Unpacker

ACTIVATION_MAX = 127
INT16_MAX = 2**15 - 1
INT32_MAX = 2**31 - 1
RUN = 256  # weights that share a scale once they are rounded. A longer run's sum could pass MAGIC_BIAS_RANGE
UNSIGNED_ZERO = 128  # a rounded weight's, for an instruction that takes them unsigned
GEMV_VECTORS = (1, 2, 4)  # one core reads memory fastest in one stream, and another in four
FETCHED_ROWS = 8  # of a stream: look-ups bound it long before memory does, and more would only lengthen its code


@dataclass(frozen=True)
class Factoring:
    """coefficient * sum over `outer` of (floats * sum over `middle` of (scale * an integer sum over `inner`)).

    The activations' scale is one more float, so `outer` holds its digits too."""

    coefficient: float
    floats: tuple[Factor, ...]
    scale: Factor | None
    outer: Digits
    middle: Digits
    inner: Digits


class Summing(Enum):
    """The ways to add up a dot term's products. summing.py has each."""

    UNSCALED = auto()
    MAGIC_BIASED = auto()
    SCALED = auto()
    RUNNING = auto()
    WIDENED = auto()


@dataclass(frozen=True)
class DotTerm:
    """The inner sum is a dot product of `operand - bias` with the activations, which `start` makes up to size."""

    factoring: Factoring
    operand: Operand
    bias: int
    start: Sums | None
    sign_trick: bool  # an unsigned instruction takes |w|, and the activations take w's sign
    run: int  # steps that a narrow sum survives
    summing: Summing


@dataclass(frozen=True)
class SumTerm:
    """A term without a per-weight factor: the quantiser supplies the inner sum."""

    factoring: Factoring
    sums: Sums
    run: int


@dataclass(frozen=True)
class Microkernel:
    """One function: `vectors` of rows against `tokens`, in passes of `pass_vectors`, which fit the registers."""

    dot: Dot
    chunk: int  # values of k that an operand holds of a row
    tokens: int
    vectors: int
    pass_vectors: int
    from_origin: bool  # its sums need no conversion to floats, and are MAGIC_BIAS_STEPS times too small until the end
    terms: tuple[DotTerm | SumTerm, ...]


@dataclass(frozen=True)
class KernelPlan:
    layout: Layout
    isa: VectorIsa
    schedule: Schedule
    stored_chunk: int  # the chunk in which the tile gives operands most cheaply
    shuffled: bool  # and even those need shuffles
    repeats_in_registers: bool  # activations are loaded 16 bytes at a time, and not a word at a time
    activations: Activations
    streams: tuple[Microkernel, ...]  # for a few tokens, fewest first
    other_gemvs: tuple[Microkernel, ...]  # the first of those, for other counts of tiles
    sweep: Microkernel  # for many: it reads a panel of weights unpacked beforehand
    products: tuple[Product, ...]
    rounded: Microkernel | None  # for many, over a panel rounded to int8: if that was asked for, and is faster

    @property
    def run_blocks(self) -> int:
        return max(RUN // self.layout.format.block_size, 1)

    @property
    def run_sums(self) -> Sums | None:
        """What a sum of rounded weights starts from."""
        return next((sums for sums in self.activations.sums if sums.encoding == "run"), None)

    @property
    def fetches(self) -> bool:
        return any(map(is_fetched, self.layout.format.factors))

    def rows(self, kernel: Microkernel) -> int:
        return kernel.vectors * self.isa.lanes

    def tiles(self, kernel: Microkernel) -> range:
        return range(self.rows(kernel) // self.layout.rows)

    def groups(self, kernel: Microkernel) -> range:
        return range(-(-kernel.tokens // self.activations.group))


def make_plan(layout: Layout, isa: VectorIsa, schedule: Schedule, fast: bool = False) -> KernelPlan:
    products = [_at_least_cost(product, isa) for product in products_of(layout.format)]
    _check_vectorisable(layout, products)
    operands = [product.operand for product in products if product.operand]
    scaled = digits_of(scale for product in products if product.operand for scale in product.scales)
    chunks = (4,) if 2 in scaled else (4, 8)
    shuffles, _, stored_chunk = min((*_operand_cost(layout, isa, operands, chunk), chunk) for chunk in chunks)
    group = isa.cheapest_dot(max(isa.stream_tokens), max(chunks)).tokens
    spares_conversion = isa.cheapest({True: {"magic_bias": 1, "float_subtract": 1}, False: {"zero": 1, "to_floats": 1}})

    def kernel(tokens: int, vectors: int, accumulators: int, unpacked: bool) -> Microkernel:
        dot = isa.cheapest_dot(tokens, max(chunks))
        # One token meets each operand once, so adding up two partial sums a row beats regrouping the operands.
        chunk = max(dot.depth, stored_chunk) if tokens == 1 and not unpacked else dot.depth
        regrouped = unpacked or chunk != stored_chunk
        terms = _TermPlanner(layout, isa, dot, chunk, group, unpacked, regrouped).terms(products)
        from_origin = spares_conversion and all(map(_suits_origin, terms))
        if from_origin:
            terms = tuple(map(_from_origin, terms))
        vectors = _round_up(vectors, max(layout.rows // isa.lanes, 1))  # whole tiles
        pass_vectors = max(min(vectors, accumulators // (tokens // dot.tokens * chunk // 4)), 1)
        return Microkernel(dot, chunk, tokens, vectors, pass_vectors, from_origin, terms)

    def stream(tokens: int, vectors: int) -> Microkernel:
        # Memory is faster in several streams of rows, but past two passes the code outgrows the decoder's cache.
        two_passes = 1 << (2 * isa.accumulators // tokens).bit_length() - 1
        most = max(FETCHED_ROWS // isa.lanes, 1) if any(map(is_fetched, layout.format.factors)) else two_passes
        return kernel(tokens, min(vectors, most), isa.accumulators, False)

    streams = tuple(stream(tokens, schedule.gemv_vectors) for tokens in isa.stream_tokens)
    gemvs = {each.vectors: each for each in (stream(1, vectors) for vectors in GEMV_VECTORS)}
    other_gemvs = tuple(each for vectors, each in gemvs.items() if vectors != streams[0].vectors)
    sweep_tokens = _round_up(schedule.gemm_tokens, group)
    sweep = kernel(sweep_tokens, schedule.gemm_vectors, sweep_tokens * schedule.gemm_vectors, True)
    wanted = [term.sums if isinstance(term, SumTerm) else term.start for k in (sweep, *streams) for term in k.terms]
    rounded = None
    if fast and _gains_by_rounding(sweep, products, max(stored_chunk, sweep.chunk)):
        vectors = _round_up(schedule.rounded_vectors, max(layout.rows // isa.lanes, 1))
        tokens = _round_up(schedule.rounded_tokens, group)
        from_origin = spares_conversion and layout.format.block_size <= RUN and not sweep.dot.unsigned_weights
        rounded = Microkernel(sweep.dot, sweep.chunk, tokens, vectors, vectors, from_origin, ())
        wanted += [Sums("run", (), (), -UNSIGNED_ZERO)] * sweep.dot.unsigned_weights
    repeats = isa.cheapest({False: {"broadcast4": 1}, True: {"load": 1 / 4, "repeat4": 1}})
    activations = Activations.holding(layout.format, group, LANE128 if repeats else 4, filter(None, wanted))
    kernels = streams, other_gemvs, sweep, tuple(products), rounded
    return KernelPlan(layout, isa, schedule, stored_chunk, shuffles > 0, repeats, activations, *kernels)


def _gains_by_rounding(sweep: Microkernel, products: Sequence[Product], chunk: int) -> bool:
    """16-bit sums have no room for two whole bytes' products, and an exact sweep may be dot instructions alone."""
    first, *others = sweep.terms
    dots_alone = not others and 1 << len(first.factoring.inner) >= RUN
    scales = digits_of(scale for product in products for scale in product.scales)
    steady = all(1 << digit >= chunk for digit in scales)  # over the weights that an operand holds of a row
    return steady and any(product.operand for product in products) and not (sweep.dot.narrow or dots_alone)


def _at_least_cost(product: Product, isa: VectorIsa) -> Product:
    if product.operand is None:
        return product
    multiple = cheapest_multiple(product.operand, isa)
    return Product(product.coefficient / multiple, product.scales, product.operand.times(multiple))


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def _check_vectorisable(layout: Layout, products: Sequence[Product]) -> None:
    size = layout.format.block_size
    if size < LANE128:
        raise NotVectorisable("its blocks fill no register", f"use blocks of at least {LANE128} weights")
    if layout.tile_bytes < LANE128:
        raise NotVectorisable("its tiles fill no register", f"use enough rows for {LANE128} bytes")
    for product in products:
        if (operand := product.operand) is None:
            continue
        name, (low, high) = operand.factors[0].array.name, operand.bounds
        if any(factor.is_float for factor in operand.factors):
            raise NotVectorisable("dot instructions take integers", f"scale the table of {name} to whole numbers")
        if high - low > 255 or any(factor.array.bits > 8 and not is_fetched(factor) for factor in operand.factors):
            raise NotVectorisable("dot instructions take bytes", f"let the values of {name} span one byte at most")
        if 1 in digits_of(product.scales):
            raise NotVectorisable("dot instructions sum 4 weights", f"let no scale of {name} depend on k1")
        if max(-low, high) * ACTIVATION_MAX * size > INT32_MAX:
            raise NotVectorisable("a block's sum could overflow 32 bits", f"bring the values of {name} nearer to zero")


def _suits_origin(term: DotTerm | SumTerm) -> bool:
    """Results are tiny until the end, so the scales must leave room below them: an f16 does."""
    factoring, kinds = term.factoring, [factor.array.kind for factor in term.factoring.floats]
    if factoring.scale or abs(factoring.coefficient) < 2**-16 or kinds not in (["f16"], []):
        return False
    magnitude = max(map(abs, term.operand.bounds)) if isinstance(term, DotTerm) else 0
    return magnitude * ACTIVATION_MAX << len(factoring.inner) < MAGIC_BIAS_RANGE


def _from_origin(term: DotTerm | SumTerm) -> DotTerm | SumTerm:
    if isinstance(term, SumTerm):
        return replace(term, sums=replace(term.sums, multiplier=1 / MAGIC_BIAS_STEPS))
    return replace(term, start=term.start and replace(term.start, addend=MAGIC_BIAS_BITS), summing=Summing.MAGIC_BIASED)


def _operand_cost(layout: Layout, isa: VectorIsa, operands: Sequence[Operand], chunk: int) -> tuple[int, int]:
    """Shuffles, and operations in all, that gather eight weights of a vector of rows in this chunk."""
    build = Graph(isa)
    unpacker = Unpacker(Factors(build, layout, isa))
    results = []
    codebooks = [operand for operand in operands if any(map(is_fetched, operand.factors))]
    stored = [Operand.of(Factor(factor.array)) for operand in operands for factor in operand.factors]
    for operand in codebooks or stored:
        if chunk == 8:
            results += unpacker.eights(operand, 0, 0, range(8))
        else:
            results += [unpacker.fours(operand, 0, 0, range(first, first + 4)) for first in (0, 4)]
    operations = [value.operation.name for value in build.needed_for(results)]
    # A fetch puts its entries in any lanes, and takes about two operations for each.
    entries = sum(int(name.removeprefix("fetch")) for name in operations if name.startswith("fetch"))
    return 0 if codebooks else operations.count("shuffle"), len(operations) + 2 * entries


@dataclass(frozen=True)
class _TermPlanner:
    layout: Layout
    isa: VectorIsa
    dot: Dot
    chunk: int
    group: int
    unpacked: bool
    regrouped: bool  # operands do not reach the instruction as they were decoded

    def terms(self, products: Sequence[Product]) -> tuple[DotTerm | SumTerm, ...]:
        planned: list[DotTerm | SumTerm] = []
        for term in products:
            if self.unpacked and not self.dot.narrow:  # larger operands would shorten the runs of 16-bit sums
                term = folded(term, filter(fits_byte, term.scales))
            planned += self._dot_term(term, term.operand) if term.operand else [self._sum_term(term)]
        return tuple(sorted(planned, key=lambda term: isinstance(term, SumTerm)))

    def _factoring(self, term: Product, magnitude: int, integer_scale: bool) -> Factoring:
        """Keeps the finest scale in integers if the total is sure to fit 32 bits."""
        scales, format = term.scales, self.layout.format
        inner = without(range(format.k_digits), digits_of(scales), format.act_scale_digits)

        def outer(floats: Iterable[Factor]) -> Digits:
            return tuple(sorted({*digits_of(floats), *format.act_scale_digits}))

        for scale in sorted(filter(fits_byte, scales), key=lambda factor: -len(factor.array.digits)):
            floats = list(scales)
            floats.remove(scale)
            middle = without(scale.array.digits, outer(floats))
            largest = magnitude * ACTIVATION_MAX * max(map(abs, scale.bounds)) << len(inner + middle)
            if integer_scale and middle and largest <= INT32_MAX:
                return Factoring(term.coefficient, tuple(floats), scale, outer(floats), middle, inner)
        return Factoring(term.coefficient, scales, None, outer(scales), (), inner)

    def _bias(self, operand: Operand) -> tuple[int, bool]:
        """What to take from the operand so that the instruction accepts it, and whether that needs the sign trick."""
        low, high = operand.bounds
        (piece, *others), lone = operand.pieces, operand.lone
        apart = piece.size and piece.sign and piece.size.bounds[0] >= 0 and not others
        if self.dot.unsigned_weights and self.dot.narrow and apart and not self.regrouped:
            return 0, True  # its signs go straight to the activations
        if self.dot.unsigned_weights and (high - low <= 127 or not self.dot.narrow):
            return low, False
        if not self.unpacked and lone and lone.table is None and lone.array.kind == "u" and high - low <= 127:
            return low, False  # as stored: one correction a sum is cheaper than one an operand
        return (0 if low >= -128 and high <= 127 else low + 128), self.dot.unsigned_weights

    def _dot_term(self, term: Product, operand: Operand) -> Iterator[DotTerm | SumTerm]:
        bias, sign_trick = self._bias(operand)
        magnitude = max(abs(bound - bias) for bound in operand.bounds)
        true_magnitude = max(map(abs, operand.bounds))
        factoring = self._factoring(term, max(magnitude, true_magnitude), self.isa.integer_scales)
        run, steps = _run(magnitude), (1 << len(factoring.inner)) // 4
        term_for = partial(DotTerm, factoring, operand, bias, sign_trick=sign_trick)
        start = Sums("words", factoring.outer, factoring.middle, bias)
        widened = self._scales_while_widening() and self.chunk == self.dot.depth
        if widened and not sign_trick and run < steps <= _run(true_magnitude):
            # With the bias back in them from the start, the 16-bit sums may wrap on the way, but end in range.
            yield term_for(replace(start, encoding="pairs"), run=steps, summing=Summing.WIDENED)
        elif factoring.scale is None:
            yield term_for(start if bias else None, run=run, summing=Summing.UNSCALED)
        elif self._scales_while_widening():
            # There is no 32-bit sum before the scale, to start from the bias.
            yield term_for(None, run=run, summing=Summing.WIDENED if widened else Summing.SCALED)
            yield from [self._sum_term(Product(term.coefficient * bias, term.scales))] if bias else []
        elif bias:
            yield term_for(start, run=run, summing=Summing.SCALED)
        else:
            yield term_for(None, run=run, summing=self._scaled_from_zero())

    def _scales_while_widening(self) -> bool:
        at_once, in_turn = {"as_shorts": 1, "short_dot_add": 1}, {"widen": 1, "multiply_add": 1}
        return self.dot.narrow and self.isa.cheapest({True: at_once, False: in_turn})

    def _scaled_from_zero(self) -> Summing:
        """A panel can hold the differences of scales for nothing, which spares clearing the sums."""
        if self.dot.first or not self.unpacked:
            return Summing.SCALED
        return self.isa.cheapest({Summing.SCALED: {"zero": 1}, Summing.RUNNING: {"subtract": 0}})

    def _sum_term(self, term: Product) -> SumTerm:
        options: dict[SumTerm, Mapping[str, float]] = {}  # with what each costs for one sum
        exact = self._factoring(term, 1, True)
        if scale := exact.scale:
            largest_sum = ACTIVATION_MAX << len(exact.inner)
            if largest_sum <= INT16_MAX and exact.middle[0] in scale.array.digits[:2]:
                options[SumTerm(exact, Sums("shorts", exact.outer, exact.middle), 0)] = {"short_dot_add": 1 / 2}
            fits_planes = largest_sum <= 127 << PLANE_SHIFT and scale.bounds[1] <= 127
            if fits_planes and not self.dot.unsigned_weights and 1 << len(exact.middle) >= 4 * self.group:
                run = _run(max(map(abs, scale.bounds)))
                options[SumTerm(exact, Sums("planes", exact.outer, exact.middle), run)] = {self.dot.adding: 2 / 4}
        in_floats = self._factoring(term, 1, False)
        options[SumTerm(in_floats, Sums("floats", in_floats.outer, ()), 0)] = {"to_floats": 1, "float_multiply_add": 1}
        return self.isa.cheapest(options)


def _run(magnitude: int) -> int:
    return INT16_MAX // (2 * max(magnitude, 1) * ACTIVATION_MAX)

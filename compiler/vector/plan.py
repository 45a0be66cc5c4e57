"""Decides how each term of the formula is computed: lanes, loop nest, accumulator widths and activation layout."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from layoutc.compiler.ir.graph import Graph
from layoutc.compiler.ir.operations import LANE128, MAGIC_BIAS_BITS, MAGIC_BIAS_RANGE, MAGIC_BIAS_STEPS, WORD_SHUFFLES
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
MOST_POINTERS = 8  # to the weights of a gemv, where a vector takes several tiles: more would spill
STREAM_ROWS = 4
FEW_ROWS = 8  # of a gemv with look-ups, or a pointer for each row: more would only lengthen its code, or spill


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
    narrow_steps: int  # that a 16-bit sum survives
    summing: Summing


@dataclass(frozen=True)
class SumTerm:
    """A term without a per-weight factor: the quantiser supplies the inner sum."""

    factoring: Factoring
    sums: Sums
    narrow_steps: int


@dataclass(frozen=True)
class Microkernel:
    """One function: `vectors` of rows against `tokens`, in passes of `pass_vectors`, which fit the registers."""

    dot: Dot
    chunk: int  # values of k that an operand holds of a row
    tokens: int
    vectors: int
    pass_vectors: int
    magic_biased: bool  # its sums need no conversion, and are MAGIC_BIAS_STEPS times too small until the end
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
    gemvs: tuple[Microkernel, ...]  # for a few tokens, fewest first: they unpack weights in registers
    other_gemvs: tuple[Microkernel, ...]  # the first of those, for other counts of tiles
    gemm: Microkernel  # for many: it reads a panel of weights unpacked beforehand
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

    def streams(self, kernel: Microkernel) -> range:
        """The first tile of each. A stream for every single row would defeat the memory, so neighbours share one."""
        return self.tiles(kernel)[:: STREAM_ROWS if self.layout.rows == 1 else 1]

    def groups(self, kernel: Microkernel) -> range:
        return range(-(-kernel.tokens // self.activations.group))


def make_plan(layout: Layout, isa: VectorIsa, schedule: Schedule, fast: bool = False) -> KernelPlan:
    """Decides everything about a kernel before any code is written, or raises NotVectorisable.

    It divides the formula into products, finds the chunk in which the tile gives their operands most cheaply, and plans
    each microkernel. Last it lays out the activations, which must hold every sum that a microkernel asks for.
    With `fast`, it also plans a gemm over weights rounded to int8, where that is faster.
    """
    products = tuple(_at_least_cost(product, isa) for product in products_of(layout.format))
    _check_vectorisable(layout, products)
    chunks = _possible_chunks(products)
    operands = [product.operand for product in products if product.operand]
    costs = {chunk: _operand_cost(layout, isa, operands, chunk) for chunk in chunks}
    stored_chunk = min(chunks, key=costs.__getitem__)

    planner = _MicrokernelPlanner(layout, isa, products, stored_chunk, most_depth=max(chunks))
    gemvs = tuple(planner.gemv(tokens, schedule.gemv_vectors) for tokens in isa.gemv_tokens)
    gemm = planner.gemm(schedule.gemm_tokens, schedule.gemm_vectors)
    rounded = None
    if fast and _gains_by_rounding(gemm, products, max(stored_chunk, gemm.chunk)):
        rounded = planner.rounded_gemm(gemm, schedule.rounded_tokens, schedule.rounded_vectors)

    repeats_in_registers = isa.cheapest({False: {"broadcast4": 1}, True: {"load": 1 / 4, "repeat4": 1}})
    activations = Activations.holding(
        layout.format,
        group=planner.group,
        alignment=LANE128 if repeats_in_registers else 4,
        sums=_wanted_sums([gemm, *gemvs], rounded),
    )
    return KernelPlan(
        layout=layout,
        isa=isa,
        schedule=schedule,
        stored_chunk=stored_chunk,
        shuffled=costs[stored_chunk].shuffles > 0,
        repeats_in_registers=repeats_in_registers,
        activations=activations,
        gemvs=gemvs,
        other_gemvs=planner.other_gemvs(gemvs[0]),
        gemm=gemm,
        products=products,
        rounded=rounded,
    )


def _possible_chunks(products: Sequence[Product]) -> tuple[int, ...]:
    """The weights of a chunk are summed before any scale, so a scale that depends on k2 rules out chunks of 8."""
    scaled = digits_of(scale for product in products if product.operand for scale in product.scales)
    return (4,) if 2 in scaled else (4, 8)


def _wanted_sums(exact: Iterable[Microkernel], rounded: Microkernel | None) -> Iterator[Sums]:
    """What the quantiser must store for these microkernels."""
    for term in (term for kernel in exact for term in kernel.terms):
        if isinstance(term, SumTerm):
            yield term.sums
        elif term.start:
            yield term.start
    if rounded and rounded.dot.unsigned_weights:
        yield Sums("run", outer=(), middle=(), multiplier=-UNSIGNED_ZERO)


@dataclass(frozen=True)
class _MicrokernelPlanner:
    layout: Layout
    isa: VectorIsa
    products: tuple[Product, ...]
    stored_chunk: int
    most_depth: int  # values of k that an instruction may sum

    @property
    def group(self) -> int:
        """The tokens that the widest instruction takes at once."""
        return self.isa.cheapest_dot(max(self.isa.gemv_tokens), self.most_depth).tokens

    def gemv(self, tokens: int, vectors: int) -> Microkernel:
        if self.layout.rows == 1 or any(map(is_fetched, self.layout.format.factors)):
            most_vectors = max(FEW_ROWS // self.isa.lanes, 1)
        else:
            # Memory is faster in several streams of rows, but past two passes the code outgrows the decoder's cache.
            most_vectors = _power_of_two_at_most(2 * self.isa.accumulators // tokens)
        if self.layout.rows < self.isa.lanes:
            pointers = self.isa.lanes // self.layout.rows * len(self.layout.planes)
            most_vectors = min(most_vectors, max(MOST_POINTERS // pointers, 1))
        return self._exact(tokens, min(vectors, most_vectors), accumulators=self.isa.accumulators, from_panel=False)

    def other_gemvs(self, default: Microkernel) -> tuple[Microkernel, ...]:
        """For one token, with the other counts of rows that calibration may choose."""
        by_vectors = {each.vectors: each for each in (self.gemv(1, vectors) for vectors in GEMV_VECTORS)}
        return tuple(each for each in by_vectors.values() if each.vectors != default.vectors)

    def gemm(self, tokens: int, vectors: int) -> Microkernel:
        tokens = _round_up(tokens, self.group)
        return self._exact(tokens, vectors, accumulators=tokens * vectors, from_panel=True)

    def rounded_gemm(self, exact: Microkernel, tokens: int, vectors: int) -> Microkernel:
        vectors = self._in_whole_tiles(vectors)
        sums_stay_in_range = self.layout.format.block_size <= RUN and not exact.dot.unsigned_weights
        return Microkernel(
            dot=exact.dot,
            chunk=exact.chunk,
            tokens=_round_up(tokens, self.group),
            vectors=vectors,
            pass_vectors=vectors,
            magic_biased=self._magic_bias_is_cheaper() and sums_stay_in_range,
            terms=(),
        )

    def _exact(self, tokens: int, vectors: int, *, accumulators: int, from_panel: bool) -> Microkernel:
        dot = self.isa.cheapest_dot(tokens, self.most_depth)
        chunk = self._chunk_for_one_token(dot) if tokens == 1 and not from_panel else dot.depth
        regrouped = from_panel or chunk != self.stored_chunk
        terms = _TermPlanner(self.layout, self.isa, dot, chunk, self.group, from_panel, regrouped).terms(self.products)
        magic_biased = self._magic_bias_is_cheaper() and all(map(_suits_magic_bias, terms))
        vectors = self._in_whole_tiles(vectors)
        accumulators_per_vector = (tokens // dot.tokens) * (chunk // 4)
        if chunk == LANE128:
            accumulators //= 2  # each row's operands wait in registers of their own
        return Microkernel(
            dot=dot,
            chunk=chunk,
            tokens=tokens,
            vectors=vectors,
            pass_vectors=max(min(vectors, accumulators // accumulators_per_vector), 1),
            magic_biased=magic_biased,
            terms=tuple(map(_magic_biased, terms)) if magic_biased else terms,
        )

    def _chunk_for_one_token(self, dot: Dot) -> int:
        """It meets each operand once, so adding up a row's partial sums beats regrouping the operands."""
        return LANE128 if self._gains_along_k(dot) else max(dot.depth, self.stored_chunk)

    def _gains_along_k(self, dot: Dot) -> bool:
        """Where a tile is one row, a register of 128 bits can hold that row alone, and nothing is transposed."""
        operands = [product.operand for product in self.products if product.operand]
        scaled = digits_of(scale for product in self.products if product.operand for scale in product.scales)
        if self.layout.rows > 1 or self.isa.vector_bytes > LANE128 or dot.narrow:
            return False
        if any((1 << digit) < LANE128 for digit in scaled) or any(operand.has_codebook for operand in operands):
            return False
        along_k, across = (
            _operand_cost(self.layout, self.isa, operands, each) for each in (LANE128, self.stored_chunk)
        )
        return along_k.operations < 2 * across.operations

    def _in_whole_tiles(self, vectors: int) -> int:
        return _round_up(vectors, max(self.layout.rows // self.isa.lanes, 1))

    def _magic_bias_is_cheaper(self) -> bool:
        return self.isa.cheapest({True: {"magic_bias": 1, "float_subtract": 1}, False: {"zero": 1, "to_floats": 1}})


def _gains_by_rounding(gemm: Microkernel, products: Sequence[Product], chunk: int) -> bool:
    if gemm.dot.narrow:  # 16-bit sums have no room for the products of two whole bytes
        return False
    first, *others = gemm.terms
    if not others and (1 << len(first.factoring.inner)) >= RUN:  # the exact gemm is dot instructions alone already
        return False
    scaled = digits_of(scale for product in products for scale in product.scales)
    steady = all((1 << digit) >= chunk for digit in scaled)  # over the weights that an operand holds of a row
    return steady and any(product.operand for product in products)


def _at_least_cost(product: Product, isa: VectorIsa) -> Product:
    if product.operand is None:
        return product
    multiple = cheapest_multiple(product.operand, isa)
    return Product(product.coefficient / multiple, product.scales, product.operand.times(multiple))


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def _power_of_two_at_most(count: int) -> int:
    return 1 << (count.bit_length() - 1)


def _check_vectorisable(layout: Layout, products: Sequence[Product]) -> None:
    size = layout.format.block_size
    if size < LANE128:
        raise NotVectorisable("its blocks fill no register", f"use blocks of at least {LANE128} weights")
    if min(map(len, layout.planes)) < LANE128:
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


def _suits_magic_bias(term: DotTerm | SumTerm) -> bool:
    """Results are tiny until the end, so the scales must leave room below them: an f16 does."""
    factoring, kinds = term.factoring, [factor.array.kind for factor in term.factoring.floats]
    if factoring.scale or abs(factoring.coefficient) < 2**-16 or kinds not in (["f16"], []):
        return False
    magnitude = max(map(abs, term.operand.bounds)) if isinstance(term, DotTerm) else 0
    largest_sum = (magnitude * ACTIVATION_MAX) << len(factoring.inner)
    return largest_sum < MAGIC_BIAS_RANGE


def _magic_biased(term: DotTerm | SumTerm) -> DotTerm | SumTerm:
    if isinstance(term, SumTerm):
        return replace(term, sums=replace(term.sums, multiplier=1 / MAGIC_BIAS_STEPS))
    return replace(term, start=term.start and replace(term.start, addend=MAGIC_BIAS_BITS), summing=Summing.MAGIC_BIASED)


class _OperandCost(NamedTuple):
    shuffles: int
    operations: int  # in all


def _operand_cost(layout: Layout, isa: VectorIsa, operands: Sequence[Operand], chunk: int) -> _OperandCost:
    """Of gathering eight weights of a vector of rows in this chunk, or one chunk if that is longer."""
    build = Graph(isa)
    unpacker = Unpacker(Factors(build, layout, isa))
    results = []
    codebooks = [operand for operand in operands if any(map(is_fetched, operand.factors))]
    stored = [Operand.of(Factor(factor.array)) for operand in operands for factor in operand.factors]
    for operand in codebooks or stored:
        if chunk == LANE128:
            results += unpacker.sixteens(operand, 0, 0, range(chunk))
        elif chunk == 8:
            results += unpacker.eights(operand, 0, 0, range(8))
        else:
            results += [unpacker.fours(operand, 0, 0, range(first, first + 4)) for first in (0, 4)]
    operations = [value.operation.name for value in build.needed_for(results)]
    # A fetch puts its entries in any lanes, and takes about two operations for each.
    entries = sum(int(name.removeprefix("fetch")) for name in operations if name.startswith("fetch"))
    shuffles = sum(name == "shuffle" or name in WORD_SHUFFLES for name in operations)
    return _OperandCost(shuffles=0 if codebooks else shuffles, operations=len(operations) + 2 * entries)


@dataclass(frozen=True)
class _TermPlanner:
    layout: Layout
    isa: VectorIsa
    dot: Dot
    chunk: int
    group: int
    from_panel: bool
    regrouped: bool  # operands do not reach the instruction as they were decoded

    def terms(self, products: Sequence[Product]) -> tuple[DotTerm | SumTerm, ...]:
        planned: list[DotTerm | SumTerm] = []
        for term in products:
            if self.from_panel and not self.dot.narrow:  # larger operands would overflow 16-bit sums sooner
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
            largest = (magnitude * ACTIVATION_MAX * max(map(abs, scale.bounds))) << len(inner + middle)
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
        if not self.from_panel and lone and lone.table is None and lone.array.kind == "u" and high - low <= 127:
            return low, False  # as stored: one correction a sum is cheaper than one an operand
        return (0 if low >= -128 and high <= 127 else low + 128), self.dot.unsigned_weights

    def _dot_term(self, term: Product, operand: Operand) -> Iterator[DotTerm | SumTerm]:
        bias, sign_trick = self._bias(operand)
        magnitude = max(abs(bound - bias) for bound in operand.bounds)
        true_magnitude = max(map(abs, operand.bounds))
        factoring = self._factoring(term, max(magnitude, true_magnitude), self.isa.integer_scales)
        narrow_steps = self._narrow_steps(magnitude)
        steps = (1 << len(factoring.inner)) // 4
        term_for = partial(DotTerm, factoring, operand, bias, sign_trick=sign_trick, narrow_steps=narrow_steps)
        start = Sums("words", factoring.outer, factoring.middle, bias)
        widened = self._scales_while_widening() and self.chunk == self.dot.depth
        if widened and not sign_trick and narrow_steps < steps <= self._narrow_steps(true_magnitude):
            # With the bias back in them from the start, the 16-bit sums may wrap on the way, but end in range.
            yield term_for(replace(start, encoding="pairs"), narrow_steps=steps, summing=Summing.WIDENED)
        elif factoring.scale is None:
            yield term_for(start if bias else None, summing=Summing.UNSCALED)
        elif self._scales_while_widening():
            # There is no 32-bit sum before the scale, to start from the bias.
            yield term_for(None, summing=Summing.WIDENED if widened else Summing.SCALED)
            yield from [self._sum_term(Product(term.coefficient * bias, term.scales))] if bias else []
        elif bias:
            yield term_for(start, summing=Summing.SCALED)
        else:
            yield term_for(None, summing=self._scaled_from_zero())

    def _scales_while_widening(self) -> bool:
        at_once, one_by_one = {"as_shorts": 1, "short_dot_add": 1}, {"widen": 1, "multiply_add": 1}
        return self.dot.narrow and self.isa.cheapest({True: at_once, False: one_by_one})

    def _scaled_from_zero(self) -> Summing:
        """A panel can hold the differences of scales for nothing, which spares clearing the sums."""
        if self.dot.first or not self.from_panel:
            return Summing.SCALED
        return self.isa.cheapest({Summing.SCALED: {"zero": 1}, Summing.RUNNING: {"subtract": 0}})

    def _sum_term(self, term: Product) -> SumTerm:
        options: dict[SumTerm, Mapping[str, float]] = {}  # with what each costs for one sum
        exact = self._factoring(term, 1, True)
        if scale := exact.scale:
            largest_sum = ACTIVATION_MAX << len(exact.inner)
            if largest_sum <= INT16_MAX and exact.middle[0] in scale.array.digits[:2]:
                options[SumTerm(exact, Sums("shorts", exact.outer, exact.middle), 0)] = {"short_dot_add": 1 / 2}
            fits_planes = largest_sum <= (127 << PLANE_SHIFT) and scale.bounds[1] <= 127
            if fits_planes and not self.dot.unsigned_weights and (1 << len(exact.middle)) >= 4 * self.group:
                steps = self._narrow_steps(max(map(abs, scale.bounds)))
                options[SumTerm(exact, Sums("planes", exact.outer, exact.middle), steps)] = {self.dot.adding: 2 / 4}
        in_floats = self._factoring(term, 1, False)
        options[SumTerm(in_floats, Sums("floats", in_floats.outer, ()), 0)] = {"to_floats": 1, "float_multiply_add": 1}
        return self.isa.cheapest(options)

    def _narrow_steps(self, magnitude: int) -> int:
        """How many instructions a sum survives, with weights of this size."""
        largest_step = self.dot.products_per_sum * max(magnitude, 1) * ACTIVATION_MAX
        return self.dot.sum_type.greatest // largest_step

"""The instructions and register tiles of a product on floats, and the arguments that its functions share."""

from dataclasses import dataclass

from layoutc.compiler.attention.cache_types import PIECE
from layoutc.compiler.attention.sums import scalars_at_once
from layoutc.compiler.ir.body import indices
from layoutc.compiler.ir.nodes import Address, Index, Variable, apply
from layoutc.compiler.ir.operations import LANE128
from layoutc.compiler.ir.types import Type
from layoutc.compiler.model import Layout
from layoutc.compiler.targets.element_types import ElementType
from layoutc.compiler.targets.target import Dot, VectorIsa
from layoutc.compiler.vector.activations import CACHE_LINE
from layoutc.compiler.vector.nest import FEWEST_ROUNDED
from layoutc.compiler.vector.plan import RUN

Y, Y_INDEX = Variable("y", Type.FLOAT_OUTPUT), Variable("y_index", Type.INDICES)
W, ACT = Variable("w", Type.ANY_INPUT), Variable("act", Type.ANY_INPUT)
Y_STRIDE, K = indices("y_stride k")
JOB = Y, Y_STRIDE, Y_INDEX, W, ACT, K  # the first parameters of the loops
_FEWEST_GEMM_TOKENS = 24  # for fewer, filling a panel costs more than it saves
_MOST_TOKENS, _MOST_DEPTH = 2, 8  # that any instruction takes


def token_bytes(k: Index) -> Index:
    """Room for f32, and a line more, so that the tokens of a register tile fall in different sets of the cache.

    A group of two narrower tokens fits that room too, so a lone last token can fill its group.
    """
    return k * 4 + CACHE_LINE


def activations(token: Index, offset: Index = 0) -> Address:
    return Address(apply("for_reading", ACT), token * token_bytes(K) + offset)


def results(token: Index, row: Index = 0) -> Address:
    return Address(apply("for_writing", Y), (apply("indexed", Y_INDEX, token) * Y_STRIDE + row) * 4)


@dataclass(frozen=True)
class Operands:
    """What a microkernel multiplies, and so how weights lie in its panel, and activations in memory.

    Both are cut into spans of k. With int8, a span is a run, and starts with its scales. The tokens of a group
    alternate every word.
    """

    isa: VectorIsa
    dot: Dot | None  # or multiply-adds of f32

    @property
    def element(self) -> ElementType:
        return self.dot.activation_type if self.dot else ElementType.F32

    @property
    def mnemonic(self) -> str:
        return self.dot.mnemonic if self.dot else "FMA"

    @property
    def multiply_adds(self) -> float:
        """In one issue slot."""
        return self.isa.lanes * (self.dot.products_per_sum / self.dot.cost if self.dot else 1)

    @property
    def act_format(self) -> str:
        return f"{self.element} in groups of {self.group}{', with sums' * self.is_unsigned}"

    @property
    def rounds(self) -> bool:
        return not self.element.is_float

    @property
    def is_unsigned(self) -> bool:
        return self.dot is not None and self.dot.unsigned_weights

    @property
    def value_bytes(self) -> int:
        return self.element.bits // 8

    @property
    def depth(self) -> int:
        """The values of a row, or of a token, that one instruction takes: a word."""
        return self.dot.depth if self.dot else 1

    @property
    def group(self) -> int:
        return self.dot.tokens if self.dot else 1

    @property
    def steps(self) -> int:
        """The words of a token that one load brings, where instructions can pick among them."""
        if self.dot is None:
            return scalars_at_once(self.isa)
        return LANE128 // (self.depth * self.value_bytes) if self.isa.by_lane(self.dot) else 1

    @property
    def rows(self) -> int:
        """Of gemm's register tile. Its sums leave room for these, and for the activations."""
        return self.isa.registers // 8 // self.group * self.isa.lanes

    @property
    def tokens(self) -> int:
        """Likewise. Each needs a register of its own, unless its words are broadcast from memory."""
        return 6 if self.steps == self.group == 1 else 4 * self.group

    @property
    def fewest_tokens(self) -> int:
        """For gemm. An instruction that takes two tokens repays the panel once the register tile is half full."""
        return FEWEST_ROUNDED if self.rounds else self.tokens // 2 if self.group > 1 else _FEWEST_GEMM_TOKENS

    @property
    def span(self) -> int:
        """The values of k that gemm sums afresh. In f32, a dot product along the lanes rounds as often for k = 1024."""
        return RUN if self.dot else 1024 // self.isa.lanes

    @property
    def row_scales_bytes(self) -> int:
        return 4 * self.rows if self.rounds else 0

    @property
    def token_scales_bytes(self) -> int:
        """A scale for each token of the group, and then what each one's sums start from."""
        return LANE128 if self.rounds else 0

    def in_panel(self, k: Index) -> Index:
        """Where the span that starts at k lies, in a register tile of rows."""
        return k // self.span * (self.row_scales_bytes + self.span * self.value_bytes * self.rows)

    def in_group(self, k: Index) -> Index:
        """And in a group of tokens."""
        return k // self.span * (self.token_scales_bytes + self.span * self.value_bytes * self.group)


@dataclass(frozen=True)
class FloatPlan:
    layout: Layout
    isa: VectorIsa
    prefetch_level: int

    @property
    def element(self) -> ElementType:
        return ElementType[self.layout.format.arrays[0].kind.upper()]

    @property
    def is_paired(self) -> bool:
        """Two neighbours along k share 32 bits."""
        first, second = self.layout.address[self.layout.format.arrays[0].name][0, :2, 0].tolist()
        return self.element.bits == 16 and bool(second == first + 16)

    @property
    def gemv(self) -> Operands:
        """Along one row, any dot instruction serves. Across rows, it must find its pairs side by side."""
        dot = self.isa.cheapest_dot(1, _MOST_DEPTH, self.element) if self.isa.dots_for(self.element) else None
        fits = self.layout.is_in_order or (self.is_paired and dot and dot.weights.startswith("k0"))
        return Operands(self.isa, dot if fits else None)

    @property
    def gemm(self) -> Operands:
        """The panel is converted once, so there a dot instruction must do more than a multiply-add."""
        if not self.isa.dots_for(self.element):
            return Operands(self.isa, None)
        dot = self.isa.cheapest_dot(_MOST_TOKENS, _MOST_DEPTH, self.element)
        return Operands(self.isa, dot if dot.products_per_sum > dot.cost else None)

    @property
    def rounded(self) -> Operands | None:
        """For `--fast`."""
        if self.element is ElementType.F32:
            return None  # a model keeps in f32 what must not be rounded, such as the experts' router
        return Operands(self.isa, self.isa.cheapest_dot(_MOST_TOKENS, _MOST_DEPTH)) if self.isa.has_byte_dots else None

    @property
    def streams(self) -> int:
        """Of gemv, each of one tile: four rows, or four vectors of them."""
        return 4 if self.layout.is_in_order else max(4 * self.isa.lanes // self.layout.rows, 1)

    @property
    def gemv_tokens(self) -> int:
        if not (self.isa.dots or self.layout.is_in_order):
            return 1  # plain C's shuffles take very long to compile
        return min(Operands(self.isa, None).tokens, self.isa.registers // 5)

    @property
    def text(self) -> str:
        gemv, gemm = (f"{each.mnemonic} on {each.element} activations" for each in (self.gemv, self.gemm))
        return f"sums in f32\ngemv: {gemv}\ngemm: {gemm}, {self.gemm.rows} rows of a panel x {self.gemm.tokens} tokens"

    def bytes_of(self, k: Index) -> Index:
        return k * (self.layout.format.block_bytes // PIECE)

    def weights(self, row: Index) -> Address:
        """`row` starts a tile."""
        return Address(apply("for_reading", W), self.bytes_of(row * K))

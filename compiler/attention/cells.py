"""A piece of a cell as registers of floats, from its format's formula and addresses."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

from layoutc.compiler.attention.cache_types import PIECE
from layoutc.compiler.attention.plan import has_blocks, piece_start
from layoutc.compiler.ir.graph import Graph
from layoutc.compiler.ir.nodes import Address, Index, Node, Value
from layoutc.compiler.ir.operations import LANE128
from layoutc.compiler.model import Array, Factor, Layout, Term
from layoutc.compiler.targets.target import VectorIsa
from layoutc.compiler.vector.factors import Factors, fits_byte
from layoutc.compiler.vector.floats import multiply_add
from layoutc.compiler.vector.gather import ZERO, Element, Field, Place, tile_pointer

_LOADS = {"f16": "load_halves", "bf16": "load_bfloats", "f32": "load"}
_BROADCASTS = {"f16": "broadcast_half", "f32": "broadcast_float"}


def piece_offset(layout: Layout, dim: Index, size: Index) -> Index:
    """Where the piece that starts at this dim lies, in a row of `size` values."""
    piece_bytes = layout.format.block_bytes
    return dim // PIECE * piece_bytes if has_blocks(layout) else piece_start(dim, size) * (piece_bytes // PIECE)


class Cells(Factors):
    """The pointer w0 addresses a piece of cell 0, w1 one of cell 1, and so on."""

    def __init__(self, build: Graph, layout: Layout, isa: VectorIsa) -> None:
        assert layout.rows == 1 and layout.format.block_size == PIECE
        super().__init__(build, layout, isa)

    def floats(self, cell: int, vector: int) -> Node:
        """The values from `vector` * lanes on."""
        total: Node | None = None
        for term in sorted(self.layout.format.terms, key=lambda term: len(term.factors)):
            *scales, last = self._registers(term, cell, vector * self.isa.lanes)
            if not scales:
                total = last if total is None else self.build("float_add", total, last)
                continue
            scale = reduce(lambda a, b: self.build("float_multiply", a, b), scales)
            total = multiply_add(self.build, self.isa, total, scale, last)
        assert total is not None
        return total

    def integers(self, bias: int, sources: Sequence[tuple[int, int]]) -> Value:
        """The factor that differs from value to value, plus `bias`.

        Each 128-bit lane takes 16 values from its source: a cell, and the first k.
        """
        (factor,) = (each for term in self.layout.format.terms for each in term.factors if each.array.per_weight)
        assert fits_byte(factor), "a cache type's integers fit a byte"
        return self.bytes_of(factor, -bias, [Element(cell, k + each) for cell, k in sources for each in range(LANE128)])

    def block_scales(self, cells: Sequence[int]) -> list[Value]:
        """The rest of each term, first of the one that has `integers`. The cells share the lanes evenly."""
        lanes, scales = [cell for cell in cells for _ in range(self.isa.lanes // len(cells))], []
        for term in sorted(self.layout.format.terms, key=lambda t: not any(f.array.per_weight for f in t.factors)):
            registers = [self.build("splat_float", float(term.coefficient))] if term.coefficient != 1 else []
            for array in (factor.array for factor in term.factors if not factor.array.per_weight):
                assert array.kind == "f16" and not array.digits, "a cache type's block has one f16 for each scale"
                alone = self.build("broadcast_half", self._address(array, cells[0], 0))
                registers.append(alone if len(cells) == 1 else self.halves(array, lanes, 0))
            scales.append(reduce(lambda a, b: self.build("float_multiply", a, b), registers))
        return scales

    def _registers(self, term: Term, cell: int, k: int) -> list[Value]:
        """The term's factors. Those that all the piece's registers share come first, so their product is shared too."""
        coefficient, registers = term.coefficient, []
        for factor in sorted(term.factors, key=lambda factor: factor.array.per_weight):
            array = factor.array
            if array.is_float:
                loaded = self.build(
                    (_LOADS if array.digits else _BROADCASTS)[array.kind], self._address(array, cell, k)
                )
                registers.append(self.build("as_floats", loaded) if loaded.operation.name == "load" else loaded)
            else:
                # A signed byte goes to the top of its lane, which keeps its sign and saves a shift.
                signed = factor.bounds[0] < 0
                registers.append(self._widened(factor, cell, k, 3 * signed))
                coefficient /= 2 ** (24 * signed)
        return registers if coefficient == 1 else [self.build("splat_float", float(coefficient)), *registers]

    def _address(self, array: Array, cell: int, k: int) -> Address:
        bits = self.layout.address[array.name][0, k : k + self.isa.lanes if array.digits else k + 1].ravel().tolist()
        in_order = bits == list(range(bits[0] // 8 * 8, bits[-1] + 1)) and not self.layout.inverted[array.name].any()
        assert in_order, "a cache type's floats lie in order, in whole bytes"
        return Address(tile_pointer(cell), bits[0] // 8)

    def _widened(self, factor: Factor, cell: int, k: int, byte: int) -> Value:
        assert fits_byte(factor), "a cache type's integers fit a byte"
        sixteen = [Element(cell, k - k % LANE128 + each) for each in range(LANE128)]
        values = self.bytes_of(factor, 0, sixteen * (self.isa.vector_bytes // LANE128))
        index = (k % LANE128 + lane if each == byte else ZERO for lane in range(self.isa.lanes) for each in range(4))
        return self.build("to_floats", self.build("shuffle", values, self.build.constant(index)))

    def load(self, windows: list[Place]) -> Value:
        if len(windows) > 1 and len(set(windows)) == 1:
            return self.build("broadcast16", Address(tile_pointer(windows[0].tile), windows[0].offset))
        return super().load(windows)

    def combined(self, fields: Sequence[Field]) -> Value:
        """Neighbours' single bits often lie side by side, where each would take a shift of its own."""
        by_bits: dict[int, list[Field]] = defaultdict(list)
        for field in fields:
            by_bits[max(field.masks)].append(field)
        registers = []
        for bits, alike in by_bits.items():
            single = bits.bit_count() == 1 and len(alike) > 2 and all({*each.masks} <= {0, bits} for each in alike)
            registers.append(self._spread(alike, bits.bit_length() - 1) if single else super().combined(alike))
        return reduce(lambda a, b: self.build("or", a, b), registers)

    def _spread(self, fields: Sequence[Field], bit: int) -> Value:
        """Adding 128 - mask to a masked byte carries its bit to the top, whichever it was."""
        build, masks = self.build, [0x80] * self.isa.vector_bytes
        for field in fields:
            for lane in field.places:
                masks[lane] = 1 << bit + field.shift
        fetched, _ = self.fetch({lane: place for field in fields for lane, place in field.places.items()})
        top = build("add8", build("and", fetched, build.constant(masks)), build.constant(0x80 - mask for mask in masks))
        shifted = build(f"shift_right{self.shifted_bits}", top, 7 - bit) if bit < 7 else top
        return build("and", shifted, build.constant([1 << bit] * len(masks)))

"""The layout of quantised activations, which the plan asks for, and the quantiser that writes it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from layoutc.compiler.vector.digits import Digits, positions, without

PLANE_SHIFT = 7  # a sum is 128 * high + low, and both fit a signed byte


@dataclass(frozen=True)
class Sums:
    """Sums of a block's activations, one for each position of `outer` and, within it, of `inner`.

    words: int32, times `multiplier`, plus `addend`. floats: f32, times `multiplier`. shorts: int16.
    pairs: two int16, times `multiplier`: over the lower pair of every four activations, and over the upper.
    planes: high bytes, then low ones, for each `outer`.
    """

    encoding: Literal["words", "pairs", "floats", "shorts", "planes"]
    outer: Digits
    inner: Digits
    multiplier: float = 1
    addend: int = 0

    @property
    def size(self) -> int:
        return (4 if self.encoding in ("words", "pairs", "floats") else 2) << len(self.outer + self.inner)

    def number(self, outer_k: int, inner_k: int) -> int:
        return positions(self.outer).index(outer_k) << len(self.inner) | positions(self.inner).index(inner_k)

    def plane(self, outer_k: int, low: bool) -> int:
        """The index of a plane's first byte."""
        return 2 * self.number(outer_k, 0) + (low << len(self.inner))


@dataclass(frozen=True)
class Activations:
    """A group of tokens is stored block by block: int8 values, then sums, then the f32 scale.

    The tokens of a group alternate every eight bytes in values and planes, and every word elsewhere.
    """

    block_size: int
    group: int
    alignment: int  # of each block
    sums: tuple[Sums, ...]

    @staticmethod
    def holding(block_size: int, group: int, alignment: int, sums: Iterable[Sums]) -> "Activations":
        # Planes are loaded like the values, in aligned vectors, so they come first.
        ordered = sorted(dict.fromkeys(sums), key=lambda each: each.encoding != "planes")
        return Activations(block_size, group, alignment, tuple(ordered))

    def offset(self, sums: Sums | None) -> int:
        """Where these sums start in a block; for None, the scale."""
        earlier = self.sums if sums is None else self.sums[: self.sums.index(sums)]
        return self.group * (self.block_size + sum(max(s.size, 16 * (s.encoding == "planes")) for s in earlier))

    @property
    def block_bytes(self) -> int:
        return -(-(self.offset(None) + 4 * self.group) // self.alignment) * self.alignment

    def byte(self, index: int) -> int:
        """Where the first token's byte `index` stands in values or planes."""
        return index // 8 * 8 * self.group + index % 8

    def word(self, sums: Sums, number: int) -> int:
        return self.offset(sums) + 4 * self.group * number


def emit_quantize_block(activations: Activations) -> str:
    """C that quantises one block of one token into `copies` places of its group, from `place` on."""
    granule = 1 << min([4, *(digit for sums in activations.sums for digit in sums.outer + sums.inner)])
    each_copy = "for (int token = place; token < place + copies; token++) {"
    if activations.group == 1:
        store = ["memcpy(block + k, &q, 16);"]
    else:
        halves = (f"    memcpy(block + 2 * k + 8 * token + {16 * i}, (const char *)&q + {8 * i}, 8);" for i in (0, 1))
        store = [each_copy, *halves, "}"]
    summed = {"sums": "q"} if activations.sums else {}
    if any(sums.encoding == "pairs" for sums in activations.sums):
        summed["upper_sums"] = "upper_pairs(q)"
    declare = [f"int32_t {name}[BLOCK_SIZE / {granule}] = {{0}};" for name in summed]
    add_up = [
        f"{name}[k / 16] = sum16({values});" if granule == 16 else f"add_up({name}, k, {granule}, {values});"
        for name, values in summed.items()
    ]
    lines = [
        "const float largest = largest_magnitude(x, BLOCK_SIZE);",
        "const int negligible = largest < 0x1p-120f; /* 127 / largest could overflow */",
        "const float factor = negligible ? 0 : 127 / largest;",
        *declare,
        "#pragma GCC unroll 16",
        "for (int k = 0; k < BLOCK_SIZE; k += 16) {",
        *(f"    {line}" for line in ["const bytes16 q = round16(x + k, factor);", *store, *add_up]),
        "}",
        each_copy,
        *(f"    {line}" for sums in activations.sums for line in _write_sums(activations, sums, granule)),
        f"    write_float(block + {activations.offset(None)} + 4 * token, negligible ? 0 : largest / 127);",
        "}",
    ]
    signature = "quantize_block(uint8_t *block, int place, int copies, const float *x)"
    body = "".join(f"    {line}\n" for line in lines)
    return f"__attribute__((always_inline)) static inline void {signature} {{\n{body}}}\n"


def _write_sums(activations: Activations, sums: Sums, granule: int) -> Iterator[str]:
    summed = without(range(granule.bit_length() - 1, activations.block_size.bit_length() - 1), sums.outer, sums.inner)
    start = activations.offset(sums)
    for outer_k in positions(sums.outer):
        for index, inner_k in enumerate(positions(sums.inner)):
            granules = [(outer_k | inner_k | k) // granule for k in positions(summed)]
            total, upper = (" + ".join(f"{name}[{each}]" for each in granules) for name in ("sums", "upper_sums"))
            number = sums.number(outer_k, inner_k)
            word = f"block + {activations.word(sums, number)} + 4 * token"
            if sums.encoding == "words":
                yield f"write32({word}, {sums.addend} + {sums.multiplier} * ({total}));"
            elif sums.encoding == "pairs":
                yield f"write16({word}, (int16_t)({sums.multiplier} * ({total} - ({upper}))));"
                yield f"write16({word} + 2, (int16_t)({sums.multiplier} * ({upper})));"
            elif sums.encoding == "floats":
                yield f"write_float({word}, (float){sums.multiplier} * (float)({total}));"
            elif sums.encoding == "shorts":
                yield f"write16(block + {start + 2 * number}, (int16_t)({total}));"
            else:
                high, low = (start + activations.byte(sums.plane(outer_k, low) + index) for low in (False, True))
                yield f"write_planes(block + 8 * token, {high}, {low}, {total});"

"""Random formats and layouts, as text. Each is legal, and depends only on its seed.

`tame` ones have the shape that dot-product instructions need; the others use every freedom of the language.
"""

import random
from dataclasses import dataclass

from hypothesis import strategies as st

from layoutc.compiler.language import parse
from layoutc.compiler.language.builtin import source_layouts
from layoutc.compiler.model import Array, Format

SEEDS = st.integers(0, 2**32 - 1)
_NAMES = (
    "alpha",
    "base",
    "code",
    "gain",
    "k",
    "level",
    "r0",
    "rows",
    "shift",
    "step",
    "T",
    "type",
    "value",
    "w",
    "zero",
)


def layout_texts(rows=(2, 4, 8)):
    """A long-form layout of a built-in format."""
    return SEEDS.map(lambda seed: random_builtin_layout(seed, rows))


def shorthand_texts(tame=True, rows=(4, 8), chunks=(4, 8)):
    """A new format, and last a shorthand for it."""
    return st.builds(random_shorthand, SEEDS, st.sampled_from(rows), st.sampled_from(chunks), st.just(tame))


def wild_texts(rows=(2, 4, 8)):
    """A new format, and last a long-form layout of it."""
    return SEEDS.map(lambda seed: random_wild_layout(seed, rows))


def last_layout(text):
    return parse(text, "random.layout")[-1]


def random_builtin_layout(seed, rows=(2, 4, 8)):
    rng = random.Random(seed)
    source = rng.choice(list(source_layouts().values()))
    return random_layout(rng, source.format, rng.choice(rows), "shuffled")


def random_shorthand(seed, rows, chunk, tame=True):
    return f"{random_format(seed, tame)}layout novel_x{rows} = interleave Novel rows {rows} chunk {chunk};\n"


def random_wild_layout(seed, rows=(2, 4, 8)):
    rng = random.Random(seed)
    text = random_format(seed, tame=False)
    return text + random_layout(rng, last_layout(text).format, rng.choice(rows), "shuffled")


def random_codebook_layout(seed):
    """The shorthand, or any order at all."""
    rng, text = random.Random(seed), random_format(seed, True, _CodebookFormatMaker)
    if rng.random() < 0.3:
        return text + random_layout(rng, last_layout(text).format, rng.choice((2, 4, 8)), "shuffled")
    return f"{text}layout novel_x = interleave Novel rows {rng.choice((4, 8, 16))} chunk {rng.choice((4, 8))};\n"


def codebook_text(rng, name, levels, width, bits):
    rows = ["".join(f"{rng.randrange(len(levels)):x}" for _ in range(width)) for _ in range(1 << bits)]
    rows[0] = "01" + rows[0][2:]  # a codebook of signs needs both
    return f"table {name} of {' '.join(map(str, levels))} = {' '.join(rows)};"


def random_format(seed, tame=False, make=None):
    rng = random.Random(seed)
    k_digits = rng.randint(5, 8) if tame else rng.randint(3, 8)
    maker = (make or _FormatMaker)(rng, k_digits, tame, rng.sample(_NAMES, len(_NAMES)))
    formula = maker.formula()
    if spare := -sum(array.bits << len(array.digits) for array in maker.arrays) % 8:
        maker.arrays += (Array("spare", "u", spare, ()),)
    format = Format("Novel", 1 << maker.k_digits, tuple(rng.sample(maker.arrays, len(maker.arrays))), ())
    members = [*map(_declaration, format.arrays), *maker.tables, f"value = {formula};"]
    head = f"format Novel[{format.block_size}] {{\n" + "".join(f"  {member}\n" for member in members) + "}\n"
    return head + random_layout(rng, format, 1, "novel")


def _declaration(array):
    digits = " ".join(f"k{digit}" for digit in array.digits)
    return f"{array.kind}{'' if array.is_float else array.bits} {array.name}" + (f" [{digits}];" if digits else ";")


@dataclass
class _FormatMaker:
    rng: random.Random
    k_digits: int
    tame: bool
    names: list
    arrays: tuple = ()
    tables: tuple = ()

    def formula(self):
        terms = [self._term(self._weights())]
        if not self.tame and self.rng.random() < 0.3:
            terms.append(self._term(self._weights()))
        if self.rng.random() < 0.5:
            terms.append(self._term())
        if not self.tame and self.rng.random() < 0.15:
            terms.append("0.25")
        return terms[0] + "".join(f" {self.rng.choice('+-')} {term}" for term in terms[1:])

    def _term(self, *factors):
        rng = self.rng
        kind, bits = rng.choice([("f16", 16)] * 3 + [("bf16", 16), ("f32", 32), ("e8m0", 8)])
        factors = [*factors, self._array(kind, bits, self._scale_digits() if rng.random() < 0.2 else ())]
        if rng.random() < 0.6:
            factors.append(self._integer(rng.randint(2, 7 if self.tame else 9), self._scale_digits()))
        if rng.random() < 0.2:
            factors.append(rng.choice(["0.5", "2"] if self.tame else ["0.5", "2", "3"]))
        return "*".join(rng.sample(factors, len(factors)))

    def _weights(self):
        digits = range(self.k_digits)
        if self.tame:
            return self._integer(self.rng.randint(1, 8), digits)
        if self.rng.random() < 0.2:
            digits = [0, *self._some(digits[1:])]
        return self._integer(self.rng.choice([1, 2, 3, 4, 5, 6, 7, 8, 9, 12]), digits)

    def _scale_digits(self):
        if self.tame or self.rng.random() < 0.5:
            return range(self.rng.randint(min(4, self.k_digits), self.k_digits), self.k_digits)
        return self._some(range(1, self.k_digits))

    def _some(self, digits):
        return [digit for digit in digits if self.rng.random() < 0.5]

    def _integer(self, bits, digits):
        rng = self.rng
        kind = "i" if rng.random() < 0.25 else "u"
        text = self._array(kind, bits, digits)
        if kind == "u" and bits <= (4 if self.tame else 6) and rng.random() < 0.3:
            bound = 127 if self.tame else 300
            entries = " ".join(str(rng.randint(-bound, bound)) for _ in range(1 << bits))
            self.tables += (f"table {text}_codebook = {entries};",)
            text = f"{text}_codebook[{text}]"
        elif kind == "u" and rng.random() < 0.6:
            text = f"({text} - {1 << bits - 1})"
        return f"({text} + {rng.randint(1, 9)})" if not self.tame and rng.random() < 0.2 else text

    def _array(self, kind, bits, digits):
        self.arrays += (Array(self.names.pop(), kind, bits, tuple(digits)),)
        return self.arrays[-1].name


class _CodebookFormatMaker(_FormatMaker):
    def _weights(self):
        rng = self.rng
        bound, least = rng.choice([3, 40, 127]), rng.choice([0, -1])
        text = self._codebook([rng.randint(least * bound, bound) for _ in range(rng.randint(2, 16))], 10)
        match rng.randrange(5):
            case 0:
                return f"{text}*{self._codebook([-1, 1], 7, gaps=False)}"
            case 1:
                self.tables += (f"table sign = {rng.choice(['1 -1', '-1 1'])};",)
                return f"{text}*sign[{self._array('u', 1, range(self.k_digits))}]"
            case 2:
                return f"({text} + {rng.choice([1, 2, 0.5])}*{self._codebook([-2, 0, 1], 6)})"
            case 3:
                return f"({text} + 0.25*(1 - 2*{self._array('u', 1, range(rng.randint(2, 4), self.k_digits))}))"
        return text

    def _codebook(self, levels, most_bits, gaps=True):
        """Mostly a row for each chunk of weights. Else its numbers lie far apart, and some weights lie outside it."""
        rng, bits = self.rng, self.rng.randint(1, most_bits)
        if rng.random() < 0.75 or not gaps:
            chunk_digits = rng.randint(1, 4)
            digits, column, width = range(chunk_digits, self.k_digits), f"k{chunk_digits - 1}:0", 1 << chunk_digits
        else:
            digits, column, width = range(self.k_digits - 2), f"k{self.k_digits - 1}:{self.k_digits - 2} - 1", 2
        index = self._array("u", bits, digits)
        self.tables += (codebook_text(rng, f"{index}_codebook", levels, width, bits),)
        return f"{index}_codebook[{index}][{column}]"


def random_layout(rng, format, rows, name):
    """Cuts each array along bits and digits, then shuffles the pieces and nests those that share digits."""
    row_digits = [f"r{digit}" for digit in range(rows.bit_length() - 1)]
    pairs = [
        pair
        for array in format.arrays
        for pair in _cut(rng, array, row_digits + [f"k{digit}" for digit in array.digits])
    ]
    sections = "".join(f"  part{number}: {item};\n" for number, item in enumerate(_arrange(rng, pairs)))
    return f"layout {name} of {format.name} rows {rows} {{\n{sections}}}\n"


def _cut(rng, array, digits):
    """Pairs of a piece and the digits that it must still be repeated over."""
    cuts = sorted(rng.sample(range(1, array.bits), min(rng.choice([0, 0, 1, 2]), array.bits - 1)))
    for low, high in zip([0, *cuts], [*cuts, array.bits], strict=True):
        pinned = rng.choice(digits) if digits and rng.random() < 0.3 else None
        for pin in [f"@{pinned}=0", f"@{pinned}=1"] if pinned else [""]:
            xor = f"^{rng.randrange(1 << high - low)}" if rng.random() < 0.2 else ""
            yield f"{array.name}{pin}.{high - 1}:{low}{xor}", [digit for digit in digits if digit != pinned]


def _arrange(rng, pairs):
    pairs = rng.sample(pairs, len(pairs))
    while pairs:
        count = rng.choice([1, 1, 2, 3])
        group, pairs = pairs[:count], pairs[count:]
        shared = [digit for digit in group[0][1] if all(digit in digits for _, digits in group) and rng.random() < 0.7]
        inner = [_repeated(rng, [d for d in digits if d not in shared], piece) for piece, digits in group]
        yield _repeated(rng, shared, f"{{ {' '.join(inner)} }}")


def _repeated(rng, digits, item):
    return f"[{' '.join(rng.sample(digits, len(digits)))}] {item}" if digits else item

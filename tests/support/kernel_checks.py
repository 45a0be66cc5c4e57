"""What every kernel must get right, as checks on a harness Machine. Also a debugging tool:

python -m tests.support.kernel_checks LAYOUT TARGET [gcc|clang|zig] [--sanitize] [--simde]

LAYOUT is a layout file, a built-in layout's name, FORMAT (its default layout) or FORMAT:ROWS:CHUNK.
"""

import sys
from dataclasses import replace

import numpy as np

from layoutc.compiler import reference
from layoutc.compiler.language import interleave
from layoutc.compiler.language.builtin import source_layouts
from layoutc.compiler.targets import TARGET_NAMES, target_named
from layoutc.runtime.check import weight_limits, within_rounding
from layoutc.runtime.hardware.defaults import default_layout
from layoutc.runtime.sources import read_layout
from tests.support.harness import Machine

VECTOR_TARGETS = [name for name in TARGET_NAMES if target_named(name).isa]
TOKEN_COUNTS = (*range(1, 10), 15, 17, 19, 33)
MANY = 19  # tokens that take the path for many, and leave a remainder


def layout_named(name, target):
    format, *factors = name.split(":")
    source = next((each for each in source_layouts().values() if each.format.name == format), None)
    if source is None:
        return read_layout(name)
    if not factors:
        return default_layout(source, target)
    return interleave(source, *map(int, factors))


class Case:
    """Weights and activations with the reference's answer. Random, unless given."""

    def __init__(self, layout, rows, k, tokens, *, exact=False, blocks=None, x=None):
        rng = np.random.default_rng([rows, k, tokens])
        self.layout, self.rows, self.k, self.exact = layout, rows, k, exact
        self.blocks = reference.random_blocks(layout, rows, k, rng, exact) if blocks is None else blocks
        if x is None:
            x = whole_activations(layout, tokens, k, rng) if exact else rng.standard_normal((tokens, k), np.float32)
            if layout.format.is_floats:  # so that an instruction on 16 bits rounds none
                x = (x.view("u4") & 0xFFFF0000).view("f4")
        self.x, self.packed = x, reference.pack(layout, self.blocks)
        self.y = reference.matmul(layout, self.blocks, x)
        self.limits = weight_limits(layout, self.blocks)
        self.sizes = np.abs(x) @ self.limits.T

    def expect(self, y, what):
        """`y` is the answer for the first tokens."""
        wanted, sizes = self.y[: len(y)], self.sizes[: len(y)] * (not self.exact)
        if not within_rounding(y, wanted, sizes):
            wrong = [at for at in np.ndindex(y.shape) if not within_rounding(y[at], wanted[at], sizes[at])]
            raise AssertionError(
                f"{what}, rows={self.rows} k={self.k} tokens={len(y)} exact={self.exact}: {len(wrong)} of {y.size} "
                f"are wrong; (token, row) {wrong[0]} is {y[wrong[0]]}, not {wanted[wrong[0]]}; then {wrong[1:8]}"
            )

    def run(self, machine, what="matmul", token_counts=None):
        for tokens in token_counts or [len(self.x)]:
            self.expect(machine.matmul(self.packed, self.x[:tokens]), f"{machine}: {what}")


def whole_activations(layout, tokens, k, rng):
    """Small integers and one of 127 under each scale, so that quantising changes nothing and sums stay small."""
    x = rng.integers(-2, 3, (tokens * k // layout.format.act_scale_span, layout.format.act_scale_span))
    x[np.arange(len(x)), rng.integers(0, x.shape[1], len(x))] = rng.choice((-127, 127), len(x))
    return x.reshape(tokens, k).astype(np.float32)


def with_patterns(layout, blocks, patterns):
    """The blocks, with every element of the named arrays set to a bit pattern."""
    source = layout.source or layout
    bits = np.unpackbits(blocks.reshape(-1, layout.format.block_bytes), axis=1, bitorder="little")
    for name, pattern in patterns.items():
        address = source.address[name][0]
        bits[:, address] = (pattern >> np.arange(address.shape[-1]) & 1) ^ source.inverted[name][0]
    return np.packbits(bits, axis=1, bitorder="little").reshape(blocks.shape)


def odd_rows(machine):
    """An odd count of tiles, with one whole step of rows and a remainder."""
    return (machine.facts.row_step // machine.layout.rows + 1 | 1) * machine.layout.rows


def check_repacking(machine):
    layout = machine.layout
    for tiles, count, prefix in ((1, 1, ""), (3, 3, ""), (2, 2, "wide_")):
        blocks = np.random.default_rng(tiles).bytes(tiles * count * layout.tile_bytes)
        blocks = np.frombuffer(blocks, np.uint8).reshape(tiles * layout.rows, -1)
        packed = reference.pack(layout, blocks)
        assert np.array_equal(machine.pack(blocks, prefix), packed), f"{machine}: pack"
        assert np.array_equal(machine.unpack(packed, prefix), blocks), f"{machine}: unpack"


def check_lookups(machine):
    layout = machine.layout
    case = Case(layout, 2 * layout.rows, 3 * layout.format.block_size, 1)
    got = np.array([machine.dequantize_row(case.packed, row) for row in range(case.rows)])
    assert within_rounding(got, reference.dequantize(layout, case.blocks), case.limits), f"{machine}: dequantize_row"


def check_token_counts(machine):
    layout = machine.layout
    Case(layout, odd_rows(machine), 3 * layout.format.block_size, 33).run(machine, token_counts=TOKEN_COUNTS)


def check_shapes(machine):
    """One tile, odd counts of tiles and of blocks, and more tokens and more k than any panel holds."""
    layout, size = machine.layout, machine.layout.format.block_size
    for tiles, count in ((1, 1), (2, 5), (3, 18 if size <= 32 else 2)):
        Case(layout, tiles * layout.rows, count * size, MANY).run(machine, token_counts=(1, 2, 4, MANY))
    Case(layout, odd_rows(machine), size, 150).run(machine)
    Case(layout, odd_rows(machine), (2304 // size | 1) * size, MANY).run(machine, token_counts=(1, 3, MANY))


def check_exact_sums(machine):
    layout = machine.layout
    case = Case(layout, odd_rows(machine), 2 * layout.format.block_size, MANY, exact=True)
    case.run(machine, token_counts=(1, 2, 3, 4, 8, MANY))


def check_extremes(machine):
    """Every integer at an end of its range, against activations that all agree in sign: any narrow sum overflows."""
    layout, format = machine.layout, machine.layout.format
    rng, k = np.random.default_rng(0), 2 * format.block_size
    ends = {factor.array.name: _end_patterns(factor) for term in format.terms for factor in term.factors}
    per_weight = {factor.array.name: factor.per_weight and not factor.is_sign for factor in format.factors}
    blocks = np.concatenate(
        [
            with_patterns(
                layout,
                reference.random_blocks(layout, layout.rows, k, rng),
                {name: pair[choice[per_weight[name]]] for name, pair in ends.items() if pair},
            )
            for choice in np.ndindex(2, 2)
        ]
    )
    signs = np.array([np.ones(k), -np.ones(k), np.resize([1, -1], k), *rng.choice((-1, 1), (MANY - 3, k))], np.float32)
    for x in (signs, -signs):
        Case(layout, len(blocks), k, MANY, blocks=blocks, x=x).run(machine, "extreme values", (1, 2, 4, MANY))


def _end_patterns(factor):
    if factor.is_float:
        return ()
    if factor.reading:
        sums = factor.reading.codebook.rows.sum(axis=1)
        return int(np.argmin(sums)), int(np.argmax(sums))
    if factor.table is not None:
        return int(np.argmin(factor.table)), int(np.argmax(factor.table))
    return tuple(bound % (1 << factor.array.bits) for bound in replace(factor, offset=0).bounds)


def check_descriptor(machine):
    """As threads use it: ranges of tokens and of rows, each alone, with strides and indices."""
    layout, facts = machine.layout, machine.facts
    assert facts[1:4] == (layout.rows, layout.format.block_size, layout.format.block_bytes)
    assert facts.row_step % layout.rows == 0 and facts.token_step % facts.token_group == 0
    cut = -(-MANY // facts.token_step) * facts.token_step + facts.token_group
    rows, k = odd_rows(machine), 2 * layout.format.block_size
    tokens, rng = cut + 3, np.random.default_rng(0)
    case = Case(layout, rows, k, tokens)
    x_index, y_index = rng.permutation(tokens + 2)[:tokens], rng.permutation(tokens + 2)[:tokens]
    x = np.full((tokens + 2, k + 5), np.nan, np.float32)
    x[x_index, :k] = case.x
    ranges = (slice(0, cut), slice(cut, tokens))
    quantised = [
        machine.call("wide_quantize", machine.blank_activations(len(index), k), x, k + 5, index, len(index), k)
        for index in (x_index[each] for each in ranges)
    ]
    act = np.concatenate(quantised).view(type(quantised[0]))
    assert len(quantised[0]) % 64 == 0 and len(act) == machine.call("wide_act_size", tokens, k)

    untouched, stride = np.float32(-7), rows + 3
    blank = np.full((tokens + 2, stride), untouched)
    whole = machine.call("wide_matmul", blank, stride, y_index, case.packed, act, rows, tokens, k)
    in_order = machine.call("matmul", blank, stride, case.packed, act, rows, tokens, k)
    pieces = blank.copy()
    for some_tokens, its_act in zip(ranges, quantised, strict=True):
        for start, stop in ((0, layout.rows), (layout.rows, rows)):
            index, weights = y_index[some_tokens], reference.pack(layout, case.blocks[start:stop])
            pieces.reshape(-1)[start:] = machine.call(
                "wide_matmul", pieces.reshape(-1)[start:], stride, index, weights, its_act, len(weights), len(index), k
            )
    for what, y, index in (("indices", whole, y_index), ("ranges", pieces, y_index), ("stride", in_order, None)):
        written = np.arange(tokens) if index is None else index
        case.expect(y[written, :rows], f"{machine}: {what}")
        y[written, :rows] = untouched
        assert (y == untouched).all(), f"{machine}: {what}: wrote between the results"


def check_activations(machine):
    """Ties round to even; tiny, huge and empty blocks work; a NaN or an infinity spoils its own token alone."""
    layout, size = machine.layout, machine.layout.format.block_size
    rng = np.random.default_rng(0)
    x = rng.standard_normal((MANY, 2 * size), np.float32)
    x[:7] *= np.array([1e-4, 1e-3, 1e4, 1e-20, 1e15, 0, 1], np.float32)[:, None]
    x[6, :size] *= np.float32(2.0**-125)
    x[7] = rng.integers(-127, 127, 2 * size) + 0.5
    x[7, :: layout.format.act_scale_span] = 127
    x[8] *= np.repeat(10.0 ** rng.integers(-2, 3, 2 * size), 16)[: 2 * size]
    case = Case(layout, layout.rows, 2 * size, MANY, x=x)
    case.run(machine, "activations of all sizes", (1, 4, MANY))
    for tokens, bad in ((1, np.nan), (2, np.inf), (3, np.nan), (MANY, -np.inf), (MANY, -np.nan)):
        spoilt = x[:tokens].copy()
        spoilt[0, rng.integers(2 * size)] = bad
        y = machine.matmul(case.packed, spoilt)
        assert not np.isfinite(y[0]).any(), f"{machine}: {bad} was lost"
        y[0] = case.y[0]
        case.expect(y, f"{machine}: the neighbours of {bad}")


def check_f16_scales(machine):
    """Zero, the least subnormal and the greatest: float16 arithmetic would lose them."""
    layout, k = machine.layout, 2 * machine.layout.format.block_size
    names = [array.name for array in layout.format.arrays if array.kind == "f16"]
    plain = Case(layout, layout.rows, k, MANY)
    blocks = [with_patterns(layout, plain.blocks, dict.fromkeys(names, bits)) for bits in (0, 1, 0x83FF, 0x7BFF)]
    for size in (1e-4, 1e4):
        case = Case(layout, 4 * layout.rows, k, MANY, blocks=np.concatenate(blocks), x=plain.x * np.float32(size))
        case.run(machine, "extreme float16 scales", (1, 2, MANY))


def check_rounded_scales(machine):
    """One activation to a scale, so that the change in that stands out from float rounding."""
    layout, size, span = machine.layout, machine.layout.format.block_size, machine.layout.format.act_scale_span
    x = np.zeros((MANY, 2 * size), np.float32)
    x[:, ::span] = np.random.default_rng(0).uniform(1, 2, (MANY, 2 * size // span))
    rounded = (x / np.float32(127)).astype(np.float16).astype(np.float32) * np.float32(127)
    case = Case(layout, layout.rows, 2 * size, MANY, x=rounded)
    for tokens in (1, 3, MANY):
        act = machine.call("round_scales", machine.quantize(x[:tokens]), tokens, case.k)
        y = np.full((tokens, case.rows), np.nan, np.float32)
        y = machine.call("matmul", y, case.rows, case.packed, act, case.rows, tokens, case.k)
        case.expect(y, f"{machine}: round_scales")
    assert not within_rounding(machine.matmul(case.packed, x), case.y, case.sizes)


def check_empty_work(machine):
    layout = machine.layout
    case = Case(layout, layout.rows, layout.format.block_size, 2)
    assert machine.matmul(case.packed, case.x[:0]).shape == (0, layout.rows)
    y = np.ones((2, layout.rows), np.float32)
    assert machine.call("matmul", y, layout.rows, case.packed, machine.quantize(case.x), 0, 2, case.k).all()


# For any format: they need no bound on the size of its numbers.
GENERAL_CHECKS = (check_repacking, check_lookups, check_token_counts, check_shapes, check_extremes, check_descriptor)
ALL_CHECKS = (
    *GENERAL_CHECKS,
    check_exact_sums,
    check_activations,
    check_f16_scales,
    check_rounded_scales,
    check_empty_work,
)


def check_machine(machine, checks=ALL_CHECKS):
    for check in checks:
        check(machine)
    machine.at_end = False
    for check in (check_repacking, check_descriptor):
        check(machine)


def check_layout(layout, target, compiler="clang", checks=ALL_CHECKS, **options):
    with Machine(layout, target, compiler, **options) as machine:
        check_machine(machine, checks)
        return machine


if __name__ == "__main__":
    name, target, *rest = (word for word in sys.argv[1:] if not word.startswith("--"))
    switches = {word[2:]: True for word in sys.argv[1:] if word.startswith("--")}
    done = check_layout(layout_named(name, target), target, *rest, **switches)
    print(f"{done}: all checks pass ({done.library})", *done.text.warnings, sep="\n")

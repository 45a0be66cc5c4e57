"""The ways to add up a term under one set of float scales. The plan chooses one, and each gives the total as floats."""

import struct
from collections.abc import Callable, Iterator

from layoutc.compiler.ir.nodes import Value
from layoutc.compiler.ir.operations import MAGIC_BIAS
from layoutc.compiler.model import Factor
from layoutc.compiler.targets.target import VectorIsa
from layoutc.compiler.vector.activations import PLANE_SHIFT
from layoutc.compiler.vector.digits import positions
from layoutc.compiler.vector.floats import Build
from layoutc.compiler.vector.lanes import DotStep, Lanes, Registers
from layoutc.compiler.vector.operands import Operand
from layoutc.compiler.vector.plan import DotTerm, Summing, SumTerm


def total_of(lanes: Lanes, term: DotTerm | SumTerm, outer_k: int) -> Registers:
    if isinstance(term, DotTerm):
        return _OF_PRODUCTS[term.summing](lanes, term, outer_k)
    lanes.begin("a term that needs only sums of activations")
    return _OF_SUMS[term.sums.encoding](lanes, term, outer_k)


def loaded_magic_bias(build: Build, isa: VectorIsa) -> Value:
    """A gemm has loads to spare, and one takes no issue slot of a vector pipe."""
    return build("load_again", struct.pack("<f", MAGIC_BIAS) * isa.lanes)


def _unscaled(lanes: Lanes, term: DotTerm, outer_k: int) -> Registers:
    ((_, start, steps),) = _inner_sums(lanes, term, outer_k)
    return _converted(lanes, lanes.sums(start, steps, term.narrow_steps, term.sign_trick))


def _magic_biased(lanes: Lanes, term: DotTerm, outer_k: int) -> Registers:
    """A sum that starts from the bits of a float is a float already."""
    build = lanes.build
    ((_, start, steps),) = _inner_sums(lanes, term, outer_k)
    first = loaded_magic_bias(build, lanes.plan.isa) if lanes.kernel is lanes.plan.gemm else build("magic_bias")
    sums = lanes.sums(start or dict.fromkeys(lanes.accumulators, first), steps, term.narrow_steps, term.sign_trick)
    bias = build("splat_float", MAGIC_BIAS)
    return {acc: build("float_subtract", build("as_floats", value), bias) for acc, value in sums.items()}


def _scaled(lanes: Lanes, term: DotTerm, outer_k: int) -> Registers:
    """Each sum is multiplied by its integer scale."""
    factor = _integer_scale(term)
    totals: Registers = {}
    for k, start, steps in _inner_sums(lanes, term, outer_k):
        sums = lanes.sums(start, steps, term.narrow_steps, term.sign_trick)
        for acc in lanes.accumulators:
            scale = lanes.factors.scale(factor, acc.vector, (k,))
            lanes.accumulate(totals, acc, "total", "multiply", sums[acc], lanes.of_rows(scale, acc))
    return _converted(lanes, totals)


def _running(lanes: Lanes, term: DotTerm, outer_k: int) -> Registers:
    """Sums are never cleared: s0*a + s1*b is (s0 - s1)*a + s1*(a + b)."""
    factor = _integer_scale(term)
    totals: Registers = {}
    sums: Registers = {}
    next_ks = [*(outer_k | k for k in positions(term.factoring.middle)[1:]), None]
    for (k, _, steps), next_k in zip(_inner_sums(lanes, term, outer_k), next_ks, strict=True):
        sums = lanes.sums(sums, steps, term.narrow_steps, term.sign_trick)
        for acc in lanes.accumulators:
            scale = lanes.factors.scale(factor, acc.vector, (k,))
            if next_k is not None:
                scale = lanes.build("subtract", scale, lanes.factors.scale(factor, acc.vector, (next_k,)))
            lanes.accumulate(totals, acc, "total", "multiply", sums[acc], lanes.of_rows(scale, acc))
    return _converted(lanes, totals)


def _widened(lanes: Lanes, term: DotTerm, outer_k: int) -> Registers:
    """16-bit sums go straight into the total: the instruction that widens them also multiplies them by the scale."""
    build, totals = lanes.build, Registers()
    for k, words, steps in _inner_sums(lanes, term, outer_k):
        start = {acc: build("as_narrow", word) for acc, word in words.items()}
        for narrow in lanes.narrow_sums(start, steps, term.narrow_steps, term.sign_trick):
            for acc in lanes.accumulators:
                if term.factoring.scale is None:
                    lanes.accumulate(totals, acc, "total", "widen", narrow[acc])
                else:
                    twice = lanes.factors.scale(term.factoring.scale, acc.vector, (k, k))
                    lanes.accumulate(totals, acc, "total", "short_dot", build("as_shorts", narrow[acc]), twice)
    return _converted(lanes, totals)


def _inner_sums(lanes: Lanes, term: DotTerm, outer_k: int) -> Iterator[tuple[int, Registers, list[DotStep]]]:
    """For each, in a phase of its own: its first k, what the quantiser stored for it to start from, and its steps."""
    activations = lanes.plan.activations
    for middle_k in positions(term.factoring.middle):
        k = outer_k | middle_k
        lanes.begin(f"{1 << len(term.factoring.inner)} weights from k = {k}")
        ks = [k | inner_k for inner_k in positions(term.factoring.inner)]
        start: Registers = {}
        if term.start:
            offset = activations.word(term.start, term.start.number(outer_k, middle_k))
            start = {acc: lanes.of_tokens(acc, offset) for acc in lanes.accumulators}
        yield k, start, lanes.steps(term.operand, term.bias, ks, list(map(activations.byte, ks)))


def _stored_floats(lanes: Lanes, term: SumTerm, outer_k: int) -> Registers:
    offset = lanes.plan.activations.word(term.sums, term.sums.number(outer_k, 0))
    return {acc: lanes.build("as_floats", lanes.of_tokens(acc, offset)) for acc in lanes.accumulators}


def _stored_shorts(lanes: Lanes, term: SumTerm, outer_k: int) -> Registers:
    """Two sums times their two scales at a time."""
    factor = _integer_scale(term)
    ks, totals = [outer_k | k for k in positions(term.factoring.middle)], Registers()
    for index in range(0, len(ks), 2):
        offset = lanes.plan.activations.offset(term.sums) + 2 * (term.sums.number(outer_k, 0) + index)
        for acc in lanes.accumulators:
            scales = lanes.factors.scale(factor, acc.vector, tuple(ks[index : index + 2]))
            lanes.accumulate(totals, acc, "total", "short_dot", scales, lanes.of_tokens(acc, offset))
    return _converted(lanes, totals)


def _stored_planes(lanes: Lanes, term: SumTerm, outer_k: int) -> Registers:
    """The dot instruction takes the scales as weights, against the sums' high bytes and then their low ones."""
    factor = _integer_scale(term)
    activations, totals = lanes.plan.activations, Registers()
    ks = [outer_k | k for k in positions(term.factoring.middle)]
    for low in (False, True):
        totals = {acc: lanes.build("shift_left32", total, PLANE_SHIFT) for acc, total in totals.items()}
        first = term.sums.plane(outer_k, low)
        offsets = [activations.offset(term.sums) + activations.byte(first + index) for index in range(len(ks))]
        totals = lanes.sums(totals, lanes.steps(Operand.of(factor), 0, ks, offsets), term.narrow_steps, False)
    return _converted(lanes, totals)


def _integer_scale(term: DotTerm | SumTerm) -> Factor:
    assert term.factoring.scale
    return term.factoring.scale


def _converted(lanes: Lanes, totals: Registers) -> Registers:
    return {acc: lanes.build("to_floats", totals[acc]) for acc in lanes.accumulators}


_OF_PRODUCTS: dict[Summing, Callable[[Lanes, DotTerm, int], Registers]] = {
    Summing.UNSCALED: _unscaled,
    Summing.MAGIC_BIASED: _magic_biased,
    Summing.SCALED: _scaled,
    Summing.RUNNING: _running,
    Summing.WIDENED: _widened,
}
_OF_SUMS = {"floats": _stored_floats, "shorts": _stored_shorts, "planes": _stored_planes}

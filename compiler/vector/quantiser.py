"""The functions that write quantised activations, and the one way in which floats are rounded to int8."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import NamedTuple

from layoutc.compiler.ir.body import Body, indices
from layoutc.compiler.ir.nodes import (
    Address,
    Expression,
    Function,
    Index,
    Value,
    Variable,
    apply,
    less,
    minimum,
    select,
)
from layoutc.compiler.ir.operations import LANE128
from layoutc.compiler.ir.types import Type
from layoutc.compiler.targets.target import VectorIsa
from layoutc.compiler.vector.activations import PLANE_SHIFT, Activations, Sums
from layoutc.compiler.vector.digits import positions, without
from layoutc.compiler.vector.floats import Build
from layoutc.compiler.vector.plan import ACTIVATION_MAX, KernelPlan

NEGLIGIBLE = 2.0**-120  # a block of smaller magnitudes counts as zero, since 127 over its largest could overflow

_X_STRIDE, TOKENS, K = indices("x_stride tokens k")
_ACT, _X = Variable("act", Type.ANY_OUTPUT), Variable("x", Type.FLOAT_INPUT)
_X_INDEX = Variable("x_index", Type.INDICES)
PARAMETERS = _ACT, _X, _X_STRIDE, _X_INDEX, TOKENS, K  # of `quantize`

_BITS_BEYOND_F16 = 13  # of an f32's fraction
_INFINITY_BITS = 0x7F800000
_NARROWING = {4: "bytes_of_four", 8: "bytes_of_two", 16: "bytes_of_one"}  # by the floats in a register
_Pieces = dict[int, Variable]  # sixteen int8 values each, by the first one's k


class _Total(NamedTuple):
    sums: Sums
    outer_k: int
    middle_k: int
    every: Variable
    upper: Index  # over the upper pair of every four, where the encoding needs it


class Scaling(NamedTuple):
    factor: Variable  # from floats to int8, in every lane
    scale: Variable  # and back


def act_size(activations: Activations) -> Function:
    size = (TOKENS + (activations.group - 1)) // activations.group * activations.group_bytes(K)
    return Function("act_size", "The bytes of quantised activations.", (TOKENS, K), (), apply("to_size", size))


def round_scales(activations: Activations) -> Function:
    """It works on their bits: a carry out of the fraction moves on into the exponent, as rounding up should."""
    body, dropped = Body(), 1 << _BITS_BEYOND_F16
    with body.each("token", 0, TOKENS) as token, body.each("number", 0, K // activations.scale_span) as number:
        group = token // activations.group * activations.group_bytes(K)
        block = group + number // activations.scales * activations.block_bytes
        word = number % activations.scales * activations.group + token % activations.group
        scale = body.let("scale", Address(apply("for_writing", _ACT), block + activations.scale(0) + word * 4))
        bits = body.let("bits", apply("read32", scale))
        with body.when(less(bits, _INFINITY_BITS)):
            odd = bits // dropped % 2  # so that a tie goes to the even neighbour
            body.do("write32", scale, (bits + (dropped // 2 - 1) + odd) // dropped * dropped)
    comment = "Rounds each finite scale to f16's 11 significant bits, keeping f32's range."
    return Function("round_scales", comment, (_ACT, TOKENS, K), body.statements)


@contextmanager
def each_token(body: Body, activations: Activations) -> Iterator[tuple[Variable, Variable, Variable]]:
    """In a function with PARAMETERS, gives the token, its floats, and where its group of tokens starts."""
    with body.each("token", 0, TOKENS) as token:
        row = body.let("row", Address(apply("for_reading", _X), apply("indexed", _X_INDEX, token) * _X_STRIDE * 4))
        offset = token // activations.group * activations.group_bytes(K)
        yield token, row, body.let("group", Address(apply("for_writing", _ACT), offset))


def quantize(plan: KernelPlan, in_runs: bool = False) -> Function:
    """`in_runs` gives all the blocks of a run one scale, as a rounded panel needs. Any kernel can multiply those."""
    body, activations = Body(), plan.activations
    with each_token(body, activations) as (token, row, group):
        if activations.group == 1:
            _quantise_row(body, plan, group, [0], row, in_runs)
        else:
            place = body.let("place", token % activations.group)
            with body.when(apply("flag_and", apply("index_equal", place, 0), apply("index_equal", token, TOKENS - 1))):
                # A lone token fills its group.
                _quantise_row(body, plan, group, range(activations.group), row, in_runs)
            with body.otherwise():
                _quantise_row(body, plan, group, [place], row, in_runs)
    name, unit = ("quantize_in_runs", "run") if in_runs else ("quantize", activations.scale_span)
    comment = f"Rounds each token to int8, with a scale for each {unit}, and adds the sums that the kernels need."
    return Function(name, comment, PARAMETERS, body.statements)


def _quantise_row(
    body: Body, plan: KernelPlan, group: Variable, places: Sequence[Index], row: Variable, in_runs: bool
) -> None:
    activations, first = plan.activations, Variable("first_block", Type.OUTPUT)
    size, blocks = activations.block_size, plan.run_blocks if in_runs else 1
    with body.loop("done", 0, K, blocks * size) as loop:
        loop.reduce(first, group, Address(first, blocks * activations.block_bytes))
        floats = body.let("floats_in", Address(row, loop.counter * 4))
        if blocks == 1:
            span = activations.scale_span
            scalings = [scaling_of(body, plan.isa, floats, start, span) for start in range(0, size, span)]
            total: Index = _quantise_block(body, plan, first, places, floats, scalings)
        else:
            length = body.let("length", minimum(blocks * size, K - loop.counter))
            shared = [scaling_of(body, plan.isa, floats, 0, length)] * activations.scales
            block, so_far = Variable("block", Type.OUTPUT), Variable("total", Type.INDEX)
            total = so_far
            with body.loop("within", 0, length, size) as inner:
                inner.reduce(block, first, Address(block, activations.block_bytes))
                its_floats = body.let("its_floats", Address(floats, inner.counter * 4))
                its_total = _quantise_block(body, plan, block, places, its_floats, shared)
                if plan.run_sums:
                    inner.reduce(so_far, 0, so_far + its_total)
        if in_runs and (sums := plan.run_sums):
            for place in places:
                body.do("write32", Address(first, activations.word(sums, 0) + 4 * place), total * int(sums.multiplier))


def scaling_of(body: Body, isa: VectorIsa, floats: Variable, start: int, length: Index) -> Scaling:
    """For `length` activations from `start` on."""
    largest = body.let(f"largest{start}", apply("reduce_max_magnitude", _magnitudes(body, isa, floats, start, length)))
    negligible = body.let(f"negligible{start}", less(largest, NEGLIGIBLE))
    inverse = select(negligible, 0.0, apply("scalar_divide", float(ACTIVATION_MAX), largest))
    scale = select(negligible, 0.0, apply("scalar_divide", largest, float(ACTIVATION_MAX)))
    return Scaling(body.let(f"factor{start}", apply("splat_float", inverse)), body.let(f"scale{start}", scale))


def rounded(x: Value, factor: Variable, build: Build = apply) -> Value:
    """A register of floats, as integers that each fit a byte."""
    return build("round", build("float_multiply", x, factor))


def rounded_to_int8(isa: VectorIsa, floats: Variable, k: int, factor: Variable) -> Value:
    """The sixteen activations from k on. Attention's queries are rounded by this too."""
    return apply(_NARROWING[isa.lanes], *(rounded(x, factor) for x in _registers(isa, floats, k)))


def _quantise_block(
    body: Body,
    plan: KernelPlan,
    block: Variable,
    places: Sequence[Index],
    floats: Variable,
    scalings: Sequence[Scaling],
) -> Index:
    """Gives the sum of all its values, which costs nothing unless it is used."""
    activations, pieces, totals = plan.activations, _Pieces(), list[_Total]()
    for first in range(0, activations.block_size, LANE128):
        factor = scalings[first // activations.scale_span].factor
        pieces[first] = body.let(f"values{first}", rounded_to_int8(plan.isa, floats, first, factor))
        _write_values(body, activations, block, places, first, pieces[first])
        totals += _finished_totals(body, activations, pieces)
    for place in places:
        for operation, offset, value in (write for each in totals for write in _writes(activations, each, place)):
            body.do(operation, Address(block, offset), value)
        for start, (_, scale) in zip(range(0, activations.block_size, activations.scale_span), scalings, strict=True):
            body.do("write_float", Address(block, activations.scale(start) + 4 * place), scale)
    if totals:
        return sum(each.every for each in totals if each.sums == totals[0].sums)
    return _sum_of(pieces, range(activations.block_size))


def _registers(isa: VectorIsa, floats: Variable, k: Index) -> list[Value]:
    """Of the sixteen activations from k on."""
    addresses = (Address(floats, 4 * k + offset) for offset in range(0, 4 * LANE128, isa.vector_bytes))
    return [apply("as_floats", apply("load", address)) for address in addresses]


def _magnitudes(body: Body, isa: VectorIsa, floats: Variable, start: int, length: Index) -> Variable:
    """A register that holds the greatest."""

    def greatest(registers: list[Value]) -> Value:
        if len(registers) == 1:
            return apply("float_abs", registers[0])
        return apply("max_magnitude", *(greatest(registers[half::2]) for half in (0, 1)))

    most = Variable(f"most{start}", Type.FLOATS)
    if isa.lanes == 1:  # the C compiler vectorises this loop, best when it is plain and whole
        with body.loop("at", start, start + length) as loop:
            x = apply("as_floats", apply("load", Address(floats, loop.counter * 4)))
            loop.reduce(most, apply("zero_floats"), apply("max_magnitude", most, greatest([x])))
        return most
    with body.loop("at", start + LANE128, start + length, LANE128) as loop:
        next = apply("max_magnitude", most, greatest(_registers(isa, floats, loop.counter)))
        loop.reduce(most, greatest(_registers(isa, floats, start)), next)
    return most


def _write_values(
    body: Body, activations: Activations, block: Variable, places: Sequence[Index], k: int, values: Variable
) -> None:
    if activations.group == 1:
        return body.do("store16", Address(block, k), values)
    for place, half in product(places, (0, 1)):
        body.do("store_half", Address(block, activations.byte(k + 8 * half) + 8 * place), values, half)


def _finished_totals(body: Body, activations: Activations, pieces: _Pieces) -> Iterator[_Total]:
    """Those that end in the latest piece, so that no piece stays in a register for longer than it must."""
    for number, sums in enumerate(sums for sums in activations.sums if sums.encoding != "run"):
        summed = positions(without(range(activations.block_size.bit_length() - 1), sums.outer, sums.middle))
        for outer_k, middle_k in product(positions(sums.outer), positions(sums.middle)):
            ks = [outer_k | middle_k | each for each in summed]
            if ks[-1] // LANE128 * LANE128 == max(pieces):
                every, upper = body.let(f"sum{number}_{ks[0]}", _sum_of(pieces, ks)), [k for k in ks if k & 2]
                pair = body.let(f"upper{number}_{ks[0]}", _sum_of(pieces, upper)) if sums.encoding == "pairs" else 0
                yield _Total(sums, outer_k, middle_k, every, pair)


def _sum_of(pieces: _Pieces, ks: Sequence[int]) -> Index:
    masks = {first: bytes(0xFF if first + i in ks else 0 for i in range(LANE128)) for first in pieces}
    masked = [
        pieces[first] if all(mask) else apply("and16", pieces[first], apply("load16", mask))
        for first, mask in masks.items()
        if any(mask)
    ]
    if len(masked) == 1:
        return apply("sum16", *masked)
    return sum(apply("sum32", *masked[i : i + 2]) for i in range(0, len(masked), 2))


def _writes(activations: Activations, each: _Total, place: Index) -> Iterator[tuple[str, Index, Expression]]:
    """An operation, an offset in the block, and a value."""
    sums, outer_k, middle_k, total, upper = each
    number = sums.number(outer_k, middle_k)
    word = activations.word(sums, number) + 4 * place
    match sums.encoding:
        case "words":
            yield "write32", word, total * int(sums.multiplier) + sums.addend
        case "floats":
            yield "write_float", word, apply("scalar_multiply", float(sums.multiplier), apply("to_float", total))
        case "pairs":
            yield "write16", word, (total - upper) * int(sums.multiplier)
            yield "write16", word + 2, upper * int(sums.multiplier)
        case "shorts":
            yield "write16", activations.offset(sums) + 2 * number, total
        case "planes":
            for low, operation in enumerate(("high_bits", "low_bits")):
                byte = activations.byte(sums.plane(outer_k, bool(low)) + positions(sums.middle).index(middle_k))
                yield "write8", activations.offset(sums) + byte + 8 * place, apply(operation, total, PLANE_SHIFT)

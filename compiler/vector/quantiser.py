"""The functions that write quantised activations, and say where they lie."""

from collections.abc import Mapping, Sequence

from layoutc.compiler.ir.body import Body, indices
from layoutc.compiler.ir.nodes import Address, Expression, Function, Index, Value, Variable, apply, below, choose
from layoutc.compiler.ir.operations import PART
from layoutc.compiler.ir.types import Type
from layoutc.compiler.vector.activations import PLANE_SHIFT, Activations, Sums
from layoutc.compiler.vector.digits import positions, without
from layoutc.compiler.vector.plan import ACTIVATION_MAX, KernelPlan

NEGLIGIBLE = 2.0**-120  # a block of smaller magnitudes counts as zero, since 127 over its largest could overflow

_NARROWING = {4: "bytes_of_four", 8: "bytes_of_two", 16: "bytes_of_one"}  # by the floats in a register
_Partial = Mapping[int, Variable]  # sums of a few neighbouring activations, by the first one's k


def act_size(activations: Activations) -> Function:
    tokens, k = parameters = indices("tokens k")
    size = (tokens + (activations.group - 1)) // activations.group * activations.group_bytes(k)
    return Function("act_size", "The bytes of quantised activations.", parameters, (), apply("to_size", size))


def scale_offset(activations: Activations) -> Function:
    token, block, k = parameters = indices("token block k")
    group = token // activations.group * activations.group_bytes(k)
    offset = group + block * activations.block_bytes + activations.offset(None) + token % activations.group * 4
    return Function("scale_offset", "Where a block's scale lies in them.", parameters, (), apply("to_size", offset))


def quantize(plan: KernelPlan) -> Function:
    act, x = Variable("act", Type.ANY_OUTPUT), Variable("x", Type.FLOAT_INPUT)
    x_index, (x_stride, tokens, k) = Variable("x_index", Type.INDICES), indices("x_stride tokens k")
    body, activations = Body(), plan.activations
    with body.each("token", 0, tokens) as token:
        row = body.let("row", Address(apply("for_reading", x), apply("indexed", x_index, token) * x_stride * 4))
        offset = token // activations.group * activations.group_bytes(k)
        group = body.let("group", Address(apply("for_writing", act), offset))
        if activations.group == 1:
            _quantise_row(body, plan, group, [0], row, k)
        else:
            place = body.let("place", token % activations.group)
            with body.when(apply("both", apply("equal", place, 0), apply("equal", token, tokens - 1))):
                _quantise_row(body, plan, group, range(activations.group), row, k)  # a lone token fills its group
            with body.otherwise():
                _quantise_row(body, plan, group, [place], row, k)
    comment = "Rounds each block of each token to int8, and adds the sums that the kernels need."
    return Function("quantize", comment, (act, x, x_stride, x_index, tokens, k), body.statements)


def _quantise_row(
    body: Body, plan: KernelPlan, group: Variable, places: Sequence[Index], row: Variable, k: Index
) -> None:
    activations, block = plan.activations, Variable("block", Type.OUTPUT)
    with body.loop("done", 0, k, activations.block_size) as loop:
        loop.reduce(block, group, Address(block, activations.block_bytes))
        floats = body.let("floats_in", Address(row, loop.counter * 4))
        largest = body.let("largest", apply("greatest_magnitude", _magnitudes(body, plan, floats)))
        negligible = body.let("negligible", below(largest, NEGLIGIBLE))
        inverse = apply("float_over", float(ACTIVATION_MAX), largest)
        factor = body.let("factor", apply("splat_float", choose(negligible, 0.0, inverse)))
        sums, upper_sums = _round(body, plan, block, places, floats, factor)
        scale = choose(negligible, 0.0, apply("float_over", largest, float(ACTIVATION_MAX)))
        for place in places:
            for each in activations.sums:
                _write_sums(body, activations, each, block, place, sums, upper_sums)
            body.do("write_float", Address(block, activations.offset(None) + 4 * place), scale)


def _registers(plan: KernelPlan, floats: Variable, k: Index) -> list[Value]:
    """Of the sixteen activations from k on."""
    addresses = (Address(floats, 4 * k + offset) for offset in range(0, 4 * PART, plan.isa.vector_bytes))
    return [apply("as_floats", apply("load", address)) for address in addresses]


def _magnitudes(body: Body, plan: KernelPlan, floats: Variable) -> Variable:
    """A register that holds the block's greatest."""

    def greatest(registers: list[Value]) -> Value:
        if len(registers) == 1:
            return apply("magnitude", registers[0])
        return apply("greater_magnitude", *(greatest(registers[half::2]) for half in (0, 1)))

    most = Variable("most", Type.FLOATS)
    with body.loop("at", PART, plan.activations.block_size, PART) as loop:
        next = apply("greater_magnitude", most, greatest(_registers(plan, floats, loop.counter)))
        loop.reduce(most, greatest(_registers(plan, floats, 0)), next)
    return most


def _round(
    body: Body, plan: KernelPlan, block: Variable, places: Sequence[Index], floats: Variable, factor: Variable
) -> tuple[_Partial, _Partial]:
    """Stores the int8 values. Gives their partial sums, and those of the upper pair of every four."""
    activations = plan.activations
    span = min([PART, *(1 << digit for each in activations.sums for digit in each.outer + each.inner)])
    sums: dict[int, Variable] = {}
    upper_sums: dict[int, Variable] = {}
    for k in range(0, activations.block_size, PART):
        rounded = (apply("round", apply("float_multiply", each, factor)) for each in _registers(plan, floats, k))
        values = body.let(f"values{k}", apply(_NARROWING[plan.isa.lanes], *rounded))
        if activations.group == 1:
            body.do("store16", Address(block, k), values)
        for place, half in ((place, half) for place in places for half in (0, 1) if activations.group > 1):
            body.do("store_half", Address(block, activations.byte(k + 8 * half) + 8 * place), values, half)
        for first in range(0, PART, span) if activations.sums else ():
            wanted = range(first, first + span)
            sums[k + first] = body.let(f"sum{k + first}", _sum_of(values, wanted))
            if any(each.encoding == "pairs" for each in activations.sums):
                upper_sums[k + first] = body.let(f"upper{k + first}", _sum_of(values, [i for i in wanted if i & 2]))
    return sums, upper_sums


def _sum_of(values: Variable, wanted: Sequence[int]) -> Value:
    mask = bytes(0xFF * (i in wanted) for i in range(PART))
    return apply("sum16", values if all(mask) else apply("and16", values, apply("load16", mask)))


def _write_sums(
    body: Body, activations: Activations, sums: Sums, block: Variable, place: Index, every: _Partial, upper: _Partial
) -> None:
    summed = positions(without(range(activations.block_size.bit_length() - 1), sums.outer, sums.inner))

    def write(operation: str, offset: Index, value: Expression) -> None:
        body.do(operation, Address(block, offset), value)

    def total_of(partial: _Partial, k: int) -> Index:
        return sum(partial[k | each] for each in summed if k | each in partial)

    for outer_k in positions(sums.outer):
        for index, inner_k in enumerate(positions(sums.inner)):
            number, total = sums.number(outer_k, inner_k), total_of(every, outer_k | inner_k)
            word = activations.word(sums, number) + 4 * place
            match sums.encoding:
                case "words":
                    write("write32", word, total * int(sums.multiplier) + sums.addend)
                case "floats":
                    write("write_float", word, apply("float_times", float(sums.multiplier), apply("to_float", total)))
                case "pairs":
                    upper_total = total_of(upper, outer_k | inner_k)
                    write("write16", word, (total - upper_total) * int(sums.multiplier))
                    write("write16", word + 2, upper_total * int(sums.multiplier))
                case "shorts":
                    write("write16", activations.offset(sums) + 2 * number, total)
                case "planes":
                    for low, operation in enumerate(("high_bits", "low_bits")):
                        offset = activations.offset(sums) + activations.byte(sums.plane(outer_k, bool(low)) + index)
                        write("write8", offset + 8 * place, apply(operation, total, PLANE_SHIFT))

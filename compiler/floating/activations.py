"""The `quantize` of a product on floats: it writes activations in the type that the microkernel multiplies."""

from layoutc.compiler.floating.plan import Operands, token_bytes
from layoutc.compiler.ir.nodes import Address, Function, Index, Variable, apply, minimum
from layoutc.compiler.ir.operations import LANE128
from layoutc.compiler.ir.types import Type
from layoutc.compiler.operators.code import Code, load
from layoutc.compiler.targets.element_types import ElementType
from layoutc.compiler.vector.plan import UNSIGNED_ZERO
from layoutc.compiler.vector.quantiser import PARAMETERS, rounded_to_int8, scaling_of

_NARROWING = {ElementType.BF16: "to_bfloats", ElementType.F16: "to_halves"}
_WORD = 8  # bytes, where a group has several tokens


def quantize(operands: Operands, name: str) -> Function:
    """A lone last token fills its group."""
    code, (act, x, x_stride, x_index, tokens, k), size = Code(operands.isa), PARAMETERS, operands.group
    with code.each("slot", 0, (tokens + (size - 1)) // size * size) as slot:
        token, place = apply("indexed", x_index, minimum(slot, tokens - 1)), slot % size if size > 1 else 0
        row = code.let("row", Address(apply("for_reading", x), token * x_stride * 4))
        group = code.let("group", Address(apply("for_writing", act), (slot - place) * token_bytes(k)))
        if operands.rounds:
            _in_runs(code, operands, group, place, row, k)
        elif operands.dot:
            _narrowed(code, operands, group, place, row, k)
        else:
            code.do("copy", group, row, k * 4)
    return Function(name, f"Writes each token as {operands.element}.", PARAMETERS, code.statements)


def _narrowed(code: Code, operands: Operands, group: Variable, place: Index, row: Variable, k: Index) -> None:
    with code.each("at", 0, k, 2 * code.isa.lanes) as at:
        halves = (load(row, at * 4 + offset) for offset in (0, code.isa.vector_bytes))
        values = code.let("values", apply(_NARROWING[operands.element], *halves))
        start = Address(group, at * (2 * operands.group) + place * _WORD)
        if operands.group == 1:
            code.do("store", start, values)
        else:
            _store_words(code, start, values)


def _in_runs(code: Code, operands: Operands, group: Variable, place: Index, row: Variable, k: Index) -> None:
    with code.each("first", 0, k, operands.span) as first:
        run, floats = code.let("run", Address(group, operands.in_group(first))), Address(row, first * 4)
        length, total = code.let("length", minimum(k - first, operands.span)), Variable("total", Type.INDEX)
        factor, scale = scaling_of(code, code.isa, code.let("floats_in", floats), 0, length)
        with code.loop("within", 0, length, LANE128) as loop:
            sixteen = code.let("sixteen", Address(row, (first + loop.counter) * 4))
            values = code.let("values", rounded_to_int8(code.isa, sixteen, 0, factor))
            start = Address(run, operands.token_scales_bytes + loop.counter * operands.group + place * _WORD)
            if operands.group == 1:
                code.do("store16", start, values)
            else:
                _store_words(code, start, values)
            if operands.is_unsigned:
                loop.reduce(total, 0, total + apply("sum16", values))
        code.do("write_float", Address(run, 4 * place), scale)
        if operands.is_unsigned:
            code.do("write32", Address(run, 4 * (operands.group + place)), total * -UNSIGNED_ZERO)


def _store_words(code: Code, start: Address, values: Variable) -> None:
    """Sixteen bytes of one token, in a group of two."""
    sixteen = values if values.type is Type.BYTES16 else code.let("bytes", apply("as_bytes16", values))
    for word in (0, 1):
        code.do("store_half", Address(start.base, start.offset + 2 * _WORD * word), sixteen, word)

"""Splits a block's work in two: what depends on the weights alone is done once, into a panel, for all tokens."""

from dataclasses import dataclass, replace

from layoutc.compiler.ir.graph import inputs
from layoutc.compiler.ir.nodes import READS_TOKENS, READS_WEIGHTS, Address, Expression, Value, Variable
from layoutc.compiler.ir.operations import OPERATIONS
from layoutc.compiler.ir.types import Type
from layoutc.compiler.targets.target import VectorIsa
from layoutc.compiler.vector.block import BlockGraph

TO_PANEL = Variable("panel", Type.OUTPUT, READS_WEIGHTS)
FROM_PANEL = Variable("panel", Type.INPUT, READS_WEIGHTS)


@dataclass(frozen=True)
class Panel:
    fill: list[Value]  # ends in stores to the panel
    multiply: BlockGraph  # loads from it, in the order of the addresses
    block_bytes: int


def split(block: BlockGraph, isa: VectorIsa, keeps_fetches: bool = False) -> Panel:
    """With `keeps_fetches` both halves serve one function, and the panel holds only scales and signs."""
    late: dict[Value, None] = {}
    for value in block.values:
        fetch = keeps_fetches and value.reads and value.operation.result is Type.INDEX
        if value.reads & READS_TOKENS or fetch or any(each in late for each in inputs(value)):
            late[value] = None
    early = dict.fromkeys(value for value in block.values if value.reads and value not in late)
    handed_over = dict.fromkeys(each for value in late for each in inputs(value) if each in early)
    offsets = {value: number * isa.vector_bytes for number, value in enumerate(handed_over)}
    # A C compiler would pair plain loads, and an in-order core waits for a pair.
    load = "load_again" if "load_again" in isa.spellings else "load"
    multiply = _multiply(block, list(late), offsets, TO_PANEL if keeps_fetches else FROM_PANEL, load)
    return Panel(_fill(list(early), offsets), multiply, len(offsets) * isa.vector_bytes)


def _fill(early: list[Value], offsets: dict[Value, int]) -> list[Value]:
    values = []
    for value in early:
        values.append(value)
        if value in offsets:
            bits = _on_weights("as_ints", value.phase, value) if _is_float(value) else value
            values.append(_on_weights("store", value.phase, Address(TO_PANEL, offsets[value]), bits))
    return values


def _multiply(
    block: BlockGraph, late: list[Value], offsets: dict[Value, int], panel: Variable, load: str
) -> BlockGraph:
    copies: dict[Value, Value] = {}
    values = []
    for value in late:
        for each in inputs(value):
            # A multiply-add overwrites its sum, and a load takes no issue slot of a vector pipe, as a copy would.
            is_lost = value.operation.name == "float_multiply_add" and each is value.arguments[0]
            if each in offsets and (is_lost or each not in copies):
                values.append(_on_weights(load, value.phase, Address(panel, offsets[each])))
                if _is_float(each):
                    values.append(_on_weights("as_floats", value.phase, values[-1]))
                copies[each] = values[-1]
        arguments = (copies.get(each, each) if isinstance(each, Value) else each for each in value.arguments)
        copies[value] = replace(value, arguments=tuple(arguments))
        values.append(copies[value])
    reductions = {variable: copies[value] for variable, value in block.reductions.items()}
    return replace(block, values=values, reductions=reductions)


def _on_weights(operation: str, phase: str, *arguments: Expression) -> Value:
    return Value(OPERATIONS[operation], arguments, READS_WEIGHTS, phase=phase)


def _is_float(value: Value) -> bool:
    return value.operation.result is Type.FLOATS

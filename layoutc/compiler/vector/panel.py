"""Splits a block's work in two: what depends on the weights alone is done once, into a panel, for all tokens."""

from dataclasses import dataclass, replace

from layoutc.compiler.vector.ir import OPERATIONS, Address, Reads, Value, inputs
from layoutc.compiler.vector.lower import Block


@dataclass(frozen=True)
class Panel:
    fill: list[Value]  # ends in stores to `panel`
    sweep: Block  # loads from it, in the order of the addresses
    block_bytes: int


def split(block: Block, vector_bytes: int) -> Panel:
    token_work = [value for value in block.values if Reads.TOKENS in value.reads]
    handed_over = dict.fromkeys(each for value in token_work for each in inputs(value) if each.reads == Reads.WEIGHTS)
    places = {value: Address("panel", i * vector_bytes, Reads.WEIGHTS) for i, value in enumerate(handed_over)}
    return Panel(_fill(block, places), _sweep(block, token_work, places), len(places) * vector_bytes)


def _fill(block: Block, places: dict[Value, Address]) -> list[Value]:
    values = []
    for value in block.values:
        if value.reads == Reads.WEIGHTS:
            values.append(value)
        if value in places:
            bits = _applied("as_ints", value) if _is_float(value) else value
            values.append(replace(value, operation="store", arguments=(places[value], bits)))
    return values


def _sweep(block: Block, token_work: list[Value], places: dict[Value, Address]) -> Block:
    copies: dict[Value, Value] = {}
    values = []
    for value in token_work:
        for each in inputs(value):
            if each in places and each not in copies:
                values.append(Value("load", (places[each],), Reads.WEIGHTS, "", value.phase))
                values += [_applied("as_floats", values[-1])] * _is_float(each)
                copies[each] = values[-1]
        arguments = (copies.get(each, each) if isinstance(each, Value) else each for each in value.arguments)
        copies[value] = replace(value, arguments=tuple(arguments))
        values.append(copies[value])
    updates = {variable: copies[value] for variable, value in block.updates.items()}
    return Block(values, updates, block.outputs)


def _applied(operation: str, value: Value) -> Value:
    return replace(value, operation=operation, arguments=(value,))


def _is_float(value: Value) -> bool:
    return OPERATIONS[value.operation].result == "floats"

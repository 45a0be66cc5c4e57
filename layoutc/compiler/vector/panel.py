"""Splits a block's work in two: what depends on the weights alone is done once, into a panel, for all tokens."""

from dataclasses import dataclass, replace

from layoutc.compiler.vector.ir import OPERATIONS, Address, Builder, Reads, Value, inputs
from layoutc.compiler.vector.lower import Block


@dataclass(frozen=True)
class Panel:
    fill: list[Value]  # ends in stores to `panel`
    sweep: Block  # loads from it, in the order of the addresses
    block_bytes: int


def split(block: Block, vector_bytes: int) -> Panel:
    addresses: dict[Value, Address] = {}
    sweep = Builder()
    copies: dict[Value, Value] = {}

    def copy(value: Value) -> Value:
        if value not in copies and value.reads == Reads.WEIGHTS:
            addresses[value] = Address("panel", len(addresses) * vector_bytes, Reads.WEIGHTS)
            loaded = sweep("load", addresses[value])
            copies[value] = sweep("as_floats", loaded) if _is_float(value) else loaded
        elif value not in copies:
            arguments = (copy(a) if isinstance(a, Value) else a for a in value.arguments)
            copies[value] = sweep(value.operation, *arguments, name=value.name)
        return copies[value]

    for value in block.values:
        if Reads.TOKENS in value.reads:
            sweep.phase = value.phase
            copy(value)
    updates = {variable: copies[value] for variable, value in block.updates.items()}

    fill: list[Value] = []
    for value in block.values:
        if Reads.TOKENS not in value.reads:
            fill.append(value)
        if value in addresses:
            stored = replace(value, operation="as_ints", arguments=(value,)) if _is_float(value) else value
            fill += [stored] * (stored is not value)
            fill.append(replace(value, operation="store", arguments=(addresses[value], stored)))
    used = {argument for value in fill for argument in inputs(value)}
    fill = [value for value in fill if value.operation == "store" or value in used]
    return Panel(fill, Block(sweep.needed_for(updates.values()), updates, block.outputs), len(addresses) * vector_bytes)


def _is_float(value: Value) -> bool:
    return OPERATIONS[value.operation].result == "floats"

"""Rows of floats, which every operator takes a cache line at a time."""

from layoutc.compiler.ir.nodes import Address, Expression, Index, Variable, apply
from layoutc.compiler.targets.target import VectorIsa
from layoutc.compiler.vector.floats import floats_at

STEP_BYTES = 64  # LAYOUTC_OPERATOR_STEP floats


def registers(isa: VectorIsa) -> range:
    """Where each lies within a step."""
    return range(0, STEP_BYTES, isa.vector_bytes)


def read(row: Variable, at: Index) -> Expression:
    return floats_at(apply, Address(apply("for_reading", row), at))


def written(row: Variable, at: Index) -> Address:
    return Address(apply("for_writing", row), at)

"""Says how a layout falls short of an instruction set, and finds a shorthand that does better."""

from collections.abc import Iterator
from enum import IntEnum

from layoutc.compiler.language import interleave, limits
from layoutc.compiler.planes import high_bits
from layoutc.compiler.vector.plan import KernelPlan, make_plan
from layoutc.compiler.vector.refusals import NotVectorisable
from layoutc.errors import LayoutcError


class _Fit(IntEnum):
    """The best first."""

    DIRECT = 0
    FEW_ROWS = 1
    REGROUPED = 2
    SHUFFLED = 3


def mismatch(plan: KernelPlan) -> str | None:
    if (fit := _fit(plan)) is _Fit.DIRECT:
        return None
    isa, instruction = plan.isa, plan.gemm.dot.mnemonic
    fault = {
        _Fit.FEW_ROWS: f"a register holds {isa.lanes} rows, so it is loaded from several tiles",
        _Fit.REGROUPED: f"{instruction} takes {isa.chunk} weights of a row, so its operands are regrouped",
        _Fit.SHUFFLED: f"its bytes match no operand of {instruction}, so every load is shuffled",
    }[fit]
    best, rows, chunk = min(_shorthands(plan), key=lambda each: each[0], default=(fit, 0, 0))
    if best < fit:
        high = f" high {high_bits(plan.layout)}" if plan.layout.low_bits else ""
        return f"{fault}; `interleave {plan.layout.format.name} rows {rows} chunk {chunk}{high}` fits better"
    if fit is _Fit.SHUFFLED:
        return f"{fault}; no shorthand avoids that unless the weights depend on all of k, in blocks of at least 32"
    return None  # the limits on a tile allow nothing better


def _fit(plan: KernelPlan) -> _Fit:
    if plan.shuffled:
        return _Fit.SHUFFLED
    if plan.stored_chunk > plan.isa.chunk and not plan.fetches:
        return _Fit.REGROUPED
    return _Fit.FEW_ROWS if plan.layout.rows * plan.stored_chunk < plan.isa.vector_bytes else _Fit.DIRECT


def _shorthands(plan: KernelPlan) -> Iterator[tuple[_Fit, int, int]]:
    """The likeliest first, up to one that cannot be bettered."""
    isa = plan.isa
    most_rows = min(limits.ROWS, limits.TILE_WEIGHTS // plan.layout.format.block_size)
    for rows in dict.fromkeys(min(isa.lanes << doublings, most_rows) for doublings in range(3)):
        for chunk in dict.fromkeys((isa.chunk, 4)):
            try:
                candidate = interleave(plan.layout, rows, chunk, "candidate", high_bits(plan.layout))
                fit = _fit(make_plan(candidate, isa, plan.schedule))
            except (LayoutcError, NotVectorisable):
                continue
            yield fit, rows, chunk
            if fit is _Fit.DIRECT:
                return

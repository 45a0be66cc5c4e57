"""A plan in words and numbers, for `explain` and for warnings."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from layoutc.compiler.model import Factor
from layoutc.compiler.vector.digits import describe
from layoutc.compiler.vector.emit import Lowered
from layoutc.compiler.vector.ir import Reads, Value
from layoutc.compiler.vector.plan import DotTerm, Kernel, Plan, SumTerm

MULTIPLY_ADDS = 256  # operations are counted per this many


def plan_text(lowered: Lowered) -> str:
    plan = lowered.plan
    sums = ", ".join(f"{1 << len(s.outer + s.inner)} x sum ({s.encoding})" for s in plan.activations.sums)
    counts = ", ".join(str(kernel.tokens) for kernel in plan.streams)
    lines = [
        f"operands: {plan.stored_chunk} weights of a row side by side, "
        + ("gathered with shuffles" if plan.shuffled else "by load, shift and mask"),
        f"activations: groups of {plan.activations.group}; a block holds int8 values, {sums or 'no sums'} and a scale",
        *_kernel_text(plan, "gemv", plan.streams[0], f"unpacked in registers (likewise for {counts} tokens)"),
        *_kernel_text(plan, "gemm", plan.tile, f"over a panel of {lowered.panel_blocks} unpacked blocks"),
    ]
    return "\n".join(lines)


def _kernel_text(plan: Plan, name: str, kernel: Kernel, how: str) -> Iterator[str]:
    yield f"{name}: {kernel.unit.instruction}, {kernel.pass_vectors * plan.isa.lanes} rows x {kernel.tokens}, {how}"
    for term in kernel.terms:
        yield from (f"  {line}" for line in _term_text(kernel, term))


def _term_text(kernel: Kernel, term: DotTerm | SumTerm) -> Iterator[str]:
    nest = term.nest
    if isinstance(term, SumTerm):
        yield f"sum over {describe(nest.inner)}: from the quantiser"
    else:
        width = f"16 bits, widened every {term.run} steps" if kernel.unit.narrow else "32 bits"
        operand = _factor_text(replace(term.operand, offset=term.operand.offset - term.bias))
        bias = f", plus {term.bias} times the activations' sum" if term.bias else ""
        yield f"sum over {describe(nest.inner)}: {operand} in {width}{bias}"
    if nest.scale:
        yield f"  sum over {describe(nest.middle)}: times {_factor_text(nest.scale)}, in integers"
    floats = [f"{nest.coefficient:g}"] * (nest.coefficient != 1) + [_factor_text(factor) for factor in nest.floats]
    if floats:
        yield f"  {f'sum over {describe(nest.outer)}: ' if nest.outer else ''}times {' * '.join(floats)}, in floats"


def _factor_text(factor: Factor) -> str:
    text = factor.array.name if factor.table is None else f"table[{factor.array.name}]"
    return f"({text} {'+' if factor.offset > 0 else '-'} {abs(factor.offset)})" if factor.offset else text


def operation_counts(lowered: Lowered) -> dict[str, dict[str, float]]:
    """Vector operations per 256 multiply-adds. Gemm leaves out filling the panel, which all tokens share."""
    plan = lowered.plan

    def count(kernel: Kernel, values: Iterable[Value]) -> dict[str, float]:
        work = kernel.vectors * plan.isa.lanes * kernel.tokens * plan.layout.format.block_size
        counts = Counter(v.operation for v in values if v.reads != Reads.NOTHING and not v.operation.startswith("as_"))
        return {operation: number * MULTIPLY_ADDS / work for operation, number in counts.most_common()}

    return {
        "gemv": count(plan.streams[0], lowered.streams[0].values),
        "gemm": count(plan.tile, lowered.panel.sweep.values),
    }


def mismatch(plan: Plan) -> str | None:
    """How the layout falls short of the instruction set, and what to change."""
    layout, isa = plan.layout, plan.isa
    if plan.shuffled:
        fault = f"its bytes match no operand of {plan.tile.unit.instruction}, so every load is shuffled"
    elif plan.stored_chunk > isa.chunk:
        fault = f"{plan.tile.unit.instruction} takes {isa.chunk} weights of a row, so its operands are regrouped"
    elif layout.rows * plan.stored_chunk < isa.vector_bytes:
        fault = f"a register holds {isa.lanes} rows, so it is loaded from several tiles"
    else:
        return None
    return f"{fault}; `interleave {layout.format.name} rows {isa.lanes} chunk {isa.chunk}` is faster"

"""A plan in words and numbers, for `explain`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from layoutc.compiler.ir.nodes import Value
from layoutc.compiler.model import Factor
from layoutc.compiler.vector.digits import describe
from layoutc.compiler.vector.microkernels import Lowered
from layoutc.compiler.vector.operands import Operand
from layoutc.compiler.vector.plan import DotTerm, KernelPlan, Microkernel, SumTerm

MULTIPLY_ADDS = 256  # operations are counted per this many
_ENCODINGS = {
    "words": "int32",
    "pairs": "two int16",
    "floats": "f32",
    "shorts": "int16",
    "planes": "two int8 planes",
    "run": "int32, over its run",
}


def plan_text(lowered: Lowered) -> str:
    plan = lowered.plan
    sums = ", ".join(
        f"{_counted(1 << len(s.outer + s.middle), 'sum')} as {_ENCODINGS[s.encoding]}" for s in plan.activations.sums
    )
    scales = "a scale" if plan.activations.scales == 1 else f"a scale for each {plan.activations.scale_span}"
    counts = ", ".join(str(kernel.tokens) for kernel in plan.gemvs[1:])
    grouping = "token by token" if plan.activations.group == 1 else f"{plan.activations.group} tokens interleaved"
    lines = [
        f"operands: {plan.stored_chunk} weights of a row side by side, "
        + (
            "fetched from a codebook"
            if plan.fetches
            else "gathered with shuffles"
            if plan.shuffled
            else "by load, shift and mask"
        ),
        f"activations: {grouping}; a block holds int8 values, {sums or 'no sums'} and {scales}",
        *_kernel_text(plan, "gemv", plan.gemvs[0], "unpacked in registers"),
        f"{counts} tokens: {plan.gemvs[-1].dot.mnemonic}, unpacked in registers",
        *_kernel_text(plan, "gemm", plan.gemm, f"over an unpacked panel of {_counted(lowered.panel_blocks, 'block')}"),
    ]
    return "\n".join(lines)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _kernel_text(plan: KernelPlan, name: str, kernel: Microkernel, how: str) -> Iterator[str]:
    shape = f"{kernel.pass_vectors * plan.isa.lanes} rows x {_counted(kernel.tokens, 'token')}"
    yield f"{name}: {kernel.dot.mnemonic}, {shape}, {how}"
    for term in kernel.terms:
        yield from (f"  {line}" for line in _term_text(kernel, term))


def _term_text(kernel: Microkernel, term: DotTerm | SumTerm) -> Iterator[str]:
    factoring = term.factoring
    if isinstance(term, SumTerm):
        yield f"sum over {describe(factoring.inner)}: from the quantiser"
    else:
        width = f"{kernel.dot.sum_type.bits} bits"
        if kernel.dot.narrow:
            width += f", widened after at most {_counted(term.narrow_steps, 'step')}"
        operand = _operand_text(term.operand, term.bias)
        bias = (
            f", {'plus' if term.bias > 0 else 'minus'} {abs(term.bias)} times the activations' sum"
            if term.start
            else ""
        )
        yield f"sum over {describe(factoring.inner)}: {operand} in {width}{bias}"
    if factoring.scale:
        yield f"  sum over {describe(factoring.middle)}: times {_factor_text(factoring.scale)}, in integers"
    floats = _product_text(factoring.coefficient, factoring.floats)
    if floats:
        outer = f"sum over {describe(factoring.outer)}: " if factoring.outer else ""
        yield f"  {outer}times {floats}, in floats"


def _operand_text(operand: Operand, bias: int) -> str:
    if operand.scale:
        sign = "-" if operand.negated else ""
        product = f"{sign}{_factor_text(operand.scale)} * {_operand_text(Operand(operand.pieces), 0)}"
        return product + _less(bias)
    if lone := operand.lone:
        return _factor_text(replace(lone, offset=lone.offset - bias))
    return " + ".join(_product_text(each.multiplier, each.factors) for each in operand.pieces) + _less(bias)


def _product_text(coefficient: float, factors: Iterable[Factor]) -> str:
    texts = [] if coefficient == 1 else [f"{coefficient:g}"]
    return " * ".join([*texts, *map(_factor_text, factors)])


def _less(bias: int) -> str:
    return f" {'-' if bias > 0 else '+'} {abs(bias)}" if bias else ""


def _factor_text(factor: Factor) -> str:
    kind = (
        "sign" if factor.is_sign else "codebook" if factor.reading else "table" if factor.table or factor.floats else ""
    )
    text = f"{kind}[{factor.array.name}]" if kind else factor.array.name
    return f"({text} {'+' if factor.offset > 0 else '-'} {abs(factor.offset)})" if factor.offset else text


def operation_counts(lowered: Lowered) -> dict[str, dict[str, float]]:
    """Vector operations per 256 multiply-adds. Gemm leaves out filling the panel, which all tokens share."""
    plan = lowered.plan

    def count(kernel: Microkernel, values: Iterable[Value]) -> dict[str, float]:
        work = plan.rows(kernel) * kernel.tokens * plan.layout.format.block_size
        counts = Counter(v.operation.name for v in values if v.reads and not v.operation.name.startswith("as_"))
        return {operation: number * MULTIPLY_ADDS / work for operation, number in counts.most_common()}

    return {
        "gemv": count(plan.gemvs[0], lowered.gemvs[0].values),
        "gemm": count(plan.gemm, lowered.panel.multiply.values),
    }

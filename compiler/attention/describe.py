"""A plan in words, for `layoutc explain`."""

from layoutc.compiler.attention.cache_types import PIECE
from layoutc.compiler.attention.plan import AttentionPlan, Kernel, has_blocks
from layoutc.words import plural, table


def plan_text(plan: AttentionPlan) -> str:
    head = ["Kernel", "Rows", "Lanes hold", "Cells are unpacked", "Sums for scores", "Cells a tile"]
    blocked = [name for name, layout in (("keys", plan.key), ("values", plan.value)) if has_blocks(layout)]
    lines = [
        f"A row is one token's query for one head. A register holds {plan.target.isa.lanes} floats.",
        "A sequence gets one kernel, by the number of its rows that share a KV head. A group reads a cell once.",
        "",
        *table([head, *map(_row, plan.kernels)], "<><<<>"),
        "",
        f"{_arithmetic(plan)} Scores and sums are f32.",
        *[f"Heads of {' and of '.join(blocked)} must be a multiple of {PIECE} long."] * bool(blocked),
    ]
    return "\n".join(lines)


def _arithmetic(plan: AttentionPlan) -> str:
    if plan.dot is None:
        return "Queries stay f32."
    return f"Queries are rounded to bytes, with a scale for every {PIECE}, and meet the keys in {plan.dot.mnemonic}."


def _row(kernel: Kernel) -> list[str]:
    if kernel.is_prefill:
        lanes, unpacked, registers = "rows", "into a panel", kernel.rows // kernel.lanes
    else:
        lanes, unpacked, registers = "a cell's values", "in registers", kernel.rows
    sums = f"{plural(kernel.cells, 'cell')} x {plural(registers, 'register')}"
    if kernel.dots and not kernel.is_prefill:
        sums = f"{plural(kernel.cells, 'cell')} in {plural(kernel.cells * 4 // kernel.lanes, 'register')}"
    return [kernel.name, str(kernel.rows), lanes, unpacked, sums, str(kernel.tile)]

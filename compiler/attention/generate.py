"""From two cache types and a target to a C file."""

from dataclasses import dataclass
from importlib.resources import files
from string import Template

from layoutc.compiler import scalar
from layoutc.compiler.attention.cache_types import PIECE, CacheTypes
from layoutc.compiler.attention.nest import whole_attention
from layoutc.compiler.attention.plan import CELL_BYTES, ROW_BYTES, AttentionPlan, Kernel, has_blocks, plan_for
from layoutc.compiler.headers import header_text
from layoutc.compiler.ir.c import c_text
from layoutc.compiler.ir.nodes import Program


@dataclass(frozen=True)
class GeneratedAttention:
    source: str
    plan: AttentionPlan
    program: Program


def generate_attention(types: CacheTypes, target_name: str, symbol: str) -> GeneratedAttention:
    """The file defines `symbol`, a `struct layoutc_attention`, and nothing else."""
    plan = plan_for(types, target_name)
    target, program = plan.target, whole_attention(plan)
    source = Template(_text("source.c")).substitute(
        key=types.key,
        value=types.value,
        target=target.name,
        flags=" ".join(target.flags) or "no flags",
        symbol=symbol,
        pragmas=header_text("pragmas.h"),
        abi=header_text("kernel.h", "team.h", "attention/attention.h"),
        code="\n".join([target.isa.prelude, scalar.HELPERS, c_text(program)]),
        piece=PIECE,
        cell_bytes=CELL_BYTES,
        row_bytes=ROW_BYTES,
        key_bytes=plan.key.format.block_bytes,
        value_bytes=plan.value.format.block_bytes,
        key_unit=PIECE if has_blocks(plan.key) else 1,
        value_unit=PIECE if has_blocks(plan.value) else 1,
        kernels="\n".join(map(_kernel_text, plan.kernels)),
        driver="\n".join(map(_text, ("division.c", "visible.c", "work.c"))),
    )
    return GeneratedAttention(source, plan, program)


def _kernel_text(kernel: Kernel) -> str:
    functions = (f"{step}_{kernel.name}" for step in ("stage", "attend", "partial"))
    numbers = kernel.rows, kernel.tile, kernel.rows_offset, kernel.queries_offset, kernel.scores_bytes
    return f"    {{{', '.join([*functions, *map(str, numbers)])}}},"


def _text(name: str) -> str:
    return files(__package__).joinpath(name).read_text()

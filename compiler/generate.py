"""From a layout and a target to a C file and its header."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files
from math import lcm
from string import Template

from layoutc.compiler import scalar
from layoutc.compiler.canonical import digest
from layoutc.compiler.ir.c import c_text
from layoutc.compiler.ir.nodes import Program
from layoutc.compiler.model import Layout
from layoutc.compiler.schedule import Schedule
from layoutc.compiler.targets import Target, target_named
from layoutc.compiler.vector import advice, describe
from layoutc.compiler.vector.microkernels import lower_plan
from layoutc.compiler.vector.nest import whole_kernel
from layoutc.compiler.vector.plan import make_plan
from layoutc.compiler.vector.refusals import NotVectorisable


@dataclass(frozen=True)
class Generated:
    source: str
    header: str
    warnings: tuple[str, ...]
    plan: str
    operations: Mapping[str, Mapping[str, float]]  # for "gemv" and "gemm", per 256 multiply-adds
    program: Program | None  # None where the kernel is plain C


@dataclass(frozen=True)
class _TargetCode:
    """The part of a file that depends on the target: `act_size`, `quantize` and `matmul`."""

    prelude: str
    code: str
    token_group: int
    row_step: int
    token_step: int
    act_format: str
    plan: str
    operations: Mapping[str, Mapping[str, float]]
    warning: str | None
    program: Program | None = None


def generate(layout: Layout, target_name: str, schedule: Schedule | None = None) -> Generated:
    target = target_named(target_name)
    try:
        specific = _target_code(layout, target, schedule or target.schedule)
    except NotVectorisable as warning:
        specific = _scalar_code(layout, str(warning))
    fields = {
        "name": layout.name,
        "digest": digest(layout),
        "target": target.name,
        "flags": " ".join(target.flags) or "no flags",
        "symbols": _text("symbols.h"),
        "tile_rows": layout.rows,
        "block_size": layout.format.block_size,
        "block_bytes": layout.format.block_bytes,
    }
    source = Template(_text("source.c")).substitute(
        fields,
        pragmas=_text("pragmas.h"),
        abi=_text("kernel.h"),
        prelude=specific.prelude,
        code="\n".join([scalar.HELPERS, scalar.emit_repack(layout), scalar.emit_dequantize(layout), specific.code]),
        token_group=specific.token_group,
        row_step=specific.row_step,
        token_step=specific.token_step,
        act_format=hashlib.sha256(specific.act_format.encode()).hexdigest()[:16],
    )
    warnings = (f"{layout.name} on {target.name}: {specific.warning}",) if specific.warning else ()
    header = Template(_text("header.h")).substitute(fields)
    return Generated(source, header, warnings, specific.plan, specific.operations, specific.program)


def _text(name: str) -> str:
    return files(__package__).joinpath(name).read_text()


def _target_code(layout: Layout, target: Target, schedule: Schedule) -> _TargetCode:
    if target.isa is None:
        return _scalar_code(layout, None)
    plan = make_plan(layout, target.isa, schedule)
    lowered = lower_plan(plan)
    program = whole_kernel(lowered)
    return _TargetCode(
        prelude=target.isa.prelude,
        code=c_text(program),
        token_group=plan.activations.group,
        row_step=lcm(plan.rows(plan.sweep), plan.rows(plan.streams[0])),
        token_step=plan.sweep.tokens,
        act_format=repr(plan.activations),
        plan=describe.plan_text(lowered),
        operations=describe.operation_counts(lowered),
        warning=advice.mismatch(plan),
        program=program,
    )


def _scalar_code(layout: Layout, warning: str | None) -> _TargetCode:
    multiply_adds = {"scalar_multiply_add": float(describe.MULTIPLY_ADDS)}
    decoding = {"scalar_decode": float(describe.MULTIPLY_ADDS)}
    return _TargetCode(
        prelude="",
        code=scalar.emit_portable(layout),
        token_group=1,
        row_step=layout.rows,
        token_step=1,
        act_format=f"scalar {layout.format.block_size}",
        plan="plain C: each tile is decoded once, then multiplied with exact integer sums",
        operations={"gemv": multiply_adds | decoding, "gemm": multiply_adds},
        warning=warning,
    )

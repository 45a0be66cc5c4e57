"""From a layout and a target to a C file and its header."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from importlib.resources import files
from math import lcm
from string import Template

from layoutc.compiler import scalar
from layoutc.compiler.canonical import digest
from layoutc.compiler.floating.gemm import PANEL_BYTES
from layoutc.compiler.floating.nest import default_access, float_kernel
from layoutc.compiler.floating.plan import FloatPlan
from layoutc.compiler.ir.c import c_text
from layoutc.compiler.ir.nodes import Program
from layoutc.compiler.model import Layout
from layoutc.compiler.scalar.portable import portable_activations, portable_kernel
from layoutc.compiler.schedule import Schedule
from layoutc.compiler.targets import Target, target_named
from layoutc.compiler.vector import advice, describe
from layoutc.compiler.vector.access import Access
from layoutc.compiler.vector.microkernels import lower_plan
from layoutc.compiler.vector.nest import FEWEST_ROUNDED, scratch_bytes, whole_kernel
from layoutc.compiler.vector.plan import make_plan
from layoutc.compiler.vector.refusals import NotVectorisable


@dataclass(frozen=True)
class Generated:
    source: str
    header: str
    warnings: tuple[str, ...]
    plan: str
    operations: Mapping[str, Mapping[str, float]]  # for "gemv" and "gemm", per 256 multiply-adds
    program: Program


@dataclass(frozen=True)
class _Descriptor:
    """The fields of `struct layoutc_kernel` that depend on the target."""

    token_group: int
    row_step: int
    token_step: int
    act_format: str
    quantize: str = "quantize"
    round_scales: str = "round_scales"
    matmul: str = "matmul"
    matmul_as: str = "NULL"
    access: str = "0"
    scratch_bytes: int = 0
    stream_counts: int = 0
    batched: str = "NULL"
    fewest_batched: int = 0

    def text(self, layout: Layout, shared: Mapping[str, object], rounds: bool = False) -> str:
        act_format = hashlib.sha256(self.act_format.encode()).hexdigest()[:16]
        rounding = {"fewest_rounded": FEWEST_ROUNDED if rounds else 0, "rounding": "&rounding" if rounds else "NULL"}
        fields = {**shared, **asdict(self), **rounding, **self._planes(layout), "act_format": act_format}
        return Template(_text("descriptor.c")).substitute(fields)

    def _planes(self, layout: Layout) -> dict[str, str]:
        if not layout.low_bits:
            return {"dequantize_row": "dequantize_row", "planes": "NULL"}
        high_bytes, matmul = len(layout.planes[0]) // layout.rows, self.matmul_as.replace("_as", "_planes")
        members = f"{high_bytes}, pack_planes, unpack_planes, dequantize_row, {matmul}"
        return {"dequantize_row": "NULL", "planes": f"&(const struct layoutc_planes){{{members}}}"}


@dataclass(frozen=True)
class _TargetCode:
    """What in a file depends on the target: `act_size`, `quantize` and `matmul`."""

    prelude: str
    code: str
    descriptor: _Descriptor
    plan: str
    operations: Mapping[str, Mapping[str, float]]
    warning: str | None
    program: Program
    rounding_descriptor: _Descriptor | None = None
    batched_descriptor: _Descriptor | None = None


def generate(layout: Layout, target_name: str, schedule: Schedule | None = None, fast: bool = False) -> Generated:
    """With `fast`, the five entry points round the weights for a large batch, where that gains anything."""
    target = target_named(target_name)
    try:
        specific = _target_code(layout, target, schedule or target.schedule, fast)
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
    rounding = specific.rounding_descriptor
    siblings = {"rounding": rounding, "batched": specific.batched_descriptor}
    descriptors = [
        f"static const struct layoutc_kernel {name} = {each.text(layout, fields)}"
        for name, each in siblings.items()
        if each
    ]
    exact = specific.descriptor.text(layout, fields, rounds=bool(rounding))
    source = Template(_text("source.c")).substitute(
        fields,
        pragmas=_text("pragmas.h"),
        abi=_text("kernel.h"),
        prelude=specific.prelude,
        code="\n".join([scalar.HELPERS, scalar.emit_repack(layout), scalar.emit_dequantize(layout), specific.code]),
        descriptors="\n".join(
            [*descriptors, f"const struct layoutc_kernel LAYOUTC_SYMBOL({layout.name}_kernel) = {exact}"]
        ),
    )
    warnings = (f"{layout.name} on {target.name}: {specific.warning}",) if specific.warning else ()
    header = Template(_text("header.h")).substitute(fields)
    return Generated(source, header, warnings, specific.plan, specific.operations, specific.program)


def _text(name: str) -> str:
    return files(__package__).joinpath(name).read_text()


def _target_code(layout: Layout, target: Target, schedule: Schedule, fast: bool) -> _TargetCode:
    if layout.format.is_floats:
        return _float_code(layout, target, schedule, fast)
    if target.isa is None:
        return _scalar_code(layout, None)
    plan = make_plan(layout, target.isa, schedule, fast)
    lowered = lower_plan(plan)
    program = whole_kernel(lowered)
    gemvs = (plan.gemvs[0], *plan.other_gemvs)
    descriptor = _Descriptor(
        token_group=plan.activations.group,
        row_step=lcm(*map(plan.rows, (plan.gemm, *gemvs))),
        token_step=plan.gemm.tokens,
        act_format=repr(plan.activations),
        matmul_as="matmul_as",
        access=", ".join(map(str, Access.default(plan))),
        scratch_bytes=scratch_bytes(lowered),
        stream_counts=sum({count for count in map(len, map(plan.tiles, gemvs)) if count.bit_count() == 1}),
    )
    rounding_descriptor = None
    if plan.rounded and any(function.name == "matmul_rounded" for function in program.functions):
        rounding_descriptor = replace(
            descriptor,
            row_step=plan.rows(plan.rounded),
            token_step=plan.rounded.tokens,
            act_format=f"{descriptor.act_format} in runs",
            quantize="quantize_in_runs",
            matmul="matmul_rounded",
            matmul_as="matmul_rounded_as",
        )
    return _TargetCode(
        prelude=target.isa.prelude,
        code=c_text(program),
        descriptor=descriptor,
        plan=describe.plan_text(lowered),
        operations=describe.operation_counts(lowered),
        warning=advice.mismatch(plan),
        program=program,
        rounding_descriptor=rounding_descriptor,
    )


def _float_code(layout: Layout, target: Target, schedule: Schedule, fast: bool) -> _TargetCode:
    plan = FloatPlan(layout, target.isa or target.float_targets[0].isa, schedule.prefetch_level)
    access, rounded = default_access(plan, schedule), plan.rounded if fast else None
    batches = {"_batched": plan.gemm} | ({"_rounded": rounded} if rounded else {})
    program = float_kernel(plan, access, batches)
    for_few = _Descriptor(
        token_group=1,
        row_step=plan.streams * layout.rows,
        token_step=plan.gemv_tokens,
        act_format=plan.gemv.act_format,
        round_scales="NULL",
        matmul_as="matmul_as",
        access=", ".join(map(str, access)),
    )
    for_many = {
        suffix: replace(
            for_few,
            token_group=operands.group,
            row_step=max(operands.rows, layout.rows),
            token_step=operands.tokens,
            act_format=operands.act_format,
            quantize=f"quantize{suffix}",
            matmul=f"matmul{suffix}",
            matmul_as=f"matmul{suffix}_as",
            scratch_bytes=PANEL_BYTES,
        )
        for suffix, operands in batches.items()
    }
    gemv, gemm = ({each.mnemonic: describe.MULTIPLY_ADDS / each.multiply_adds} for each in (plan.gemv, plan.gemm))
    return _TargetCode(
        prelude=plan.isa.prelude,
        code=c_text(program),
        descriptor=replace(for_few, batched="&batched", fewest_batched=plan.gemm.fewest_tokens),
        batched_descriptor=for_many["_batched"],
        rounding_descriptor=for_many.get("_rounded"),
        plan=plan.text,
        operations={"gemv": gemv | ({} if plan.gemv.dot else {"convert": sum(gemv.values())}), "gemm": gemm},
        warning=None,
        program=program,
    )


def _scalar_code(layout: Layout, warning: str | None) -> _TargetCode:
    multiply_adds = {"scalar_multiply_add": float(describe.MULTIPLY_ADDS)}
    decoding = {"scalar_decode": float(describe.MULTIPLY_ADDS)}
    program, act_format = portable_kernel(layout), repr(portable_activations(layout.format))
    return _TargetCode(
        prelude=program.isa.prelude,
        code=c_text(program),
        descriptor=_Descriptor(token_group=1, row_step=layout.rows, token_step=1, act_format=act_format),
        plan="plain C: each tile is decoded once, then multiplied with exact integer sums",
        operations={"gemv": multiply_adds | decoding, "gemm": multiply_adds},
        warning=warning,
        program=program,
    )

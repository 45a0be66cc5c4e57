"""The loops around the microkernels, blocked for the caches as in BLIS.

A cache block of activations, MC tokens by KC values, stays in the L2 cache. A panel of unpacked weights, one register
tile of rows by KC, stays in the L1. NC is all the rows of a call, since the caller divides those among its threads.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

from layoutc.compiler.ir.body import Body, indices
from layoutc.compiler.ir.nodes import (
    Address,
    Call,
    Expression,
    Function,
    If,
    Index,
    Program,
    Variable,
    apply,
    between,
    less,
    minimum,
    select,
)
from layoutc.compiler.ir.types import Type
from layoutc.compiler.vector import microkernels, quantiser
from layoutc.compiler.vector.access import ACCESS, Access, chosen
from layoutc.compiler.vector.activations import CACHE_LINE
from layoutc.compiler.vector.gather import tile_pointers
from layoutc.compiler.vector.microkernels import MOST_PANEL_BYTES, Lowered
from layoutc.compiler.vector.plan import KernelPlan, Microkernel
from layoutc.compiler.vector.prefetching import levels_for
from layoutc.compiler.vector.rounded_gemm import rounded_gemm_microkernel
from layoutc.compiler.vector.rounding import RoundedPanel, fill_rounded

PANEL_ROOM = 48 * 1024  # the largest that a caller can choose, unless the schedule's is larger
MIN_MC = 256  # tokens. KC shrinks until the L2 cache holds so many, since each cache block fills every panel again
FEWEST_GEMM_TOKENS = 16  # tokens: filling a panel costs about as much as three, and pays for itself at about this many
FEWEST_ROUNDED = 32  # likewise, where filling it costs about fourteen
_LOW_TILES = Variable("low_tiles", Type.INPUT)


class _Job(NamedTuple):
    """The first parameters of every function of the nest. Strides count bytes."""

    access: Variable = ACCESS
    results: Variable = Variable("results", Type.OUTPUT)
    results_stride: Variable = Variable("results_stride", Type.INDEX)
    y_index: Variable = Variable("y_index", Type.INDICES)
    tiles: Variable = Variable("tiles", Type.INPUT)
    groups: Variable = Variable("groups", Type.INPUT)
    groups_stride: Variable = Variable("groups_stride", Type.INDEX)
    blocks: Variable = Variable("blocks", Type.INDEX)

    def parameters(self, plan: KernelPlan) -> tuple[Variable, ...]:
        return (*self, _LOW_TILES) if plan.layout.low_bits else self

    def result(self, token: Index, row: Index) -> Address:
        return Address(self.results, apply("indexed", self.y_index, token) * self.results_stride + row * 4)

    def tiles_at(self, plan: KernelPlan, rows: Sequence[Index], block: Index) -> list[Address]:
        """In the order of `tile_pointers`."""
        return [
            Address(start, (row // plan.layout.rows * self.blocks + block) * len(plane))
            for start, plane in zip((self.tiles, _LOW_TILES), plan.layout.planes, strict=False)
            for row in rows
        ]

    def group(self, plan: KernelPlan, token: Index, block: Index) -> Address:
        start = token // plan.activations.group * self.groups_stride
        return Address(self.groups, start + block * plan.activations.block_bytes)


@dataclass(frozen=True)
class _Span:
    first: Index
    count: Index

    @property
    def end(self) -> Index:
        return self.first + self.count


_JOB = _Job()


class _Gemm(NamedTuple):
    """A way to multiply many tokens. Its panel is made of units, each of so many blocks and bytes."""

    suffix: str  # of its functions
    kernel: Microkernel
    fill: Function
    microkernel: Function
    unit_blocks: int
    unit_bytes: int
    fewest_tokens: int


def _panel_room(plan: KernelPlan) -> int:
    return min(max(plan.schedule.panel_bytes, PANEL_ROOM), MOST_PANEL_BYTES)


def scratch_bytes(lowered: Lowered) -> int:
    """Room for a panel of either kind, which holds one unit at least."""
    plan = lowered.plan
    rounded = RoundedPanel(plan, plan.rounded).run_bytes if plan.rounded else 0
    return min(max(_panel_room(plan), lowered.panel.block_bytes, rounded), MOST_PANEL_BYTES)


def whole_kernel(lowered: Lowered) -> Program:
    """Its entry points are `act_size`, `round_scales`, `quantize`, `matmul` and `matmul_as`.

    If it can round weights, they are also `quantize_in_runs`, `matmul_rounded` and `matmul_rounded_as`.
    With bit planes, each function that ends in `_as` calls one that ends in `_planes`, which takes them apart."""
    plan = lowered.plan
    gemvs = {
        kernel: [microkernels.gemv_microkernel(plan, kernel, block, level) for level in levels_for(plan, kernel)]
        for kernel, block in zip((*plan.gemvs, *plan.other_gemvs), lowered.gemvs, strict=True)
    }
    gemv_loops = _gemv_loops(plan, gemvs)
    exact = _Gemm(
        suffix="",
        kernel=plan.gemm,
        fill=microkernels.fill_panel(plan, lowered.panel),
        microkernel=microkernels.gemm_microkernel(plan, lowered.panel),
        unit_blocks=1,
        unit_bytes=lowered.panel.block_bytes,
        fewest_tokens=FEWEST_GEMM_TOKENS,
    )
    functions = [
        quantiser.act_size(plan.activations),
        quantiser.round_scales(plan.activations),
        quantiser.quantize(plan),
        *chain(*gemvs.values()),
        gemv_loops,
        *_matmuls(lowered, exact, gemv_loops),
    ]
    if rounded := _rounded_gemm(plan):
        exact_matmul_as = next(function for function in functions if function.name in ("matmul_planes", "matmul_as"))
        functions.append(quantiser.quantize(plan, in_runs=True))
        functions += _matmuls(lowered, rounded, gemv_loops, for_fewer=exact_matmul_as)
    return Program(plan.isa, tuple(functions))


def _rounded_gemm(plan: KernelPlan) -> _Gemm | None:
    if plan.rounded is None:
        return None
    panel = RoundedPanel(plan, plan.rounded)
    if (fill := fill_rounded(panel)) is None:
        return None
    return _Gemm(
        suffix="_rounded",
        kernel=plan.rounded,
        fill=fill,
        microkernel=rounded_gemm_microkernel(panel),
        unit_blocks=plan.run_blocks,
        unit_bytes=panel.run_bytes,
        fewest_tokens=FEWEST_ROUNDED,
    )


def _matmuls(lowered: Lowered, gemm: _Gemm, gemv_loops: Function, for_fewer: Function | None = None) -> list[Function]:
    """With all that they need but `gemv_loops`. `for_fewer` is another matmul, for too few tokens to repay this one."""
    plan, scratch = lowered.plan, Variable("scratch", Type.ANY_OUTPUT)
    y, w, act = Variable("y", Type.FLOAT_OUTPUT), Variable("w", Type.ANY_INPUT), Variable("act", Type.ANY_INPUT)
    body, (y_stride, rows, tokens, k), gemm_loops = Body(), indices("y_stride rows tokens k"), _gemm_loops(plan, gemm)
    job, low, choices = _JOB.parameters(plan), Variable("low", Type.ANY_INPUT), Variable("choices", Type.ANY_INPUT)
    before, after = (y, y_stride, _JOB.y_index, w), (act, rows, tokens, k, choices, scratch)
    parameters = (*before, low, *after) if plan.layout.low_bits else (*before, *after)
    body.let(_JOB.access.name, apply("for_reading", choices))
    body.let(_JOB.results.name, apply("for_writing", y))
    body.let(_JOB.results_stride.name, y_stride * 4)
    body.let(_JOB.tiles.name, apply("for_reading", w))
    if plan.layout.low_bits:
        body.let(_LOW_TILES.name, apply("for_reading", low))
    body.let(_JOB.groups.name, apply("for_reading", act))
    body.let(_JOB.groups_stride.name, plan.activations.group_bytes(k))
    body.let(_JOB.blocks.name, k // plan.layout.format.block_size)
    many = body.let(
        "many", apply("flag_and", less(max(gemm.fewest_tokens, gemm.kernel.tokens) - 1, tokens), less(0, k))
    )
    with body.when(many):
        panel_rows = body.let("panel_rows", rows - rows % plan.rows(gemm.kernel))
        gemm_tokens = body.let("gemm_tokens", tokens - tokens % gemm.kernel.tokens)
        body.call(gemm_loops, *job, apply("for_writing", scratch), panel_rows, gemm_tokens)
        body.call(gemv_loops, *job, 0, panel_rows, gemm_tokens, tokens)
        body.call(gemv_loops, *job, panel_rows, rows, 0, tokens)
    with body.otherwise():
        if for_fewer:
            body.call(for_fewer, *parameters)
        else:
            body.call(gemv_loops, *job, 0, rows, 0, tokens)
    comment = "Rows and tokens that fill no whole register tile go through the gemv microkernels."
    matmuls = [Function(f"matmul{gemm.suffix}_as", comment, parameters, body.statements)]
    if plan.layout.low_bits:
        planes, body = replace(matmuls[0], name=f"matmul{gemm.suffix}_planes"), Body()
        tiles = rows // plan.layout.rows * (k // plan.layout.format.block_size)
        body.call(planes, *before, Address(apply("for_reading", w), tiles * len(plan.layout.planes[0])), *after)
        matmuls = [planes, Function(matmuls[0].name, "Of a whole matrix.", (*before, *after), body.statements)]
    return [gemm.fill, gemm.microkernel, gemm_loops, *matmuls, *_with_defaults(lowered, matmuls[-1], tokens)]


def _with_defaults(lowered: Lowered, matmul_as: Function, tokens: Variable) -> list[Function]:
    """For a caller that brings neither an access nor scratch memory."""
    name, parameters = matmul_as.name.removesuffix("_as"), matmul_as.parameters[:-2]
    access, inner, body = Access.default(lowered.plan).packed(), Body(), Body()
    inner.call(matmul_as, *parameters, access, inner.buffer("panel", scratch_bytes(lowered)))
    # Merged into its caller, the panel would take the stack of a call with one token too.
    on_stack = Function(f"{name}_on_stack", "Holds the panel.", parameters, inner.statements, fills_registers=True)
    with body.when(less(tokens, FEWEST_GEMM_TOKENS)):
        body.call(matmul_as, *parameters, access, body.buffer("unused", 1))
    with body.otherwise():
        body.call(on_stack, *parameters)
    return [on_stack, Function(name, "With the schedule's own access.", parameters, body.statements)]


def _gemv_loops(plan: KernelPlan, microkernels_of: Mapping[Microkernel, Sequence[Function]]) -> Function:
    body, most = Body(), plan.gemvs[-1].tokens
    first_row, end_row, first_token, end_token = ranges = indices("first_row end_row first_token end_token")
    several_calls = less(most, end_token - first_token)
    row_step = body.let("row_step", select(several_calls, plan.rows(plan.gemvs[0]), end_row - first_row))

    def multiply(rows: _Span, tokens: _Span, kernel: Microkernel, *others: Microkernel) -> None:
        """With whichever of `others` has the chosen count of streams, or else with `kernel`."""
        if not others:
            return _down_streams(body, plan, kernel, microkernels_of[kernel], rows, tokens)
        with body.when(apply("index_equal", chosen("streams"), len(plan.tiles(others[0])))):
            multiply(rows, tokens, others[0])
        with body.otherwise():
            multiply(rows, tokens, kernel, *others[1:])

    with body.each("start", first_row, end_row, row_step) as start:
        rows = _Span(start, body.let("rows", minimum(row_step, end_row - start)))
        with body.each("token", first_token, end_token, most) as token:
            count, fewest = body.let("count", minimum(end_token - token, most)), 1
            for kernel in plan.gemvs:
                with body.when(between(fewest, count, kernel.tokens)):
                    tokens = _Span(token, fewest if fewest == kernel.tokens else count)
                    multiply(rows, tokens, kernel, *(plan.other_gemvs if kernel.tokens == 1 else ()))
                fewest = kernel.tokens + 1
    comment = "Reads each weight from memory once: if the tokens need several calls, those share a few rows at a time."
    return Function("gemv_loops", comment, (*_JOB.parameters(plan), *ranges), body.statements)


def _down_streams(
    body: Body, plan: KernelPlan, kernel: Microkernel, by_level: Sequence[Function], rows: _Span, tokens: _Span
) -> None:
    """Memory is fastest in a few long streams, so the rows are cut into that many, and each call takes a step in all.

    Past the last row or token, the kernel repeats that one, and those results are dropped.
    """
    streams, tile_rows, spare_bytes = plan.streams(kernel), plan.layout.rows, plan.rows(kernel) * 4
    spare, step = body.buffer("spare", kernel.tokens * spare_bytes), streams.step * tile_rows
    every = [tokens.first + minimum(number, tokens.count - 1) for number in range(kernel.tokens)]
    groups = [body.let(f"x{n}", _JOB.group(plan, every[n * plan.activations.group], 0)) for n in plan.groups(kernel)]
    results = [body.let(f"y{n}", _JOB.result(token, 0)) for n, token in enumerate(every)]
    outputs = [Address(spare, n * spare_bytes) for n in range(kernel.tokens)]
    length = body.let("length", (rows.count + (plan.rows(kernel) - 1)) // plan.rows(kernel) * step)
    # After a single call, the next rows of each stream lie beyond all the others.
    leap = body.let("leap", select(less(step, length), 0, _JOB.blocks * streams[-1]))
    with body.each("row", rows.first, rows.first + length, step) as row:
        firsts = [row + n * length for n in range(len(streams))]
        starts = [minimum(first + at, rows.end - tile_rows) for first in firsts for at in range(0, step, tile_rows)]
        tiles = _JOB.tiles_at(plan, starts, 0)
        arguments: tuple[Expression, ...] = (_JOB.access, _JOB.blocks, leap, *tiles, *groups, *outputs)
        near, *far = (Call(function, arguments) for function in by_level)
        body.add([If(less(1, chosen("prefetch_level")), tuple(far), (near,)) if far else near])
        for token, (result, found) in enumerate(zip(results, outputs, strict=True)):
            with body.when(less(token, tokens.count)) if token else nullcontext():
                for number, first in enumerate(firsts):
                    places = Address(result, first * 4), Address(found, number * step * 4)
                    _keep_rows(body, places, rows.end - first, step, tile_rows)


def _keep_rows(body: Body, places: tuple[Address, Address], left: Index, step: int, tile_rows: int) -> None:
    """A copy of a known size is a load and a store."""
    with body.when(less(step - 1, left)):
        body.do("copy", *places, step * 4)
    if step > tile_rows:
        with body.otherwise(), body.when(less(0, left)):
            body.do("copy", *places, left * 4)


def _gemm_loops(plan: KernelPlan, gemm: _Gemm) -> Function:
    body, kernel, panel = Body(), gemm.kernel, Variable("panel", Type.OUTPUT)
    rows, tokens = indices("rows tokens")
    mc, kc_blocks = _cache_block(body, plan, gemm, tokens)
    with body.each("first", 0, tokens, mc) as first:
        tokens_here = _Span(first, body.let("tokens_here", minimum(mc, tokens - first)))
        with body.each("block", 0, _JOB.blocks, kc_blocks) as block:
            blocks = _Span(block, body.let("blocks_here", minimum(kc_blocks, _JOB.blocks - block)))
            with body.each("row", 0, rows, plan.rows(kernel)) as row:
                starts = _JOB.tiles_at(plan, [row + n * plan.layout.rows for n in plan.tiles(kernel)], block)
                strides = tile_pointers(plan.layout, plan.tiles(kernel)).items()
                tiles = {body.let(each.name, at): size for (each, size), at in zip(strides, starts, strict=True)}
                body.call(gemm.fill, blocks.count, panel, *tiles)
                _multiply_panel(body, plan, gemm, panel, tiles, row, blocks, tokens_here)
    comment = "Unpacks a panel of rows, and multiplies it by MC tokens while the next panel's weights arrive."
    parameters = *_JOB.parameters(plan), panel, rows, tokens
    return Function(f"gemm_loops{gemm.suffix}", comment, parameters, body.statements, fills_registers=True)


def _cache_block(body: Body, plan: KernelPlan, gemm: _Gemm, tokens: Index) -> tuple[Index, Index]:
    """MC in tokens, and KC in the format's blocks."""
    l2_bytes = body.let("l2_block_bytes", chosen("l2_block_bytes"))
    token_bytes = gemm.unit_blocks * plan.activations.block_bytes // plan.activations.group  # that meet one unit

    units_in_l1 = chosen("panel_bytes") // gemm.unit_bytes
    units_in_scratch = max(_panel_room(plan) // gemm.unit_bytes, 1)
    units_in_l2 = l2_bytes // (minimum(tokens, MIN_MC) * token_bytes)
    most_units = body.let("most_units", _at_least_one(minimum(minimum(units_in_l1, units_in_scratch), units_in_l2)))
    all_units = (_JOB.blocks + (gemm.unit_blocks - 1)) // gemm.unit_blocks
    kc_units = _equal_share(body, "kc_units", all_units, most_units)

    step = gemm.kernel.tokens
    most_steps = body.let("most_steps", _at_least_one(l2_bytes // (kc_units * (token_bytes * step))))
    mc_steps = _equal_share(body, "mc_steps", tokens // step, most_steps)
    return mc_steps * step, kc_units * gemm.unit_blocks


def _multiply_panel(
    body: Body,
    plan: KernelPlan,
    gemm: _Gemm,
    panel: Variable,
    tiles: Mapping[Variable, int],
    row: Index,
    blocks: _Span,
    tokens: _Span,
) -> None:
    kernel, tile_bytes, fetched = gemm.kernel, max(tiles.values()), Variable("fetched", Type.INDEX)
    per_call = body.let("per_call", blocks.count * (tile_bytes * kernel.tokens) // tokens.count + 1)
    with body.loop("token", tokens.first, tokens.end, kernel.tokens) as loop:
        loop.reduce(fetched, 0, fetched + per_call)
        next_line = (fetched + (CACHE_LINE - 1)) // CACHE_LINE * CACHE_LINE
        with body.each("line", next_line, fetched + per_call, CACHE_LINE) as line:
            for tile, size in tiles.items():
                body.do("prefetch_far", tile, _JOB.blocks * (len(plan.tiles(kernel)) * size) + line)
        outputs = [body.let(f"y{n}", _JOB.result(loop.counter + n, row)) for n in range(kernel.tokens)]
        for output in outputs:  # tokens lie far apart, so their next rows are fetched a whole panel ahead
            for offset in range(0, plan.rows(kernel) * 4, CACHE_LINE):
                body.do("prefetch_output", output, plan.rows(kernel) * 4 + offset)
        group = _JOB.group(plan, loop.counter, blocks.first)
        body.call(gemm.microkernel, blocks.count, panel, group, _JOB.groups_stride, less(0, blocks.first), *outputs)


def _at_least_one(count: Index) -> Index:
    return select(less(count, 1), 1, count)


def _equal_share(body: Body, name: str, total: Index, most: Index) -> Variable:
    """The size that cuts `total` into the fewest equal shares of at most `most`."""
    shares = body.let(f"{name}_shares", (total + (most - 1)) // most)
    return body.let(name, (total + (shares - 1)) // shares)

"""The loops around the microkernels. Unpacked weights stay in the L1 cache, and a slab of activations in the L2."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from layoutc.compiler.ir.body import Body, indices
from layoutc.compiler.ir.nodes import Address, Function, Index, Program, Variable, apply, below, between, choose, least
from layoutc.compiler.ir.types import Type
from layoutc.compiler.vector import microkernels, quantiser
from layoutc.compiler.vector.activations import CACHE_LINE
from layoutc.compiler.vector.microkernels import Lowered
from layoutc.compiler.vector.plan import KernelPlan, Microkernel

SLAB_BYTES = 320 * 1024  # leaves room for weights and results in an L2 cache of 512 KiB
FEWEST_SWEPT = 16  # tokens: filling a panel costs about as much as three, and pays for itself at about this many


class _Job(NamedTuple):
    """The first parameters of every function of the nest. Strides count bytes."""

    results: Variable = Variable("results", Type.OUTPUT)
    results_stride: Variable = Variable("results_stride", Type.INDEX)
    y_index: Variable = Variable("y_index", Type.INDICES)
    tiles: Variable = Variable("tiles", Type.INPUT)
    groups: Variable = Variable("groups", Type.INPUT)
    groups_stride: Variable = Variable("groups_stride", Type.INDEX)
    blocks: Variable = Variable("blocks", Type.INDEX)

    def result(self, token: Index, row: Index) -> Address:
        return Address(self.results, apply("indexed", self.y_index, token) * self.results_stride + row * 4)

    def tile(self, plan: KernelPlan, row: Index, block: Index) -> Address:
        return Address(self.tiles, (row // plan.layout.rows * self.blocks + block) * plan.layout.tile_bytes)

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


def whole_kernel(lowered: Lowered) -> Program:
    """Its entry points are `act_size`, `scale_offset`, `quantize` and `matmul`."""
    plan = lowered.plan
    sizes = quantiser.act_size(plan.activations), quantiser.scale_offset(plan.activations)
    streams = [microkernels.stream(plan, *pair) for pair in zip(plan.streams, lowered.streams, strict=True)]
    fill, sweep = microkernels.fill_panel(plan, lowered.panel), microkernels.sweep_panel(plan, lowered.panel)
    few, many = _few_tokens(plan, streams), _many_tokens(lowered, fill, sweep)
    functions = (*sizes, quantiser.quantize(plan), *streams, few, fill, sweep, many, _matmul(plan, few, many))
    return Program(plan.isa, functions)


def _matmul(plan: KernelPlan, few_tokens: Function, many_tokens: Function) -> Function:
    y, w, act = Variable("y", Type.FLOAT_OUTPUT), Variable("w", Type.ANY_INPUT), Variable("act", Type.ANY_INPUT)
    body, (y_stride, rows, tokens, k) = Body(), indices("y_stride rows tokens k")
    body.let(_JOB.results.name, apply("for_writing", y))
    body.let(_JOB.results_stride.name, y_stride * 4)
    body.let(_JOB.tiles.name, apply("for_reading", w))
    body.let(_JOB.groups.name, apply("for_reading", act))
    body.let(_JOB.groups_stride.name, plan.activations.group_bytes(k))
    body.let(_JOB.blocks.name, k // plan.layout.format.block_size)
    many = apply("both", below(max(FEWEST_SWEPT, plan.sweep.tokens) - 1, tokens), below(0, k))
    panel_rows = body.let("panel_rows", choose(many, rows - rows % plan.rows(plan.sweep), 0))
    with body.when(below(0, panel_rows)):
        swept = body.let("swept", tokens - tokens % plan.sweep.tokens)
        body.call(many_tokens, *_JOB, panel_rows, swept)
        body.call(few_tokens, *_JOB, 0, panel_rows, swept, tokens)
    body.call(few_tokens, *_JOB, panel_rows, rows, 0, tokens)
    comment = "Rows and tokens that fill no whole sweep go through the kernels for a few tokens."
    return Function("matmul", comment, (y, y_stride, _JOB.y_index, w, act, rows, tokens, k), body.statements)


def _few_tokens(plan: KernelPlan, streams: Sequence[Function]) -> Function:
    body, most = Body(), plan.streams[-1].tokens
    first_row, end_row, first_token, end_token = ranges = indices("first_row end_row first_token end_token")
    several_calls = below(most, end_token - first_token)
    turn = body.let("turn", choose(several_calls, plan.rows(plan.streams[0]), end_row - first_row))
    with body.each("start", first_row, end_row, turn) as start:
        rows = _Span(start, body.let("rows", least(turn, end_row - start)))
        with body.each("token", first_token, end_token, most) as token:
            count, fewest = body.let("count", least(end_token - token, most)), 1
            for kernel, function in zip(plan.streams, streams, strict=True):
                with body.when(between(fewest, count, kernel.tokens)):
                    tokens = _Span(token, fewest if fewest == kernel.tokens else count)
                    _down_rows(body, plan, kernel, function, rows, tokens)
                fewest = kernel.tokens + 1
    comment = "Reads each weight from memory once: if the tokens need several calls, those take rows in turns."
    return Function("few_tokens", comment, (*_JOB, *ranges), body.statements)


def _down_rows(
    body: Body, plan: KernelPlan, kernel: Microkernel, function: Function, rows: _Span, tokens: _Span
) -> None:
    """Past the last row or token, the kernel repeats that one, and its results go to a spare buffer."""
    step, spare_bytes = plan.rows(kernel), plan.rows(kernel) * 4
    spare = body.buffer("spare", kernel.tokens * spare_bytes)
    every = [tokens.first + least(number, tokens.count - 1) for number in range(kernel.tokens)]
    groups = [body.let(f"x{n}", _JOB.group(plan, every[n * plan.activations.group], 0)) for n in plan.groups(kernel)]
    results = [body.let(f"y{n}", _JOB.result(token, 0)) for n, token in enumerate(every)]
    with body.each("row", rows.first, rows.end, step) as row:
        starts = (least(row + n * plan.layout.rows, rows.end - 1) if n else row for n in plan.tiles(kernel))
        direct = body.let("direct", choose(below(rows.end, row + step), 0, tokens.count))
        outputs = (
            choose(below(n, direct), Address(result, row * 4), Address(spare, n * spare_bytes))
            for n, result in enumerate(results)
        )
        body.call(function, _JOB.blocks, *(_JOB.tile(plan, start, 0) for start in starts), *groups, *outputs)
        with body.each("kept", direct, tokens.count) as kept:
            place = _JOB.result(tokens.first + kept, row)
            body.do("copy", place, Address(spare, kept * spare_bytes), (rows.end - row) * 4)


def _many_tokens(lowered: Lowered, fill: Function, sweep: Function) -> Function:
    body, plan, (rows, tokens) = Body(), lowered.plan, indices("rows tokens")
    panel = body.buffer("panel", lowered.panel_blocks * lowered.panel.block_bytes)
    slab_blocks = _equal_share(body, "blocks", _JOB.blocks, lowered.panel_blocks)
    sweep_bytes = slab_blocks * (plan.activations.block_bytes * len(plan.groups(plan.sweep)))
    fitting = body.let("fitting", SLAB_BYTES // least(sweep_bytes, SLAB_BYTES))
    slab_tokens = _equal_share(body, "sweeps", tokens // plan.sweep.tokens, fitting) * plan.sweep.tokens
    with body.each("first", 0, tokens, slab_tokens) as first:
        slab = _Span(first, body.let("tokens_here", least(slab_tokens, tokens - first)))
        with body.each("block", 0, _JOB.blocks, slab_blocks) as block:
            blocks = _Span(block, body.let("blocks_here", least(slab_blocks, _JOB.blocks - block)))
            with body.each("row", 0, rows, plan.rows(plan.sweep)) as row:
                starts = (row + n * plan.layout.rows for n in plan.tiles(plan.sweep))
                tiles = [body.let(f"w{n}", _JOB.tile(plan, start, block)) for n, start in enumerate(starts)]
                body.call(fill, blocks.count, panel, *tiles)
                _sweep_slab(body, plan, sweep, panel, tiles, row, blocks, slab)
    comment = "Unpacks a panel of rows, and sweeps a slab of tokens over it while the next panel's weights arrive."
    return Function("many_tokens", comment, (*_JOB, rows, tokens), body.statements)


def _sweep_slab(
    body: Body,
    plan: KernelPlan,
    sweep: Function,
    panel: Variable,
    tiles: Sequence[Variable],
    row: Index,
    blocks: _Span,
    tokens: _Span,
) -> None:
    kernel, tile_bytes, fetched = plan.sweep, plan.layout.tile_bytes, Variable("fetched", Type.INDEX)
    per_sweep = body.let("per_sweep", blocks.count * (tile_bytes * kernel.tokens) // tokens.count + 1)
    with body.loop("token", tokens.first, tokens.end, kernel.tokens) as loop:
        loop.reduce(fetched, 0, fetched + per_sweep)
        if plan.schedule.prefetch:
            next_line = (fetched + (CACHE_LINE - 1)) // CACHE_LINE * CACHE_LINE
            with body.each("line", next_line, fetched + per_sweep, CACHE_LINE) as line:
                for tile in tiles:
                    body.do("prefetch_far", tile, _JOB.blocks * (len(tiles) * tile_bytes) + line)
        outputs = [body.let(f"y{n}", _JOB.result(loop.counter + n, row)) for n in range(kernel.tokens)]
        for output in outputs:  # tokens lie far apart
            for offset in range(0, plan.rows(kernel) * 4, CACHE_LINE):
                body.do("prefetch_output", output, offset)
        group = _JOB.group(plan, loop.counter, blocks.first)
        body.call(sweep, blocks.count, panel, group, _JOB.groups_stride, below(0, blocks.first), *outputs)


def _equal_share(body: Body, unit: str, total: Index, most: Index) -> Variable:
    """The size that cuts `total` into the fewest equal slabs of at most `most`."""
    slabs = body.let(f"slabs_of_{unit}", (total + (most - 1)) // most)
    return body.let(f"slab_{unit}", (total + (slabs - 1)) // slabs)

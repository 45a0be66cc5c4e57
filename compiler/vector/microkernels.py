"""The functions that live in registers: a loop over blocks that reduces into the results, and an epilogue."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from layoutc.compiler.ir.body import Body, indices
from layoutc.compiler.ir.nodes import (
    Address,
    Expression,
    Function,
    Loop,
    Statement,
    Variable,
    apply,
)
from layoutc.compiler.ir.sequence import Sequencer
from layoutc.compiler.ir.types import Type
from layoutc.compiler.vector.access import ACCESS
from layoutc.compiler.vector.block import BlockGraph, earlier_results, lower_block
from layoutc.compiler.vector.gather import tile_pointers
from layoutc.compiler.vector.lanes import group_pointer
from layoutc.compiler.vector.panel import FROM_PANEL, TO_PANEL, Panel, split
from layoutc.compiler.vector.plan import KernelPlan, Microkernel
from layoutc.compiler.vector.prefetching import LEAP, with_prefetches
from layoutc.compiler.vector.refusals import TooLarge

GEMV_ITERATION_WEIGHTS = 128  # of a row in one iteration of the loop, below which its overhead shows
MOST_PANEL_BYTES = 96 * 1024  # it lies on the stack, of which a thread under musl has 128 KiB

_FETCHING_PERIODS = (1, 2, 4)  # phases may share a register of signs
BLOCKS, DONE, _BLOCKS_LEFT = indices("blocks done left")


@dataclass(frozen=True)
class Lowered:
    plan: KernelPlan
    gemvs: tuple[BlockGraph, ...]  # of the plan's `gemvs`, and then of its `other_gemvs`
    panel: Panel

    @property
    def panel_blocks(self) -> int:
        return max(min(self.plan.schedule.panel_bytes, MOST_PANEL_BYTES) // self.panel.block_bytes, 1)


def lower_plan(plan: KernelPlan) -> Lowered:
    panel = split(lower_block(plan, plan.gemm), plan.isa)
    if panel.block_bytes > MOST_PANEL_BYTES:
        raise TooLarge("its unpacked blocks would not fit a thread's stack")
    return Lowered(plan, tuple(lower_block(plan, kernel) for kernel in (*plan.gemvs, *plan.other_gemvs)), panel)


class _Walk(NamedTuple):
    """A pointer that moves on with each block."""

    pointer: Variable
    start: Expression
    stride: int


class Iteration(NamedTuple):
    """Of a gemm microkernel's loop, in which DONE counts the blocks before it."""

    statements: Sequence[Statement]
    sums: Mapping[Variable, Expression]  # their next values
    blocks: int
    panel_bytes: int


def gemv_microkernel(plan: KernelPlan, kernel: Microkernel, block: BlockGraph, level: int) -> Function:
    """Takes the access, the count of blocks, the leap, and a pointer for each tile, group of tokens and result."""
    body, outputs = Body(), _output_pointers(kernel)
    block, sequence = _rerolled(body, plan, block) or (block, Sequencer(block.values))
    tiles, groups = tile_pointers(plan.layout, plan.tiles(kernel)), map(group_pointer, plan.groups(kernel))
    walks = _walks(tiles | dict.fromkeys(groups, plan.activations.block_bytes))
    unroll = GEMV_ITERATION_WEIGHTS // plan.layout.format.block_size if kernel.tokens == 1 else 1
    statements = with_prefetches(body, plan, kernel, level, sequence.statements, BLOCKS, _BLOCKS_LEFT)
    _over_blocks(body, statements, walks, _sums(block, sequence), unroll if unroll > 1 else None)
    _store(body, plan, block, outputs)
    comment = f"{plan.rows(kernel)} rows x {kernel.tokens}, with {kernel.dot.mnemonic}, unpacked in registers."
    parameters = (ACCESS, BLOCKS, LEAP, *(_first(walk.pointer) for walk in walks), *outputs)
    name = f"gemv_microkernel_{kernel.tokens}"
    if kernel in plan.other_gemvs:
        name += f"_of_{len(plan.tiles(kernel))}"
    if level == 2:
        name += "_far"
    return Function(name, comment, parameters, body.statements, fills_registers=True)


def _rerolled(body: Body, plan: KernelPlan, block: BlockGraph) -> tuple[BlockGraph, Sequencer] | None:
    """Fetches make long code. With scales and signs unpacked beforehand, its phases may differ only in addresses."""
    if not (plan.fetches and plan.isa.slow_decoder):
        return None
    panel = split(block, plan.isa, keeps_fetches=True)
    sequence = Sequencer([*panel.fill, *panel.multiply.values], _FETCHING_PERIODS)
    if panel.block_bytes > MOST_PANEL_BYTES or not any(isinstance(each, Loop) for each in sequence.statements):
        return None
    body.buffer(TO_PANEL.name, panel.block_bytes)
    return panel.multiply, sequence


def fill_panel(plan: KernelPlan, panel: Panel) -> Function:
    """Takes the count of blocks, the panel, and a pointer for each tile."""
    body, tiles = Body(), tile_pointers(plan.layout, plan.tiles(plan.gemm))
    walks = _walks(tiles | {TO_PANEL: panel.block_bytes})
    _over_blocks(body, Sequencer(panel.fill).statements, walks, {})
    comment = f"Unpacks {plan.rows(plan.gemm)} rows and their scales, in the order in which gemm_microkernel reads."
    parameters = (BLOCKS, *map(_first, [TO_PANEL, *tiles]))
    return Function("fill_panel", comment, parameters, body.statements, fills_registers=True)


def gemm_microkernel(plan: KernelPlan, panel: Panel) -> Function:
    sequence = Sequencer(panel.multiply.values, periods=[1] if plan.isa.slow_decoder else [])
    iteration = Iteration(sequence.statements, _sums(panel.multiply, sequence), blocks=1, panel_bytes=panel.block_bytes)
    return over_panel("gemm_microkernel", plan, plan.gemm, panel.multiply, iteration)


def over_panel(name: str, plan: KernelPlan, kernel: Microkernel, block: BlockGraph, iteration: Iteration) -> Function:
    """Takes the count of blocks, the panel, the first group of tokens and the stride to the next, whether the results
    hold the sums of earlier blocks, and a pointer for each token's results."""
    body, outputs = Body(), _output_pointers(kernel)
    x, x_stride, resume = Variable("x", Type.INPUT), Variable("x_stride", Type.INDEX), Variable("resume", Type.FLAG)
    for token, output in enumerate(outputs):
        body.let(earlier_results(token).name, apply("select_input", resume, output, bytes(4 * plan.rows(kernel))))
    with body.loop(DONE.name, 0, BLOCKS, iteration.blocks) as loop:
        body.add(iteration.statements)
        for variable, next in iteration.sums.items():
            loop.reduce(variable, block.resumed[variable], next)
        for n in plan.groups(kernel):
            # Not folded for n = 0, or a lone group would leave x_stride unused, and a C compiler would warn.
            start, group = Address(x, apply("index_multiply", n, x_stride)), group_pointer(n)
            loop.reduce(group, start, Address(group, iteration.blocks * plan.activations.block_bytes))
        loop.reduce(FROM_PANEL, _first(FROM_PANEL), Address(FROM_PANEL, iteration.panel_bytes))
    _store(body, plan, block, outputs)
    comment = f"The panel times {kernel.tokens} tokens, with {kernel.dot.mnemonic}."
    parameters = (BLOCKS, _first(FROM_PANEL), x, x_stride, resume, *outputs)
    return Function(name, comment, parameters, body.statements, fills_registers=True)


def _over_blocks(
    body: Body,
    statements: Sequence[Statement],
    walks: Sequence[_Walk],
    sums: Mapping[Variable, Expression],
    unroll: int | None = None,
) -> None:
    with body.loop(_BLOCKS_LEFT.name, BLOCKS, 0, -1, unroll) as loop:
        body.add(statements)
        for variable, next in sums.items():
            loop.reduce(variable, apply("zero_floats"), next)
        for pointer, start, stride in walks:
            loop.reduce(pointer, start, Address(pointer, stride))


def _sums(block: BlockGraph, sequence: Sequencer) -> dict[Variable, Expression]:
    return {variable: sequence.expression(value) for variable, value in block.reductions.items()}


def _store(body: Body, plan: KernelPlan, block: BlockGraph, outputs: Sequence[Variable]) -> None:
    for (token, vector), rows in sorted(block.outputs.items()):
        body.do("store", Address(outputs[token], vector * plan.isa.vector_bytes), apply("as_ints", rows))


def _walks(strides: Mapping[Variable, int]) -> list[_Walk]:
    return [_Walk(pointer, _first(pointer), stride) for pointer, stride in strides.items()]


def _output_pointers(kernel: Microkernel) -> list[Variable]:
    return [Variable(f"y{token}", Type.OUTPUT) for token in range(kernel.tokens)]


def _first(pointer: Variable) -> Variable:
    return Variable(f"first_{pointer.name}", Type.SOLE_OUTPUT if pointer.type is Type.OUTPUT else pointer.type)

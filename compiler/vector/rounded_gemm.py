"""Multiplies a panel that rounding.py filled: dot instructions alone, and two scales at the end of each run."""

from dataclasses import replace
from functools import partial

from layoutc.compiler.ir.body import Body
from layoutc.compiler.ir.graph import Graph
from layoutc.compiler.ir.nodes import READS_TOKENS, READS_WEIGHTS, Address, Expression, Function, Value, Variable, apply
from layoutc.compiler.ir.sequence import Sequencer
from layoutc.compiler.ir.types import Type
from layoutc.compiler.vector import microkernels
from layoutc.compiler.vector.block import BlockGraph, outputs_of, resumed_sums, sum_variable
from layoutc.compiler.vector.lanes import Accumulator, DotStep, Lanes, group_pointer
from layoutc.compiler.vector.panel import FROM_PANEL
from layoutc.compiler.vector.plan import RUN
from layoutc.compiler.vector.rounding import RoundedPanel, blocks_of_run
from layoutc.compiler.vector.summing import loaded_magic_bias

_ITERATION_WEIGHTS = 64  # weights of a row in one iteration of the inner loop, where a block is long enough to divide
_VALUES = Variable("values", Type.INPUT, READS_WEIGHTS)


def rounded_gemm_microkernel(panel: RoundedPanel) -> Function:
    plan, kernel, body = panel.plan, panel.kernel, Body()
    # The panel's scales make up for the magic bias's small steps, so the sums over all runs are of their true size.
    lanes = Lanes(Graph(plan.isa), plan, replace(kernel, magic_biased=False), range(kernel.vectors))
    totals = _add_up_run(body, panel, lanes)
    sums = {sum_variable(lanes, acc): _scaled(panel, lanes, acc, total) for acc, total in totals.items()}
    iteration = microkernels.Iteration(body.statements, sums, plan.run_blocks, panel.run_bytes)
    block = BlockGraph([], {}, outputs_of(lanes), resumed_sums(lanes))
    return microkernels.over_panel("rounded_gemm_microkernel", plan, kernel, block, iteration)


def _add_up_run(body: Body, panel: RoundedPanel, outer: Lanes) -> dict[Accumulator, Variable]:
    plan, kernel, activations = panel.plan, panel.kernel, panel.plan.activations
    size = activations.block_size
    if size < RUN:
        length, iterations, stride = size, blocks_of_run(plan), activations.block_bytes
    else:
        length, iterations, stride = (
            _ITERATION_WEIGHTS,
            size // _ITERATION_WEIGHTS,
            activations.byte(_ITERATION_WEIGHTS),
        )
    build = Graph(plan.isa)
    lanes = Lanes(build, plan, kernel, range(kernel.vectors), _within_run)
    totals = {acc: Variable(lanes.name("total", acc), Type.INTS, READS_TOKENS) for acc in lanes.accumulators}

    def operands(k: int, vector: int) -> list[Value]:  # loaded singly: pairs take more of a core's dispatch
        return [build("load_again", Address(_VALUES, panel.value(k, vector, half))) for half in panel.halves]

    steps = [DotStep(partial(operands, k), activations.byte(k), kernel.chunk) for k in range(0, length, kernel.chunk)]
    nexts = lanes.wide_sums(totals, steps)
    sequence = Sequencer(build.needed_for(nexts.values()))
    with body.loop("iteration", 0, iterations, unroll=1) as loop:
        body.add(sequence.statements)
        for acc, total in totals.items():
            loop.reduce(total, _start(panel, outer, acc), sequence.expression(nexts[acc]))
        for group in plan.groups(kernel):
            loop.reduce(_within_run(group), group_pointer(group), Address(_within_run(group), stride))
        loop.reduce(_VALUES, Address(FROM_PANEL, panel.first_value), Address(_VALUES, panel.bytes_of(length)))
    return totals


def _start(panel: RoundedPanel, lanes: Lanes, acc: Accumulator) -> Expression:
    if sums := panel.plan.run_sums:
        return lanes.of_tokens(acc, panel.plan.activations.word(sums, 0))
    return loaded_magic_bias(apply, panel.plan.isa) if panel.kernel.magic_biased else apply("zero")


def _scaled(panel: RoundedPanel, lanes: Lanes, acc: Accumulator, total: Variable) -> Value:
    """The accumulator's next sum over all runs."""
    place = panel.scale(acc)
    of_rows = apply("as_floats", apply("load", Address(FROM_PANEL, place)))
    if panel.kernel.magic_biased:
        bias = apply("as_floats", apply("load_again", Address(FROM_PANEL, place + panel.plan.isa.vector_bytes)))
        value = apply("float_multiply_add", bias, apply("as_floats", total), of_rows)
    else:
        value = apply("float_multiply", apply("to_floats", total), of_rows)
    of_tokens = apply("as_floats", lanes.of_tokens(acc, panel.plan.activations.scale(0)))
    return apply("float_multiply_add", sum_variable(lanes, acc), value, of_tokens)


def _within_run(group: int) -> Variable:
    return Variable(f"at{group}", Type.INPUT, READS_TOKENS)

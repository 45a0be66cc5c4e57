"""One block of a microkernel, as a graph: each term's total, times its float scales and the activations' scale."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import frexp
from typing import NamedTuple

from layoutc.compiler.ir.graph import Graph, GraphFull
from layoutc.compiler.ir.nodes import READS_TOKENS, Address, Expression, Node, Value, Variable
from layoutc.compiler.ir.operations import MAGIC_BIAS, MAGIC_BIAS_STEPS
from layoutc.compiler.ir.types import Type
from layoutc.compiler.model import Factor
from layoutc.compiler.vector.digits import digits_of, mask_of, positions
from layoutc.compiler.vector.factors import is_power
from layoutc.compiler.vector.lanes import Accumulator, Lanes, Registers
from layoutc.compiler.vector.plan import DotTerm, Factoring, KernelPlan, Microkernel, SumTerm
from layoutc.compiler.vector.refusals import TooLarge
from layoutc.compiler.vector.summing import total_of

MOST_VALUES = 12_000  # a block is straight-line code: past this a C compiler takes minutes


class _LastScales(NamedTuple):
    activations_k: int  # the first that has the activations' scale
    powers: tuple[tuple[Factor, int], ...]  # power-of-two scales, each with the k of its element


@dataclass(frozen=True)
class BlockGraph:
    values: list[Value]
    reductions: dict[Variable, Value]  # the sums over all blocks, and their next values
    outputs: dict[tuple[int, int], Node]  # the rows that those give in the end, by token and vector
    resumed: dict[Variable, Node]  # and the reverse: the sums that gave the rows at the `earlier_results`


def lower_block(plan: KernelPlan, kernel: Microkernel) -> BlockGraph:
    block = BlockGraph([], {}, {}, {})
    for first in range(0, kernel.vectors, kernel.pass_vectors):
        # Passes share nothing: loading again is cheaper than keeping.
        build = Graph(plan.isa, MOST_VALUES - len(block.values))
        lanes = Lanes(build, plan, kernel, range(first, min(first + kernel.pass_vectors, kernel.vectors)))
        try:
            results = _results(lanes)
            block.outputs.update(outputs_of(lanes))
            block.resumed.update(resumed_sums(lanes))
        except GraphFull:
            raise TooLarge("its kernels would take too long to compile") from None
        block.values.extend(build.needed_for(results.values()))
        block.reductions.update({sum_variable(lanes, acc): value for acc, value in results.items()})
    return block


def _results(lanes: Lanes) -> Registers:
    """Of the weights' float scales and the activations', the finer multiplies first, and the other less often."""
    floats = [factor for term in lanes.kernel.terms for factor in term.factoring.floats]
    if lanes.plan.activations.scales > 1 and not digits_of(floats) and not any(map(is_power, floats)):
        return _activation_scales_first(lanes)
    return _weight_scales_first(lanes)


def _terms(lanes: Lanes) -> Iterator[DotTerm | SumTerm]:
    last_sums = None
    for term in lanes.kernel.terms:
        if isinstance(term, DotTerm) and last_sums != (last_sums := (term.operand, term.factoring.inner)):
            # Other sums have only their loads in common with the last ones, and keeping those would spill them all.
            lanes.build.forget()
        yield term


def _activation_scales_first(lanes: Lanes) -> Registers:
    build, results = lanes.build, Registers()
    for term in _terms(lanes):
        scaled: Registers = {}
        for outer_k in positions(term.factoring.outer):
            totals = total_of(lanes, term, outer_k)
            for acc in lanes.accumulators:
                scale = _activation_scale(lanes, acc, outer_k)
                lanes.accumulate(scaled, acc, "block", "float_multiply", totals[acc], scale)
        lanes.begin("the weights' scale")
        for acc in lanes.accumulators:
            product = lanes.factors.product(term.factoring.coefficient, term.factoring.floats, acc.vector, 0)
            so_far = results.get(acc) or sum_variable(lanes, acc)
            results[acc] = build("float_multiply_add", so_far, scaled[acc], lanes.of_rows(product, acc))
    return results


def _weight_scales_first(lanes: Lanes) -> Registers:
    results: Registers = {}
    terms: Registers = {}  # a sum of those that all lack the same scales
    lacking = _LastScales(0, ())
    for term in _terms(lanes):
        for outer_k in positions(term.factoring.outer):
            powers = tuple((f, outer_k & mask_of(f.array.digits)) for f in term.factoring.floats if is_power(f))
            wanted = _LastScales(outer_k & mask_of(lanes.plan.layout.format.act_scale_digits), powers)
            if terms and wanted != lacking:
                results, terms = _finish(lanes, results, terms, lacking), {}
            lacking = wanted
            totals = total_of(lanes, term, outer_k)
            for acc in lanes.accumulators:
                terms[acc] = _add_scaled(lanes, terms.get(acc), totals[acc], term.factoring, acc, outer_k)
    return _finish(lanes, results, terms, lacking)


def _add_scaled(
    lanes: Lanes, so_far: Value | None, total: Value, factoring: Factoring, acc: Accumulator, k: int
) -> Value:
    build, name = lanes.build, lanes.name("block", acc)
    floats = [factor for factor in factoring.floats if not is_power(factor)]
    coefficient = factoring.coefficient * 2 ** (len(factoring.floats) - len(floats))  # the powers come halved
    if so_far is None and coefficient == 1 and not floats:
        return build("as_floats", build("as_ints", total), name=name)  # a name keeps it in its phase
    subtract = so_far is not None and coefficient < 0
    scale = lanes.of_rows(lanes.factors.product(-coefficient if subtract else coefficient, floats, acc.vector, k), acc)
    if so_far is None and (biased := _still_biased(lanes, total, coefficient)):
        bias = build("float_multiply", scale, build("splat_float", -MAGIC_BIAS))
        return build("float_multiply_add", bias, biased, scale, name=name)
    if so_far is None:
        return build("float_multiply", total, scale, name=name)
    return build("float_multiply_subtract" if subtract else "float_multiply_add", so_far, total, scale, name=name)


def _still_biased(lanes: Lanes, total: Value, coefficient: float) -> Expression | None:
    """The sum before its magic bias was taken off, if the panel can hold that bias scaled. An f16 times it is exact."""
    if lanes.kernel is not lanes.plan.gemm or not lanes.kernel.magic_biased or abs(frexp(coefficient)[0]) != 0.5:
        return None
    is_dot_term = total.operation.name == "float_subtract"  # sums of activations never had the bias
    return total.arguments[0] if is_dot_term else None


def _finish(lanes: Lanes, results: Registers, terms: Registers, last: _LastScales) -> Registers:
    """Scales by the activations' scale and then the powers, and adds to the results so far."""
    build = lanes.build
    lanes.begin("the activations' scale")

    def added(acc: Accumulator) -> Value:
        value, so_far = terms[acc], results.get(acc) or sum_variable(lanes, acc)
        if not last.powers:
            return lanes.add_times_tokens(acc, so_far, value, lanes.plan.activations.scale(last.activations_k))
        scale: Node = _activation_scale(lanes, acc, last.activations_k)
        for factor, k in last.powers:
            value = build("float_multiply", value, scale)
            scale = lanes.of_rows(lanes.factors.half_power(factor, acc.vector, k), acc)
        return build("float_multiply_add", so_far, value, scale)

    return {acc: added(acc) for acc in lanes.accumulators}


def _activation_scale(lanes: Lanes, acc: Accumulator, k: int) -> Value:
    return lanes.build("as_floats", lanes.of_tokens(acc, lanes.plan.activations.scale(k)))


def outputs_of(lanes: Lanes) -> dict[tuple[int, int], Node]:
    build = lanes.build
    sums: dict[Accumulator, Node] = {acc: sum_variable(lanes, acc) for acc in lanes.accumulators}
    if lanes.kernel.magic_biased:
        steps = build("splat_float", float(MAGIC_BIAS_STEPS))
        sums = {acc: build("float_multiply", each, steps) for acc, each in sums.items()}
    return lanes.by_token(sums)


def earlier_results(token: int) -> Variable:
    return Variable(f"earlier{token}", Type.INPUT)


def resumed_sums(lanes: Lanes) -> dict[Variable, Node]:
    """Bit for bit what they were, so that the length of a panel changes no result."""
    build = lanes.build

    def rows(token: int, vector: int) -> Node:
        place = Address(earlier_results(token), vector * lanes.plan.isa.vector_bytes)
        stored = build("as_floats", build("load", place))
        if lanes.kernel.magic_biased:
            return build("float_multiply", stored, build("splat_float", 1 / MAGIC_BIAS_STEPS))
        return stored

    return {sum_variable(lanes, acc): each for acc, each in lanes.by_accumulator(rows).items()}


def sum_variable(lanes: Lanes, acc: Accumulator) -> Variable:
    return Variable(lanes.name("y", acc), Type.FLOATS, READS_TOKENS)

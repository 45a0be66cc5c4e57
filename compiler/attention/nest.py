"""Each kernel's loops over tiles, heads and groups, and the whole program."""

from layoutc.compiler.attention import dots, few, many, softmax
from layoutc.compiler.attention.cache_types import PIECE
from layoutc.compiler.attention.plan import CELL_BYTES, HIDDEN, KEY, VALUE, AttentionPlan, Kernel, padded
from layoutc.compiler.attention.softmax import CAP, CELLS, MASK
from layoutc.compiler.ir.body import Body, indices
from layoutc.compiler.ir.checker import check
from layoutc.compiler.ir.nodes import Address, Function, Index, Program, Variable, less, minimum, select
from layoutc.compiler.ir.types import Type


def whole_attention(plan: AttentionPlan) -> Program:
    isa = plan.target.isa
    shared = softmax.scalar_power(isa), softmax.cap_scores(isa), softmax.mask_scores()
    functions = list(shared)
    for kernel in plan.kernels:
        steps = _steps(plan, kernel)
        functions += [*steps, _attend(plan, kernel, *shared[1:], *steps)]
    program = Program(isa, tuple(functions))
    check(program)
    return program


def _steps(plan: AttentionPlan, kernel: Kernel) -> list[Function]:
    soften = softmax.soften(kernel, plan.target.isa)
    if not kernel.many:
        return [(dots.score_few if kernel.dots else few.score)(plan, kernel), soften, few.weigh(plan, kernel)]
    score = many.score(plan, kernel, dots.score_piece if kernel.dots else many.score_piece)
    keys = dots.unpack_keys(plan, kernel) if kernel.dots else many.unpack(plan, kernel, "keys", plan.key, KEY)
    return [score, soften, many.weigh(plan, kernel), keys, many.unpack(plan, kernel, "values", plan.value, VALUE)]


def _attend(plan: AttentionPlan, kernel: Kernel, *steps: Function) -> Function:
    cap, mask, score, soften, weigh, *unpack = steps
    state, scores = Variable("state", Type.OUTPUT), softmax.SCORES
    sizes = indices("heads key_stride value_stride groups group_bytes key_size value_size count plain")
    heads, key_stride, value_stride, groups, group_bytes, key_size, value_size, count, plain = sizes
    body, row_bytes = Body(), 4 * kernel.rows
    panels = Address(scores, kernel.scores_bytes)
    value_panel = Address(panels, many.panel_bytes(kernel, key_size))
    with body.each("first", 0, count, kernel.tile) as first:
        tile = body.let("tile", Address(CELLS, first * CELL_BYTES))
        real = body.let("real", minimum(count - first, kernel.tile))
        scored = body.let("scored", padded(real, kernel.step))
        with body.each("head", 0, heads) as head:
            keys = body.let("head_keys", Address(many.KEYS, head * key_stride))
            values = body.let("head_values", Address(many.VALUES, head * value_stride))
            if kernel.many:
                body.call(unpack[0], panels, keys, tile, scored, key_size)
                body.call(unpack[1], value_panel, values, tile, real, value_size)
            else:
                next_keys, next_values = few.lookahead(
                    body, plan, kernel, tile, head, heads, (key_stride, value_stride)
                )
            with body.each("number", 0, groups) as number:
                group = body.let("group", Address(state, (head * groups + number) * group_bytes))
                outputs = Address(group, padded(key_size, PIECE) * row_bytes + kernel.queries_offset)
                if kernel.many:
                    body.call(score, scores, group, panels, scored, key_size, tile, keys, values, number)
                else:
                    body.call(score, scores, group, keys, tile, scored, key_size, *next_keys)
                # The cap comes first: it would make a hidden cell's score finite.
                with body.when(less(0.0, CAP)):
                    body.call(cap, scores, scored * row_bytes, CAP)
                with body.when(less(plain, first + real)):
                    biased: Index = select(less(plain, first), 0, plain - first)
                    body.call(mask, scores, Address(group, kernel.rows_offset), kernel.rows, MASK, tile, biased, real)
                with body.each("at", real * row_bytes, scored * row_bytes, 4) as at:
                    body.do("write_float", Address(scores, at), HIDDEN)
                body.call(soften, scores, group, scored * row_bytes)
                if kernel.many:
                    body.call(weigh, outputs, scores, group, value_panel, real, value_size)
                else:
                    body.call(weigh, outputs, scores, group, values, tile, real, value_size, *next_values)
    comment = f"Shows `count` cells to groups of {kernel.rows}. The mask is all zeros for the first `plain` of them."
    parameters = state, scores, many.KEYS, many.VALUES, CELLS, MASK, CAP, *sizes
    return Function(f"attend_{kernel.name}", comment, parameters, body.statements)

"""Each kernel's loops over tiles, heads and groups, and the whole program."""

from layoutc.compiler.attention import decode, dots, merging, prefill, softmax, staging
from layoutc.compiler.attention.plan import CELL_BYTES, HIDDEN, KEY, NO_SCORE, VALUE, AttentionPlan, Kernel, padded
from layoutc.compiler.attention.softmax import CAP, CELLS, MASK
from layoutc.compiler.ir.body import Body, indices
from layoutc.compiler.ir.checker import check
from layoutc.compiler.ir.nodes import Address, Function, Index, Program, Variable, less, minimum, select
from layoutc.compiler.ir.types import Type
from layoutc.compiler.vector.floats import splat, store


def whole_attention(plan: AttentionPlan) -> Program:
    isa = plan.target.isa
    shared = softmax.cap_scores(isa), softmax.mask_scores()
    functions = [*shared, staging.write_slope(isa), merging.merge(isa)]
    for kernel in plan.kernels:
        steps = _steps(plan, kernel)
        functions += [*steps, _attend(plan, kernel, *shared, *steps)]
        functions += [staging.stage_query(plan, kernel), merging.write_partial(kernel)]
    program = Program(isa, tuple(functions))
    check(program)
    return program


def _steps(plan: AttentionPlan, kernel: Kernel) -> list[Function]:
    online_softmax = softmax.online_softmax(kernel, plan.target.isa)
    if not kernel.is_prefill:
        qk = (dots.decode_qk_product if kernel.dots else decode.qk_product)(plan, kernel)
        return [qk, online_softmax, decode.pv_product(plan, kernel)]
    qk = prefill.qk_product(plan, kernel, dots.score_piece if kernel.dots else prefill.score_piece)
    keys = dots.unpack_keys(plan, kernel) if kernel.dots else prefill.unpack(plan, kernel, "keys", plan.key, KEY)
    values = prefill.unpack(plan, kernel, "values", plan.value, VALUE)
    return [qk, online_softmax, prefill.pv_product(plan, kernel), keys, values]


def _attend(plan: AttentionPlan, kernel: Kernel, *steps: Function) -> Function:
    cap, mask, qk, online_softmax, pv, *unpack = steps
    state, scores = Variable("state", Type.OUTPUT), softmax.SCORES
    sizes = indices("heads key_stride value_stride groups group_bytes key_size value_size count plain")
    heads, key_stride, value_stride, groups, group_bytes, key_size, value_size, count, plain = sizes
    body, row_bytes = Body(), 4 * kernel.rows
    panels = Address(scores, kernel.scores_bytes)
    value_panel = Address(panels, prefill.panel_bytes(kernel, key_size))
    with body.each("number", 0, heads * groups) as number:
        group = body.let("group", Address(state, number * group_bytes))
        for column in range(0, kernel.width, plan.target.isa.vector_bytes):
            store(body, Address(kernel.running_max(group), column), splat(NO_SCORE))
    with body.each("first", 0, count, kernel.tile) as first:
        tile = body.let("tile", Address(CELLS, first * CELL_BYTES))
        real = body.let("real", minimum(count - first, kernel.tile))
        scored = body.let("scored", padded(real, kernel.step))
        with body.each("head", 0, heads) as head:
            keys = body.let("head_keys", Address(prefill.KEYS, head * key_stride))
            values = body.let("head_values", Address(prefill.VALUES, head * value_stride))
            if kernel.is_prefill:
                body.call(unpack[0], panels, keys, tile, scored, key_size)
                body.call(unpack[1], value_panel, values, tile, real, value_size)
            else:
                strides = key_stride, value_stride
                next_keys, next_values = decode.lookahead(body, plan, kernel, tile, head, heads, strides)
            with body.each("number", 0, groups) as number:
                group = body.let("group", Address(state, (head * groups + number) * group_bytes))
                outputs = kernel.outputs(group, key_size)
                if kernel.is_prefill:
                    body.call(qk, scores, group, panels, scored, key_size, tile, keys, values, number)
                else:
                    body.call(qk, scores, group, keys, tile, scored, key_size, *next_keys)
                # The cap comes first: it would make a hidden cell's score finite.
                with body.when(less(0.0, CAP)):
                    body.call(cap, scores, scored * row_bytes, CAP)
                with body.when(less(plain, first + real)):
                    biased: Index = select(less(plain, first), 0, plain - first)
                    body.call(mask, scores, Address(group, kernel.rows_offset), kernel.rows, MASK, tile, biased, real)
                with body.each("at", real * row_bytes, scored * row_bytes, 4) as at:
                    body.do("write_float", Address(scores, at), HIDDEN)
                body.call(online_softmax, scores, group, scored * row_bytes)
                if kernel.is_prefill:
                    body.call(pv, outputs, scores, group, value_panel, real, value_size)
                else:
                    body.call(pv, outputs, scores, group, values, tile, real, value_size, *next_values)
    comment = f"Shows `count` cells to groups of {kernel.rows}. The mask is all zeros for the first `plain` of them."
    parameters = state, scores, prefill.KEYS, prefill.VALUES, CELLS, MASK, CAP, *sizes
    return Function(f"attend_{kernel.name}", comment, parameters, body.statements)

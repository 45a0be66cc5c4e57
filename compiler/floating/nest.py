"""The entry points of a product on floats, which are those of any matmul kernel."""

from layoutc.compiler.floating.gemm import PANEL_BYTES, gemm_functions
from layoutc.compiler.floating.gemv import STREAMS, gemv_functions
from layoutc.compiler.floating.plan import ACT, JOB, Y_INDEX, Y_STRIDE, FloatPlan, K, W, Y, token_bytes
from layoutc.compiler.ir.body import Body, indices
from layoutc.compiler.ir.nodes import Address, Function, Program, Variable, apply, less, select
from layoutc.compiler.ir.types import Type
from layoutc.compiler.schedule import Schedule
from layoutc.compiler.vector.access import ACCESS, Access
from layoutc.compiler.vector.quantiser import PARAMETERS

FEWEST_GEMM_TOKENS = 24  # for fewer, filling a panel costs more than it saves
_STACK_PANEL_BYTES = 64 * 1024


def default_access(plan: FloatPlan, schedule: Schedule) -> Access:
    return Access(STREAMS, schedule.prefetch, plan.prefetch_level, schedule.panel_bytes, PANEL_BYTES)


def float_kernel(plan: FloatPlan, access: Access) -> Program:
    """`quantize` only copies the activations."""
    gemv, gemm, (rows, tokens) = gemv_functions(plan), gemm_functions(plan), indices("rows tokens")
    parameters = Y, Y_STRIDE, Y_INDEX, W, ACT, rows, tokens, K
    body, choices, scratch = Body(), Variable("choices", Type.ANY_INPUT), Variable("scratch", Type.ANY_OUTPUT)
    body.let(ACCESS.name, apply("for_reading", choices))
    are_many = apply("flag_and", less(FEWEST_GEMM_TOKENS - 1, tokens), less(0, K))
    panel_rows = body.let("panel_rows", select(are_many, rows - rows % plan.rows, 0))
    body.call(gemm[-1], *JOB, ACCESS, apply("for_writing", scratch), panel_rows, tokens)
    body.call(gemv[-1], *JOB, ACCESS, panel_rows, rows, tokens)
    comment = "Rows that fill no register tile go through the gemv microkernels."
    matmul_as = Function("matmul_as", comment, (*parameters, choices, scratch), body.statements)

    body, on_stack = Body(), access._replace(l2_block_bytes=_STACK_PANEL_BYTES)
    body.call(matmul_as, *parameters, on_stack.packed(), body.buffer("panel", _STACK_PANEL_BYTES))
    matmul = Function("matmul", "With a smaller panel, on the stack.", parameters, body.statements)
    size = Function("act_size", "The bytes of activations.", (tokens, K), (), apply("to_size", tokens * token_bytes(K)))
    return Program(plan.isa, (size, _copy(), *gemv, *gemm, matmul_as, matmul))


def _copy() -> Function:
    body, (act, x, x_stride, x_index, tokens, k) = Body(), PARAMETERS
    with body.each("token", 0, tokens) as token:
        start = Address(apply("for_reading", x), apply("indexed", x_index, token) * x_stride * 4)
        body.do("copy", Address(apply("for_writing", act), token * token_bytes(k)), start, k * 4)
    return Function("quantize", "Copies each token.", PARAMETERS, body.statements)

"""The entry points of a product on floats, which are those of any matmul kernel."""

from layoutc.compiler.floating.gemm import PANEL_BYTES, gemm_functions
from layoutc.compiler.floating.gemv import STREAMS, gemv_functions
from layoutc.compiler.floating.plan import ACT, JOB, Y_INDEX, Y_STRIDE, FloatPlan, K, W, Y, token_bytes
from layoutc.compiler.ir.body import Body, indices
from layoutc.compiler.ir.nodes import Address, Expression, Function, Program, Variable, apply, less, select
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
    choices, scratch = Variable("choices", Type.ANY_INPUT), Variable("scratch", Type.ANY_OUTPUT)

    def with_panel(name: str, comment: str, is_wanted: Expression) -> Function:
        body = Body()
        body.let(ACCESS.name, apply("for_reading", choices))
        panel_rows = body.let("panel_rows", select(is_wanted, rows - rows % plan.rows, 0))
        body.call(gemm[-1], *JOB, ACCESS, apply("for_writing", scratch), panel_rows, tokens)
        body.call(gemv[-1], *JOB, ACCESS, panel_rows, rows, tokens)
        return Function(name, comment, (*parameters, choices, scratch), body.statements)

    few = with_panel("matmul_as", "For a few tokens.", less(tokens, 0))  # C would warn of an unused `scratch`
    comment = "Rows that fill no register tile go through the gemv microkernels."
    many = with_panel("matmul_batched_as", comment, less(0, K * tokens))

    body, on_stack = Body(), access._replace(l2_block_bytes=_STACK_PANEL_BYTES).packed()
    arguments: tuple[Expression, ...] = *parameters, on_stack, body.buffer("panel", _STACK_PANEL_BYTES)
    with body.when(less(tokens, FEWEST_GEMM_TOKENS)):
        body.call(few, *arguments)
    with body.otherwise():
        body.call(many, *arguments)
    matmul = Function("matmul", "With a smaller panel, on the stack.", parameters, body.statements)
    size = Function("act_size", "The bytes of activations.", (tokens, K), (), apply("to_size", tokens * token_bytes(K)))
    return Program(plan.isa, (size, _copy(), *gemv, *gemm, few, many, matmul))


def _copy() -> Function:
    body, (act, x, x_stride, x_index, tokens, k) = Body(), PARAMETERS
    with body.each("token", 0, tokens) as token:
        start = Address(apply("for_reading", x), apply("indexed", x_index, token) * x_stride * 4)
        body.do("copy", Address(apply("for_writing", act), token * token_bytes(k)), start, k * 4)
    return Function("quantize", "Copies each token.", PARAMETERS, body.statements)

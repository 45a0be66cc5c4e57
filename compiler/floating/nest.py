"""The entry points of a product on floats, which are those of any matmul kernel."""

from layoutc.compiler.floating.activations import quantize
from layoutc.compiler.floating.gemm import PANEL_BYTES, gemm_functions
from layoutc.compiler.floating.gemv import gemv_functions
from layoutc.compiler.floating.plan import (
    ACT,
    JOB,
    Y_INDEX,
    Y_STRIDE,
    FloatPlan,
    K,
    Operands,
    W,
    Y,
    results,
    token_bytes,
)
from layoutc.compiler.ir.body import Body, indices
from layoutc.compiler.ir.nodes import Function, Program, Variable, apply, less
from layoutc.compiler.ir.types import Type
from layoutc.compiler.schedule import Schedule
from layoutc.compiler.vector.access import Access

_STACK_PANEL_BYTES = 64 * 1024
_ROWS, _TOKENS = indices("rows tokens")
_PARAMETERS = Y, Y_STRIDE, Y_INDEX, W, ACT, _ROWS, _TOKENS, K
_CHOICES, _SCRATCH = Variable("choices", Type.ANY_INPUT), Variable("scratch", Type.ANY_OUTPUT)


def default_access(plan: FloatPlan, schedule: Schedule) -> Access:
    return Access(plan.streams, schedule.prefetch, plan.prefetch_level, schedule.panel_bytes, PANEL_BYTES)


def float_kernel(plan: FloatPlan, access: Access, batches: dict[str, Operands]) -> Program:
    """`quantize`, `matmul` and `matmul_as` serve a few tokens. Each way for a batch adds its suffix to those."""
    size = apply("to_size", _TOKENS * token_bytes(K))
    functions = [Function("act_size", "The bytes of activations.", (_TOKENS, K), (), size), *_for_few(plan, access)]
    for suffix, operands in batches.items():
        functions += _for_many(plan, access, operands, suffix)
    return Program(plan.isa, tuple(functions))


def _for_few(plan: FloatPlan, access: Access) -> list[Function]:
    gemv, body = gemv_functions(plan), Body()
    body.call(gemv[-1], *JOB, apply("for_reading", _CHOICES), _ROWS, _TOKENS)
    matmul_as = Function("matmul_as", "For a few tokens.", (*_PARAMETERS, _CHOICES, _SCRATCH), body.statements)
    return [quantize(plan.gemv, "quantize"), *gemv, matmul_as, _with_defaults(matmul_as, access, 1)]


def _for_many(plan: FloatPlan, access: Access, operands: Operands, suffix: str) -> list[Function]:
    gemm, body = gemm_functions(plan, operands, suffix), Body()
    with body.when(less(0, K * _TOKENS)):
        body.call(gemm[-1], *JOB, apply("for_reading", _CHOICES), apply("for_writing", _SCRATCH), _ROWS, _TOKENS)
    with body.otherwise(), body.each("token", 0, _TOKENS) as token, body.each("row", 0, _ROWS) as row:
        body.do("write_float", results(token, row), 0.0)
    matmul_as = Function(f"matmul{suffix}_as", "For a batch.", (*_PARAMETERS, _CHOICES, _SCRATCH), body.statements)
    matmul = _with_defaults(matmul_as, access._replace(l2_block_bytes=_STACK_PANEL_BYTES), _STACK_PANEL_BYTES)
    return [quantize(operands, f"quantize{suffix}"), *gemm, matmul_as, matmul]


def _with_defaults(matmul_as: Function, access: Access, panel_bytes: int) -> Function:
    body = Body()
    body.call(matmul_as, *_PARAMETERS, access.packed(), body.buffer("panel", panel_bytes))
    return Function(
        matmul_as.name.removesuffix("_as"), "With scratch memory on the stack.", _PARAMETERS, body.statements
    )

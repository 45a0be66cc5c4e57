"""What a group is given before its first tile: each row's query in the kernel's order, and its ALiBi slope."""

from layoutc.compiler.attention import dots
from layoutc.compiler.attention.cache_types import PIECE
from layoutc.compiler.attention.plan import LOG2_E, AttentionPlan, Kernel, piece_start
from layoutc.compiler.attention.softmax import CAP, GROUP
from layoutc.compiler.ir.body import Body, indices
from layoutc.compiler.ir.nodes import Address, Function, Index, Variable, apply, less, select
from layoutc.compiler.ir.types import Type
from layoutc.compiler.targets.target import VectorIsa
from layoutc.compiler.vector.floats import floats_at, powers_of_two, splat, store


def stage_query(plan: AttentionPlan, kernel: Kernel) -> Function:
    body, (row, size) = Body(), indices("row size")
    query, scale = Variable("query", Type.INPUT), Variable("scale", Type.FLOAT)
    plain = body.let("plain", apply("scalar_multiply", LOG2_E, scale))
    for_tanh = apply("scalar_divide", apply("scalar_multiply", 2.0, plain), CAP)
    factor = body.let("factor", select(less(0.0, CAP), for_tanh, plain))
    queries = body.let("queries", Address(GROUP, row * (4 * kernel.query_chunk) + kernel.queries_offset))
    with body.each("dim", 0, size, PIECE) as dim:
        start = body.let("start", piece_start(dim, size))
        piece = body.let("piece", Address(query, start * 4))
        staged = body.let("staged", Address(queries, dim * (4 * kernel.rows)))
        if kernel.dots:
            dots.quantise_piece(body, plan, kernel, staged, piece, factor)
        else:
            _scale_piece(body, plan.target.isa, kernel, staged, piece, factor, overlap=dim - start)
    comment = "Scales one row's query, so that its scores count in powers of two. The group must start as zeros."
    return Function(f"stage_{kernel.name}", comment, (GROUP, row, query, size, scale, CAP), body.statements)


def _scale_piece(
    body: Body, isa: VectorIsa, kernel: Kernel, staged: Variable, piece: Variable, factor: Variable, overlap: Index
) -> None:
    """The dims that overlap the piece before become 0, so that they count once."""
    if kernel.is_prefill:
        with body.each("i", overlap, PIECE) as i:
            scaled = apply("scalar_multiply", apply("read_float", Address(piece, i * 4)), factor)
            body.do("write_float", Address(staged, i * (4 * kernel.rows)), scaled)
        return
    for at in range(0, 4 * PIECE, isa.vector_bytes):
        store(body, Address(staged, at), apply("float_multiply", floats_at(apply, Address(piece, at)), splat(factor)))
    with body.each("i", 0, overlap) as i:
        body.do("write_float", Address(staged, i * 4), 0.0)


def write_slope(isa: VectorIsa) -> Function:
    """The first `regular` heads, a power of two, have a geometric series. The others take the steps between."""
    body, (head, regular) = Body(), indices("head regular")
    slope, max_bias = Variable("slope", Type.OUTPUT), Variable("max_bias", Type.FLOAT)
    with body.when(less(0.0, max_bias)):
        half_steps = select(less(head, regular), head * 2 + 2, (head - regular) * 2 + 1)
        share = apply("scalar_divide", apply("to_float", half_steps), apply("to_float", regular * -2))
        (power,) = powers_of_two(body, isa, "power", [splat(apply("scalar_multiply", max_bias, share))])
        body.do("write_float", slope, apply("scalar_multiply", apply("first_float", power), LOG2_E))
    with body.otherwise():
        body.do("write_float", slope, LOG2_E)
    comment = "ALiBi's slope for one head, scaled so that the mask counts in powers of two."
    return Function("write_slope", comment, (slope, max_bias, head, regular), body.statements)

"""What follows the last tile. Each split of the cells gives a partial result for a row, and those are merged."""

from functools import partial, reduce

from layoutc.compiler.attention.cache_types import PIECE
from layoutc.compiler.attention.plan import LOG2_E, Kernel, piece_start
from layoutc.compiler.attention.softmax import GROUP
from layoutc.compiler.attention.sums import SIZE, accumulator
from layoutc.compiler.ir.body import Body, indices
from layoutc.compiler.ir.nodes import Address, Function, Index, Variable, apply, less, select
from layoutc.compiler.ir.types import Type
from layoutc.compiler.targets.target import VectorIsa
from layoutc.compiler.vector.floats import floats_at, multiply_add, powers_of_two, splat, store

# A partial result is floats: the running max, the running sum, and the outputs, which are not yet divided by that sum.
_MAX, _SUM, _OUTPUTS = 0, 4, 8
_RESCALE = _MAX  # merging needs each max only to find the rescale factor, which then takes its place
_PARTIAL, _PARTIALS = Variable("partial", Type.OUTPUT), Variable("partials", Type.OUTPUT)
_SINK = Variable("sink", Type.FLOAT)
_TINY = 2.0**-126


def write_partial(kernel: Kernel) -> Function:
    body, (row, key_size) = Body(), indices("row key_size")
    body.do("copy", Address(_PARTIAL, _MAX), Address(kernel.running_max(GROUP), row * 4), 4)
    its_sums = body.let("its_sums", Address(kernel.running_sum(GROUP), row * 4))
    lanes = (apply("read_float", Address(its_sums, at)) for at in range(0, kernel.width, 4 * kernel.rows))
    body.do("write_float", Address(_PARTIAL, _SUM), reduce(partial(apply, "scalar_add"), lanes))
    outputs = body.let("outputs", Address(kernel.outputs(GROUP, key_size), row * (4 * kernel.chunk)))
    with body.each("dim", 0, SIZE, PIECE) as dim:
        source = body.let("source", Address(outputs, dim * (4 * kernel.rows)))
        piece = body.let("piece", Address(_PARTIAL, piece_start(dim, SIZE) * 4 + _OUTPUTS))
        for at in range(0, 4 * PIECE, 4 * kernel.chunk):
            body.do("copy", Address(piece, at), Address(source, at * kernel.rows), 4 * kernel.chunk)
    parameters = _PARTIAL, GROUP, row, key_size, SIZE
    return Function(f"partial_{kernel.name}", "Takes one row out of its group.", parameters, body.statements)


def merge(isa: VectorIsa) -> Function:
    body, out, (splits,) = Body(), Variable("out", Type.OUTPUT), indices("splits")
    stride = body.let("stride", SIZE * 4 + _OUTPUTS)
    end = body.let("end", splits * stride)
    total = body.let("total", apply("first_float", _rescale(body, isa, end, stride)))
    # A row that sees no cell has a sum of 0, and gives zeros.
    inverse = body.let("inverse", splat(select(less(total, _TINY), 0.0, apply("scalar_divide", 1.0, total))))
    sums = {at: accumulator(f"out{at}") for at in range(0, 4 * PIECE, isa.vector_bytes)}
    with body.each("dim", 0, SIZE, PIECE) as dim:
        start = body.let("start", piece_start(dim, SIZE) * 4)
        with body.loop("split", 0, end, stride, unroll=1) as loop:
            factor = body.let("factor", apply("broadcast_float", Address(_PARTIALS, loop.counter + _RESCALE)))
            piece = body.let("piece", Address(_PARTIALS, loop.counter + start + _OUTPUTS))
            for at, each in sums.items():
                added = multiply_add(apply, isa, each, floats_at(apply, Address(piece, at)), factor)
                loop.reduce(each, apply("zero_floats"), added)
        for at, each in sums.items():
            store(body, Address(out, start + at), apply("float_multiply", each, inverse))
    comment = "One row of the result. The sink, or else minus infinity, joins here so that it counts once."
    return Function("merge_partials", comment, (out, _PARTIALS, splits, SIZE, _SINK), body.statements)


def _rescale(body: Body, isa: VectorIsa, end: Index, stride: Index) -> Variable:
    """Writes each split's rescale factor, and gives the softmax's denominator in every lane."""
    sink = body.let("sink_score", splat(apply("scalar_multiply", _SINK, LOG2_E)))
    row_max, row_sum = accumulator("row_max"), accumulator("row_sum")
    with body.loop("split", 0, end, stride, unroll=1) as loop:
        its_max = apply("broadcast_float", Address(_PARTIALS, loop.counter + _MAX))
        loop.reduce(row_max, sink, apply("float_max", row_max, its_max))
    (of_sink,) = powers_of_two(body, isa, "sink", [apply("float_subtract", sink, row_max)])
    with body.loop("split", 0, end, stride, unroll=1) as loop:
        its_max, its_sum = (apply("broadcast_float", Address(_PARTIALS, loop.counter + at)) for at in (_MAX, _SUM))
        (factor,) = powers_of_two(body, isa, "rescale", [apply("float_subtract", its_max, row_max)])
        body.do("write_float", Address(_PARTIALS, loop.counter + _RESCALE), apply("first_float", factor))
        loop.reduce(row_sum, of_sink, multiply_add(apply, isa, row_sum, its_sum, factor))
    return row_sum

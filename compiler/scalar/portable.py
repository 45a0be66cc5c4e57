"""The portable kernel, as a program whose registers have one lane. Its loops are ones that a C compiler can vectorise.

It takes any layout, because it leaves the bits to `read_terms`, which decode.py writes for row look-ups too.
"""

from dataclasses import replace
from functools import partial

from layoutc.compiler.ir.body import Body, indices
from layoutc.compiler.ir.nodes import (
    Address,
    Expression,
    External,
    Function,
    Index,
    Program,
    Value,
    Variable,
    apply,
    less,
    minimum,
)
from layoutc.compiler.ir.types import Type
from layoutc.compiler.model import Format, Layout
from layoutc.compiler.scalar.terms import SUM_DIGITS, Product, integer_bytes, products_of, read_terms, terms_bytes
from layoutc.compiler.targets.portable import PLAIN_C
from layoutc.compiler.vector import quantiser
from layoutc.compiler.vector.activations import Activations, Sums
from layoutc.compiler.vector.floats import floats_at
from layoutc.compiler.vector.plan import ACTIVATION_MAX

TOKENS_PER_PASS = 64  # that share one decoding of the weights

_FINITE_SCALES = 2.0**127  # a scale is a float over 127, so it is under this unless that was an infinity or a NaN
_LOADS = {1: "load_int8", 2: "load_int16", 4: "load"}  # by the bytes of an integer


def portable_activations(format: Format) -> Activations:
    """A block for each scale. It holds the sum of each few values, for terms that are the same for all of those."""
    span = format.act_scale_span
    sums = Sums("shorts", outer=(), middle=tuple(range(SUM_DIGITS, span.bit_length() - 1)))
    return Activations(block_size=span, scale_span=span, group=1, alignment=4, sums=(sums,))


def portable_kernel(layout: Layout) -> Program:
    """Its entry points are `act_size`, `round_scales`, `quantize` and `matmul`."""
    activations = portable_activations(layout.format)
    block = _quantize_block(activations)
    functions = (
        quantiser.act_size(activations),
        quantiser.round_scales(activations),
        block,
        _quantize(activations, block),
        _matmul(layout, activations),
    )
    return Program(PLAIN_C, functions)


def _quantize(activations: Activations, quantize_block: Function) -> Function:
    body, size = Body(), activations.block_size
    with quantiser.each_token(body, activations) as (_, row, blocks), body.each("n", 0, quantiser.K // size) as n:
        body.call(quantize_block, Address(blocks, n * activations.block_bytes), Address(row, n * (4 * size)))
    return Function("quantize", "Rounds each token to int8.", quantiser.PARAMETERS, body.statements)


def _quantize_block(activations: Activations) -> Function:
    body, size = Body(), activations.block_size
    block, floats = Variable("block", Type.SOLE_OUTPUT), Variable("x", Type.INPUT)
    factor, scale = quantiser.scaling_of(body, PLAIN_C, floats, 0, size)
    body.do("write_float", Address(block, activations.scale(0)), scale)
    with body.when(less(scale, _FINITE_SCALES)):
        with body.each("j", 0, size) as j:
            body.do(
                "store_int8", Address(block, j), quantiser.rounded(floats_at(apply, Address(floats, j * 4)), factor)
            )
        _write_sums(body, activations, block)
    # C cannot convert a NaN to an integer. The scale spoils the token's results by itself.
    with body.otherwise(), body.each("j", 0, activations.scale(0)) as j:
        body.do("write8", Address(block, j), 0)
    return Function("quantize_block", f"{size} activations that share a scale.", (block, floats), body.statements)


def _write_sums(body: Body, activations: Activations, block: Variable) -> None:
    (sums,), total = activations.sums, Variable("total", Type.INTS)
    summed = activations.block_size >> len(sums.middle)
    with body.each("i", 0, activations.block_size // summed) as i:
        with body.loop("j", 0, summed) as loop:
            value = apply("load_int8", Address(block, i * summed + loop.counter))
            loop.reduce(total, apply("zero"), apply("add", total, value))
        body.do("store_int16", Address(block, activations.offset(sums) + i * 2), total)


def _matmul(layout: Layout, activations: Activations) -> Function:
    y, y_index = Variable("y", Type.FLOAT_OUTPUT), Variable("y_index", Type.INDICES)
    w, act = Variable("w", Type.ANY_INPUT), Variable("act", Type.ANY_INPUT)
    y_stride, rows, tokens, k = indices("y_stride rows tokens k")
    body, format = Body(), layout.format
    act_blocks = format.block_size // activations.block_size  # that meet one block of weights

    blocks = body.let("blocks", k // format.block_size)
    token_bytes = body.let("token_bytes", activations.group_bytes(k))
    totals, terms = body.buffer("totals", 8 * TOKENS_PER_PASS), body.buffer("terms", terms_bytes(format))
    with body.each("first", 0, tokens, TOKENS_PER_PASS) as first, body.each("row", 0, rows) as row:
        count = body.let("count", minimum(tokens - first, TOKENS_PER_PASS))
        with body.each("token", 0, count) as token:
            body.do("write_double", Address(totals, token * 8), apply("to_double", 0))

        with body.loop("block", 0, blocks) as loop:
            tile = _tile(body, layout, w, rows // layout.rows * blocks, row // layout.rows * blocks + loop.counter)
            body.call(_decoder(layout), terms, tile, row % layout.rows)
            with body.each("token", 0, count) as token, body.each("n", 0, act_blocks) as n:
                offset = (first + token) * token_bytes + (loop.counter * act_blocks + n) * activations.block_bytes
                its_act = body.let("its_act", Address(apply("for_reading", act), offset))
                product = body.let("product", _dot_block(body, format, activations, terms, its_act, n))
                total = Address(totals, token * 8)
                body.do("write_double", total, apply("double_add", apply("read_double", total), product))

        with body.each("token", 0, count) as token:
            place = Address(apply("for_writing", y), (apply("indexed", y_index, first + token) * y_stride + row) * 4)
            body.do("write_float", place, apply("double_to_float", apply("read_double", Address(totals, token * 8))))
    comment = f"Decodes each block once for {TOKENS_PER_PASS} tokens, and adds up exact integer sums in doubles."
    return Function("matmul", comment, (y, y_stride, y_index, w, act, rows, tokens, k), body.statements)


def _tile(body: Body, layout: Layout, w: Variable, count: Index, number: Index) -> Variable:
    """Of so many in the matrix. Its bit planes are joined in a buffer."""
    parts = [Address(apply("for_reading", w), count * each.start + number * len(each)) for each in layout.planes]
    if not layout.low_bits:
        return body.let("tile", parts[0])
    joined = body.buffer("joined", layout.tile_bytes)
    for part, plane in zip(parts, layout.planes, strict=True):
        body.do("copy", Address(joined, plane.start), part, len(plane))
    return joined


def _decoder(layout: Layout) -> External:
    parameters = Variable("terms", Type.ANY_OUTPUT), Variable("tile", Type.INPUT), Variable("row", Type.INDEX)
    return External("read_terms", parameters, meaning=partial(read_terms, replace(layout, low_bits=0)))


def _dot_block(body: Body, format: Format, activations: Activations, terms: Variable, act: Variable, n: Index) -> Value:
    """A block of activations times the nth stretch of that many weights."""
    span = activations.block_size
    so_far: Expression = apply("to_double", 0)
    for product in products_of(format):
        weights_per_scale = 1 << product.scale_digits.start
        summed = min(weights_per_scale, span)
        total = Variable(f"total{product.number}", Type.DOUBLE)
        with body.loop("i", 0, span // summed) as loop:
            stretch = n * (span // summed) + loop.counter  # counted through the block of weights
            exact = _integer_sum(body, product, activations, terms, act, stretch, loop.counter, summed)
            scale = _scale(product, terms, stretch // (weights_per_scale // summed))
            loop.reduce(total, so_far, apply("double_add", total, apply("double_multiply", scale, exact)))
        so_far = total
    act_scale = apply("float_to_double", apply("read_float", Address(act, activations.scale(0))))
    return apply("double_multiply", so_far, act_scale)


def _integer_sum(
    body: Body,
    product: Product,
    activations: Activations,
    terms: Variable,
    act: Variable,
    weight_stretch: Index,
    act_stretch: Index,
    summed: int,
) -> Value:
    """Of one stretch of `summed` weights times one of activations, as a double. It takes 64 bits only if it must."""
    length = summed >> product.whole_digits.start
    # A term that is the same for several weights meets their activations' sum.
    act_offset, act_bytes = (activations.offset(activations.sums[0]), 2) if product.whole_digits.start else (0, 1)
    fits_32_bits = integer_bytes(product.magnitude * ACTIVATION_MAX * summed) <= 4
    total = Variable("sum", Type.INTS if fits_32_bits else Type.INDEX)
    with body.loop("j", 0, length) as loop:
        w = Address(terms, product.whole_offset + (weight_stretch * length + loop.counter) * product.whole_bytes)
        x = Address(act, act_offset + (act_stretch * length + loop.counter) * act_bytes)
        if fits_32_bits:
            operands = apply(_LOADS[product.whole_bytes], w), apply(_LOADS[act_bytes], x)
            loop.reduce(total, apply("zero"), apply("multiply_add", total, *operands))
        else:
            loop.reduce(total, 0, total + _as_index(w, product.whole_bytes) * _as_index(x, act_bytes))
    return apply("to_double", apply("first_int", total) if fits_32_bits else total)


def _as_index(address: Address, size: int) -> Value:
    return apply("read64", address) if size == 8 else apply("first_int", apply(_LOADS[size], address))


def _scale(product: Product, terms: Variable, number: Index) -> Value:
    address = Address(terms, product.scale_offset + number * product.scale_bytes)
    if product.scale_bytes == 8:
        return apply("read_double", address)
    return apply("float_to_double", apply("read_float", address))

"""The short causal convolution of a recurrent block, in which each channel has a few taps of its own."""

from layoutc.compiler.ir.body import indices
from layoutc.compiler.ir.nodes import Address, Function, Index, Node, Variable, apply, less
from layoutc.compiler.ir.types import Type
from layoutc.compiler.operators.code import STEP_BYTES, Code, Pointer, inputs, load, outputs
from layoutc.compiler.operators.nonlinear import silu
from layoutc.compiler.targets.target import VectorIsa

TAP_COUNTS = (2, 3, 4)
MOST_CHANNELS = 512  # LAYOUTC_CONVOLVED_CHANNELS: their weights and history stay in the L1 cache
_PLANE = 4 * MOST_CHANNELS + STEP_BYTES  # bytes; the extra line keeps planes out of each other's cache sets
SCRATCH_BYTES = 2 * max(TAP_COUNTS) * _PLANE
_TOKENS_AHEAD = 4

(Y, AFTER), (X, BEFORE, WEIGHTS, BIAS) = outputs("y after"), inputs("x before weights bias")
Y_STRIDE, X_STRIDE, CHANNELS, TOKENS = indices("y_stride x_stride channels tokens")
TAPS, HAS_BIAS, HAS_SILU = indices("taps has_bias has_silu")
PLANES = Variable("planes", Type.SOLE_OUTPUT)
_PARAMETERS = Y, Y_STRIDE, X, X_STRIDE, AFTER, BEFORE, WEIGHTS, BIAS, CHANNELS, TOKENS, TAPS, HAS_BIAS, HAS_SILU, PLANES


def convolve(isa: VectorIsa) -> Function:
    code = Code(isa)
    for taps in TAP_COUNTS:
        with code.when(apply("index_equal", TAPS, taps)):
            code.call(_with_taps(isa, taps), *_PARAMETERS)
    return Function("convolve", "Convolves some channels of one sequence.", _PARAMETERS, code.statements)


def _with_taps(isa: VectorIsa, taps: int) -> Function:
    """A channel's taps lie side by side, so they are first dealt out to a plane each. Lanes then hold channels."""
    code = Code(isa)
    bias, *planes = (Address(PLANES, number * _PLANE) for number in range(2 * taps))
    weights, history = planes[:taps], planes[taps:]
    with code.when(less(0, HAS_BIAS)):
        code.do("copy", bias, BIAS, CHANNELS * 4)
    with code.otherwise(), code.each("at", 0, CHANNELS * 4, isa.vector_bytes) as at:
        code.store(bias, at, 0.0)
    for source, targets in ((WEIGHTS, weights), (BEFORE, history)):
        with code.each("channel", 0, CHANNELS) as channel:
            for tap, plane in enumerate(targets):
                _move(code, plane, channel, source, channel * len(targets) + tap)
    with code.when(less(0, HAS_SILU)):
        _tokens(code, bias, weights, history, has_silu=True)
    with code.otherwise():
        _tokens(code, bias, weights, history, has_silu=False)
    with code.each("channel", 0, CHANNELS) as channel:
        for tap, plane in enumerate(history):
            _move(code, AFTER, channel * len(history) + tap, plane, channel)
    return Function(f"convolve{taps}", f"With {taps} taps.", _PARAMETERS, code.statements)


def _move(code: Code, target: Pointer, to: Index, source: Pointer, place: Index) -> None:
    code.do("write_float", Address(target, to * 4), apply("read_float", Address(source, place * 4)))


def _tokens(code: Code, bias: Address, weights: list[Address], history: list[Address], has_silu: bool) -> None:
    with code.each("token", 0, TOKENS) as token, code.each("line", 0, CHANNELS * 4, STEP_BYTES) as line:
        x, y = (
            code.let("x_line", Address(X, token * X_STRIDE + line)),
            code.let("y_line", Address(Y, token * Y_STRIDE + line)),
        )
        code.do("prefetch_far", x, _TOKENS_AHEAD * X_STRIDE)
        code.do("prefetch_far", y, _TOKENS_AHEAD * Y_STRIDE)
        for offset in code.registers:
            at = line + offset
            window = [*(code.let("earlier", load(plane, at)) for plane in history), code.let("newest", load(x, offset))]
            total: Node = load(bias, at)
            for value, plane in zip(window, weights, strict=True):
                total = code.multiply_add(total, value, load(plane, at))
            total = code.let("total", total)
            for value, plane in zip(window[1:], history, strict=True):
                code.store(plane, at, value)
            code.store(y, offset, silu(code, total) if has_silu else total)

"""What one token does to one head's state, which has a row for each value and a column for each channel of a key.

    state *= decay                        by one number, or by one for each column
    d = rate * (v - state @ k)            a scan leaves out `state @ k`
    state += outer(d, k)
    y = state @ q * scale

In a delta net, decay is e ** gate and scale is 1 / sqrt(width). In a scan, rate is the softplus of what is given,
decay is e ** (rate * gate), and scale is 1. No row depends on another.
"""

from dataclasses import dataclass

from layoutc.compiler.ir.body import indices
from layoutc.compiler.ir.nodes import Address, Expression, Index, Node, Variable, apply
from layoutc.compiler.operators.code import Code, Floats, divide, inputs, multiply, outputs
from layoutc.compiler.operators.nonlinear import exponential, softplus

Y, AFTER, SCRATCH = outputs("y after scratch")
BEFORE, Q, K, V, GATE, RATE = inputs("before q k v gate rate")
ROWS, WIDTH, TOKENS = indices("rows width tokens")
STRIDES = {each: indices(f"{each.name}_stride")[0] for each in (Y, Q, K, V, GATE, RATE)}  # from token to token
PARAMETERS = (*(each for pair in STRIDES.items() for each in pair), AFTER, BEFORE, ROWS, WIDTH, TOKENS, SCRATCH)
ROW_BYTES = WIDTH * 4


@dataclass(frozen=True)
class Rule:
    is_delta: bool
    by_channel: bool  # a gate for each column

    @property
    def name(self) -> str:
        return "by_channel" if self.by_channel else "by_head"

    def rate(self, code: Code, given: Node) -> Variable:
        given = code.let("rates", given)
        return given if self.is_delta else code.let("rates", softplus(code, given))

    def decay(self, code: Code, gate: Node, rate: Node) -> Variable:
        return exponential(code, gate if self.is_delta else multiply(gate, rate))

    def scale(self, code: Code) -> Floats | None:
        root = apply("scalar_square_root", apply("to_float", WIDTH))
        return code.let("scale", divide(1.0, root)) if self.is_delta else None


def scaled(value: Node, scale: Floats | None) -> Node:
    return value if scale is None else multiply(value, scale)


def of_token(start: Variable, token: Index) -> Address:
    return Address(start, token * STRIDES[start])


def arguments(first_token: Index = 0, first_row: Index = 0, **changes: Expression) -> list[Expression]:
    """The caller's own, moved on to that token and row."""
    moved: dict[str, Expression] = {each.name: of_token(each, first_token) for each in STRIDES}
    moved |= {each.name: Address(of_token(each, first_token), first_row * 4) for each in (Y, V)}
    moved |= {each.name: Address(each, first_row * ROW_BYTES) for each in (AFTER, BEFORE)}
    return [(moved | changes).get(each.name, each) for each in PARAMETERS]

"""Every operation of the IR, declared once: its types, its meaning in words, and its meaning as numpy.

A target spells the operations on registers that it has. The others are plain C, and are spelt here.
The interpreter holds `ints`, `narrow` and `bytes16` as arrays of bytes, and `floats` as arrays of float32.
"""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from layoutc.compiler.ir.dots import add_products, bfloats, operand_register, sum_register
from layoutc.compiler.ir.memory import Bytes, Pointer
from layoutc.compiler.ir.types import Type
from layoutc.compiler.targets.target import Dot, VectorIsa

LANE128 = 16  # bytes in a 128-bit lane, which x86 shuffles do not leave

# An integer sum that starts from the bits of MAGIC_BIAS is the float MAGIC_BIAS + sum / MAGIC_BIAS_STEPS, while it
# stays under MAGIC_BIAS_RANGE. A subtraction then does a conversion's work, in half the issue slots and on any pipe.
MAGIC_BIAS = 12.0
MAGIC_BIAS_BITS = 0x41400000
MAGIC_BIAS_STEPS = 2**20
MAGIC_BIAS_RANGE = 2**22

# Which of the four words of a, and then of b, each gives in every 128-bit lane.
WORD_SHUFFLES = {
    "even_words": (0, 2, 4, 6),
    "odd_words": (1, 3, 5, 7),
    "zip_low": (0, 4, 1, 5),
    "zip_high": (2, 6, 3, 7),
    "zip_low64": (0, 1, 4, 5),
    "zip_high64": (2, 3, 6, 7),
}

_Meaning = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Operation:
    name: str
    parameters: Mapping[str, Type]
    result: Type
    words: str
    meaning: _Meaning  # takes the bytes in a register, then the arguments
    c: str | None = None  # unless the target spells it
    precedence: int = 0  # if `c` is an infix operator


def _declare(signature: str, words: str, meaning: _Meaning, c: str | None = None, precedence: int = 0) -> Operation:
    """A signature reads `name(a b: ints, n: immediate) ints`."""
    name, _, rest = signature.partition("(")
    listed, _, result = rest.partition(")")
    groups = (group.split(":") for group in listed.split(",") if group)
    parameters = {each: Type[type.strip().upper()] for names, type in groups for each in names.split()}
    return Operation(name, parameters, Type[result.strip().upper() or "VOID"], words, meaning, c, precedence)


def _plain(function: _Meaning) -> _Meaning:
    return lambda _, *arguments: function(*arguments)


def _lanes(dtype: str, function: _Meaning) -> _Meaning:
    """Sees registers of bytes as lanes of `dtype`, and gives bytes again."""

    def meaning(_: int, *arguments: Any) -> Bytes:
        lanes = (each.view(dtype) if isinstance(each, np.ndarray) else each for each in arguments)
        return _bytes(function(*lanes))

    return meaning


def _halved(function: _Meaning) -> _Meaning:
    return _lanes("i1", lambda a, b: (function(a.astype("i2"), b) >> 1).astype("i1"))


def _bytes(values: Any) -> Bytes:
    return np.frombuffer(values.tobytes(), np.uint8)


def _repeated(size: int, values: Any) -> Bytes:
    return np.resize(_bytes(values), size)


def _lanes128(*pointers: Pointer) -> Bytes:
    return np.concatenate([pointer.read(LANE128) for pointer in pointers])


def _shuffled(a: Bytes, index: Bytes) -> Bytes:
    within = np.take_along_axis(a.reshape(-1, LANE128), index.reshape(-1, LANE128) % LANE128, axis=1)
    return np.where(index < LANE128, within.ravel(), np.uint8(0))


def _entries(size: int, table: Pointer, *indices: int) -> Bytes:
    width = size // len(indices)
    return np.concatenate([(table + index * width).read(width) for index in indices])


def _words(picks: tuple[int, ...], a: Any, b: Any) -> Any:
    return np.hstack([a.reshape(-1, 4), b.reshape(-1, 4)])[:, picks]


def _pair_sums(lanes: Any) -> Any:
    return lanes.reshape(-1, 2).sum(axis=1, dtype="i4")


def _short_dot(a: Any, b: Any) -> Any:
    return _pair_sums(a.view("i2").astype("i4") * b.view("i2"))


def _fused(total: Any, a: Any, b: Any) -> Any:
    """It rounds twice, so about one result in 2^29 differs from the instruction's in its last bit."""
    return (total + a.astype("f8") * b).astype("f4")


def _narrowed(*registers: Any) -> Any:
    return np.concatenate(registers).astype("i1")


def _widened(dtype: str, size: int, pointer: Pointer) -> Bytes:
    return _bytes(pointer.read(size // 4 * np.dtype(dtype).itemsize).view(dtype).astype("i4"))


def _store_low(dtype: str, pointer: Pointer, register: Bytes) -> None:
    pointer.write(register.view("i4").astype(dtype))


def _wrapped(dtype: str, pointer: Pointer, value: int) -> None:
    pointer.write(np.array(value).astype(dtype))


def _number(dtype: str, pointer: Pointer) -> Any:
    return pointer.read(np.dtype(dtype).itemsize).view(dtype)[0]


def _everywhere(dtype: str) -> _Meaning:
    return lambda size, p: np.full(size // 4, _number(dtype, p), "f4")


def _nothing(*_: object) -> None:
    pass


_SOURCES = (
    _declare("zero() ints", "zeros", lambda size: np.zeros(size, "u1")),
    _declare("zero_floats() floats", "zeros", lambda size: np.zeros(size // 4, "f4")),
    _declare(
        "magic_bias() ints", "the bits of 12.0 in every lane", lambda size: _repeated(size, np.float32(MAGIC_BIAS))
    ),
    _declare("splat(word: immediate) ints", "in every lane", lambda size, word: _repeated(size, np.uint32(word))),
    _declare("splat_float(number: float) floats", "in every lane", lambda size, x: np.full(size // 4, x, "f4")),
    _declare("load(p: input) ints", "a register of bytes", lambda size, p: p.read(size)),
    _declare(
        "load_again(p: input) ints",
        "a register of bytes, where a C compiler would keep a copy of it in another, or pair its load with the next",
        lambda size, p: p.read(size),
    ),
    _declare("load_two(p q: input) ints", "each 128-bit lane from its own address", _plain(_lanes128)),
    _declare("load_four(p q r s: input) ints", "each 128-bit lane from its own address", _plain(_lanes128)),
    _declare(
        "load_halves(p: input) floats", "one f16 a lane", lambda size, p: p.read(size // 2).view("f2").astype("f4")
    ),
    _declare(
        "load_bfloats(p: input) floats",
        "one bf16 a lane",
        lambda size, p: (p.read(size // 2).view("u2").astype("u4") << 16).view("f4"),
    ),
    _declare("load_int8(p: input) ints", "one int8 a lane", partial(_widened, "i1")),
    _declare("load_int16(p: input) ints", "one int16 a lane", partial(_widened, "i2")),
    _declare("broadcast4(p: input) ints", "four bytes, repeated", lambda size, p: _repeated(size, p.read(4))),
    _declare("broadcast8(p: input) ints", "eight bytes, repeated", lambda size, p: _repeated(size, p.read(8))),
    _declare("broadcast16(p: input) ints", "sixteen bytes, repeated", lambda size, p: _repeated(size, p.read(LANE128))),
    _declare("broadcast_float(p: input) floats", "an f32 in every lane", _everywhere("f4")),
    _declare("broadcast_half(p: input) floats", "an f16 in every lane", _everywhere("f2")),
    *(
        _declare(
            f"fetch{count}(p: input, {' '.join(f'i{number}' for number in range(count))}: index) ints",
            "those entries of the table at p, side by side",
            _entries,
        )
        for count in (2, 4, 8, 16)
    ),
    _declare("store(p: output, a: ints)", "a register of bytes", _plain(Pointer.write)),
    _declare("store_int8(p: output, a: ints)", "the low byte of each lane", _plain(partial(_store_low, "i1"))),
    _declare("store_int16(p: output, a: ints)", "the low 16 bits of each lane", _plain(partial(_store_low, "i2"))),
)
_BITS = (
    _declare("as_floats(a: ints) floats", "the same bits", lambda _, a: a.view("f4")),
    _declare("as_ints(a: floats) ints", "the same bits", _plain(_bytes)),
    _declare("as_narrow(a: ints) narrow", "the same bits", _plain(_bytes)),
    _declare("as_shorts(a: narrow) ints", "the same bits", _plain(_bytes)),
    _declare("and(a b: ints) ints", "a & b", _plain(operator.and_)),
    _declare("or(a b: ints) ints", "a | b", _plain(operator.or_)),
    _declare("xor(a b: ints) ints", "a ^ b", _plain(operator.xor)),
    _declare(
        "insert_bits(a b mask: ints) ints",
        "a, with b's bits where the mask is set",
        _plain(lambda a, b, mask: a & ~mask | b & mask),
    ),
    *(
        _declare(f"shift_{way}{bits}(a: ints, n: immediate) ints", words, _lanes(f"{kind}{bits // 8}", shift))
        for way, words, kind, shift, widths in (
            ("left", "a << n", "u", operator.lshift, (8, 16, 32)),
            ("right", "a >> n", "u", operator.rshift, (8, 16)),
            ("signed", "a >> n, keeping the sign", "i", operator.rshift, (16, 32)),
        )
        for bits in widths
    ),
    _declare(
        "insert_right8(a b: ints, n: immediate) ints",
        "the top n bits of a, then b >> n",
        _lanes("u1", lambda a, b, n: a & ~np.uint8(0xFF >> n) | b >> n),
    ),
    _declare(
        "insert_left32(a b: ints, n: immediate) ints",
        "b << n, then the low n bits of a",
        _lanes("u4", lambda a, b, n: a & np.uint32((1 << n) - 1) | b << n),
    ),
)
_SHUFFLES = (
    _declare("repeat4(a: ints, n: immediate) ints", "its nth four bytes", _lanes("u4", lambda a, n: a[[n] * len(a)])),
    _declare("repeat8(a: ints, n: immediate) ints", "its nth eight bytes", _lanes("u8", lambda a, n: a[[n] * len(a)])),
    _declare(
        "shuffle(a index: ints) ints",
        "a[index] within a 128-bit lane; 128 gives 0, and no other may pass 15",
        _plain(_shuffled),
    ),
    _declare(
        "high_bytes(a b: ints) ints",
        "the high byte of each 16-bit lane of a, and above it that of b",
        _lanes("u2", lambda a, b: a >> 8 | b & 0xFF00),
    ),
    _declare(
        "look_up(a index: ints) ints", "a[index] within a 128-bit lane; any index past 15 gives 0", _plain(_shuffled)
    ),
    *(
        _declare(
            f"{name}(a b: ints) ints",
            " ".join(f"{'ab'[pick // 4]}{pick % 4}" for pick in picks) + " in each 128-bit lane",
            _lanes("u4", partial(_words, picks)),
        )
        for name, picks in WORD_SHUFFLES.items()
    ),
)
_INTEGERS = (
    _declare("add8(a b: ints) ints", "a + b", _plain(operator.add)),
    _declare("subtract8(a b: ints) ints", "a - b", _plain(operator.sub)),
    _declare("halving_add8(a b: ints) ints", "(a + b) >> 1, in 9 bits", _halved(operator.add)),
    _declare("halving_subtract8(a b: ints) ints", "(a - b) >> 1, in 9 bits", _halved(operator.sub)),
    _declare("multiply8(a b: ints) ints", "a * b", _plain(operator.mul)),
    _declare("greater8(a b: ints) ints", "-1 where a > b, or 0", _lanes("i1", lambda a, b: -(a > b).astype("i1"))),
    _declare("negate_if8(a b c: ints) ints", "-a where b & c, or a", lambda _, a, b, c: np.where(b & c, -a, a)),
    _declare("absolute8(a: ints) ints", "|a|", _lanes("i1", np.abs)),
    _declare("copy_sign8(a b: ints) ints", "a times the sign of b", _lanes("i1", lambda a, b: a * np.sign(b))),
    _declare("multiply_add16(sum a b: ints) ints", "sum + a * b", _lanes("u2", lambda total, a, b: total + a * b)),
    _declare("add(a b: ints) ints", "a + b", _lanes("i4", operator.add)),
    _declare("subtract(a b: ints) ints", "a - b", _lanes("i4", operator.sub)),
    _declare("max(a b: ints) ints", "the greater", _lanes("i4", np.maximum)),
    _declare("min(a b: ints) ints", "the lesser", _lanes("i4", np.minimum)),
    _declare("multiply(a b: ints) ints", "a * b", _lanes("i4", operator.mul)),
    _declare("multiply_add(sum a b: ints) ints", "sum + a * b", _lanes("i4", lambda total, a, b: total + a * b)),
    _declare(
        "add_pairs(a b: ints) ints",
        "a0+a1 a2+a3 b0+b1 b2+b3 in each 128-bit lane",
        _lanes("i4", lambda a, b: _pair_sums(_words(tuple(range(8)), a, b))),
    ),
    _declare("first_int(a: ints) index", "its first lane", lambda _, a: int(a.view("i4")[0])),
    _declare("widen(a: narrow) ints", "the two sums of each lane, added", _lanes("i2", _pair_sums)),
    _declare(
        "widen_add(sum: ints, a: narrow) ints",
        "sum + the two sums of each lane",
        _lanes("i4", lambda total, a: total + _pair_sums(a.view("i2"))),
    ),
    _declare("short_dot(a b: ints) ints", "the two 16-bit products of each lane, added", _lanes("i4", _short_dot)),
    _declare(
        "short_dot_add(sum a b: ints) ints",
        "sum + the two 16-bit products of each lane",
        _lanes("i4", lambda total, a, b: total + _short_dot(a, b)),
    ),
)
_FLOATS = (
    _declare("to_floats(a: ints) floats", "converted", lambda _, a: a.view("i4").astype("f4")),
    _declare("halves_to_floats(a: ints) floats", "each lane is an f16", lambda _, a: a.view("f2")[::2].astype("f4")),
    _declare("to_halves(a b: floats) ints", "as f16, side by side", lambda _, *ab: _bytes(np.hstack(ab).astype("f2"))),
    _declare("to_bfloats(a b: floats) ints", "as bf16, side by side", lambda _, *ab: _bytes(bfloats(np.hstack(ab)))),
    _declare("round(a: floats) ints", "to the nearest, or the even one", lambda _, a: _bytes(np.rint(a).astype("i4"))),
    _declare("float_add(a b: floats) floats", "a + b", _plain(operator.add)),
    _declare("float_subtract(a b: floats) floats", "a - b", _plain(operator.sub)),
    _declare("float_multiply(a b: floats) floats", "a * b", _plain(operator.mul)),
    _declare("float_multiply_add(sum a b: floats) floats", "sum + a * b, rounded once", _plain(_fused)),
    _declare(
        "float_multiply_subtract(sum a b: floats) floats",
        "sum - a * b, rounded once",
        lambda _, total, a, b: _fused(total, -a, b),
    ),
    _declare(
        "float_multiply_add_lane(sum a b: floats, n: immediate) floats",
        "sum + a * lane n of b, rounded once",
        lambda _, total, a, b, n: _fused(total, a, b[n]),
    ),
    _declare("float_divide(a b: floats) floats", "a / b", _plain(operator.truediv)),
    _declare("float_max(a b: floats) floats", "the greater; a NaN in b wins, and one in a may", _plain(np.maximum)),
    _declare(
        "float_add_pairs(a b: floats) floats",
        "a0+a1 a2+a3 b0+b1 b2+b3 in each 128-bit lane",
        lambda _, a, b: _words(tuple(range(8)), a, b).reshape(-1, 2).sum(axis=1),
    ),
    _declare(
        "float_add_lanes128(a b: floats) floats",
        "the sum of each two neighbouring 128-bit lanes, of a and then of b",
        lambda _, a, b: np.hstack([a, b]).reshape(-1, 2, 4).sum(axis=1).ravel(),
    ),
    _declare("butterfly(a: floats, n: immediate) floats", "lane i ^ n", lambda _, a, n: a[np.arange(len(a)) ^ n]),
    _declare("first_float(a: floats) float", "its first lane", lambda _, a: a[0]),
    _declare("float_abs(a: floats) floats", "|a|", _plain(np.abs)),
    _declare("max_magnitude(a b: floats) floats", "of two magnitudes; a NaN wins", _plain(np.maximum)),
    _declare("reduce_max_magnitude(a: floats) float", "of all its magnitudes; a NaN wins", _plain(np.max)),
)
_SIXTEEN_BYTES = (
    _declare("bytes_of_one(a: ints) bytes16", "each lane, which must fit a byte", _lanes("i4", _narrowed)),
    _declare("bytes_of_two(a b: ints) bytes16", "each lane, which must fit a byte", _lanes("i4", _narrowed)),
    _declare("bytes_of_four(a b c d: ints) bytes16", "each lane, which must fit a byte", _lanes("i4", _narrowed)),
    _declare("as_bytes16(a: ints) bytes16", "the same bits, where a register has no more", _plain(_bytes)),
    _declare("load16(p: input) bytes16", "sixteen bytes", _plain(_lanes128)),
    _declare("and16(a b: bytes16) bytes16", "a & b", _plain(operator.and_)),
    _declare("sum16(a: bytes16) index", "of its signed bytes", lambda _, a: int(a.view("i1").sum())),
    _declare("sum32(a b: bytes16) index", "of their signed bytes", lambda _, *ab: int(np.hstack(ab).view("i1").sum())),
    _declare("store16(p: output, a: bytes16)", "sixteen bytes", _plain(Pointer.write), "memcpy(p, &a, 16)"),
    _declare(
        "store_half(p: output, a: bytes16, n: immediate)",
        "its nth eight bytes",
        lambda _, p, a, n: p.write(a.view("u8")[n]),
        "memcpy(p, (const char *)&a + 8 * n, 8)",
    ),
)
_SCALARS = (
    _declare("index_multiply(a b: index) index", "a * b", _plain(operator.mul), "*", 7),
    _declare(
        "index_divide(a b: index) index", "rounded down; neither may be negative", _plain(operator.floordiv), "/", 7
    ),
    _declare("index_modulo(a b: index) index", "neither may be negative", _plain(operator.mod), "%", 7),
    _declare("index_add(a b: index) index", "a + b", _plain(operator.add), "+", 6),
    _declare("index_subtract(a b: index) index", "a - b", _plain(operator.sub), "-", 6),
    _declare("index_less(a b: index) flag", "a < b", _plain(operator.lt), "<", 4),
    _declare("index_equal(a b: index) flag", "a == b", _plain(operator.eq), "==", 3),
    _declare("flag_and(a b: flag) flag", "a and b", _plain(operator.and_), "&&", 2),
    _declare("scalar_multiply(a b: float) float", "a * b", _plain(operator.mul), "*", 7),
    _declare("scalar_divide(a b: float) float", "a / b", _plain(operator.truediv), "/", 7),
    _declare("scalar_add(a b: float) float", "a + b", _plain(operator.add), "+", 6),
    _declare("double_multiply(a b: double) double", "a * b", _plain(operator.mul), "*", 7),
    _declare("double_add(a b: double) double", "a + b", _plain(operator.add), "+", 6),
    _declare("scalar_square_root(a: float) float", "needs -fno-math-errno", _plain(np.sqrt), "__builtin_sqrtf(a)"),
    _declare("scalar_less(a b: float) flag", "a < b", _plain(operator.lt), "<", 4),
    _declare("index_min(a b: index) index", "the lesser", _plain(min), "(a) < (b) ? (a) : (b)"),
    # In 32 bits, a C compiler does several of these at once.
    _declare(
        "high_bits(a: index, n: immediate) index", "a >> n, of 32 bits", _plain(operator.rshift), "(int32_t)(a) >> n"
    ),
    _declare(
        "low_bits(a: index, n: immediate) index",
        "the lowest n",
        lambda _, a, n: a % 2**n,
        "(int32_t)(a) & ((1 << n) - 1)",
    ),
    _declare(
        "field(a: index, from n: immediate) index",
        "n of its bits",
        lambda _, a, low, n: (a >> low) % 2**n,
        "(int64_t)((uint64_t)(a) >> from & ((1u << n) - 1))",
    ),
    _declare("index_xor(a: index, n: immediate) index", "a ^ n", _plain(operator.xor), "(a) ^ n"),
    _declare("to_float(a: index) float", "converted", _plain(np.float32), "(float)(a)"),
    _declare("to_double(a: index) double", "converted", _plain(np.float64), "(double)(a)"),
    _declare("float_to_double(a: float) double", "converted", _plain(np.float64), "(double)(a)"),
    _declare("double_to_float(a: double) float", "rounded", _plain(np.float32), "(float)(a)"),
    _declare("to_size(a: index) size", "converted", _plain(int), "(size_t)(a)"),
    *(
        _declare(
            f"select_{type}(c: flag, a b: {type}) {type}",
            "a if c, or b",
            lambda _, c, a, b: a if c else b,
            "(c) ? (a) : (b)",
        )
        for type in ("index", "float", "input", "output")
    ),
)
_MEMORY = (
    _declare("for_reading(p: any_input) input", "as bytes", lambda _, p: p, "(const uint8_t *)(p)"),
    _declare("for_writing(p: any_output) output", "as bytes", lambda _, p: p, "(uint8_t *)(p)"),
    _declare(
        "indexed(table: indices, i: index) index",
        "table[i], or i if there is no table",
        lambda _, table, i: i if table is None else int((table + 8 * i).read(8).view("i8")[0]),
        "table ? table[i] : (i)",
    ),
    _declare("read8(p: input) index", "unsigned", lambda _, p: int(_number("u1", p)), "(int64_t)get8(p)"),
    _declare("read16(p: input) index", "unsigned", lambda _, p: int(_number("u2", p)), "(int64_t)get16(p)"),
    _declare("read32(p: input) index", "unsigned", lambda _, p: int(_number("u4", p)), "(int64_t)get32(p)"),
    _declare("read64(p: input) index", "signed", lambda _, p: int(_number("i8", p)), "(int64_t)get64(p)"),
    _declare("read_half(p: input) float", "an f16", lambda _, p: _number("f2", p).astype("f4"), "f16_value(get16(p))"),
    _declare("read_float(p: input) float", "an f32", lambda _, p: _number("f4", p), "f32_value(get32(p))"),
    _declare("read_double(p: input) double", "an f64", lambda _, p: _number("f8", p), "f64_value(get64(p))"),
    *(
        _declare(
            f"write{bits}(p: output, a: index)",
            f"its lowest {bits} bits",
            _plain(partial(_wrapped, f"i{bits // 8}")),
            f"put{bits}(p, (uint64_t)(a))",
        )
        for bits in (8, 16, 32)
    ),
    _declare("write_float(p: output, a: float)", "an f32", _plain(Pointer.write), "memcpy(p, &(float){a}, 4)"),
    _declare("write_double(p: output, a: double)", "an f64", _plain(Pointer.write), "memcpy(p, &(double){a}, 8)"),
    _declare(
        "copy(p: output, q: input, n: index)",
        "n bytes from q to p",
        lambda _, p, q, n: p.write(q.read(n)),
        "memcpy(p, q, (size_t)(n))",
    ),
)
# These change only speed. A prefetch cannot fault, so its address is summed as an integer and may lie anywhere.
_PREFETCH = "__builtin_prefetch((const void *)((uintptr_t)(p) + (uintptr_t)(offset)), {}, {})"
_HINTS = (
    _declare("prefetch_near(p: input, offset: index)", "into the L1 cache", _nothing, _PREFETCH.format(0, 3)),
    _declare("prefetch_far(p: input, offset: index)", "into the L2 cache", _nothing, _PREFETCH.format(0, 2)),
    _declare("prefetch_output(p: output, offset: index)", "for writing", _nothing, _PREFETCH.format(1, 3)),
    _declare(
        "compiler_barrier(a: register)",
        "finished before later loads, which a C compiler would overlap with it",
        _nothing,
    ),
)

OPERATIONS = {
    operation.name: operation
    for group in (_SOURCES, _BITS, _SHUFFLES, _INTEGERS, _FLOATS, _SIXTEEN_BYTES, _SCALARS, _MEMORY, _HINTS)
    for operation in group
}


@cache
def operations_of(isa: VectorIsa) -> Mapping[str, Operation]:
    """Those that a program for this instruction set may use."""
    spelt = {name: operation for name, operation in OPERATIONS.items() if operation.c or name in isa.others}
    return spelt | {operation.name: operation for dot in isa.dots for operation in _operations_of_dot(dot)}


def _operations_of_dot(dot: Dot) -> Iterator[Operation]:
    sums = sum_register(dot.sum_type)
    operands = {"w": operand_register(dot.weight_type), "x": operand_register(dot.activation_type)}
    if dot.by_lane:
        operands["n"] = Type.IMMEDIATE
    words = (
        f"{dot.mnemonic}: {dot.sum_type} [{dot.sums}] "
        f"from {dot.weight_type} w [{dot.weights}] and {dot.activation_type} x [{dot.activations}]"
    )
    yield Operation(dot.adding, {"sum": sums, **operands}, sums, words, _plain(partial(add_products, dot)))
    if dot.first:
        yield Operation(dot.operation, operands, sums, words, _plain(partial(add_products, dot, None)))

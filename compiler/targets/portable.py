"""Any other CPU. Its matmul is plain C, and its attention uses the vectors that gcc and clang offer everywhere."""

from dataclasses import replace

from layoutc.compiler.schedule import Schedule
from layoutc.compiler.targets.target import FloatTarget, Target, VectorIsa, butterfly_spelling, fold_spelling

_PRELUDE = """\
#include <stdint.h>
#include <string.h>

typedef int32_t ints __attribute__((vector_size(16)));
typedef uint32_t words __attribute__((vector_size(16)));
typedef uint8_t octets __attribute__((vector_size(16)));
typedef uint16_t shorts __attribute__((vector_size(8)));
typedef float floats __attribute__((vector_size(16)));
#define HELPER __attribute__((unused)) static inline

HELPER ints loaded(const uint8_t *p) {
    ints a;
    memcpy(&a, p, sizeof a);
    return a;
}
HELPER void stored(uint8_t *p, ints a) { memcpy(p, &a, sizeof a); }
HELPER words repeated(uint32_t word) { return (words){word, word, word, word}; }
HELPER floats repeated_float(float number) { return (floats){number, number, number, number}; }
HELPER words four_shorts(const uint8_t *p) {
    shorts a;
    memcpy(&a, p, sizeof a);
    return __builtin_convertvector(a, words);
}
HELPER words picked(ints where, words a, words b) { return ((words)where & a) | (~(words)where & b); }
HELPER floats greater(floats a, floats b) { return (floats)picked(a > b, (words)a, (words)b); }
HELPER floats from_halves(words bits) {
    const ints size = (ints)bits & 0x7fff;
    const words normal = ((words)size << 13) + 0x38000000 + ((words)(size >= 0x7c00) & 0x38000000);
    const words subnormal = (words)(__builtin_convertvector(size, floats) * 0x1p-24f);
    return (floats)(picked(size < 0x400, subnormal, normal) | (bits & 0x8000) << 16);
}
HELPER ints shuffled(octets a, octets index) {
    octets result = {0};
    for (int i = 0; i < 16; i++) result[i] = a[index[i] & 15];
    return (ints)result & (ints)(index < 16);
}
"""

_SPELLINGS = {
    "zero_floats": "repeated_float(0)",
    "splat": "(ints)repeated(word)",
    "splat_float": "repeated_float(number)",
    "load": "loaded(p)",
    "load_halves": "from_halves(four_shorts(p))",
    "load_bfloats": "(floats)(four_shorts(p) << 16)",
    "broadcast_float": "(floats)repeated((uint32_t)get32(p))",
    "broadcast_half": "repeated_float(f16_value((uint16_t)get16(p)))",
    "store": "stored(p, a)",
    "as_floats": "(floats)(a)",
    "as_ints": "(ints)(a)",
    "and": "(a) & (b)",
    "or": "(a) | (b)",
    "xor": "(a) ^ (b)",
    "add8": "(ints)((octets)(a) + (octets)(b))",
    "shift_left8": "(ints)((octets)(a) << n)",
    "shift_right8": "(ints)((octets)(a) >> n)",
    "shift_left32": "(ints)((words)(a) << n)",
    "shuffle": "shuffled((octets)(a), (octets)(index))",
    "zip_low": "__builtin_shufflevector(a, b, 0, 4, 1, 5)",
    "zip_high": "__builtin_shufflevector(a, b, 2, 6, 3, 7)",
    "zip_low64": "__builtin_shufflevector(a, b, 0, 1, 4, 5)",
    "zip_high64": "__builtin_shufflevector(a, b, 2, 3, 6, 7)",
    "to_floats": "__builtin_convertvector(a, floats)",
    "halves_to_floats": "from_halves((words)(a))",
    "float_add": "(a) + (b)",
    "float_subtract": "(a) - (b)",
    "float_multiply": "(a) * (b)",
    "float_divide": "(a) / (b)",
    "float_max": "greater(a, b)",
    "float_add_pairs": fold_spelling(4, 1),
    "butterfly": butterfly_spelling(4),
    "first_float": "(a)[0]",
    "float_abs": "(floats)((ints)(a) & 0x7fffffff)",
    "compiler_barrier": "(void)(a)",
}

_ISA = VectorIsa(
    vector_bytes=16,
    registers=16,
    dots=(),
    accumulators=0,
    gemv_tokens=(),
    integer_scales=False,
    slow_decoder=False,
    prelude=_PRELUDE,
    others=_SPELLINGS,
    costs={},
)

_PLAIN_PRELUDE = """\
#include <stdint.h>
#include <string.h>

/* Floats are held as their bits: magnitudes order as those do, and a C compiler vectorises a maximum of integers. */
typedef int32_t ints, floats;
#define FLOAT(a) f32_value((uint32_t)(a))

static inline floats bits_of(float number) {
    floats bits;
    memcpy(&bits, &number, sizeof bits);
    return bits;
}
static inline ints greater(ints a, ints b) { return a > b ? a : b; }
/* Ties to even in fixed point, which needs no libm and which no fused multiply-add can change. |number| < 127.5. */
static inline ints nearest(float number) {
    const int32_t fixed = (int32_t)(number * 0x1p24f);
    return (fixed + 0x7fffff + (fixed >> 24 & 1)) >> 24;
}
"""

# Sums must not overflow. A C compiler finds its dot instructions most surely in signed arithmetic.
_PLAIN_SPELLINGS = {
    "zero": "0",
    "zero_floats": "0",
    "splat_float": "bits_of(number)",
    "load": "(int32_t)get32(p)",
    "load_int8": "(int8_t)get8(p)",
    "load_int16": "(int16_t)get16(p)",
    "store": "put32(p, (uint32_t)(a))",
    "store_int8": "put8(p, (uint8_t)(a))",
    "store_int16": "put16(p, (uint16_t)(a))",
    "as_floats": "a",
    "as_ints": "a",
    "add": "(a) + (b)",
    "multiply_add": "(sum) + (a) * (b)",
    "first_int": "(int64_t)(a)",
    "round": "nearest(FLOAT(a))",
    "float_multiply": "bits_of(FLOAT(a) * FLOAT(b))",
    "float_abs": "(a) & 0x7fffffff",
    "max_magnitude": "greater(a, b)",
    "reduce_max_magnitude": "FLOAT(a)",
    "compiler_barrier": "(void)(a)",
}

# Registers of one lane, for the matmul of this target and of any layout that gets no vector kernel on another.
PLAIN_C = replace(_ISA, vector_bytes=4, prelude=_PLAIN_PRELUDE, others=_PLAIN_SPELLINGS)

PORTABLE = Target(
    name="portable",
    architecture=None,
    needs=(),
    flags=(),
    rows=4,
    schedule=Schedule(gemv_vectors=1, gemm_vectors=1, gemm_tokens=1, panel_bytes=0, prefetch=0),
    core="cortex-a72",
    isa=None,
    float_targets=(FloatTarget("portable", None, needs=(), flags=(), isa=_ISA, scalars=4, vectors=2),),
)

"""AArch64: Armv8.0 NEON, with SDOT, and with SMMLA."""

from dataclasses import replace

from layoutc.compiler.schedule import Schedule
from layoutc.compiler.targets.target import DotUnit, Target, VectorIsa

_PRELUDE = """\
#include <arm_neon.h>

typedef int32x4_t ints;
typedef float32x4_t floats;
typedef int16x8x2_t narrow;
typedef int8x16_t bytes16;
#define S8(v) ((int8x16_t)(v))
#define U8(v) ((uint8x16_t)(v))
#define U32(v) ((uint32x4_t)(v))
#define REGISTER "w"

/* gcc would copy one shared zero into each accumulator. A copy takes a vector slot, and this idiom does not. */
__attribute__((unused)) static inline ints fresh_zero(void) {
    ints zero;
    __asm__ volatile("movi %0.2d, #0" : "=w"(zero));
    return zero;
}
__attribute__((unused)) static inline ints fresh_origin(void) {
    ints origin;
    __asm__ volatile("fmov %0.4s, #12.0" : "=w"(origin));
    return origin;
}
/* Knowing that both halves of a broadcast are equal, clang would trade one SMLAL2 for an EXT and an SMLAL. */
__attribute__((unused)) static inline ints opaque(ints value) {
    __asm__("" : "+w"(value));
    return value;
}

static inline floats magnitude16(const float *x) {
    return vmaxq_f32(vmaxq_f32(vabsq_f32(vld1q_f32(x)), vabsq_f32(vld1q_f32(x + 4))),
                     vmaxq_f32(vabsq_f32(vld1q_f32(x + 8)), vabsq_f32(vld1q_f32(x + 12))));
}
static inline float largest_magnitude(const float *x, int count) {
    floats largest = magnitude16(x);
    for (int i = 16; i < count; i += 16) largest = vmaxq_f32(largest, magnitude16(x + i));
    return vmaxvq_f32(largest);
}
static inline int16x8_t round8(const float *x, float factor) {
    return vuzp1q_s16((int16x8_t)vcvtnq_s32_f32(vmulq_n_f32(vld1q_f32(x), factor)),
                      (int16x8_t)vcvtnq_s32_f32(vmulq_n_f32(vld1q_f32(x + 4), factor)));
}
static inline bytes16 round16(const float *x, float factor) {
    return vuzp1q_s8(S8(round8(x, factor)), S8(round8(x + 8, factor)));
}
__attribute__((unused)) static inline int32_t sum16(bytes16 q) { return vaddlvq_s8(q); }
"""

_SPELLINGS = {
    "zero": "fresh_zero()",
    "zero_floats": "vdupq_n_f32(0)",
    "splat": "vdupq_n_s32((int32_t)(word))",
    "splat_float": "vdupq_n_f32(number)",
    "load": "(ints)vld1q_u8(p)",
    "load_halves": "vcvt_f32_f16((float16x4_t)vld1_u8(p))",
    "repeat4": "vdupq_laneq_s32(a, n)",
    "repeat8": "(ints)vdupq_laneq_s64((int64x2_t)(a), n)",
    "store": "vst1q_u8(p, U8(a))",
    "as_floats": "(floats)(a)",
    "as_ints": "(ints)(a)",
    "and": "vandq_s32(a, b)",
    "or": "vorrq_s32(a, b)",
    "xor": "veorq_s32(a, b)",
    "add8": "(ints)vaddq_u8(U8(a), U8(b))",
    "shift_left8": "(ints)vshlq_n_u8(U8(a), n)",
    "shift_right8": "(ints)vshrq_n_u8(U8(a), n)",
    "insert_right8": "(ints)vsriq_n_u8(U8(a), U8(b), n)",
    "shuffle": "(ints)vqtbl1q_u8(U8(a), U8(index))",
    "look_up": "(ints)vqtbl1q_u8(U8(a), U8(index))",
    "even_words": "vuzp1q_s32(a, b)",
    "odd_words": "vuzp2q_s32(a, b)",
    "zip_low": "vzip1q_s32(a, b)",
    "zip_high": "vzip2q_s32(a, b)",
    "add_pairs": "vpaddq_s32(a, b)",
    "add": "(ints)vaddq_u32(U32(a), U32(b))",
    "subtract": "(ints)vsubq_u32(U32(a), U32(b))",
    "max": "vmaxq_s32(a, b)",
    "min": "vminq_s32(a, b)",
    "multiply": "(ints)vmulq_u32(U32(a), U32(b))",
    "multiply_add": "(ints)vmlaq_u32(U32(sum), U32(a), U32(b))",
    "shift_left32": "(ints)vshlq_n_u32(U32(a), n)",
    "shift_signed32": "vshrq_n_s32(a, n)",
    "to_floats": "vcvtq_f32_s32(a)",
    "halves_to_floats": "vcvt_f32_f16((float16x4_t)vmovn_s32(a))",
    "float_add": "vaddq_f32(a, b)",
    "float_subtract": "vsubq_f32(a, b)",
    "float_multiply": "vmulq_f32(a, b)",
    "float_multiply_add": "vfmaq_f32(sum, a, b)",
    "float_multiply_subtract": "vfmsq_f32(sum, a, b)",
}
_WIDENING = {
    "repeat4": "opaque(vdupq_laneq_s32(a, n))",
    "repeat8": "opaque((ints)vdupq_laneq_s64((int64x2_t)(a), n))",
    "narrow_dot": "(narrow){{vmull_s8(vget_low_s8(S8(w)), vget_low_s8(S8(x))), vmull_high_s8(S8(w), S8(x))}}",
    "narrow_dot_add": "(narrow){{vmlal_s8((sum).val[0], vget_low_s8(S8(w)), vget_low_s8(S8(x))),"
    " vmlal_high_s8((sum).val[1], S8(w), S8(x))}}",
    "widen": "vpaddlq_s16(vpaddq_s16((a).val[0], (a).val[1]))",
    "widen_add": "vpadalq_s16(sum, vpaddq_s16((a).val[0], (a).val[1]))",
}
_SDOT = {
    "origin": "fresh_origin()",
    "dot": "vdotq_s32(sum, S8(w), S8(x))",
    "dot_lane": "vdotq_laneq_s32(sum, S8(w), S8(x), n)",
}
_SMMLA = {"matrix_dot": "vmmlaq_s32(sum, S8(w), S8(x))"}

_ARMV8 = VectorIsa(
    vector_bytes=16,
    lane_unit=DotUnit("SMLAL", narrow=True),
    matrix_unit=None,
    accumulators=4,
    stream_tokens=(1, 2),
    integer_scales=True,
    slow_decoder=False,
    chunk=4,
    prelude=_PRELUDE,
    spellings=_SPELLINGS | _WIDENING,
)
_DOTPROD = replace(
    _ARMV8,
    lane_unit=DotUnit("SDOT", running_sums=True),
    accumulators=8,
    stream_tokens=(1, 2, 3, 4),
    spellings=_SPELLINGS | _SDOT,
)
_I8MM = replace(
    _DOTPROD,
    matrix_unit=DotUnit("SMMLA", tokens=2, running_sums=True),
    stream_tokens=(1, 2, 4, 8),
    chunk=8,
    spellings=_SPELLINGS | _SDOT | _SMMLA,
)

NEON = Target("neon", "aarch64", frozenset({"neon"}), ("-march=armv8-a",), Schedule(2, 2, 2, 24576, 2048), _ARMV8)
NEON_DOTPROD = Target(
    "neon-dotprod",
    "aarch64",
    NEON.features | {"dotprod"},
    ("-march=armv8.2-a+dotprod",),
    Schedule(2, 2, 4, 32768, 2048),
    _DOTPROD,
)
NEON_I8MM = Target(
    "neon-i8mm",
    "aarch64",
    NEON_DOTPROD.features | {"i8mm"},
    ("-march=armv8.2-a+dotprod+i8mm",),
    Schedule(2, 2, 4, 32768, 2048),
    _I8MM,
)

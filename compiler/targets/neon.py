"""AArch64: Armv8.0 NEON, with SDOT, with SMMLA, and with dot instructions on floats."""

from dataclasses import replace

from layoutc.compiler.schedule import Schedule
from layoutc.compiler.targets.element_types import ElementType
from layoutc.compiler.targets.target import ArmFeature, Dot, FloatTarget, Target, VectorIsa, butterfly_spelling

_PRELUDE = """\
#include <arm_neon.h>

#if defined(__GNUC__) && !defined(__clang__)
/* gcc's default order puts each load and each dot right before its use, which stalls an in-order core. */
#pragma GCC optimize("no-schedule-fusion")
#pragma GCC target("tune=cortex-a72")
#endif

typedef int32x4_t ints;
typedef float32x4_t floats;
typedef int16x8x2_t narrow;
typedef int8x16_t bytes16;
typedef uint8_t any_bytes __attribute__((vector_size(16), aligned(1), may_alias));
#define S8(v) ((int8x16_t)(v))
#define U8(v) ((uint8x16_t)(v))
#define S16(v) ((int16x8_t)(v))
#define U16(v) ((uint16x8_t)(v))
#define U32(v) ((uint32x4_t)(v))
#define COMPILER_BARRIER(v) __asm__ volatile("" : : "w"(v) : "memory")
#define HIDE(v) __asm__("" : "+w"(v))
#ifdef __clang__
#define FMLA_LANE vfmaq_laneq_f32
#else /* gcc would load each lane by itself, and copy sums from register to register */
#define FMLA_LANE(sum, a, b, n) __extension__({ \\
    floats tied = (sum); \\
    __asm__("fmla %0.4s, %1.4s, %2.s[%3]" : "+w"(tied) : "w"(a), "w"(b), "i"(n)); \\
    tied; })
#endif

/* gcc would copy one shared zero into each accumulator. A copy takes an issue slot, and this idiom does not. */
__attribute__((unused)) static inline ints fresh_zero(void) {
    ints zero;
    __asm__ volatile("movi %0.2d, #0" : "=w"(zero));
    return zero;
}
__attribute__((unused)) static inline ints fresh_magic_bias(void) {
    ints bias;
    __asm__ volatile("fmov %0.4s, #12.0" : "=w"(bias));
    return bias;
}
/* Knowing that both halves of a broadcast are equal, clang would trade one SMLAL2 for an EXT and an SMLAL. */
__attribute__((unused)) static inline ints opaque(ints value) {
    HIDE(value);
    return value;
}
/* clang would take the intrinsic apart, into three instructions. */
__attribute__((unused)) static inline ints with_bits(ints a, ints b, ints mask) {
    __asm__("bit %0.16b, %1.16b, %2.16b" : "+w"(a) : "w"(b), "w"(mask));
    return a;
}
__attribute__((unused)) static inline ints negated(uint8x16_t a, uint8x16_t mask) {
    HIDE(mask);
    return (ints)vsubq_u8(veorq_u8(a, mask), mask);
}
/* A C compiler would load into a lane, which needs its address summed beforehand, or scale the index as it unpacks it.
   Tables are constant, so the asm need not name the memory. */
#define ENTRY(type, form, p, i) __extension__({ \\
    type entry; \\
    __asm__(form : "=w"(entry) : "r"(p), "r"(i)); \\
    entry; })
#define ENTRY8(p, i) ENTRY(double, "ldr %d0, [%1, %2, lsl #3]", p, i)
#define ENTRY4(p, i) ENTRY(float, "ldr %s0, [%1, %2, lsl #2]", p, i)
"""

_SPELLINGS = {
    "zero": "fresh_zero()",
    "zero_floats": "vdupq_n_f32(0)",
    "splat": "vdupq_n_s32((int32_t)(word))",
    "splat_float": "vdupq_n_f32(number)",
    "load": "(ints)vld1q_u8(p)",
    "load_halves": "vcvt_f32_f16((float16x4_t)vld1_u8(p))",
    "load_bfloats": "(floats)vshll_n_u16((uint16x4_t)vld1_u8(p), 16)",
    "broadcast_float": "vdupq_n_f32(f32_value((uint32_t)get32(p)))",
    "broadcast_half": "vcvt_f32_f16((float16x4_t)vdup_n_u16((uint16_t)get16(p)))",
    "repeat4": "vdupq_laneq_s32(a, n)",
    "repeat8": "(ints)vdupq_laneq_s64((int64x2_t)(a), n)",
    "fetch2": "(ints)(float64x2_t){ENTRY8(p, i0), ENTRY8(p, i1)}",
    "fetch4": "(ints)(floats){ENTRY4(p, i0), ENTRY4(p, i1), ENTRY4(p, i2), ENTRY4(p, i3)}",
    "store": "vst1q_u8(p, U8(a))",
    "as_floats": "(floats)(a)",
    "as_ints": "(ints)(a)",
    "and": "vandq_s32(a, b)",
    "or": "vorrq_s32(a, b)",
    "xor": "veorq_s32(a, b)",
    "insert_bits": "with_bits(a, b, mask)",
    "add8": "(ints)vaddq_u8(U8(a), U8(b))",
    "subtract8": "(ints)vsubq_u8(U8(a), U8(b))",
    "greater8": "(ints)vcgtq_s8(S8(a), S8(b))",
    "shift_left8": "(ints)vshlq_n_u8(U8(a), n)",
    "shift_right8": "(ints)vshrq_n_u8(U8(a), n)",
    "insert_right8": "(ints)vsriq_n_u8(U8(a), U8(b), n)",
    "insert_left32": "vsliq_n_s32(a, b, n)",
    "shuffle": "(ints)vqtbl1q_u8(U8(a), U8(index))",
    "look_up": "(ints)vqtbl1q_u8(U8(a), U8(index))",
    "even_words": "vuzp1q_s32(a, b)",
    "odd_words": "vuzp2q_s32(a, b)",
    "zip_low": "vzip1q_s32(a, b)",
    "zip_high": "vzip2q_s32(a, b)",
    "zip_low64": "(ints)vzip1q_s64((int64x2_t)(a), (int64x2_t)(b))",
    "zip_high64": "(ints)vzip2q_s64((int64x2_t)(a), (int64x2_t)(b))",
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
    "float_multiply_add_lane": "FMLA_LANE(sum, a, b, n)",
    "float_divide": "vdivq_f32(a, b)",
    "float_max": "vmaxq_f32(a, b)",
    "float_add_pairs": "vpaddq_f32(a, b)",
    "butterfly": butterfly_spelling(4),
    "first_float": "vgetq_lane_f32(a, 0)",
    "float_abs": "vabsq_f32(a)",
    "max_magnitude": "vmaxq_f32(a, b)",
    "reduce_max_magnitude": "vmaxvq_f32(a)",
    "round": "vcvtnq_s32_f32(a)",
    "bytes_of_four": "vuzp1q_s8(S8(vuzp1q_s16(S16(a), S16(b))), S8(vuzp1q_s16(S16(c), S16(d))))",
    "load16": "S8(vld1q_u8(p))",
    "and16": "vandq_s8(a, b)",
    "sum16": "(int64_t)vaddlvq_s8(a)",
    "sum32": "(int64_t)vaddlvq_s8(a) + vaddlvq_s8(b)",
    "compiler_barrier": "COMPILER_BARRIER(a)",
}
_WIDENING = {
    "negate_if8": "negated(U8(a), vtstq_u8(U8(b), U8(c)))",  # these cores shuffle and multiply bytes slowly
    "repeat4": "opaque(vdupq_laneq_s32(a, n))",
    "repeat8": "opaque((ints)vdupq_laneq_s64((int64x2_t)(a), n))",
    "widen": "vpaddlq_s16(vpaddq_s16((a).val[0], (a).val[1]))",
    "widen_add": "vpadalq_s16(sum, vpaddq_s16((a).val[0], (a).val[1]))",
}
_WITH_DOT = {
    "magic_bias": "fresh_magic_bias()",
    "multiply8": "(ints)vmulq_u8(U8(a), U8(b))",
    "load_again": "(ints)*(const volatile any_bytes *)(p)",
    "shift_right16": "(ints)vshrq_n_u16(U16(a), n)",
    "multiply_add16": "(ints)vmlaq_u16(U16(sum), U16(a), U16(b))",
    "high_bytes": "(ints)vtrn2q_u8(U8(a), U8(b))",
    "halving_add8": "(ints)vhaddq_s8(S8(a), S8(b))",
    "halving_subtract8": "(ints)vhsubq_s8(S8(a), S8(b))",
}
_WITH_FLOAT_DOTS = {
    "to_halves": "(ints)vcvt_high_f16_f32(vcvt_f16_f32(a), b)",
    "to_bfloats": "vreinterpretq_s32_bf16(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(a), b))",
    "as_bytes16": "S8(a)",
}
# Neoverse cores convert in two issue slots of one pipe, and shift on only half of their pipes.
_COSTS = {"to_floats": 2, "shift_right8": 1.5, "insert_right8": 1.5}

_SMLAL = Dot(
    "SMLAL",
    "narrow_dot",
    "(narrow){{vmlal_s8((sum).val[0], vget_low_s8(S8(w)), vget_low_s8(S8(x))),"
    " vmlal_high_s8((sum).val[1], S8(w), S8(x))}}",
    first="(narrow){{vmull_s8(vget_low_s8(S8(w)), vget_low_s8(S8(x))), vmull_high_s8(S8(w), S8(x))}}",
    sums="k1 r0 r1",
    sum_type=ElementType.I16,
    cost=2,
)
_SDOT = Dot("SDOT", "dot", "vdotq_s32(sum, S8(w), S8(x))")
_SDOT_BY_LANE = Dot("SDOT", "dot_lane", "vdotq_laneq_s32(sum, S8(w), S8(x), n)", activations="k0 k1 n0 n1")
_SMMLA = Dot(
    "SMMLA",
    "matrix_dot",
    "vmmlaq_s32(sum, S8(w), S8(x))",
    weights="k0 k1 k2 r0",
    activations="k0 k1 k2 t0",
    sums="t0 r0",
)
_BFDOT = Dot(
    "BFDOT",
    "bfloat_dot",
    "vbfdotq_f32(sum, vreinterpretq_bf16_s32(w), vreinterpretq_bf16_s32(x))",
    weights="k0 r0 r1",
    activations="k0 r0 r1",
    weight_type=ElementType.BF16,
    activation_type=ElementType.BF16,
    sum_type=ElementType.F32,
)
_BFMMLA = replace(
    _BFDOT,
    mnemonic="BFMMLA",
    operation="bfloat_matrix_dot",
    spelling="vbfmmlaq_f32(sum, vreinterpretq_bf16_s32(w), vreinterpretq_bf16_s32(x))",
    weights="k0 k1 r0",
    activations="k0 k1 t0",
    sums="t0 r0",
)
# With FMLAL2, which takes the upper halves.
_FMLAL = Dot(
    "FMLAL",
    "half_dot",
    "vfmlalq_high_f16(vfmlalq_low_f16(sum, (float16x8_t)(w), (float16x8_t)(x)), (float16x8_t)(w), (float16x8_t)(x))",
    weights="r0 r1 k0",
    activations="r0 r1 k0",
    weight_type=ElementType.F16,
    activation_type=ElementType.F16,
    sum_type=ElementType.F32,
    cost=2,
)

_ARMV8 = VectorIsa(
    vector_bytes=16,
    registers=32,
    dots=(_SMLAL,),
    accumulators=4,
    gemv_tokens=(1, 2),
    integer_scales=True,
    slow_decoder=False,
    prelude=_PRELUDE,
    others=_SPELLINGS | _WIDENING,
    costs=_COSTS,
)
_DOTPROD = replace(
    _ARMV8,
    dots=(_SDOT, _SDOT_BY_LANE),
    accumulators=8,
    gemv_tokens=(1, 2, 3, 4),
    others=_SPELLINGS | _WITH_DOT,
)

_AT_HWCAP, _AT_HWCAP2 = 16, 26
_NEEDS, _FLAGS = (ArmFeature("neon", _AT_HWCAP, 1, "hw.optional.neon"),), ("-march=armv8-a",)
_DOT_NEEDS = (*_NEEDS, ArmFeature("dotprod", _AT_HWCAP, 20, "hw.optional.arm.FEAT_DotProd"))
_DOT_FLAGS = ("-march=armv8.2-a+dotprod",)

NEON = Target(
    name="neon",
    architecture="aarch64",
    needs=_NEEDS,
    flags=_FLAGS,
    rows=8,
    schedule=Schedule(gemv_vectors=2, gemm_vectors=2, gemm_tokens=2, panel_bytes=24576, prefetch=2048),
    core="cortex-a72",
    isa=_ARMV8,
    float_targets=(FloatTarget("neon", "aarch64", _NEEDS, _FLAGS, _ARMV8, scalars=4, vectors=4),),
)
NEON_DOTPROD = replace(
    NEON,
    name="neon-dotprod",
    needs=_DOT_NEEDS,
    flags=_DOT_FLAGS,
    schedule=Schedule(gemv_vectors=2, gemm_vectors=2, gemm_tokens=4, panel_bytes=32768, prefetch=2048),
    core="neoverse-n1",
    isa=_DOTPROD,
    float_targets=(FloatTarget("neon-dotprod", "aarch64", _DOT_NEEDS, _DOT_FLAGS, _DOTPROD, scalars=4, vectors=4),),
)
_I8MM = replace(_DOTPROD, dots=(*_DOTPROD.dots, _SMMLA), gemv_tokens=(1, 2, 4, 8))
# On Neoverse N2, chunks of 4 are modelled level with SMMLA's 8 over gemv and gemm, but a fifth slower for 4 tokens.
_WITH_SMMLA = replace(
    NEON_DOTPROD,
    name="neon-i8mm",
    needs=(*NEON_DOTPROD.needs, ArmFeature("i8mm", _AT_HWCAP2, 13, "hw.optional.arm.FEAT_I8MM")),
    flags=("-march=armv8.2-a+dotprod+i8mm",),
    core="neoverse-n2",
    isa=_I8MM,
)
NEON_BF16 = replace(
    _WITH_SMMLA,
    name="neon-bf16",
    needs=(
        *_WITH_SMMLA.needs,
        ArmFeature("bf16", _AT_HWCAP2, 14, "hw.optional.arm.FEAT_BF16"),
        ArmFeature("fp16fml", _AT_HWCAP, 23, "hw.optional.arm.FEAT_FHM"),
    ),
    flags=("-march=armv8.2-a+dotprod+i8mm+bf16+fp16fml",),
    isa=replace(_I8MM, dots=(*_I8MM.dots, _BFDOT, _BFMMLA, _FMLAL), others={**_I8MM.others, **_WITH_FLOAT_DOTS}),
)
NEON_I8MM = replace(_WITH_SMMLA, extension=NEON_BF16)

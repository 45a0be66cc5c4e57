"""x86-64: AVX2, AVX2 with VNNI, and AVX-512 with VNNI, and with BF16."""

from dataclasses import replace

from layoutc.compiler.schedule import Schedule
from layoutc.compiler.targets.element_types import ElementType
from layoutc.compiler.targets.target import (
    Dot,
    FloatTarget,
    Target,
    VectorIsa,
    X86Feature,
    butterfly_spelling,
    fetch_arguments,
    fold_spelling,
)

# The two widths spell most things alike: `$` stands for the prefix, and `@` for the width.
_PRELUDE = """\
#include <stdint.h>
#ifdef LAYOUTC_SIMDE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>
#define COMPILER_BARRIER(v) (void)(v)
#define HIDE(v) (void)(v)
#else
#include <immintrin.h>
#define COMPILER_BARRIER(v) __asm__ volatile("" : : "v"(v) : "memory")
#define HIDE(v) __asm__("" : "+v"(v))
#endif

#if defined(__BMI2__) && !defined(LAYOUTC_SIMDE) /* RORX keeps its source, so it spares the copy that a shift needs */
#define LOWERED(a, n) __extension__({ \\
    uint64_t low = (uint64_t)(a); \\
    if (n) __asm__("rorx %2, %1, %0" : "=r"(low) : "r"(low), "i"(n)); \\
    low; })
#else
#define LOWERED(a, n) ((uint64_t)(a) >> n)
#endif

typedef __m@i ints, narrow;
typedef __m@ floats;
typedef __m128i bytes16;
#define LOAD16(p) _mm_loadu_si128((const __m128i *)(p))
#define JOIN16(p, q) _mm256_inserti128_si256(_mm256_castsi128_si256(LOAD16(p)), LOAD16(q), 1)

/* Magnitudes are compared as integers, so that a NaN wins. */
__attribute__((unused)) static inline float greatest_of_8(__m256i all) {
    __m128i four = _mm_max_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
    four = _mm_max_epi32(four, _mm_shuffle_epi32(four, 0x4e));
    return _mm_cvtss_f32(_mm_castsi128_ps(_mm_max_epi32(four, _mm_shuffle_epi32(four, 0xb1))));
}
/* Broadcasting loads and blends need no shuffle unit, and are faster than a gather on most cores. */
__attribute__((unused)) static inline __m256i everywhere(const uint8_t *p, int size) {
    long long wide = 0;
    __builtin_memcpy(&wide, p, (unsigned)size);
    __m256i entry = size == 8 ? _mm256_set1_epi64x(wide) : _mm256_set1_epi32((int)wide);
    HIDE(entry);
    return entry;
}
__attribute__((unused)) static inline ints byte_products(ints a, ints b) {
    const ints low = $set1_epi16(0xff), odd = $mullo_epi16($andnot_si@(low, a), $srli_epi16(b, 8));
    return $or_si@($and_si@($mullo_epi16(a, b), low), odd);
}
#define BLEND _mm256_blend_epi32
#define TWO_OF(size, p, i, j, mask) BLEND(everywhere(p + size * (i), size), everywhere(p + size * (j), size), mask)
#define FOUR_OF_8(p, a, b, c, d) BLEND(TWO_OF(8, p, a, b, 0xcc), TWO_OF(8, p, c, d, 0xcc), 0xf0)
#define FOUR_OF_4(p, a, b, c, d) BLEND(TWO_OF(4, p, a, b, 0xaa), TWO_OF(4, p, c, d, 0xaa), 0xcc)
#define EIGHT_OF_4(p, a, b, c, d, e, f, g, h) BLEND(FOUR_OF_4(p, a, b, c, d), FOUR_OF_4(p, e, f, g, h), 0xf0)
#define SUMS_OF_8(q) _mm_sad_epu8(_mm_xor_si128(q, _mm_set1_epi8(-128)), _mm_setzero_si128()) /* each of q + 128 */
__attribute__((unused)) static inline int32_t sum_of_2(bytes16 two) {
    return _mm_cvtsi128_si32(_mm_add_epi32(two, _mm_shuffle_epi32(two, 0x4e)));
}
"""
_PRELUDE_256 = """\
__attribute__((unused)) static inline bytes16 bytes_of_two(ints a, ints b) {
    const ints shorts = _mm256_packs_epi32(a, b);
    const bytes16 q = _mm_packs_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256(shorts, 1));
    return _mm_shuffle_epi32(q, 0xd8);
}
/* Keeps the C compiler from turning a chain of additions into a tree, which needs more registers than there are. */
__attribute__((unused)) static inline ints in_order(ints sum) {
    HIDE(sum);
    return sum;
}
"""
_PRELUDE_512 = """\
#define JOIN32(a, b) _mm512_inserti64x4(_mm512_castsi256_si512(a), b, 1)
__attribute__((unused)) static inline ints negated(ints a, uint64_t where) {
    return _mm512_mask_sub_epi8(a, where, _mm512_setzero_si512(), a);
}
__attribute__((unused)) static inline float greatest_of_16(ints all) {
    return greatest_of_8(_mm256_max_epi32(_mm512_castsi512_si256(all), _mm512_extracti64x4_epi64(all, 1)));
}
"""

_SPELLINGS = {
    "zero": "$setzero_si@()",
    "zero_floats": "$setzero_ps()",
    "splat": "$set1_epi32((int32_t)(word))",
    "splat_float": "$set1_ps(number)",
    "load": "$loadu_si@((const ints *)(p))",
    "broadcast4": "$set1_epi32((int32_t)get32(p))",
    "broadcast8": "$set1_epi64x((int64_t)get64(p))",
    "broadcast_float": "$set1_ps(f32_value((uint32_t)get32(p)))",
    "store": "$storeu_si@((ints *)(p), a)",
    "as_floats": "$castsi@_ps(a)",
    "as_ints": "$castps_si@(a)",
    "and": "$and_si@(a, b)",
    "or": "$or_si@(a, b)",
    "xor": "$xor_si@(a, b)",
    "add8": "$add_epi8(a, b)",
    "subtract8": "$sub_epi8(a, b)",
    "shift_left16": "$slli_epi16(a, n)",
    "shift_right16": "$srli_epi16(a, n)",
    "shuffle": "$shuffle_epi8(a, index)",
    "look_up": "$shuffle_epi8(a, $adds_epu8(index, $set1_epi8(0x70)))",
    "even_words": "$castps_si@($shuffle_ps($castsi@_ps(a), $castsi@_ps(b), 0x88))",
    "odd_words": "$castps_si@($shuffle_ps($castsi@_ps(a), $castsi@_ps(b), 0xdd))",
    "zip_low": "$unpacklo_epi32(a, b)",
    "zip_high": "$unpackhi_epi32(a, b)",
    "zip_low64": "$unpacklo_epi64(a, b)",
    "zip_high64": "$unpackhi_epi64(a, b)",
    "add": "$add_epi32(a, b)",
    "max": "$max_epi32(a, b)",
    "min": "$min_epi32(a, b)",
    "multiply": "$mullo_epi32(a, b)",
    "multiply_add": "$add_epi32(sum, $mullo_epi32(a, b))",
    "shift_left32": "$slli_epi32(a, n)",
    "shift_signed32": "$srai_epi32(a, n)",
    "shift_signed16": "$srai_epi16(a, n)",
    "short_dot": "$madd_epi16(a, b)",
    "to_floats": "$cvtepi32_ps(a)",
    "float_add": "$add_ps(a, b)",
    "float_add_pairs": "$add_ps($shuffle_ps(a, b, 0x88), $shuffle_ps(a, b, 0xdd))",
    "float_subtract": "$sub_ps(a, b)",
    "float_multiply": "$mul_ps(a, b)",
    "float_divide": "$div_ps(a, b)",
    "float_max": "$max_ps(a, b)",
    "first_float": "(a)[0]",
    "float_multiply_add": "$fmadd_ps(a, b, sum)",
    "float_multiply_subtract": "$fnmadd_ps(a, b, sum)",
    "float_abs": "$castsi@_ps($and_si@($castps_si@(a), $set1_epi32(0x7fffffff)))",
    "max_magnitude": "$castsi@_ps($max_epi32($castps_si@(a), $castps_si@(b)))",
    "round": "$cvtps_epi32(a)",
    "load16": "LOAD16(p)",
    "and16": "_mm_and_si128(a, b)",
    "sum16": "(int64_t)(sum_of_2(SUMS_OF_8(a)) - 16 * 128)",
    "sum32": "(int64_t)(sum_of_2(_mm_add_epi32(SUMS_OF_8(a), SUMS_OF_8(b))) - 32 * 128)",
    "compiler_barrier": "COMPILER_BARRIER(a)",
    "field": "(int64_t)(LOWERED(a, from) & ((1u << n) - 1))",
}
_SPELLINGS_256 = {
    "load_two": "JOIN16(p, q)",
    "fetch4": f"FOUR_OF_8(p, {fetch_arguments(4)})",
    "fetch8": f"EIGHT_OF_4(p, {fetch_arguments(8)})",
    "greater8": "$cmpgt_epi8(a, b)",
    "copy_sign8": "$sign_epi8(a, b)",
    "load_halves": "$cvtph_ps(LOAD16(p))",
    "load_bfloats": "$castsi@_ps($slli_epi32($cvtepu16_epi32(LOAD16(p)), 16))",
    "broadcast16": "$broadcastsi128_si@(LOAD16(p))",
    "broadcast_half": "$cvtph_ps(_mm_set1_epi16((short)get16(p)))",
    "butterfly": butterfly_spelling(8),
    "float_add_lanes128": fold_spelling(8, 4),
    "halves_to_floats": "$cvtph_ps($castsi@_si128($permute4x64_epi64($packus_epi32(a, a), 0x08)))",
    "reduce_max_magnitude": "greatest_of_8($castps_si@(a))",
    "bytes_of_two": "bytes_of_two(a, b)",
}
_SPELLINGS_512 = {
    "broadcast8": "$set1_epi64((int64_t)get64(p))",
    "load_four": "JOIN32(JOIN16(p, q), JOIN16(r, s))",
    "fetch8": f"JOIN32(FOUR_OF_8(p, {fetch_arguments(4)}), FOUR_OF_8(p, {fetch_arguments(4, 4)}))",
    "fetch16": f"JOIN32(EIGHT_OF_4(p, {fetch_arguments(8)}), EIGHT_OF_4(p, {fetch_arguments(8, 8)}))",
    "greater8": "$movm_epi8($cmpgt_epi8_mask(a, b))",
    "negate_if8": "negated(a, $test_epi8_mask(b, c))",
    "load_halves": "$cvtph_ps(_mm256_loadu_si256((const __m256i *)(p)))",
    "load_bfloats": "$castsi@_ps($slli_epi32($cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)(p))), 16))",
    "broadcast16": "$broadcast_i32x4(LOAD16(p))",
    "broadcast_half": "$cvtph_ps(_mm256_set1_epi16((short)get16(p)))",
    "butterfly": butterfly_spelling(16),
    "float_add_lanes128": fold_spelling(16, 4),
    "halves_to_floats": "$cvtph_ps($cvtepi32_epi16(a))",
    "reduce_max_magnitude": "greatest_of_16($castps_si@(a))",
    "bytes_of_one": "$cvtsepi32_epi8(a)",
    "short_dot_add": "$dpwssd_epi32(sum, a, b)",
}
_VNNI = {
    "load_again": "$loadu_si@((const ints *)(p))",  # these cores copy registers for nothing
    "multiply8": "byte_products(a, b)",
    "multiply_add16": "$add_epi16(sum, $mullo_epi16(a, b))",
    "high_bytes": "$or_si@($srli_epi16(a, 8), $andnot_si@($set1_epi16(0xff), b))",
}
_WIDENING = {
    "absolute8": "$abs_epi8(a)",
    "as_narrow": "a",
    "as_shorts": "a",
    "widen": "$madd_epi16(a, $set1_epi16(1))",
    "widen_add": "in_order($add_epi32(sum, $madd_epi16(a, $set1_epi16(1))))",
    "short_dot_add": "in_order($add_epi32(sum, $madd_epi16(a, b)))",
}
_COSTS = {"zero": 0, "as_narrow": 0, "as_shorts": 0, "multiply": 2, "multiply_add": 3, "look_up": 2, "multiply8": 6}


def _at_width(bits: int, text: str) -> str:
    return text.replace("$", f"_mm{bits}_").replace("@", str(bits))


def _spell(bits: int, own: dict[str, str]) -> dict[str, str]:
    return {name: _at_width(bits, text) for name, text in (_SPELLINGS | own).items()}


def _flags(needs: tuple[X86Feature, ...]) -> tuple[str, ...]:
    return tuple(f"-m{feature.name}" for feature in needs)


def _attention(name: str, needs: tuple[X86Feature, ...], isa: VectorIsa) -> FloatTarget:
    return FloatTarget(name, "x86_64", needs, _flags(needs), isa, scalars=isa.registers // 4, vectors=3)


_YMM_STATE, _ZMM_STATE = 0x06, 0xE6
_AVX2_NEEDS = (
    X86Feature("avx2", "AVX2", 7, 0, "ebx", 5, _YMM_STATE),
    X86Feature("fma", "FMA3", 1, 0, "ecx", 12, _YMM_STATE),
    X86Feature("f16c", "F16C", 1, 0, "ecx", 29, _YMM_STATE),
    X86Feature("bmi2", "AVX2", 7, 0, "ebx", 8, _YMM_STATE),  # numpy may not list it; CPUs with AVX2 and FMA have it
)
_AVX_VNNI_NEEDS = (*_AVX2_NEEDS, X86Feature("avxvnni", None, 7, 1, "eax", 4, _YMM_STATE))
_AVX512_NEEDS = (
    *_AVX2_NEEDS,
    X86Feature("avx512f", "AVX512F", 7, 0, "ebx", 16, _ZMM_STATE),
    X86Feature("avx512bw", "AVX512BW", 7, 0, "ebx", 30, _ZMM_STATE),
    X86Feature("avx512vl", "AVX512VL", 7, 0, "ebx", 31, _ZMM_STATE),
)
_AVX512_VNNI_NEEDS = (*_AVX512_NEEDS, X86Feature("avx512vnni", "AVX512VNNI", 7, 0, "ecx", 11, _ZMM_STATE))
_AVX512_BF16_NEEDS = (*_AVX512_VNNI_NEEDS, X86Feature("avx512bf16", None, 7, 1, "eax", 5, _ZMM_STATE))

_VPMADDUBSW = Dot(
    "VPMADDUBSW",
    "narrow_dot",
    "in_order(_mm256_add_epi16(sum, _mm256_maddubs_epi16(w, x)))",
    first="_mm256_maddubs_epi16(w, x)",
    sums="k1 r0 r1",
    weight_type=ElementType.U8,
    sum_type=ElementType.I16,
    cost=2,
)
_AVX2_ISA = VectorIsa(
    vector_bytes=32,
    registers=16,
    dots=(_VPMADDUBSW,),
    accumulators=4,
    gemv_tokens=(1, 2, 3, 4),
    integer_scales=True,
    slow_decoder=True,
    prelude=_at_width(256, _PRELUDE) + _PRELUDE_256,
    others=_spell(256, _SPELLINGS_256 | _WIDENING),
    costs=_COSTS,
)
_AVX_VNNI_ISA = replace(
    _AVX2_ISA,
    dots=(Dot("VPDPBUSD", "dot", "_mm256_dpbusd_avx_epi32(sum, w, x)", weight_type=ElementType.U8),),
    integer_scales=False,
    others=_spell(256, _SPELLINGS_256 | _VNNI | {"short_dot_add": "$dpwssd_avx_epi32(sum, a, b)"}),
)
_AVX512_ISA = VectorIsa(
    vector_bytes=64,
    registers=32,
    dots=(Dot("VPDPBUSD", "dot", "_mm512_dpbusd_epi32(sum, w, x)", weight_type=ElementType.U8),),
    accumulators=8,
    gemv_tokens=(1, 2, 4, 8),
    integer_scales=False,
    slow_decoder=True,
    prelude=_at_width(512, _PRELUDE) + _PRELUDE_512,
    others=_spell(512, _SPELLINGS_512 | _VNNI),
    costs=_COSTS,
)
_VDPBF16PS = Dot(
    "VDPBF16PS",
    "bfloat_dot",
    "_mm512_dpbf16_ps(sum, (__m512bh)(w), (__m512bh)(x))",
    weights="k0 r0 r1",
    activations="k0 r0 r1",
    weight_type=ElementType.BF16,
    activation_type=ElementType.BF16,
    sum_type=ElementType.F32,
)
_AVX512_BF16_ISA = replace(
    _AVX512_ISA,
    dots=(*_AVX512_ISA.dots, _VDPBF16PS),
    others={**_AVX512_ISA.others, "to_bfloats": "(ints)_mm512_cvtne2ps_pbh(b, a)"},
)

AVX2 = Target(
    name="avx2",
    architecture="x86_64",
    needs=_AVX2_NEEDS,
    flags=_flags(_AVX2_NEEDS),
    rows=8,
    schedule=Schedule(
        gemv_vectors=2, gemm_vectors=2, gemm_tokens=3, panel_bytes=24576, prefetch=4096, prefetch_level=2
    ),
    core="x86-avx2",
    isa=_AVX2_ISA,
    float_targets=(_attention("avx2", _AVX2_NEEDS, _AVX2_ISA),),
)
AVX_VNNI = replace(
    AVX2,
    name="avx-vnni",
    needs=_AVX_VNNI_NEEDS,
    flags=_flags(_AVX_VNNI_NEEDS),
    # Two chains of VPDPBUSD would wait on its latency.
    schedule=replace(AVX2.schedule, gemv_vectors=4, rounded_tokens=6),
    isa=_AVX_VNNI_ISA,
    float_targets=(_attention("avx-vnni", _AVX_VNNI_NEEDS, _AVX_VNNI_ISA),),
)
_WITH_VNNI = Target(
    name="avx512-vnni",
    architecture="x86_64",
    needs=_AVX512_VNNI_NEEDS,
    flags=_flags(_AVX512_VNNI_NEEDS),
    rows=16,
    schedule=Schedule(
        gemv_vectors=4,
        gemm_vectors=2,
        gemm_tokens=4,
        panel_bytes=40960,
        prefetch=8192,
        prefetch_level=2,
        rounded_tokens=8,
    ),
    core="x86-avx512-vnni",
    isa=_AVX512_ISA,
    float_targets=(
        _attention("avx512-vnni", _AVX512_VNNI_NEEDS, _AVX512_ISA),
        _attention("avx512", _AVX512_NEEDS, replace(_AVX512_ISA, dots=())),
    ),
)
AVX512_BF16 = replace(
    _WITH_VNNI, name="avx512-bf16", needs=_AVX512_BF16_NEEDS, flags=_flags(_AVX512_BF16_NEEDS), isa=_AVX512_BF16_ISA
)
AVX512_VNNI = replace(_WITH_VNNI, extension=AVX512_BF16)

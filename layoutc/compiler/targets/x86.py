"""x86-64: AVX2, and AVX-512 with VNNI."""

from layoutc.compiler.schedule import Schedule
from layoutc.compiler.targets.target import DotUnit, Target, VectorIsa

_PRELUDE = """\
#ifdef LAYOUTC_SIMDE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>
#else
#include <immintrin.h>
#define REGISTER "v"
#endif

typedef __m{bits}i ints, narrow;
typedef __m{bits} floats;
typedef __m128i bytes16;
#define LOAD16(p) _mm_loadu_si128((const __m128i *)(p))
#define JOIN16(p, q) _mm256_inserti128_si256(_mm256_castsi128_si256(LOAD16(p)), LOAD16(q), 1)

/* Magnitudes are compared as integers, so that a NaN wins. */
static inline __m256i magnitude8(const float *x) {{
    return _mm256_and_si256(_mm256_loadu_si256((const __m256i *)x), _mm256_set1_epi32(0x7fffffff));
}}
static inline float largest_magnitude(const float *x, int count) {{
    __m256i all = _mm256_setzero_si256();
    for (int i = 0; i < count; i += 16)
        all = _mm256_max_epi32(all, _mm256_max_epi32(magnitude8(x + i), magnitude8(x + i + 8)));
    __m128i four = _mm_max_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
    four = _mm_max_epi32(four, _mm_shuffle_epi32(four, 0x4e));
    return _mm_cvtss_f32(_mm_castsi128_ps(_mm_max_epi32(four, _mm_shuffle_epi32(four, 0xb1))));
}}
static inline __m256i round8(const float *x, float factor) {{
    return _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_loadu_ps(x), _mm256_set1_ps(factor)));
}}
static inline bytes16 round16(const float *x, float factor) {{
    const __m256i shorts = _mm256_packs_epi32(round8(x, factor), round8(x + 8, factor));
    const __m128i q = _mm_packs_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256(shorts, 1));
    return _mm_shuffle_epi32(q, 0xd8);
}}
__attribute__((unused)) static inline int32_t sum16(bytes16 q) {{
    const __m128i halves = _mm_sad_epu8(_mm_xor_si128(q, _mm_set1_epi8(-128)), _mm_setzero_si128());
    return _mm_cvtsi128_si32(_mm_add_epi32(halves, _mm_shuffle_epi32(halves, 0x4e))) - 16 * 128;
}}
"""

# The two widths spell most operations alike: `$` stands for the prefix, and `#` for the width.
_SPELLINGS = {
    "zero": "$setzero_si#()",
    "zero_floats": "$setzero_ps()",
    "splat": "$set1_epi32((int32_t)(word))",
    "splat_float": "$set1_ps(number)",
    "load": "$loadu_si#((const ints *)(p))",
    "broadcast4": "$set1_epi32(read32(p))",
    "broadcast8": "$set1_epi64x(read64(p))",
    "store": "$storeu_si#((ints *)(p), a)",
    "as_floats": "$castsi#_ps(a)",
    "as_ints": "$castps_si#(a)",
    "and": "$and_si#(a, b)",
    "or": "$or_si#(a, b)",
    "xor": "$xor_si#(a, b)",
    "add8": "$add_epi8(a, b)",
    "shift_left16": "$slli_epi16(a, n)",
    "shift_right16": "$srli_epi16(a, n)",
    "shuffle": "$shuffle_epi8(a, index)",
    "look_up": "$shuffle_epi8(a, $adds_epu8(index, $set1_epi8(0x70)))",
    "even_words": "$castps_si#($shuffle_ps($castsi#_ps(a), $castsi#_ps(b), 0x88))",
    "odd_words": "$castps_si#($shuffle_ps($castsi#_ps(a), $castsi#_ps(b), 0xdd))",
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
    "float_multiply": "$mul_ps(a, b)",
    "float_multiply_add": "$fmadd_ps(a, b, sum)",
    "float_multiply_subtract": "$fnmadd_ps(a, b, sum)",
}
_AVX2_ONLY = {
    "load_two": "JOIN16(p, q)",
    "load_halves": "$cvtph_ps(LOAD16(p))",
    "halves_to_floats": "$cvtph_ps($castsi#_si128($permute4x64_epi64($packus_epi32(a, a), 0x08)))",
    "absolute8": "$abs_epi8(a)",
    "copy_sign8": "$sign_epi8(a, b)",
    "narrow_dot": "$maddubs_epi16(w, x)",
    "narrow_dot_add": "in_order($add_epi16(sum, $maddubs_epi16(w, x)))",
    "widen": "$madd_epi16(a, $set1_epi16(1))",
    "widen_add": "in_order($add_epi32(sum, $madd_epi16(a, $set1_epi16(1))))",
    "short_dot_add": "in_order($add_epi32(sum, $madd_epi16(a, b)))",
}
_AVX2_PRELUDE = """\
#define upper_pairs(q) _mm_srli_epi32(q, 16)
/* Keeps the C compiler from turning a chain of additions into a tree, which needs more registers than there are. */
__attribute__((unused)) static inline ints in_order(ints sum) {
#ifdef REGISTER
    __asm__("" : "+" REGISTER(sum));
#endif
    return sum;
}
"""
_AVX512_ONLY = {
    "broadcast8": "$set1_epi64(read64(p))",
    "load_four": "$inserti64x4($castsi256_si#(JOIN16(p, q)), JOIN16(r, s), 1)",
    "load_halves": "from_halves(_mm256_loadu_si256((const __m256i *)(p)))",
    "halves_to_floats": "from_halves($cvtepi32_epi16(a))",
    "dot": "$dpbusd_epi32(sum, w, x)",
    "short_dot_add": "$dpwssd_epi32(sum, a, b)",
}
_AVX512_PRELUDE = """\
#define from_halves _mm512_cvtph_ps
"""


def _spell(bits: int, own: dict[str, str]) -> dict[str, str]:
    return {name: text.replace("$", f"_mm{bits}_").replace("#", str(bits)) for name, text in (_SPELLINGS | own).items()}


def _target(name: str, features: tuple[str, ...], schedule: Schedule, isa: VectorIsa) -> Target:
    return Target(name, "x86_64", frozenset(features), tuple(f"-m{feature}" for feature in features), schedule, isa)


AVX2 = _target(
    "avx2",
    ("avx2", "fma", "f16c"),
    Schedule(2, 2, 3, 24576, 4096),
    VectorIsa(
        vector_bytes=32,
        lane_unit=DotUnit("VPMADDUBSW", unsigned_weights=True, narrow=True),
        matrix_unit=None,
        accumulators=4,
        stream_tokens=(1, 2, 3, 4),
        integer_scales=True,
        slow_decoder=True,
        chunk=4,
        prelude=_PRELUDE.format(bits=256) + _AVX2_PRELUDE,
        spellings=_spell(256, _AVX2_ONLY),
    ),
)
AVX512_VNNI = _target(
    "avx512-vnni",
    ("avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512vl", "avx512vnni"),
    Schedule(4, 2, 4, 40960, 8192),
    VectorIsa(
        vector_bytes=64,
        lane_unit=DotUnit("VPDPBUSD", unsigned_weights=True),
        matrix_unit=None,
        accumulators=8,
        stream_tokens=(1, 2, 4, 8),
        integer_scales=False,
        slow_decoder=True,
        chunk=4,
        prelude=_PRELUDE.format(bits=512) + _AVX512_PRELUDE,
        spellings=_spell(512, _AVX512_ONLY),
    ),
)

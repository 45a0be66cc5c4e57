/* Stands before a kernel that runs through SIMDe: the intrinsics that Debian 12's SIMDe lacks or only approximates. */
#define LAYOUTC_SIMDE
#define SIMDE_NO_NATIVE /* the same code on every host */
#define SIMDE_NO_INLINE /* builds in a fraction of the time */
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

#undef _mm512_madd_epi16 /* its alias has the wrong arguments */
#define _mm512_madd_epi16 simde_mm512_madd_epi16

#undef _mm256_sign_epi8 /* it gives a, not 0, where b is 0 */
#define _mm256_sign_epi8(a, b) \
    _mm256_andnot_si256(_mm256_cmpeq_epi8(b, _mm256_setzero_si256()), simde_mm256_sign_epi8(a, b))

#define LOW_HALF(a) _mm512_castsi512_si256(a)
#define HIGH_HALF(a) _mm512_extracti64x4_epi64(a, 1)

static inline __m512i join_ints(__m256i low, __m256i high) {
    return _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

static inline __m512 join_floats(__m256 low, __m256 high) {
    return _mm512_castsi512_ps(join_ints(_mm256_castps_si256(low), _mm256_castps_si256(high)));
}

#ifndef _mm512_srai_epi32
#define _mm512_srai_epi32(a, n) join_ints(_mm256_srai_epi32(LOW_HALF(a), n), _mm256_srai_epi32(HIGH_HALF(a), n))
#endif

#ifndef _mm512_cvtepi32_ps
#define _mm512_cvtepi32_ps(a) join_floats(_mm256_cvtepi32_ps(LOW_HALF(a)), _mm256_cvtepi32_ps(HIGH_HALF(a)))
#endif

#ifndef _mm512_cvtph_ps
static inline __m512 _mm512_cvtph_ps(__m256i a) {
    return join_floats(_mm256_cvtph_ps(_mm256_castsi256_si128(a)), _mm256_cvtph_ps(_mm256_extracti128_si256(a, 1)));
}
#endif

#ifndef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32(a) \
    join_ints(_mm256_cvtepu16_epi32(_mm256_castsi256_si128(a)), _mm256_cvtepu16_epi32(_mm256_extracti128_si256(a, 1)))
#endif

#ifndef _mm512_cvtepi32_epi16
static inline __m256i _mm512_cvtepi32_epi16(__m512i a) {
    const __m512i low = _mm512_and_si512(a, _mm512_set1_epi32(0xffff));
    return _mm256_permute4x64_epi64(_mm256_packus_epi32(LOW_HALF(low), HIGH_HALF(low)), 0xd8);
}
#endif

#ifndef _mm512_cvtps_epi32
#define _mm512_cvtps_epi32(a) \
    join_ints(_mm256_cvtps_epi32(_mm256_castsi256_ps(LOW_HALF(_mm512_castps_si512(a)))), \
              _mm256_cvtps_epi32(_mm256_castsi256_ps(HIGH_HALF(_mm512_castps_si512(a)))))
#endif

/* SIMDe rounds the product too. */
#include <math.h>
#include <simde/x86/fma.h>
#define FUSED(name, type, sign) \
    static inline type name(type a, type b, type sum) { \
        for (size_t i = 0; i < sizeof sum / 4; i++) sum[i] = fmaf(sign a[i], b[i], sum[i]); \
        return sum; \
    }
#undef _mm256_fmadd_ps
#undef _mm256_fnmadd_ps
#undef _mm512_fmadd_ps
#undef _mm512_fnmadd_ps
FUSED(_mm256_fmadd_ps, __m256, +)
FUSED(_mm256_fnmadd_ps, __m256, -)
FUSED(_mm512_fmadd_ps, __m512, +)
FUSED(_mm512_fnmadd_ps, __m512, -)

/* AVX-512 BF16, by Intel's pseudocode, but for its flushing of subnormal numbers. */
#include <string.h>
#undef _mm512_dpbf16_ps
#undef _mm512_cvtne2ps_pbh
#define __m512bh __m512i
static inline float from_bfloat(uint16_t bits) {
    float number;
    return memcpy(&number, &(uint32_t){(uint32_t)bits << 16}, 4), number;
}
static inline __m512 _mm512_dpbf16_ps(__m512 sum, __m512i w, __m512i x) {
    uint16_t a[32], b[32];
    memcpy(a, &w, sizeof a), memcpy(b, &x, sizeof b);
    for (int i = 31; i >= 0; i--) sum[i / 2] = fmaf(from_bfloat(a[i]), from_bfloat(b[i]), sum[i / 2]);
    return sum;
}
static inline __m512i _mm512_cvtne2ps_pbh(__m512 high, __m512 low) {
    uint32_t bits[32];
    uint16_t rounded[32];
    __m512i result;
    memcpy(bits, &low, 64), memcpy(bits + 16, &high, 64);
    for (int i = 0; i < 32; i++)
        rounded[i] = (bits[i] << 1 > 0xff000000 ? bits[i] | 1 << 22 : bits[i] + 0x7fff + (bits[i] >> 16 & 1)) >> 16;
    return memcpy(&result, rounded, 64), result;
}

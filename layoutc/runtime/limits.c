/* Probes for what a machine can do at best. They measure it and compute nothing useful. */
#include <stddef.h>
#include <stdint.h>

#define TIMES4(step) step step step step
#define EACH_OF_12(step) step(0) step(1) step(2) step(3) step(4) step(5) step(6) step(7) step(8) step(9) step(10) step(11)

/* Reads four streams at once, which keeps more loads in flight than one does. `bytes` is a multiple of 256. */
uint64_t probe_read(const char *data, size_t bytes) {
    const size_t stream = bytes / 4;
    uint64_t sum = 0;
    for (size_t at = 0; at < stream; at += 64)
        for (int s = 0; s < 4; s++) {
            __builtin_prefetch((const void *)((uintptr_t)data + s * stream + at + 1024));
            sum += *(const volatile uint64_t *)(data + s * stream + at); /* one word fetches its whole line */
        }
    return sum;
}

/* A chain of dependent one-cycle instructions. Returns its length. */
int64_t probe_clock(int64_t steps) {
    int64_t x = 1;
    for (int64_t i = 0; i < steps; i++) {
        TIMES4(TIMES4(x ^= steps; __asm__ volatile("" : "+r"(x));))
    }
    return 16 * steps;
}

/* The widest 8-bit multiply-add of the target, and how many products it sums. */
#if defined(__ARM_NEON) && defined(__aarch64__)
#include <arm_neon.h>
#define REGISTER "+w"
typedef int32x4_t vector;
#define BYTES(v) vreinterpretq_s8_s32(v)
#if defined(__ARM_FEATURE_MATMUL_INT8)
#define PRODUCTS 32
#define DOT(sum, a) vmmlaq_s32(sum, BYTES(a), BYTES(a))
#elif defined(__ARM_FEATURE_DOTPROD)
#define PRODUCTS 16
#define DOT(sum, a) vdotq_s32(sum, BYTES(a), BYTES(a))
#else
#define PRODUCTS 8
#define DOT(sum, a) vreinterpretq_s32_s16(vmlal_high_s8(vreinterpretq_s16_s32(sum), BYTES(a), BYTES(a)))
#endif
#elif defined(__AVX2__)
#include <immintrin.h>
#define REGISTER "+x"
#if defined(__AVX512VNNI__)
typedef __m512i vector;
#define PRODUCTS 64
#define DOT(sum, a) _mm512_dpbusd_epi32(sum, a, a)
#else
typedef __m256i vector;
#define PRODUCTS 32
#define DOT(sum, a) _mm256_add_epi16(sum, _mm256_maddubs_epi16(a, a))
#endif
#endif

/* Twelve independent chains, enough to hide the latency. Returns the multiply-adds done. */
int64_t probe_dot(int64_t steps) {
#ifdef DOT
#define DECLARE(n) vector sum##n = {0};
#define STEP(n) __asm__ volatile("" : REGISTER(a)); sum##n = DOT(sum##n, a); __asm__ volatile("" : REGISTER(sum##n));
    vector a = {0};
    EACH_OF_12(DECLARE)
    for (int64_t i = 0; i < steps; i++) {
        TIMES4(EACH_OF_12(STEP))
    }
    return steps * 48 * PRODUCTS;
#else
    return steps * 0;
#endif
}

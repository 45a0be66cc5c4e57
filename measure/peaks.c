/* Probes for what a machine can do at best. They measure it and compute nothing useful. */
#include <stddef.h>
#include <stdint.h>

#define TIMES4(step) step step step step
#define EACH_OF_12(step) step(0) step(1) step(2) step(3) step(4) step(5) step(6) step(7) step(8) step(9) step(10) step(11)

/* Reads several streams at once, and prefetches `ahead` in each, into that level of cache, or with 0 not at all.
   `bytes` is a multiple of 64 * `streams`. */
uint64_t probe_read(const char *data, size_t bytes, size_t streams, size_t ahead, int level) {
    const size_t stream = bytes / streams;
    uint64_t sum = 0;
    for (size_t first = 0; first < stream; first += 64)
        for (size_t at = first; at < bytes; at += stream) {
            if (level == 1) __builtin_prefetch((const void *)((uintptr_t)data + at + ahead), 0, 3);
            if (level == 2) __builtin_prefetch((const void *)((uintptr_t)data + at + ahead), 0, 2);
            sum += *(const volatile uint64_t *)(data + at); /* one word fetches its whole line */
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

/* Twelve independent chains of the target's best dot instruction, enough to hide its latency. Returns the
   multiply-adds done. peaks.py defines DOT, SUMS and PRODUCTS from the target's record. */
int64_t probe_dot(int64_t steps) {
#ifdef DOT
#define DECLARE(n) SUMS sum##n = seed;
#define STEP(n) HIDE(a); sum##n = DOT(sum##n, a, a);
#define KEEP(n) seed = sum##n;
    static volatile SUMS seed;
    ints a = {0};
    EACH_OF_12(DECLARE)
    for (int64_t i = 0; i < steps; i++) {
        TIMES4(EACH_OF_12(STEP))
    }
    EACH_OF_12(KEEP)
    return steps * 48 * PRODUCTS;
#else
    return steps * 0;
#endif
}

/* For programs that the cycle model traces. Usage: PROGRAM matmul|quantize ROWS TOKENS K */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* What runs between two calls of this is modelled. */
__attribute__((noinline)) void trace_mark(void) { __asm__ volatile("" ::: "memory"); }

struct work {
    int quantize;
    int64_t rows, tokens, k;
};

static struct work work_from(char **argv) {
    return (struct work){argv[1][0] == 'q', atol(argv[2]), atol(argv[3]), atol(argv[4])};
}

/* No matmul branches on its data, so zeros serve, and cost no traced instructions to make. */
static void *zeros(size_t bytes) {
    return (void *)(((uintptr_t)calloc(bytes + (1 << 20), 1) + 63) & ~(uintptr_t)63);
}

/* A quantiser may branch on its data, so it gets noise. Every token is the same. */
static float *noise(struct work work) {
    float *x = zeros(work.tokens * work.k * sizeof *x);
    uint32_t state = 1;
    for (int64_t i = 0; i < work.k; i++) x[i] = (float)(int32_t)(state = state * 1664525u + 1013904223u) * 0x1p-31f;
    for (int64_t token = 1; token < work.tokens; token++) memcpy(x + token * work.k, x, work.k * sizeof *x);
    return x;
}

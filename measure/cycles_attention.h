/* For attention under the cycle model. Usage: PROGRAM TOKENS CELLS SHARING KEY_SIZE VALUE_SIZE, with one KV head. */
#include "cycles.h"

struct shape {
    int64_t tokens, cells, sharing, key_size, value_size;
};

static struct shape shape_from(char **argv) {
    return (struct shape){atol(argv[1]), atol(argv[2]), atol(argv[3]), atol(argv[4]), atol(argv[5])};
}

/* A softmax may branch on its scores. Each pair of bytes is an f16 from 2^-7 to 2^-6, of either sign. */
static void *small_numbers(size_t bytes) {
    uint64_t *words = zeros(bytes), state = bytes;
    for (size_t i = 0; i < bytes / 8; i++)
        words[i] = ((state = state * 6364136223846793005u + 1) & 0x83ff83ff83ff83ffu) | 0x2000200020002000u;
    return words;
}

static float *queries_of(struct shape s) { return noise((struct work){.tokens = s.tokens * s.sharing, .k = s.key_size}); }

/* The tokens are the last of the cells. */
static uint16_t *causal_mask(struct shape s) {
    uint16_t *mask = zeros(s.tokens * s.cells * sizeof *mask);
    for (int64_t token = 0; token < s.tokens; token++)
        for (int64_t cell = s.cells - s.tokens + token + 1; cell < s.cells; cell++) mask[token * s.cells + cell] = 0xfc00;
    return mask;
}

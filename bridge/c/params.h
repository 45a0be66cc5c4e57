/* What a custom node of ours carries, and small things that every kind of node needs. */
#ifndef LAYOUTC_PARAMS_H
#define LAYOUTC_PARAMS_H

#include <string.h>

#include "bridge.h"

/* ggml keeps this at the start of a custom node's op_params. The words from OUR_PARAMS on are free. */
struct node_params {
    node_function function;
    int threads;
    union {
        kernel *code;
        const struct lc_swap *swap; /* of attention */
        struct lc_weighted_sum *sum;
    };
};
enum { OUR_PARAMS = 8, INPUT = OUR_PARAMS /* a pointer */, MARK = 10 /* calibration.c's */, TICKET = 15 };

static inline struct node_params lc_params(const tensor *node) {
    struct node_params params;
    memcpy(&params, node->op_params, sizeof params);
    return params;
}

/* Of a product. With experts, each token counts once, however many it chooses. */
static inline int64_t lc_tokens_of(const tensor *node) {
    return (node->src[2] ? 1 : node->ne[1]) * node->ne[2] * node->ne[3];
}

enum { ACT_ALIGNMENT = 64 };

static inline char *lc_aligned(void *memory) { return (char *)memory + (-(uintptr_t)memory & (ACT_ALIGNMENT - 1)); }

static inline size_t lc_round_up(size_t size) { return CEIL_DIV(size, ACT_ALIGNMENT) * ACT_ALIGNMENT; }

/* scratch.c: aligned memory of this thread's own, which holds until its next call. */
char *lc_scratch(size_t size);

static inline int32_t lc_id(const tensor *ids, int64_t i0, int64_t i1, int64_t i2) {
    return *(const int32_t *)((const char *)ids->data + i0 * ids->nb[0] + i1 * ids->nb[1] + i2 * ids->nb[2]);
}

/* ggml keeps the activation scales of short blocks in f16. Rounding ours alike keeps a model's numbers close to
   llama.cpp's: otherwise now and then a token chooses another expert. */
static inline bool lc_rounds_scales(kernel *code) { return code->block_size < 256; }

static inline void lc_quantize(kernel *code, void *act, const float *x, int64_t x_stride, const int64_t *x_index,
                               int64_t tokens, int64_t k) {
    code->quantize(act, x, x_stride, x_index, tokens, k);
    if (lc_rounds_scales(code)) code->round_scales(act, tokens, k);
}

/* Up to here, quantising on every thread costs less than waiting for the others. */
static inline bool lc_quantizes_alone(int64_t tokens, int64_t k) { return tokens == 1 || tokens * k <= 16384; }

static inline void lc_matmul(kernel *code, float *y, int64_t y_stride, const int64_t *y_index, const void *w,
                             const void *act, int64_t rows, int64_t tokens, int64_t k,
                             const struct layoutc_access *access, char *scratch) {
    if (code->matmul_as) code->matmul_as(y, y_stride, y_index, w, act, rows, tokens, k, access, scratch);
    else code->matmul(y, y_stride, y_index, w, act, rows, tokens, k);
}

#endif

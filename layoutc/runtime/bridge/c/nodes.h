/* Our graph nodes. A product is two: one prepares (quantises) the activations, the other multiplies, and ggml puts a
   barrier between. For a few tokens each thread quantises its own copy instead, and the first node is a mere view,
   which costs nothing. It stays so that every batch size gives the same graph, which ggml's allocator relies on.

   preparing     sources: x, ids          ids only for experts
   multiplying   sources: weights, x, ids, the preparing node last */
#ifndef LAYOUTC_NODES_H
#define LAYOUTC_NODES_H

#include <string.h>

#include "bridge.h"

/* ggml keeps this at the start of a custom node's op_params. The words from OUR_PARAMS on are free. */
struct node_params {
    node_function function;
    int threads;
    kernel *code;
};
enum { OUR_PARAMS = 8, EXPERT_COUNT = OUR_PARAMS, TICKET = 15 };

static inline struct node_params lc_params(const tensor *node) {
    struct node_params params;
    memcpy(&params, node->op_params, sizeof params);
    return params;
}

enum { ACT_ALIGNMENT = 64, MAX_EXPERTS = 4096 };

static inline char *lc_aligned(void *memory) { return (char *)memory + (-(uintptr_t)memory & (ACT_ALIGNMENT - 1)); }

static inline int32_t lc_id(const tensor *ids, int64_t i0, int64_t i1, int64_t i2) {
    return *(const int32_t *)((const char *)ids->data + i0 * ids->nb[0] + i1 * ids->nb[1] + i2 * ids->nb[2]);
}

/* ggml keeps the activation scales of short blocks in f16. Rounding ours alike keeps a model's numbers close to
   llama.cpp's: otherwise now and then a token chooses another expert. */
enum { GGML_F32_SCALE_BLOCK = 256 };

static inline void lc_quantize(kernel *code, void *act, const float *x, int64_t x_stride, const int64_t *x_index,
                               int64_t tokens, int64_t k) {
    code->quantize(act, x, x_stride, x_index, tokens, k);
    if (code->block_size < GGML_F32_SCALE_BLOCK) code->round_scales(act, tokens, k);
}

/* nodes.c */
enum lc_role { FOREIGN, PREPARES, MULTIPLIES, MULTIPLIES_EXPERTS, LOOKS_UP };
enum lc_role lc_role_of(const tensor *node);

/* dense.c and experts.c */
void lc_prepare_dense(tensor *node, int thread, int threads, void *code);
void lc_multiply_dense(tensor *node, int thread, int threads, void *code);
size_t lc_experts_scratch(kernel *code, int64_t experts, const tensor *ids, int64_t k);
void lc_prepare_experts(tensor *node, int thread, int threads, void *code);
void lc_multiply_experts(tensor *node, int thread, int threads, void *code);

/* work.c: a node's work is a list of parts, each some tokens against all the rows of one matrix. */
struct lc_part {
    const char *weights;
    int64_t tokens;
    const void *act; /* or NULL: then each thread quantises `x` */
    const float *x;
    int64_t x_stride;
    float *y;
    const int64_t *y_index;
};
struct lc_job {
    tensor *node;
    kernel *code;
    int64_t parts, tokens; /* in all parts */
    size_t private_act;    /* the bytes that a part without `act` needs */
    struct lc_part (*part)(const struct lc_job *job, int64_t index);
    const void *details; /* for `part` */
};
enum { GEMM_ROWS = 64 }; /* fewer do not repay reading a large batch of activations */
void lc_run(const struct lc_job *job, int thread, int threads);

/* share.c */
void lc_share_activations(tensor **nodes, int count);

#endif

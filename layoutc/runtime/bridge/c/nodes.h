/* Our graph nodes. Each takes the place of one stock node, with the same sources: weights, x and, for experts, ids.
   There is no room for more, as llama.cpp sizes a graph for the stock ops. So a product quantises x itself. */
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
enum { OUR_PARAMS = 8, INPUT = OUR_PARAMS /* a pointer */, TICKET = 15 };

static inline struct node_params lc_params(const tensor *node) {
    struct node_params params;
    memcpy(&params, node->op_params, sizeof params);
    return params;
}

enum { ACT_ALIGNMENT = 64, MAX_EXPERTS = 4096 };

static inline char *lc_aligned(void *memory) { return (char *)memory + (-(uintptr_t)memory & (ACT_ALIGNMENT - 1)); }

static inline size_t lc_round_up(size_t size) { return CEIL_DIV(size, ACT_ALIGNMENT) * ACT_ALIGNMENT; }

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

/* Up to here, quantising on every thread costs less than waiting for the others, and fits on the stack. */
static inline bool lc_suits_stack(kernel *code, int64_t tokens, int64_t k) {
    return (tokens == 1 || tokens * k <= 16384) && code->act_size(tokens, k) <= 80 * 1024;
}

/* nodes.c */
enum lc_role { FOREIGN, MULTIPLIES, MULTIPLIES_EXPERTS, LOOKS_UP };
enum lc_role lc_role_of(const tensor *node);

/* dense.c and experts.c. The size is that of the node's quantised input, or 0 if it suits the stack. */
size_t lc_dense_input_size(const tensor *node);
void lc_multiply_dense(tensor *node, int thread, int threads, void *code);
size_t lc_experts_input_size(const tensor *node);
void lc_multiply_experts(tensor *node, int thread, int threads, void *code);

/* inputs.c: memory for the quantised inputs of a graph, for as long as it is computed. */
struct lc_inputs {
    struct lc_input *each;
    int count;
    char *memory;
};
bool lc_plan_inputs(struct lc_inputs *inputs, tensor **nodes, int count); /* false if out of memory */
void lc_drop_inputs(struct lc_inputs *inputs, tensor **nodes, int count);

/* Every thread of a node calls these. The first returns once `fill` has written all of the input. */
typedef void (*lc_fill)(char *input, const tensor *node, int thread, int threads);
char *lc_take_input(const tensor *node, size_t size, lc_fill fill, int thread, int threads);
void lc_return_input(const tensor *node, char *input);

/* guard.c: false, with a message, if this scheduler must not be given these nodes. */
bool lc_admit(scheduler *sched, graph *nodes);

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

#endif

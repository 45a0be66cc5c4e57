/* ggml_mul_mat. A single matrix meets all tokens as one batch; a stack of matrices is broadcast over x's batches. */
#include "nodes.h"

enum { SLICE_TOKENS = 64 }; /* fewer do not repay unpacking the weights again */

/* Where token `i` of x starts, in floats, whatever the strides. */
static int64_t token_offset(const tensor *x, int64_t i) {
    int64_t i1 = i % x->ne[1], i2 = i / x->ne[1] % x->ne[2], i3 = i / x->ne[1] / x->ne[2];
    return (int64_t)((i1 * x->nb[1] + i2 * x->nb[2] + i3 * x->nb[3]) / sizeof(float));
}

static int64_t batch_tokens(const tensor *x, int64_t batches) { return x->ne[1] * x->ne[2] * x->ne[3] / batches; }

/* A batch's share of the preparing node is its size rounded down, so that all stay aligned. */
static char *batch_act(const tensor *prepared, int64_t batch) {
    return lc_aligned(prepared->data) + batch * (prepared->ne[0] / ACT_ALIGNMENT * ACT_ALIGNMENT);
}

void lc_prepare_dense(tensor *node, int thread, int threads, void *userdata) {
    kernel *code = userdata;
    const tensor *x = node->src[0];
    int64_t k = x->ne[0], batches = node->ne[1], tokens = batch_tokens(x, batches);
    int64_t groups = CEIL_DIV(tokens, code->token_group), all_groups = groups * batches;
    int64_t offsets[code->token_group];
    for (int64_t group = all_groups * thread / threads; group < all_groups * (thread + 1) / threads; group++) {
        int64_t batch = group / groups, first = group % groups * code->token_group;
        int64_t count = MIN(code->token_group, tokens - first);
        for (int64_t i = 0; i < count; i++) offsets[i] = token_offset(x, batch * tokens + first + i);
        lc_quantize(code, batch_act(node, batch) + code->act_size(first, k), x->data, 1, offsets, count, k);
    }
}

static struct lc_part private_part(const struct lc_job *job, int64_t index) {
    (void)index;
    const tensor *x = job->node->src[1];
    return (struct lc_part){.weights = job->node->src[0]->data, .tokens = job->tokens, .x = x->data,
                            .x_stride = (int64_t)(x->nb[1] / sizeof(float)), .y = job->node->data};
}

struct slicing {
    int64_t batch_tokens, slice_tokens, slices; /* of one batch */
};

static struct lc_part prepared_part(const struct lc_job *job, int64_t index) {
    const struct slicing *slicing = job->details;
    const tensor *weights = job->node->src[0], *x = job->node->src[1], *prepared = job->node->src[2];
    int64_t batch = index / slicing->slices, first = index % slicing->slices * slicing->slice_tokens;
    int64_t i2 = batch % x->ne[2] / (x->ne[2] / weights->ne[2]), i3 = batch / x->ne[2] / (x->ne[3] / weights->ne[3]);
    return (struct lc_part){
        .weights = (const char *)weights->data + i2 * weights->nb[2] + i3 * weights->nb[3],
        .tokens = MIN(slicing->slice_tokens, slicing->batch_tokens - first),
        .act = batch_act(prepared, batch) + job->code->act_size(first, x->ne[0]),
        .y = (float *)job->node->data + (batch * slicing->batch_tokens + first) * weights->ne[1],
    };
}

/* Tokens are divided too where there are too few rows to give each thread a large chunk. */
static struct slicing slice(kernel *code, int64_t tokens, int64_t all_rows, int threads) {
    int64_t wanted = MIN(CEIL_DIV((int64_t)GEMM_ROWS * threads, all_rows), MAX(tokens / SLICE_TOKENS, 1));
    int64_t slice_tokens = CEIL_DIV(tokens, wanted * code->token_step) * code->token_step;
    return (struct slicing){tokens, slice_tokens, CEIL_DIV(tokens, slice_tokens)};
}

void lc_multiply_dense(tensor *node, int thread, int threads, void *userdata) {
    kernel *code = userdata;
    const tensor *x = node->src[1], *prepared = node->src[2];
    struct lc_job job = {.node = node, .code = code, .parts = 1, .tokens = batch_tokens(x, 1), .part = private_part};
    struct slicing slicing;
    if (job.tokens == 0 || node->ne[0] == 0) return;
    if (prepared->type == TYPE_I8) {
        int64_t batches = prepared->ne[1];
        slicing = slice(code, job.tokens / batches, node->ne[0] * batches, threads);
        job.parts = batches * slicing.slices;
        job.part = prepared_part;
        job.details = &slicing;
    } else {
        job.private_act = code->act_size(job.tokens, x->ne[0]);
    }
    lc_run(&job, thread, threads);
}

/* ggml_mul_mat. A single matrix meets all tokens as one batch; a stack of matrices is broadcast over x's batches. */
#include "meeting.h"
#include "products.h"
#include "work.h"

enum { SLICE_TOKENS = 64 }; /* fewer do not repay unpacking the weights again */

/* Where token `i` of x starts, in floats, whatever the strides. */
static int64_t token_offset(const tensor *x, int64_t i) {
    int64_t i1 = i % x->ne[1], i2 = i / x->ne[1] % x->ne[2], i3 = i / x->ne[1] / x->ne[2];
    return (int64_t)((i1 * x->nb[1] + i2 * x->nb[2] + i3 * x->nb[3]) / sizeof(float));
}

struct batches {
    int64_t count, tokens; /* in each */
    size_t stride;         /* of their quantised inputs */
};

static struct batches batches_of(const tensor *node) {
    const tensor *weights = node->src[0], *x = node->src[1];
    int64_t outer = x->ne[2] * x->ne[3];
    bool stacked = weights->ne[2] * weights->ne[3] > 1;
    int64_t tokens = stacked ? x->ne[1] : x->ne[1] * outer;
    return (struct batches){stacked ? outer : 1, tokens, lc_round_up(lc_params(node).code->act_size(tokens, x->ne[0]))};
}

size_t lc_dense_input_size(const tensor *node) {
    const tensor *x = node->src[1];
    if (x->ne[2] * x->ne[3] == 1 && lc_quantizes_alone(x->ne[1], x->ne[0])) return 0;
    struct batches batches = batches_of(node);
    return (size_t)batches.count * batches.stride;
}

static void fill_input(char *input, const tensor *node, int thread, int threads) {
    kernel *code = lc_params(node).code;
    const tensor *x = node->src[1];
    struct batches batches = batches_of(node);
    int64_t k = x->ne[0], groups = CEIL_DIV(batches.tokens, code->token_group), all_groups = groups * batches.count;
    int64_t offsets[code->token_group];
    for (int64_t group = all_groups * thread / threads; group < all_groups * (thread + 1) / threads; group++) {
        int64_t batch = group / groups, first = group % groups * code->token_group;
        int64_t count = MIN(code->token_group, batches.tokens - first);
        for (int64_t i = 0; i < count; i++) offsets[i] = token_offset(x, batch * batches.tokens + first + i);
        lc_quantize_tokens(node, input + batch * batches.stride + code->act_size(first, k), offsets, count);
    }
}

static struct lc_part private_part(const struct lc_job *job, int64_t index) {
    (void)index;
    const tensor *x = job->node->src[1];
    return (struct lc_part){.weights = job->node->src[0]->data, .tokens = job->tokens, .x = x->data,
                            .x_stride = (int64_t)(x->nb[1] / sizeof(float)), .y = job->node->data};
}

struct slicing {
    char *input;
    struct batches batches;
    int64_t slice_tokens, slices; /* of one batch */
};

static struct lc_part slice_part(const struct lc_job *job, int64_t index) {
    const struct slicing *slicing = job->details;
    const tensor *weights = job->node->src[0], *x = job->node->src[1];
    int64_t batch = index / slicing->slices, first = index % slicing->slices * slicing->slice_tokens;
    int64_t i2 = batch % x->ne[2] / (x->ne[2] / weights->ne[2]), i3 = batch / x->ne[2] / (x->ne[3] / weights->ne[3]);
    return (struct lc_part){
        .weights = (const char *)weights->data + i2 * weights->nb[2] + i3 * weights->nb[3],
        .tokens = MIN(slicing->slice_tokens, slicing->batches.tokens - first),
        .act = slicing->input + batch * slicing->batches.stride + job->code->act_size(first, x->ne[0]),
        .y = (float *)job->node->data + (batch * slicing->batches.tokens + first) * weights->ne[1],
    };
}

/* Tokens are divided too where there are too few rows to give each thread a large chunk. */
static struct slicing slice(const struct lc_job *job, char *input, int threads) {
    struct batches batches = batches_of(job->node);
    int64_t all_rows = job->node->ne[0] * batches.count, step = job->code->token_step;
    int64_t wanted = MIN(CEIL_DIV((int64_t)GEMM_ROWS * threads, all_rows), MAX(batches.tokens / SLICE_TOKENS, 1));
    int64_t slice_tokens = CEIL_DIV(batches.tokens, wanted * step) * step;
    return (struct slicing){input, batches, slice_tokens, CEIL_DIV(batches.tokens, slice_tokens)};
}

void lc_multiply_dense(tensor *node, int thread, int threads, void *code) {
    struct lc_job job = {.node = node, .code = code, .tokens = node->ne[1] * node->ne[2] * node->ne[3]};
    if (job.tokens == 0 || node->ne[0] == 0) return;
    size_t size = lc_dense_input_size(node);
    if (size == 0) {
        job.parts = 1;
        job.part = private_part;
        job.private_act = job.code->act_size(job.tokens, node->src[1]->ne[0]);
        lc_run(&job, thread, threads);
        return;
    }
    struct slicing slicing = slice(&job, lc_take_input(node, size, fill_input, thread, threads), threads);
    job.parts = slicing.batches.count * slicing.slices;
    job.part = slice_part;
    job.details = &slicing;
    lc_run(&job, thread, threads);
    lc_return_input(node, slicing.input);
}

/* ggml_mul_mat. A single matrix meets all tokens as one batch; a stack of matrices is broadcast over x's batches. */
#include "operators/product.h"

enum { CHEAP_FLOATS = 16384 }; /* quantising these on every thread costs less than a barrier */
enum { AMPLE_ROWS = 64 };      /* for each thread; with fewer, that quantising would rival its share */
enum { SMALL_BYTES = 32768 };  /* one thread multiplies such weights by a token sooner than all could meet */

struct batches {
    int64_t count, tokens; /* in each */
};

static struct batches batches_of(const tensor *node) {
    const tensor *weights = node->src[0];
    if (weights->ne[2] * weights->ne[3] == 1) return (struct batches){1, lc_row_count(node)};
    return (struct batches){node->ne[2] * node->ne[3], node->ne[1]};
}

static int64_t batch_bytes(const struct lc_step *step) {
    return (int64_t)lc_matmul_of(step)->act_size(batches_of(lc_result(step)).tokens, step->trial.k);
}

/* A kernel quantises whole token groups. With only one, the others would wait as long as it takes them to repeat it. */
static bool quantizes_alone(const struct lc_step *step) {
    const tensor *node = lc_result(step);
    const int64_t tokens = node->ne[1];
    if (node->ne[2] * node->ne[3] > 1 || (tokens > 1 && tokens * step->trial.k > CHEAP_FLOATS)) return false;
    return tokens <= lc_matmul_of(step)->token_group || node->ne[0] >= (int64_t)AMPLE_ROWS * step->threads;
}

static bool match(struct lc_step *step) {
    const tensor *node = lc_result(step);
    const struct batches batches = batches_of(node);
    if (batches.count == 1) step->graph->tokens = batches.tokens;
    if (!step->graph->first_tokens) step->graph->first_tokens = batches.tokens;
    if (!lc_match_product(step, lc_row_count(node), batches.tokens)) return false;
    if (!quantizes_alone(step)) step->input.bytes = batches.count * batch_bytes(step);
    else if (lc_row_count(node) == 1 && node->ne[0] * node->src[0]->nb[1] <= SMALL_BYTES) step->strips = 1;
    return true;
}

static bool match_gated(struct lc_step *step) { return lc_match_gated(step, "MUL_MAT", match); }

static struct layoutc_scratch scratch(const struct lc_step *step) {
    return lc_product_scratch(step, batches_of(lc_result(step)).tokens);
}

static void fill_input(const struct lc_step *step, const struct layoutc_team *team) {
    matmul_kernel *code = lc_matmul_of(step);
    const struct batches batches = batches_of(lc_result(step));
    const int64_t groups = CEIL_DIV(batches.tokens, code->token_group), stride = batch_bytes(step);
    const struct layoutc_range share = lc_own_share(team, groups * batches.count);
    int64_t rows[code->token_group + 1];
    for (int64_t group = share.first; group < share.end; group++) {
        const int64_t batch = group / groups, first = group % groups * code->token_group;
        for (int64_t i = 0; i <= code->token_group; i++)
            rows[i] = first + i < batches.tokens ? batch * batches.tokens + first + i : -1;
        const int64_t tokens = MIN(code->token_group, batches.tokens - first);
        for (int64_t i = 0; i < tokens; i++) lc_run_chain(step, rows[i]);
        char *act = step->input.memory + batch * stride + code->act_size(first, step->trial.k);
        lc_quantize_group(step, team->own, act, rows, tokens);
    }
    team->barrier(team);
}

static struct lc_slice slice_at(const struct lc_step *step, const struct lc_slices *slices, int64_t index) {
    const tensor *node = lc_result(step), *weights = node->src[0], *x = node->src[1];
    const int64_t batch_tokens = slices->shape.most_tokens, per_batch = slices->count / slices->shape.matrices;
    const int64_t batch = index / per_batch, first = index % per_batch * slices->tile.tokens;
    const int64_t i2 = batch % x->ne[2] / (x->ne[2] / weights->ne[2]);
    const int64_t i3 = batch / x->ne[2] / (x->ne[3] / weights->ne[3]);
    struct lc_slice slice = {.tokens_before = batch * batch_tokens + first, .weights = lc_matrix(step, i2, i3),
                             .tokens = MIN(slices->tile.tokens, batch_tokens - first)};
    slice.y = (float *)node->data + slice.tokens_before * node->ne[0];
    if (step->input.bytes)
        slice.act = step->input.memory + batch * batch_bytes(step) + lc_matmul_of(step)->act_size(first, x->ne[0]);
    else slice.x = (const float *)lc_row(x, first, 0, 0), slice.x_stride = (int64_t)(x->nb[1] / sizeof(float));
    return slice;
}

static void run(const struct lc_step *step, const struct layoutc_team *team) {
    if (step->input.filler == step) fill_input(step, team);
    const struct batches batches = batches_of(lc_result(step));
    struct lc_slices slices = {.shape = lc_shape_of(step, team->threads), .slice = slice_at};
    slices.shape.matrices = batches.count;
    slices.shape.most_tokens = batches.tokens;
    slices.shape.tokens = batches.count * batches.tokens;
    slices.tile = lc_choose_tile(&slices.shape);
    slices.count = batches.count * CEIL_DIV(batches.tokens, slices.tile.tokens);
    lc_multiply(step, team, &slices);
}

const struct lc_operator lc_matmul = {
    .first_ops = "MUL_MAT ", .takes_weights = true, .match = match, .scratch = scratch, .run = run,
    .chained_regions = lc_quantised_regions};
const struct lc_operator lc_gated_matmul = {
    .first_ops = "GLU ", .fusion = "a gate and the quantiser", .takes_weights = true,
    .match = match_gated, .scratch = scratch, .run = run,
    .chained_regions = lc_quantised_regions};

/* Builds custom nodes in place of the three ops that can read an interleaved tensor. The model loader's probe builds
   them too, so it leaves such a tensor in the mapped file and does not repack it. */
#include <inttypes.h>

#include "last_rows.h"
#include "nodes.h"
#include "products.h"

static void look_up(tensor *node, int thread, int threads, void *userdata) {
    kernel *code = userdata;
    const tensor *table = node->src[0], *ids = node->src[1];
    int64_t k = node->ne[0], count = ids->ne[0] * ids->ne[1] * ids->ne[2];
    for (int64_t i = count * thread / threads; i < count * (thread + 1) / threads; i++) {
        int64_t i1 = i / ids->ne[0] % ids->ne[1], i2 = i / ids->ne[0] / ids->ne[1];
        int32_t row = lc_id(ids, i % ids->ne[0], i1, i2);
        if (row < 0 || row >= table->ne[1])
            lc_stop("the program looks up row %" PRId32 " of tensor '%s', which has %" PRId64 " rows; check its input",
                    row, table->name, table->ne[1]);
        const char *matrix = (const char *)table->data + i1 * table->nb[2] + i2 * table->nb[3];
        float *y = (float *)node->data + i * k;
        if (row < lc_tiled_rows(table, code)) code->dequantize_row(y, matrix, row, k);
        else lc_look_up_last_row(y, table, code, matrix, row);
    }
}

enum lc_role lc_role_of(const tensor *node) {
    if (!lc_active || node->op != lc_probe()->custom_op) return FOREIGN;
    node_function function = lc_params(node).function;
    if (function == lc_multiply_dense) return MULTIPLIES;
    if (function == lc_multiply_experts) return MULTIPLIES_EXPERTS;
    return function == look_up ? LOOKS_UP : FOREIGN;
}

static kernel *for_batch(const tensor *weights, int64_t tokens) {
    kernel *exact = lc_kernel_of(weights);
    return exact->rounding && tokens >= exact->fewest_rounded && lc_is_fast() ? exact->rounding : exact;
}

/* `tokens` is how many meet one matrix, on average. */
static tensor *new_node(context *ctx, const int64_t ne[4], tensor **sources, int count, node_function function,
                        int64_t tokens) {
    lc_announce_kernels();
    return REAL(ggml_custom_4d)(ctx, TYPE_F32, ne[0], ne[1], ne[2], ne[3], sources, count, function, ALL_THREADS,
                                (void *)for_batch(sources[0], tokens));
}

static void require(bool holds, const tensor *weights, const char *what) {
    if (!holds)
        lc_stop("tensor '%s' is interleaved, and its kernels need %s; rewrite the model with --exclude for it",
                weights->name, what);
}

static void check_activations(const tensor *weights, const tensor *x) {
    require(x->type == TYPE_F32 && x->nb[0] == sizeof(float) && (x->nb[1] | x->nb[2] | x->nb[3]) % sizeof(float) == 0,
            weights, "activations in contiguous F32 rows");
    require(x->ne[0] == weights->ne[0], weights, "activations as long as its rows");
}

static bool divides(int64_t part, int64_t whole) { return part > 0 && whole % part == 0; }

tensor *WRAPPER(ggml_mul_mat)(context *ctx, tensor *weights, tensor *x) {
    if (!lc_kernel_of(weights)) return REAL(ggml_mul_mat)(ctx, weights, x);
    check_activations(weights, x);
    require(divides(weights->ne[2], x->ne[2]) && divides(weights->ne[3], x->ne[3]), weights,
            "a whole number of batches for each of its matrices");
    const int64_t ne[] = {weights->ne[1], x->ne[1], x->ne[2], x->ne[3]};
    int64_t batches = weights->ne[2] * weights->ne[3] > 1 ? 1 : x->ne[2] * x->ne[3];
    return new_node(ctx, ne, (tensor *[]){weights, x}, 2, lc_multiply_dense, x->ne[1] * batches);
}

tensor *WRAPPER(ggml_mul_mat_id)(context *ctx, tensor *weights, tensor *x, tensor *ids) {
    if (!lc_kernel_of(weights)) return REAL(ggml_mul_mat_id)(ctx, weights, x, ids);
    check_activations(weights, x);
    require(weights->ne[3] == 1 && weights->ne[2] <= MAX_EXPERTS, weights, "at most 4096 experts, in one dimension");
    require(ids->type == TYPE_I32 && ids->ne[1] == x->ne[2] && ids->ne[2] * ids->ne[3] == 1 && x->ne[3] == 1 &&
                divides(x->ne[1], ids->ne[0]),
            weights, "one list of I32 expert ids for each token");
    const int64_t ne[] = {weights->ne[1], ids->ne[0], ids->ne[1], 1};
    int64_t tokens = ids->ne[0] * ids->ne[1] / MAX(weights->ne[2], 1);
    return new_node(ctx, ne, (tensor *[]){weights, x, ids}, 3, lc_multiply_experts, tokens);
}

tensor *WRAPPER(ggml_get_rows)(context *ctx, tensor *table, tensor *ids) {
    if (!lc_kernel_of(table)) return REAL(ggml_get_rows)(ctx, table, ids);
    require(ids->type == TYPE_I32 && ids->ne[1] == table->ne[2] && ids->ne[2] == table->ne[3] && ids->ne[3] == 1, table,
            "one list of I32 row numbers for each of its matrices");
    const int64_t ne[] = {table->ne[0], ids->ne[0], ids->ne[1], ids->ne[2]};
    return new_node(ctx, ne, (tensor *[]){table, ids}, 2, look_up, 0);
}

/* Our sums are exact and need no hint. The real setters would abort, or overwrite the node's function. */

void WRAPPER(ggml_mul_mat_set_prec)(tensor *node, int precision) {
    if (lc_role_of(node) == FOREIGN) REAL(ggml_mul_mat_set_prec)(node, precision);
}

void WRAPPER(ggml_mul_mat_set_hint)(tensor *node, int hint) {
    if (lc_role_of(node) == FOREIGN) REAL(ggml_mul_mat_set_hint)(node, hint);
}

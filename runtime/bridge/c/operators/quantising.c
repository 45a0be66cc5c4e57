/* Turns a product's x into bytes. In a gated product, SwiGLU is computed on the way, and is never stored. */
#include "operators/product.h"

enum { PREFETCHED_FLOATS = 512 };

static bool is_gated(const struct lc_step *step) { return step->count == 2; }

static bool has_rows_like(const tensor *any, const tensor *like) {
    return lc_has_float_rows(any) && !memcmp(any->ne, like->ne, sizeof any->ne);
}

/* Only a product whose threads share their input matches. They quantise all of it before any writes a result, so gate
   and up may lie under those. */
bool lc_match_gated(struct lc_step *step, int available, const char *product_op, bool (*match)(struct lc_step *, int)) {
    const tensor *gate = step->nodes[0], *product = available > 1 ? step->nodes[1] : NULL;
    step->count = 2;
    return product && product->src[1] == gate && lc_is_op(product, product_op) && lc_is_op(gate, "SWIGLU") &&
           has_rows_like(gate->src[0], gate) && has_rows_like(gate->src[1], gate) && match(step, available) &&
           step->input.bytes && step->weights.code->swiglu;
}

/* A token group's offsets, or its floats, which then stay in the cache. */
int64_t lc_quantising_bytes(const struct lc_step *step) {
    const int64_t each = is_gated(step) ? step->trial.k * (int64_t)sizeof(float) : (int64_t)sizeof(int64_t);
    return lc_matmul_of(step)->token_group * each;
}

void lc_quantize(matmul_kernel *code, void *act, const float *x, int64_t x_stride, const int64_t *x_index,
                 int64_t tokens, int64_t k) {
    code->quantize(act, x, x_stride, x_index, tokens, k);
    if (lc_rounds_scales(code)) code->round_scales(act, tokens, k);
}

/* An expert's tokens are short and scattered, so the hardware would find each too late. */
static void prefetch_start(const tensor *any, int64_t row) {
    const float *start = (const float *)lc_nth_row(any, row);
    for (int64_t at = 0; at < MIN(any->ne[0], PREFETCHED_FLOATS); at += 16) __builtin_prefetch(start + at);
}

void lc_quantize_group(const struct lc_step *step, char *scratch, char *act, const int64_t *rows, int64_t tokens) {
    matmul_kernel *code = lc_matmul_of(step);
    const tensor *x = lc_result(step)->src[1];
    const int64_t k = x->ne[0];
    if (!is_gated(step)) {
        int64_t *offsets = (int64_t *)scratch;
        for (int64_t i = 0; i < tokens; i++) offsets[i] = (float *)lc_nth_row(x, rows[i]) - (float *)x->data;
        lc_quantize(code, act, x->data, 1, offsets, tokens, k);
        return;
    }
    const tensor *gate = x->src[0], *up = x->src[1];
    float *floats = (float *)scratch;
    for (int64_t i = 0; i < tokens; i++) {
        if (rows[i + 1] >= 0) prefetch_start(gate, rows[i + 1]), prefetch_start(up, rows[i + 1]);
        code->swiglu(floats + i * k, (float *)lc_nth_row(gate, rows[i]), (float *)lc_nth_row(up, rows[i]), k);
    }
    lc_quantize(code, act, floats, k, NULL, tokens, k);
}

/* Turns a product's x into bytes. In a gated product, the gate is computed on the way, and is never stored. */
#include "operators/product.h"

enum { PREFETCHED_BYTES = 2048 };

static bool is_gated(const struct lc_step *step) { return step->count == 2; }

/* Only a product whose threads share their input matches. They quantise all of it before any writes a result, so gate
   and up may lie under those. */
bool lc_match_gated(struct lc_step *step, const char *product_op, bool (*match)(struct lc_step *)) {
    const tensor *gate = step->nodes[0], *product = lc_later_node(step, 1);
    step->count = 2;
    return product && product->src[1] == gate && lc_is_op(product, product_op) && match(step) && step->input.bytes &&
           lc_gate_rows(gate, &step->rows);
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
static void prefetch_start(const struct lc_operand *operand, int64_t row) {
    const uint8_t *start = operand->start + row * operand->strip_stride;
    for (int64_t at = 0; at < MIN(operand->row_bytes, PREFETCHED_BYTES); at += 64) __builtin_prefetch(start + at);
}

int lc_quantised_regions(const struct lc_step *step, int64_t strips, struct lc_region *regions) {
    const tensor *x = lc_result(step)->src[1];
    if (lc_row_count(x) != strips) return 0;
    if (is_gated(step)) {
        regions[0] = lc_region_of_operand(&step->rows, &step->rows.a);
        regions[1] = lc_region_of_operand(&step->rows, &step->rows.b);
        return 2;
    }
    *regions = (struct lc_region){(uintptr_t)x->data, x->ne[0] * (int64_t)sizeof(float), .strips = strips};
    return lc_stride_through(x->ne, x->nb, 1, 4, &regions->stride);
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
    const struct lc_rows *gate = &step->rows;
    float *floats = (float *)scratch;
    for (int64_t i = 0; i < tokens; i++) {
        if (rows[i + 1] >= 0) prefetch_start(&gate->a, rows[i + 1]), prefetch_start(&gate->b, rows[i + 1]);
        gate->function((uint8_t *)(floats + i * k), 0, gate->a.start + rows[i] * gate->a.strip_stride, 0,
                       gate->b.start + rows[i] * gate->b.strip_stride, 0, 1, k, gate->numbers[0], gate->numbers[1]);
    }
    lc_quantize(code, act, floats, k, NULL, tokens, k);
}

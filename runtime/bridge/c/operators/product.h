/* What the operators on quantised weights have in common. A product's sources are the weights, x, and any ids. */
#ifndef LAYOUTC_PRODUCT_H
#define LAYOUTC_PRODUCT_H

#include "model/tiles.h"
#include "operators/operator.h"

static inline matmul_kernel *lc_matmul_of(const struct lc_step *step) { return (matmul_kernel *)step->code; }

static inline const char *lc_matrix(const struct lc_step *step, int64_t i2, int64_t i3) {
    const tensor *weights = lc_result(step)->src[0];
    return step->weights.bytes + i2 * weights->nb[2] + i3 * weights->nb[3];
}

static inline int32_t lc_id(const tensor *ids, int64_t i0, int64_t i1, int64_t i2) {
    return *(const int32_t *)(lc_row(ids, i1, i2, 0) + i0 * ids->nb[0]);
}

/* ggml keeps the activation scales of short blocks in f16. Rounding ours alike keeps a model's numbers close to
   llama.cpp's: otherwise now and then a token chooses another expert. */
static inline bool lc_rounds_scales(matmul_kernel *code) { return code->round_scales && code->block_size < 256; }

/* product.c. `batch` is how many tokens meet one matrix, on average. */
bool lc_match_product(struct lc_step *step, int64_t tokens, int64_t batch);
struct lc_product_shape lc_shape_of(const struct lc_step *step, int threads); /* but for its tokens and matrices */
/* `tokens` is the most that meet one matrix. */
struct layoutc_scratch lc_product_scratch(const struct lc_step *step, int64_t tokens);

struct lc_slice {
    int64_t tokens_before, tokens;
    const char *weights; /* NULL to skip it */
    const void *act;     /* or NULL: then each thread quantises `x` */
    const float *x;
    int64_t x_stride;
    float *y;
    const int64_t *y_index;
};
struct lc_slices {
    struct lc_product_shape shape;
    struct lc_tile tile;
    int64_t count;
    struct lc_slice (*slice)(const struct lc_step *step, const struct lc_slices *slices, int64_t index);
};
void lc_multiply(const struct lc_step *step, const struct layoutc_team *team, const struct lc_slices *slices);
/* Only those rows, on this thread. They start with a tile. */
void lc_multiply_rows(const struct lc_step *step, char *scratch, const struct lc_slice *slice,
                      struct layoutc_range rows);

/* quantising.c. A gated product is a fusion that starts with the gate which makes its x. */
bool lc_match_gated(struct lc_step *step, const char *product_op, bool (*match)(struct lc_step *));
int lc_quantised_regions(const struct lc_step *step, int64_t strips, struct lc_region *regions); /* a row a strip */
int64_t lc_quantising_bytes(const struct lc_step *step);
void lc_quantize(matmul_kernel *code, void *act, const float *x, int64_t x_stride, const int64_t *x_index,
                 int64_t tokens, int64_t k);
/* Quantises up to a token group: these rows of x. One more number follows them: a row to prefetch, or -1. */
void lc_quantize_group(const struct lc_step *step, char *scratch, char *act, const int64_t *rows, int64_t tokens);

/* last_rows.c: the rows at the end of a matrix that fill no tile of the layout. */
int64_t lc_last_rows_bytes(const tensor *weights, matmul_kernel *code);
const char *lc_pack_last_rows(const tensor *weights, matmul_kernel *code, const char *matrix, char *scratch);

#endif

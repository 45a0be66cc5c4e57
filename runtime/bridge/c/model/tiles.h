/* Where a matrix keeps its tiles. The rows at its end that fill no tile stay in source order. */
#ifndef LAYOUTC_TILES_H
#define LAYOUTC_TILES_H

#include "model/model.h"

static inline int64_t lc_tiled_rows(const tensor *weights, matmul_kernel *code) {
    return weights->ne[1] - weights->ne[1] % code->tile_rows;
}

/* Without bit planes, all of a tile counts as high. */
struct lc_tiles {
    char *high, *low;
};

static inline int64_t lc_high_row_bytes(const tensor *weights, matmul_kernel *code) {
    return weights->ne[0] / code->block_size * (code->planes ? code->planes->high_bytes : code->block_bytes);
}

/* From that row on, in a matrix with so many rows in tiles. */
static inline struct lc_tiles lc_tiles_at(const tensor *weights, matmul_kernel *code, const char *matrix, int64_t rows,
                                          int64_t row) {
    const int64_t high = lc_high_row_bytes(weights, code), low = (int64_t)weights->nb[1] - high;
    return (struct lc_tiles){(char *)matrix + row * high, (char *)matrix + rows * high + row * low};
}

#endif

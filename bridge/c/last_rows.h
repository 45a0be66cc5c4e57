/* The rows at the end of a matrix that fill no tile. They stay in source order, and are packed as they are needed. */
#ifndef LAYOUTC_LAST_ROWS_H
#define LAYOUTC_LAST_ROWS_H

#include "work.h"

static inline int64_t lc_tiled_rows(const tensor *weights, kernel *code) {
    return weights->ne[1] - weights->ne[1] % code->tile_rows;
}

void lc_multiply_last_rows(const tensor *weights, kernel *code, const struct lc_part *part, const void *act,
                           char *scratch);
void lc_look_up_last_row(float *y, const tensor *weights, kernel *code, const char *matrix, int64_t row);

#endif

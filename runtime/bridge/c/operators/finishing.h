/* The exact product of some chosen tiles of a matrix with bit planes. */
#ifndef LAYOUTC_FINISHING_H
#define LAYOUTC_FINISHING_H

#include "operators/product.h"

struct lc_finishing {
    const struct lc_step *step;
    int32_t *firsts; /* the first row of each tile */
    int64_t count;
    float *results; /* [token][stride], tile after tile */
    int64_t stride;
    char *memory;
};

int64_t lc_finishing_bytes(const struct lc_step *step);
void lc_begin_finishing(const struct lc_finishing *chosen); /* once for a step */
void lc_finish_tiles(const struct lc_finishing *chosen);

#endif

/* Finds how this CPU reads a model fastest, by timing the model's own products under each access in turn. */
#ifndef LAYOUTC_CALIBRATION_H
#define LAYOUTC_CALIBRATION_H

#include "params.h"

/* One thread's share of one product. */
struct lc_trial {
    struct layoutc_access access;
    struct lc_study *study; /* NULL once the choice is made */
    int candidate;
    int64_t start;
};
struct lc_trial lc_begin_trial(const tensor *node, int threads);
void lc_end_trial(const struct lc_trial *trial, const tensor *node, int64_t work); /* in any unit that suits `node` */

#endif

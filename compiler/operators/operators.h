#ifndef LAYOUTC_OPERATORS_H
#define LAYOUTC_OPERATORS_H

#include "kernel.h"

/* A kernel of the kind "operator". Its key is one of the names below, whose type its function has. */
struct layoutc_operator {
    struct layoutc_descriptor descriptor;
    void (*function)(void);
};
#define LAYOUTC_FUNCTION(type, descriptor) ((type *)((const struct layoutc_operator *)(descriptor))->function)

enum { LAYOUTC_OPERATOR_STEP = 16 }; /* `count` is a multiple of this */

/* y = x / sqrt(mean(x * x) + epsilon) * gains. y may be x. */
typedef void layoutc_rms_norm(float *y, const float *x, const float *gains, float epsilon, int64_t count);

/* y = the sum of each term times its weight, in that order, rounding every step. Terms lie `stride` bytes apart. */
typedef void layoutc_weighted_sum(float *y, const float *terms, const float *weights, int64_t stride,
                                  int64_t term_count, int64_t count);

#endif

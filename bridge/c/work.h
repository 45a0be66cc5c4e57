/* A node's work is a list of parts, each some tokens against all the rows of one matrix. */
#ifndef LAYOUTC_WORK_H
#define LAYOUTC_WORK_H

#include "params.h"

struct lc_part {
    const char *weights;
    int64_t tokens;
    const void *act; /* or NULL: then each thread quantises `x` */
    const float *x;
    int64_t x_stride;
    float *y;
    const int64_t *y_index;
};
struct lc_job {
    tensor *node;
    kernel *code;
    int64_t parts, tokens; /* in all parts */
    size_t private_act;    /* the bytes that a part without `act` needs */
    struct lc_part (*part)(const struct lc_job *job, int64_t index);
    const void *details; /* for `part` */
};
enum { GEMM_ROWS = 64 }; /* fewer do not repay reading a large batch of activations */
void lc_run(const struct lc_job *job, int thread, int threads);

#endif

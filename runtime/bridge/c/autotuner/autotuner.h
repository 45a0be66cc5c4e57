/* Finds how this CPU reads a model fastest, by timing the model's own products under each access in turn. Compute
   threads only read a plan and write timings of their own: all the rest happens before and after the graph. */
#ifndef LAYOUTC_AUTOTUNER_H
#define LAYOUTC_AUTOTUNER_H

#include "base/base.h"
#include "kernel.h"

/* One product of a graph. */
struct lc_trial {
    const struct layoutc_kernel *code;
    int64_t k, rows, matrices, tokens;
    struct lc_trial *next;
    /* lc_start_tuning fills in the rest. */
    struct lc_tuning *tuning; /* NULL if it uses its kernel's own access */
    int index;
};

/* Before and after a graph, with the list of its products. NULL if there is nothing to choose. */
struct lc_tuning *lc_start_tuning(struct lc_trial *trials, int threads);
void lc_finish_tuning(struct lc_tuning *tuning);

/* Around one thread's share of a product. `work` may be in any unit that suits that product. */
struct layoutc_access lc_begin_trial(const struct lc_trial *trial, int thread);
void lc_end_trial(const struct lc_trial *trial, int thread, int64_t work);

#endif

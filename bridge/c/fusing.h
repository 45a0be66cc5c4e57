/* Stock nodes around our products that cost a pass over memory each, done in one pass or none. */
#ifndef LAYOUTC_FUSING_H
#define LAYOUTC_FUSING_H

#include "meeting.h"

/* Call it after lc_plan_inputs. NULL if there is nothing to undo. */
struct lc_fusions *lc_fuse(scheduler *sched, tensor **nodes, int count);
void lc_unfuse(struct lc_fusions *fusions);

/* weighted_sum.c: the sum over a token's experts of each one's result times its weight. `node` is the last addition. */
struct lc_weighted_sum {
    const tensor *results, *weights;
    struct lc_barrier barrier;
};
int lc_weighted_sum_length(tensor **nodes, int count); /* how many nodes it is, if they start with one; else 0 */
void lc_add_weighted(tensor *node, int thread, int threads, void *sum);

static inline bool lc_is_op(const tensor *node, const char *name) { return !strcmp(REAL(ggml_op_desc)(node), name); }

static inline bool lc_has_float_rows(const tensor *any) {
    return any && any->data && any->type == TYPE_F32 && any->nb[0] == sizeof(float) && any->ne[3] == 1;
}

#endif

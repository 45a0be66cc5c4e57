/* What is done with a graph once it has reached the bridge, by whichever way. */
#ifndef LAYOUTC_GRAPH_H
#define LAYOUTC_GRAPH_H

#include "operators/operator.h"

/* plan.c */
static inline bool lc_takes_part(void) { return (lc_is_wanted() || lc_wants_attention()) && lc_can_work(); }
/* Has the graph computed with our operators in it. Returns its status. */
int lc_compute(cgraph *whole, struct lc_computer computer);

/* matching.c: fills in the graph's steps and roles. */
void lc_match_graph(struct lc_graph *graph, int threads);

/* barriers.c, once the products share their inputs. */
enum { LC_STAGE_STEPS = 24 }; /* at most */
void lc_place_barriers(struct lc_step *steps, int count);

/* guard.c */
_Noreturn void lc_refuse_node(const tensor *node); /* it reads an interleaved tensor, and no operator serves it */
void lc_check_graph(cgraph *nodes);                 /* stops early at what would be refused */
const tensor *lc_interleaved_in(cgraph *nodes);     /* any interleaved tensor that it reads, or NULL */
/* For a graph that ggml will compute by itself. The second is true, with a message, if there is such a tensor. */
void lc_keep_originals(cgraph *nodes);
bool lc_refuses_backend(backend *unfit, cgraph *nodes);

/* share.c: says, once for each model, how many of the weights that this graph multiplies have a kernel of ours. */
void lc_announce_share(cgraph *nodes);

#endif

/* What is done with a graph once it has reached the bridge, by whichever way. */
#ifndef LAYOUTC_GRAPH_H
#define LAYOUTC_GRAPH_H

#include "operators/operator.h"

/* plan.c. Until a rewritten file is opened, graphs are left alone, unless LAYOUTC_ATTENTION is always. */
static inline bool lc_takes_part(void) { return lc_active || lc_wants_attention(); }
/* Has `compute` compute the graph on up to that many threads, with our operators in it. Returns its status. */
int lc_compute(graph *nodes, int threads, int (*compute)(graph *nodes, void *argument), void *argument);

/* guard.c */
_Noreturn void lc_refuse_node(const tensor *node); /* it reads an interleaved tensor, and no operator serves it */
void lc_check_graph(graph *nodes);                 /* stops early at what would be refused */
const tensor *lc_interleaved_in(graph *nodes);     /* any interleaved tensor that it reads, or NULL */
bool lc_refuses_backend(backend *unfit, graph *nodes); /* true, with a message, if there is such a tensor */
bool lc_is_plain_memory(const tensor *weights);
/* Says, once for each model, how many of the weights that this graph multiplies are interleaved. */
void lc_announce_share(graph *nodes);

#endif

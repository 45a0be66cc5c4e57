/* While a graph is computed, its flash attention nodes are custom nodes of ours. */
#ifndef LAYOUTC_ATTENDING_H
#define LAYOUTC_ATTENDING_H

#include "params.h"

bool lc_takes_part(void); /* may a graph hold, or be given, a node of ours? */

struct lc_attending;
struct lc_attending *lc_take_attention(scheduler *sched, tensor **nodes, int count); /* NULL if it takes none */
void lc_return_attention(struct lc_attending *taken);

bool lc_make_stock_attention(tensor *node); /* false, with nothing changed, if it is not one of these nodes */

#endif

#ifndef LAYOUTC_SHARE_H
#define LAYOUTC_SHARE_H

#include "bridge.h"

/* Says, once for each model, how many of the weights that this graph multiplies are interleaved. */
void lc_announce_share(graph *nodes);

#endif

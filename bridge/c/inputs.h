/* Memory for the quantised inputs of a graph, for as long as it is computed. */
#ifndef LAYOUTC_INPUTS_H
#define LAYOUTC_INPUTS_H

#include "meeting.h"

struct lc_inputs {
    struct lc_input *each;
    int count;
    char *memory;
};
bool lc_plan_inputs(struct lc_inputs *inputs, tensor **nodes, int count); /* false if out of memory */
void lc_drop_inputs(struct lc_inputs *inputs, tensor **nodes, int count);

#endif

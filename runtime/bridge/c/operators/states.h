/* A graph gathers each sequence's state from a cache, gives it to an op, and copies the op's result back. Where no one
   can tell, the op's step reads and writes the cache itself. */
#ifndef LAYOUTC_STATES_H
#define LAYOUTC_STATES_H

#include "operators/operator.h"

enum { NOWHERE = -1 };
enum { LC_REACH = 96 }; /* nodes: more than a recurrent block has */

/* The place of the next node with that op whose first source is this step's first node, or a view of it. */
int lc_find_reader(const struct lc_step *step, const char *op);

/* Describes a tensor that holds a state for each sequence, and for each of that many snapshots. */
bool lc_state_rows_of(const tensor *any, const struct lc_states *states, struct lc_state_rows *rows);

/* If a gather makes that source for this step alone, points `before` at its cache, and gives its place to take. */
int lc_read_through_gather(struct lc_step *step, const tensor *state);
/* Whether the step could write where that copy does, which it describes. `state` is the source that may lie there. */
bool lc_can_take_store(const struct lc_step *step, int store, const tensor *state, struct lc_state_rows *after);

int lc_state_regions(const struct lc_states *states, struct lc_region *regions);
int64_t lc_state_scratch(const struct lc_states *states); /* for the team */
/* Where to read them. All threads must call it. */
struct lc_state_rows lc_ready_states(const struct lc_states *states, const struct layoutc_team *team);

static inline uint8_t *lc_state_of(const struct lc_state_rows *rows, int64_t sequence, int64_t snapshot) {
    return rows->start + (rows->ids ? rows->ids[sequence] : sequence) * rows->stride + snapshot * rows->snapshot_stride;
}

#endif

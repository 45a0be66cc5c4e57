/* What the delta net and the scans have in common. A node's result holds y, as [sequence][token][head][row], and then
   the snapshots of the states, newest first. */
#ifndef LAYOUTC_RECURRENCE_H
#define LAYOUTC_RECURRENCE_H

#include "operators/states.h"

/* One head's inputs, from the first token and from a given row on. */
struct lc_head {
    struct lc_by_token {
        const char *start;
        int64_t stride;
    } q, k, v, gate, rate;
};

static inline struct lc_by_token lc_by_token(const tensor *any, int64_t i0, int64_t head, int64_t sequence) {
    return (struct lc_by_token){lc_row(any, head, 0, sequence) + i0 * sizeof(float), (int64_t)any->nb[2]};
}

/* Older versions of ggml share keys among heads in other orders. None that has this function does. */
static inline bool lc_knows_order_of_heads(void) { return lc_ggml()->gguf_init_from_file_ptr; }

/* Given step->recurrence, it fills in step->states but for `before`. It is false if the result has another size. */
bool lc_match_recurrence(struct lc_step *step, int64_t sequences);
void lc_take_state_store(struct lc_step *step, const tensor *state);

struct layoutc_scratch lc_recurrence_scratch(const struct lc_step *step);
int lc_recurrence_regions(const struct lc_step *step, struct lc_region *regions);
void lc_run_recurrence(const struct lc_step *step, const struct layoutc_team *team);

#endif

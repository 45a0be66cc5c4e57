/* The parts of the autotuner. */
#ifndef LAYOUTC_SEARCH_H
#define LAYOUTC_SEARCH_H

#include "autotuner/autotuner.h"

enum lc_batch { NO_BATCH, ONE_TOKEN, FEW_TOKENS, MANY_TOKENS };

/* candidates.c. A field of 0 leaves the kernel's own choice, and a batch's first candidate is all zeros. */
struct lc_candidate {
    int streams, ahead /* bytes, in each stream */, level, panel_kib, l2_block_kib;
};
enum { MOST_CANDIDATES = 32, CANDIDATE_TEXT = 96 };
struct lc_candidates {
    const struct lc_candidate *first, *end;
} lc_candidates(enum lc_batch batch);
struct layoutc_access lc_access_of(const struct lc_candidate *candidate, const struct layoutc_kernel *code);
const char *lc_describe_candidate(char text[CANDIDATE_TEXT], const struct lc_candidate *candidate);

/* search.c */
struct lc_shortlist {
    int count;
    uint8_t candidates[MOST_CANDIDATES];
};
struct lc_timing {
    int64_t nanoseconds, work, bytes;
    uint64_t shape; /* only products of the same shape compare */
    int candidate;
};
struct lc_search *lc_new_search(enum lc_batch batch, int stream_counts); /* NULL without memory; the caller frees it */
struct lc_shortlist lc_shortlist(const struct lc_search *search);
const struct lc_candidate *lc_add_timing(struct lc_search *search, const struct lc_timing *timing); /* the best, once */

/* records.c */
const struct lc_candidate *lc_recall(uint64_t key, enum lc_batch batch); /* NULL if there is none */
void lc_remember(uint64_t key, const struct lc_candidate *candidate);

/* cores.c numbers the designs of core that threads have been seen on. */
enum { MOST_DESIGNS = 6 };
int lc_current_design(void);
uint64_t lc_design_id(int design); /* the same in every process; 0 if that number is not in use */

#endif

/* The ways to go through memory that calibration.c tries, and how it picks one and keeps it. */
#ifndef LAYOUTC_CONTEST_H
#define LAYOUTC_CONTEST_H

#include "bridge.h"

enum lc_batch { NO_BATCH, ONE_TOKEN, FEW_TOKENS, MANY_TOKENS };

/* candidates.c. A field of 0 leaves the kernel's own choice, and a batch's first candidate is all zeros. */
struct lc_candidate {
    int streams, ahead /* bytes, in each stream */, level, panel_kib, l2_block_kib;
};
enum { MOST_CANDIDATES = 32, CANDIDATE_TEXT = 96 };
const struct lc_candidate *lc_candidates(enum lc_batch batch);
int lc_candidate_count(enum lc_batch batch);
struct layoutc_access lc_access_of(const struct lc_candidate *candidate, kernel *code);
void lc_describe_candidate(char text[CANDIDATE_TEXT], const struct lc_candidate *candidate);

/* contest.c. The threads of one product give timings with the same lot. */
struct lc_timing {
    int64_t nanoseconds, work, bytes;
    uint64_t shape; /* only products of the same shape compare */
    uint32_t lot;
    int candidate;
};
struct lc_contest *lc_new_contest(enum lc_batch batch, kernel *code); /* NULL without memory; the caller frees it */
int lc_draw(const struct lc_contest *contest, uint32_t lot);
const struct lc_candidate *lc_record(struct lc_contest *contest, const struct lc_timing *timing); /* the winner, once */

/* remembered.c */
const struct lc_candidate *lc_recall(uint64_t key, enum lc_batch batch); /* NULL if there is none */
void lc_remember(uint64_t key, const struct lc_candidate *candidate);

#endif

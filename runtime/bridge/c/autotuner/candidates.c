/* What is worth trying for each size of batch. docs/benchmarks.md says what was found to matter. */
#include "autotuner/search.h"

#define AT_EACH_DISTANCE(count, cache)                                                                                \
    {.streams = count, .ahead = 512, .level = cache}, {.streams = count, .ahead = 2048, .level = cache},              \
        {.streams = count, .ahead = 4096, .level = cache}, {.streams = count, .ahead = 8192, .level = cache}
#define INTO_EACH_CACHE(count) AT_EACH_DISTANCE(count, 1), AT_EACH_DISTANCE(count, 2)
#define WITH_EACH_L2_BLOCK(kib)                                                                                       \
    {.panel_kib = kib, .l2_block_kib = 128}, {.panel_kib = kib, .l2_block_kib = 320},                                 \
        {.panel_kib = kib, .l2_block_kib = 768}

static const struct lc_candidate for_one[] = {{0}, INTO_EACH_CACHE(1), INTO_EACH_CACHE(2), INTO_EACH_CACHE(4)};
static const struct lc_candidate for_few[] = {{0}, AT_EACH_DISTANCE(0, 0)};
static const struct lc_candidate for_many[] = {{0}, WITH_EACH_L2_BLOCK(20), WITH_EACH_L2_BLOCK(32),
                                               WITH_EACH_L2_BLOCK(48)};
_Static_assert(COUNT(for_one) <= MOST_CANDIDATES, "the longest list fits a shortlist");

struct lc_candidates lc_candidates(enum lc_batch batch) {
#define ALL_OF(list) (struct lc_candidates){list, list + COUNT(list)}
    return batch == ONE_TOKEN ? ALL_OF(for_one) : batch == FEW_TOKENS ? ALL_OF(for_few) : ALL_OF(for_many);
}

struct layoutc_access lc_access_of(const struct lc_candidate *candidate, const struct layoutc_kernel *code) {
    struct layoutc_access access = code->access;
    if (candidate->streams & code->stream_counts) access.streams = candidate->streams;
    if (candidate->ahead) access.prefetch = candidate->ahead * access.streams;
    if (candidate->level) access.prefetch_level = candidate->level;
    if (candidate->panel_kib) access.panel_bytes = candidate->panel_kib * 1024;
    if (candidate->l2_block_kib) access.l2_block_bytes = candidate->l2_block_kib * 1024;
    return access;
}

const char *lc_describe_candidate(char text[CANDIDATE_TEXT], const struct lc_candidate *each) {
    const size_t room = CANDIDATE_TEXT;
    if (each->streams)
        snprintf(text, room, "streams %d, prefetch %d bytes into L%d", each->streams, each->ahead, each->level);
    else if (each->ahead) snprintf(text, room, "prefetch %d bytes", each->ahead);
    else if (each->panel_kib)
        snprintf(text, room, "panel %d KiB, L2 block %d KiB", each->panel_kib, each->l2_block_kib);
    else snprintf(text, room, "the kernel's own schedule");
    return text;
}

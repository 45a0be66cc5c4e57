/* A screening round among all candidates, and then a closer look at the best few beside the kernel's own choice, which
   stays unless it is clearly beaten. A timing counts relative to the median for its shape, and a candidate by the
   middle half of its timings. */
#include "autotuner/search.h"

#include <math.h>

enum { CHALLENGERS = 3, MOST_TIMINGS = 1024 };
enum { MOST_WEIGHT = 4 << 20 }; /* bytes: a larger product takes longer, but is as easily disturbed */
static const double CLEAR_LEAD = 1.02;

struct entry {
    struct lc_timing timing;
    double cost;
};

struct lc_search {
    enum lc_batch batch;
    bool is_screening;
    struct lc_shortlist shortlist;
    int count;
    struct entry entries[MOST_TIMINGS];
};

struct lc_search *lc_new_search(enum lc_batch batch, int stream_counts) {
    struct lc_search *search = calloc(1, sizeof *search);
    if (!search) return NULL;
    search->batch = batch;
    search->is_screening = true;
    const struct lc_candidates all = lc_candidates(batch);
    for (int i = 0; all.first + i < all.end; i++)
        if (!(all.first[i].streams & ~stream_counts))
            search->shortlist.candidates[search->shortlist.count++] = (uint8_t)i;
    return search;
}

struct lc_shortlist lc_shortlist(const struct lc_search *search) { return search->shortlist; }

/* A prompt has as many products as one token has, and each is long enough to average out much of the noise. */
static int timings_wanted(const struct lc_search *search) {
    const int screening = search->batch == MANY_TOKENS ? 10 : 24, closer = search->batch == MANY_TOKENS ? 32 : 192;
    return MIN((search->is_screening ? screening : closer) * search->shortlist.count, MOST_TIMINGS);
}

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

static int by_cost(const void *first, const void *second) {
    return ORDER(((const struct entry *)first)->cost, ((const struct entry *)second)->cost);
}

static int by_shape(const void *first, const void *second) {
    int order = ORDER(((const struct entry *)first)->timing.shape, ((const struct entry *)second)->timing.shape);
    return order ? order : by_cost(first, second);
}

/* Leaves the entries sorted by that. */
static void find_relative_costs(struct entry *entries, int count) {
    for (int i = 0; i < count; i++) entries[i].cost = (double)entries[i].timing.nanoseconds / entries[i].timing.work;
    qsort(entries, (size_t)count, sizeof *entries, by_shape);
    for (int first = 0, end = 0; first < count; first = end) {
        while (end < count && entries[end].timing.shape == entries[first].timing.shape) end++;
        double median = entries[(first + end) / 2].cost;
        for (int i = first; i < end; i++) entries[i].cost = median > 0 ? entries[i].cost / median : 1;
    }
    qsort(entries, (size_t)count, sizeof *entries, by_cost);
}

static double weight(const struct entry *entry, int candidate) {
    return entry->timing.candidate == candidate ? (double)MIN(entry->timing.bytes, MOST_WEIGHT) : 0;
}

static double middle_cost(const struct lc_search *search, int candidate) {
    double total = 0, before = 0, sum = 0;
    for (int i = 0; i < search->count; i++) total += weight(&search->entries[i], candidate);
    for (int i = 0; i < search->count; i++) {
        double after = before + weight(&search->entries[i], candidate);
        double inside = MIN(after, total * 3 / 4) - MAX(before, total / 4);
        if (inside > 0) sum += inside * search->entries[i].cost;
        before = after;
    }
    return total > 0 ? sum / (total / 2) : INFINITY;
}

/* Puts the challengers in order, best first. Returns the cost of the kernel's own choice over the best one's. */
static double rank(struct lc_search *search) {
    struct entry ranked[MOST_CANDIDATES];
    uint8_t *candidates = search->shortlist.candidates;
    const int count = search->shortlist.count;
    find_relative_costs(search->entries, search->count);
    for (int i = 1; i < count; i++)
        ranked[i] = (struct entry){{.candidate = candidates[i]}, middle_cost(search, candidates[i])};
    qsort(ranked + 1, (size_t)count - 1, sizeof *ranked, by_cost);
    for (int i = 1; i < count; i++) candidates[i] = (uint8_t)ranked[i].timing.candidate;
    return count > 1 ? middle_cost(search, 0) / ranked[1].cost : 1;
}

const struct lc_candidate *lc_add_timing(struct lc_search *search, const struct lc_timing *timing) {
    struct lc_shortlist *shortlist = &search->shortlist;
    if (!memchr(shortlist->candidates, timing->candidate, (size_t)shortlist->count)) return NULL; /* screened out */
    search->entries[search->count++].timing = *timing;
    if (search->count < timings_wanted(search)) return NULL;
    const double lead = rank(search);
    if (!search->is_screening)
        return lc_candidates(search->batch).first + (lead > CLEAR_LEAD ? shortlist->candidates[1] : 0);
    search->is_screening = false;
    shortlist->count = MIN(shortlist->count, 1 + CHALLENGERS);
    search->count = 0;
    return NULL;
}

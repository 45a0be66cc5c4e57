/* A heat among all candidates, and then a final, which the kernel's own choice enters too and wins unless it is clearly
   beaten. A timing counts relative to the median for its shape, and a candidate by the middle half of its timings. */
#include "contest.h"

#include <math.h>
#include <stdlib.h>

enum { CHALLENGERS = 3, MOST_TIMINGS = 1024 };
enum { MOST_WEIGHT = 4 << 20 }; /* bytes: a larger product takes longer, but is as easily disturbed */
static const double CLEAR_LEAD = 1.02;

struct entry {
    struct lc_timing timing;
    double cost;
};

struct lc_contest {
    enum lc_batch batch;
    bool final;
    int running[MOST_CANDIDATES], runners;
    int count;
    struct entry entries[MOST_TIMINGS];
};

struct lc_contest *lc_new_contest(enum lc_batch batch, kernel *code) {
    struct lc_contest *contest = calloc(1, sizeof *contest);
    for (int i = 0; contest && i < lc_candidate_count(batch); i++)
        if (!(lc_candidates(batch)[i].streams & ~code->stream_counts)) contest->running[contest->runners++] = i;
    if (contest) contest->batch = batch;
    return contest;
}

int lc_draw(const struct lc_contest *contest, uint32_t lot) {
    return contest->running[lot % (uint32_t)contest->runners];
}

/* A prompt has as many products as one token has, and each is long enough to average out much of the noise. */
static int timings_wanted(const struct lc_contest *contest) {
    int each = contest->batch == MANY_TOKENS ? (contest->final ? 32 : 10) : (contest->final ? 192 : 24);
    return MIN(each * contest->runners, MOST_TIMINGS);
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

static double middle_cost(const struct lc_contest *contest, int candidate) {
    double total = 0, before = 0, sum = 0;
    for (int i = 0; i < contest->count; i++) total += weight(&contest->entries[i], candidate);
    for (int i = 0; i < contest->count; i++) {
        double after = before + weight(&contest->entries[i], candidate);
        double inside = MIN(after, total * 3 / 4) - MAX(before, total / 4);
        if (inside > 0) sum += inside * contest->entries[i].cost;
        before = after;
    }
    return total > 0 ? sum / (total / 2) : INFINITY;
}

/* Puts the challengers in order, best first. Returns the cost of the kernel's own choice over the best one's. */
static double rank(struct lc_contest *contest) {
    struct entry ranked[MOST_CANDIDATES];
    find_relative_costs(contest->entries, contest->count);
    for (int i = 1; i < contest->runners; i++)
        ranked[i] = (struct entry){{.candidate = contest->running[i]}, middle_cost(contest, contest->running[i])};
    qsort(ranked + 1, (size_t)contest->runners - 1, sizeof *ranked, by_cost);
    for (int i = 1; i < contest->runners; i++) contest->running[i] = ranked[i].timing.candidate;
    return contest->runners > 1 ? middle_cost(contest, 0) / ranked[1].cost : 1;
}

const struct lc_candidate *lc_record(struct lc_contest *contest, const struct lc_timing *timing) {
    struct lc_timing *last = contest->count ? &contest->entries[contest->count - 1].timing : NULL;
    if (last && last->lot == timing->lot && last->candidate == timing->candidate) {
        last->nanoseconds += timing->nanoseconds;
        last->work += timing->work;
        return NULL;
    }
    if (contest->count < timings_wanted(contest)) {
        contest->entries[contest->count++].timing = *timing;
        return NULL;
    }
    double lead = rank(contest);
    if (contest->final) return lc_candidates(contest->batch) + (lead > CLEAR_LEAD ? contest->running[1] : 0);
    contest->final = true;
    contest->runners = MIN(contest->runners, 1 + CHALLENGERS);
    contest->count = 0;
    return NULL;
}

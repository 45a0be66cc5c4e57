/* The greatest few of many numbers. */
#ifndef LAYOUTC_BEST_H
#define LAYOUTC_BEST_H

#include <math.h>

#include "parallel/parallel.h"

enum { LC_BEST = 40 }; /* as many as llama.cpp's sampler keeps by default */
enum { LC_SCANNED = 16 };

struct lc_best {
    _Alignas(CACHE_LINE) float values[LC_BEST]; /* falling */
};

static inline float lc_least_of(const struct lc_best *best) { return best->values[LC_BEST - 1]; }

static inline void lc_clear_best(struct lc_best *best) {
    for (int i = 0; i < LC_BEST; i++) best->values[i] = -INFINITY;
}

/* A NaN is never below. With no early way out, a C compiler compares them side by side. */
static inline bool lc_all_below(const float *values, int count, float bound) {
    int below = 0;
    for (int i = 0; i < count; i++) below += values[i] < bound;
    return below == count;
}

static inline void lc_add_to_best(struct lc_best *best, const float *values, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        while (i % LC_SCANNED == 0 && i + LC_SCANNED < count && lc_all_below(values + i, LC_SCANNED, lc_least_of(best)))
            i += LC_SCANNED;
        if (!(values[i] > lc_least_of(best))) continue;
        int place = LC_BEST - 1;
        for (; place > 0 && best->values[place - 1] < values[i]; place--) best->values[place] = best->values[place - 1];
        best->values[place] = values[i];
    }
}

#endif

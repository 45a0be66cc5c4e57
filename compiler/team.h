#ifndef LAYOUTC_TEAM_H
#define LAYOUTC_TEAM_H

#include <stdbool.h>
#include <stdint.h>

/* The threads that compute one operator, as one of them sees them. Memory is aligned to 64 bytes, and may hold
   anything. */
struct layoutc_team {
    int thread, threads;
    char *shared, *own;
    int32_t *counter; /* starts at 0 */
    void (*barrier)(const struct layoutc_team *team); /* returns once all the threads have called it */
    void *barrier_state;
};

/* Bytes of scratch memory for a whole team, and for each of its threads. */
struct layoutc_scratch {
    int64_t shared, own;
};

struct layoutc_range {
    int64_t first, end;
};

static inline struct layoutc_range layoutc_even_share(int64_t length, int64_t index, int64_t shares) {
    return (struct layoutc_range){length * index / shares, length * (index + 1) / shares};
}

/* Guided scheduling. The work range goes out in rounds of one chunk a thread, and each round covers half of what is
   left. So chunks are long at first, and at the end a slow core holds up the others for only a short one. */
struct layoutc_work {
    int64_t length;
    int64_t shortest, longest; /* a chunk. Those of the last round share what is left, and may be shorter */
    int64_t multiple;          /* of which all other chunks are made */
};

/* A thread's place among the rounds. It starts as zeros. */
struct layoutc_cursor {
    int64_t round, start;
    bool has_begun;
};

/* The length of each chunk in the round that begins at `start`, or 0 if that is the last round. */
static inline int64_t layoutc_chunk_length(const struct layoutc_work *work, int64_t start, int threads) {
    const int64_t left = work->length - start, half = left / (2 * threads) / work->multiple * work->multiple;
    if (half < work->shortest || threads == 1) return left > work->longest * threads ? work->longest : 0;
    return half < work->longest ? half : work->longest;
}

/* Gives this thread its next chunk, which may be empty, or false at the end. Its first has its own number, and it
   draws the others from the counter. */
static inline bool layoutc_next_chunk(const struct layoutc_work *work, const struct layoutc_team *team,
                                      struct layoutc_cursor *cursor, struct layoutc_range *chunk) {
    const int threads = team->threads;
    int64_t number = team->thread, length = layoutc_chunk_length(work, cursor->start, threads);
    if (cursor->has_begun) {
        if (cursor->round == 0 && length == 0) return false; /* a single round needs no counter */
        number = threads + __atomic_fetch_add(team->counter, 1, __ATOMIC_RELAXED);
    }
    cursor->has_begun = true;
    for (; cursor->round < number / threads; cursor->round++) {
        if (length == 0) return false;
        cursor->start += threads * length;
        length = layoutc_chunk_length(work, cursor->start, threads);
    }
    *chunk = layoutc_even_share(length ? length * threads : work->length - cursor->start, number % threads, threads);
    chunk->first += cursor->start;
    chunk->end += cursor->start;
    return true;
}

#endif

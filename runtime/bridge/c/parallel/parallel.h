/* The parallel runtime. Threads are ggml's, and team.h has the guided scheduling that generated kernels use too. */
#ifndef LAYOUTC_PARALLEL_H
#define LAYOUTC_PARALLEL_H

#include "base/base.h"
#include "team.h"

enum { ALIGNMENT = 64, CACHE_LINE = 128 /* the longest, which Apple's cores have */ };

/* Rounded up, so that a lone row goes to the first thread, in whose cache ggml's last op has left it. */
static inline struct layoutc_range lc_own_share(const struct layoutc_team *team, int64_t length) {
    return (struct layoutc_range){CEIL_DIV(length * team->thread, team->threads),
                                  CEIL_DIV(length * (team->thread + 1), team->threads)};
}

/* barrier.c. Its state starts as zeros, and serves any number of times. */
int64_t lc_barrier_bytes(int threads);
void lc_barrier(const struct layoutc_team *team);

/* scratch.c. It is aligned to a cache line, and NULL if there is none. */
char *lc_borrow_scratch(int64_t bytes);
void lc_return_scratch(char *scratch);

/* scheduler.c: pure functions that divide a product among threads. A slice is some of the tokens that meet one matrix,
   and a tile is some of that matrix's rows against a slice. */
struct lc_product_shape {
    int64_t rows, row_bytes;     /* of one matrix */
    int64_t matrices, tokens;    /* in all, of the matrices that meet any token */
    int64_t most_tokens;         /* that meet one matrix */
    int64_t row_step, token_step; /* the kernel's register tile */
    int64_t fewest_rows, fewest_tokens; /* in a tile */
    int threads;
    bool is_numa;
};
struct lc_tile {
    int64_t rows, tokens;
};
struct lc_tile lc_choose_tile(const struct lc_product_shape *shape);

struct lc_schedule {
    struct layoutc_work work;
    int64_t rows, tile_rows, row_tiles;
    int64_t row_tile_cost; /* of one tile in every slice */
    bool is_numa;
};
struct lc_schedule lc_schedule(const struct lc_product_shape *shape, struct lc_tile tile, int64_t slices);

struct lc_slice_place {
    int64_t index, tokens_before, tokens;
};
/* Where a slice's tiles begin and end in the work range. */
struct layoutc_range lc_slice_extent(const struct lc_schedule *schedule, struct lc_slice_place slice);
/* The rows of that slice whose tiles start in this chunk. */
struct layoutc_range lc_rows_in_chunk(const struct lc_schedule *schedule, struct lc_slice_place slice,
                                      struct layoutc_range chunk);
int64_t lc_cost(int64_t rows, int64_t tokens);

#endif

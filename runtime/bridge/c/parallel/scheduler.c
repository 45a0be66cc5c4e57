/* A product's tiles lie end to end in one work range, each as long as it is costly, and a tile belongs to the chunk in
   which it starts. They lie slice by slice, so that a thread streams through neighbouring rows.

   Under NUMA they lie row by row instead, and each thread takes one even share. It then reads the same rows of a
   matrix whatever the batch, and their pages stay on its node. */
#include "parallel/parallel.h"

enum { FETCH_COST = 3 };       /* fetching a row takes about as long as multiplying it by this many tokens */
enum { GEMM_TOKENS = 16 };     /* from here on, a product is bound by arithmetic */
enum { GEMM_ROWS = 64 };       /* fewer do not repay reading a large batch of activations */
enum { GEMM_SLICE = 64 };      /* tokens; fewer do not repay unpacking the weights again */
enum { GEMV_BYTES = 16384 };   /* less is not worth starting a new stream */
enum { DRAW_BYTES = 1024 };    /* a thread reads about this much while the counter serves one other */
enum { UNEQUAL_TILES = 3 };    /* the fewest in a chunk, but for the last round */
enum { BALANCED = 115 };       /* the busiest thread's cost, in hundredths of the mean */

int64_t lc_cost(int64_t rows, int64_t tokens) { return rows * (tokens + FETCH_COST); }

/* Slices of about equal length, in whole register tiles. */
static int64_t slice_tokens(const struct lc_product_shape *shape, int64_t slices) {
    return MIN(ROUND_UP(CEIL_DIV(shape->most_tokens, slices), shape->token_step), shape->most_tokens);
}

struct load {
    int64_t busiest, mean;
};

/* Equal tiles go round evenly. Others can leave a thread with one tile more than the mean. */
static struct load estimate_load(const struct lc_product_shape *shape, struct lc_tile tile) {
    const bool has_equal_matrices = shape->tokens == shape->matrices * shape->most_tokens;
    const int64_t slices = has_equal_matrices ? shape->matrices * CEIL_DIV(shape->most_tokens, tile.tokens)
                                              : MAX(shape->matrices, CEIL_DIV(shape->tokens, tile.tokens));
    const int64_t mean = CEIL_DIV(shape->rows * (shape->tokens + FETCH_COST * slices), shape->threads);
    const int64_t tiles = slices * CEIL_DIV(shape->rows, tile.rows), tile_cost = lc_cost(tile.rows, tile.tokens);
    const bool has_equal_tiles = shape->tokens == slices * tile.tokens;
    return (struct load){has_equal_tiles ? CEIL_DIV(tiles, shape->threads) * tile_cost : mean + tile_cost, mean};
}

/* Smaller tiles balance better, but a thinner slice fetches its rows for fewer tokens. So tiles shrink until the load
   is balanced, and the one that would finish first is taken. */
struct lc_tile lc_choose_tile(const struct lc_product_shape *shape) {
    const int64_t for_long_chunks = CEIL_DIV((int64_t)GEMM_ROWS * shape->threads, shape->rows * shape->matrices);
    const int64_t fewest_slices = MIN(for_long_chunks, MAX(shape->most_tokens / GEMM_SLICE, 1));
    const int64_t most_slices = MAX(shape->most_tokens / shape->fewest_tokens, fewest_slices);
    struct lc_tile best = {0};
    int64_t least_busy = INT64_MAX;
    for (int64_t slices = fewest_slices; slices <= most_slices; slices += CEIL_DIV(slices, 8))
        for (int is_thin = 0; is_thin < 2; is_thin++) {
            const struct lc_tile tile = {is_thin ? shape->fewest_rows : shape->row_step, slice_tokens(shape, slices)};
            const struct load load = estimate_load(shape, tile);
            if (load.busiest < least_busy) best = tile, least_busy = load.busiest;
            if (100 * load.busiest <= BALANCED * load.mean) return best;
        }
    return best;
}

struct lc_schedule lc_schedule(const struct lc_product_shape *shape, struct lc_tile tile, int64_t slices) {
    const int64_t row_tiles = CEIL_DIV(shape->rows, tile.rows), row_tile_cost = shape->tokens + FETCH_COST * slices;
    const int64_t length = row_tiles * row_tile_cost, mean_tile = CEIL_DIV(row_tile_cost, slices);
    const int64_t gemv_rows = CEIL_DIV(MAX(GEMV_BYTES, (int64_t)DRAW_BYTES * shape->threads), shape->row_bytes);
    const int64_t shortest_rows = shape->tokens >= GEMM_TOKENS * slices ? GEMM_ROWS : gemv_rows;
    /* Unequal tiles leave every chunk up to a tile longer than its share. */
    const int64_t largest_tile = tile.tokens + FETCH_COST, least_tiles = largest_tile == mean_tile ? 1 : UNEQUAL_TILES;
    const int64_t shortest = MAX(CEIL_DIV(shortest_rows, tile.rows) * mean_tile, least_tiles * largest_tile);
    return (struct lc_schedule){
        .work = {.length = length, .shortest = shape->is_numa ? length : shortest, .longest = length,
                 .multiple = mean_tile},
        .rows = shape->rows, .tile_rows = tile.rows, .row_tiles = row_tiles, .row_tile_cost = row_tile_cost,
        .is_numa = shape->is_numa,
    };
}

/* A slice's tiles start at origin, origin + stride and so on. */
struct spacing {
    int64_t origin, stride;
};

static struct spacing spacing_of(const struct lc_schedule *schedule, struct lc_slice_place slice) {
    const int64_t cost_before = slice.tokens_before + FETCH_COST * slice.index;
    if (schedule->is_numa) return (struct spacing){cost_before, schedule->row_tile_cost};
    return (struct spacing){schedule->row_tiles * cost_before, slice.tokens + FETCH_COST};
}

struct layoutc_range lc_slice_extent(const struct lc_schedule *schedule, struct lc_slice_place slice) {
    const struct spacing spacing = spacing_of(schedule, slice);
    return (struct layoutc_range){spacing.origin, spacing.origin + schedule->row_tiles * spacing.stride};
}

struct layoutc_range lc_rows_in_chunk(const struct lc_schedule *schedule, struct lc_slice_place slice,
                                      struct layoutc_range chunk) {
    const struct spacing spacing = spacing_of(schedule, slice);
    const int64_t first = CEIL_DIV(MAX(chunk.first - spacing.origin, 0), spacing.stride) * schedule->tile_rows;
    const int64_t end = CEIL_DIV(MAX(chunk.end - spacing.origin, 0), spacing.stride) * schedule->tile_rows;
    return (struct layoutc_range){MIN(first, schedule->rows), MIN(end, schedule->rows)};
}

/* Makes a head's copy in bit planes, from plain or interleaved bytes, and keeps count of how much of it is read. */
#define _GNU_SOURCE
#include <inttypes.h>

#include "operators.h"
#include "parallel/parallel.h"
#include "plain/copies.h"

enum { JUDGED_STEPS = 8, EXACT_STEPS = 256 };
enum { MOST_PERCENT = 85 }; /* of the bytes: finishing reads more slowly than a whole product does */

bool lc_choose_planes(struct lc_copy *copy) {
    const struct lc_head_kernels code = lc_head_kernels_for(copy->weights->type);
    descriptor *choosing = code.planes ? lc_float_kernel("operator", "head") : NULL;
    if (!choosing) return false;
    copy->planes = lc_allocate(sizeof *copy->planes);
    copy->planes->code = code;
    copy->planes->choosing = (const struct layoutc_head *)choosing;
    copy->code = code.planes;
    return true;
}

int64_t lc_variances_bytes(const struct lc_copy *copy) {
    return copy->planes ? ALIGNMENT + copy->weights->ne[1] * (int64_t)sizeof(float) : 0;
}

static int64_t ones_bytes(const struct lc_copy *copy) {
    return (int64_t)copy->planes->code.variance->act_size(1, copy->weights->ne[0]);
}

/* Quantised ones, and then room for a group of plain rows, in which the ones first stand as floats. */
char *lc_begin_splitting(const struct lc_copy *copy) {
    const int64_t k = copy->weights->ne[0], room = ROUND_UP(PLANES_GROUP_ROWS * copy->weights->nb[1], ALIGNMENT);
    void *memory;
    if (posix_memalign(&memory, ALIGNMENT, (size_t)(ones_bytes(copy) + room))) lc_stop("out of memory");
    float *ones = (float *)((char *)memory + ones_bytes(copy));
    for (int64_t i = 0; i < k; i++) ones[i] = 1;
    copy->planes->code.variance->quantize(memory, ones, k, NULL, 1, k);
    return memory;
}

static const char *plain_rows(const struct lc_copy *copy, char *room, struct lc_group group, int64_t rows) {
    const char *from = copy->original + group.offset;
    matmul_kernel *stored = lc_kernel_of(copy->weights);
    if (!stored) return from;
    const int64_t tiled = rows - rows % stored->tile_rows, end = tiled * (int64_t)copy->weights->nb[1];
    stored->unpack(room, from, tiled, copy->weights->ne[0]);
    memcpy(room + end, from + end, (size_t)(group.size - end));
    return room;
}

void lc_split_group(const struct lc_copy *copy, char *memory, char *fresh, struct lc_group group) {
    const tensor *weights = copy->weights;
    const int64_t k = weights->ne[0], row_bytes = (int64_t)weights->nb[1], first = group.offset / row_bytes;
    const int64_t rows = group.size / row_bytes, tiled = rows - rows % copy->code->tile_rows, end = tiled * row_bytes;
    const char *plain = plain_rows(copy, memory + ones_bytes(copy), group, rows);
    const struct lc_tiles tiles = lc_tiles_at(weights, copy->code, fresh, lc_tiled_rows(weights, copy->code), first);
    copy->code->planes->pack(tiles.high, tiles.low, plain, tiled, k);
    memcpy(fresh + group.offset + end, plain + end, (size_t)(group.size - end));
    copy->planes->code.variance->matmul(lc_variances(weights, fresh) + first, 0, NULL, tiles.high, memory, tiled, 1, k);
}

/* A negative count of steps is how many are still to read everything. Contexts that share a head may miscount a step,
   which changes only when it is next judged. */
bool lc_begin_reading(struct lc_planes *planes, const tensor *weights, int64_t tokens) {
    struct lc_reading *recent = &planes->recent[tokens - 1];
    const int64_t size = (int64_t)weights->nb[2];
    if (recent->steps >= JUDGED_STEPS) {
        const bool pays = atomic_exchange(&recent->bytes, 0) <= JUDGED_STEPS * size / 100 * MOST_PERCENT;
        recent->steps = pays ? 0 : -EXACT_STEPS;
    }
    planes->total.steps++;
    if (recent->steps++ >= 0) return true;
    planes->total.bytes += size;
    return false;
}

void lc_count_reading(struct lc_planes *planes, int64_t tokens, int64_t bytes) {
    planes->recent[tokens - 1].bytes += bytes;
    planes->total.bytes += bytes;
}

void lc_forget_planes(struct lc_copy *copy) {
    const int64_t steps = copy->planes ? copy->planes->total.steps : 0;
    if (steps)
        lc_explain("--fast-head has read %.1f%% of the head's bytes, in %" PRId64 " steps",
                   100 * (double)copy->planes->total.bytes / (double)(steps * copy->size), steps);
    free(copy->planes);
    copy->planes = NULL;
}

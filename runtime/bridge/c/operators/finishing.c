/* Chosen tiles lie scattered, so they are copied side by side, a few at a time, while the next ones are fetched. */
#include "operators/finishing.h"

enum { GATHERED_ROWS = 16 };

static int64_t act_bytes(const struct lc_step *step) {
    return (int64_t)lc_matmul_of(step)->act_size(lc_result(step)->ne[1], lc_result(step)->src[0]->ne[0]);
}

int64_t lc_finishing_bytes(const struct lc_step *step) {
    return act_bytes(step) + GATHERED_ROWS * (int64_t)lc_result(step)->src[0]->nb[1];
}

void lc_begin_finishing(const struct lc_finishing *chosen) {
    const tensor *x = lc_result(chosen->step)->src[1];
    const int64_t stride = (int64_t)(x->nb[1] / sizeof(float));
    lc_quantize(lc_matmul_of(chosen->step), chosen->memory, x->data, stride, NULL, x->ne[1], x->ne[0]);
}

static void copy_ahead(char *to, const char *from, const char *next, int64_t size) {
    int64_t at = 0;
    for (; at + 64 <= size; at += 64) __builtin_prefetch(next + at, 0, 2), memcpy(to + at, from + at, 64);
    __builtin_prefetch(next + at, 0, 2), __builtin_prefetch(next + size - 1, 0, 2);
    memcpy(to + at, from + at, (size_t)(size - at));
}

void lc_finish_tiles(const struct lc_finishing *chosen) {
    matmul_kernel *code = lc_matmul_of(chosen->step);
    const tensor *node = lc_result(chosen->step), *weights = node->src[0];
    const char *matrix = chosen->step->weights.bytes, *gathered = chosen->memory + act_bytes(chosen->step);
    const int64_t tile_rows = code->tile_rows, most = GATHERED_ROWS / tile_rows, rows = lc_tiled_rows(weights, code);
    const int64_t high = tile_rows * lc_high_row_bytes(weights, code), low = tile_rows * weights->nb[1] - high;
    struct layoutc_access access = code->access;
    access.streams = most, access.prefetch = 0;
    for (int64_t first = 0; first < chosen->count; first += most) {
        const int64_t count = MIN(most, chosen->count - first);
        for (int64_t i = 0; i < count; i++) {
            const int64_t row = chosen->firsts[first + i];
            const int64_t later = chosen->firsts[MIN(first + i + most, chosen->count - 1)];
            const struct lc_tiles to = lc_tiles_at(weights, code, gathered, GATHERED_ROWS, i * tile_rows);
            const struct lc_tiles from = lc_tiles_at(weights, code, matrix, rows, row);
            const struct lc_tiles next = lc_tiles_at(weights, code, matrix, rows, later);
            copy_ahead(to.high, from.high, next.high, high);
            copy_ahead(to.low, from.low, next.low, low);
        }
        const struct lc_tiles tiles = lc_tiles_at(weights, code, gathered, GATHERED_ROWS, 0);
        code->planes->matmul_as(chosen->results + first * tile_rows, chosen->stride, NULL, tiles.high, tiles.low,
                                chosen->memory, count * tile_rows, node->ne[1], weights->ne[0], &access, NULL);
    }
}

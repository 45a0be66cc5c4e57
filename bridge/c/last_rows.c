/* They are few beside a matrix that is worth interleaving, so they go through the same kernel, by way of a copy. */
#include "last_rows.h"

#include <stdlib.h>

static size_t group_bytes(const tensor *weights, kernel *code) { return weights->nb[1] * (size_t)code->tile_rows; }

/* A whole group, filled up with zeros, and at least `spare` bytes at lc_round_up of its size. The caller frees it. */
static char *packed(const tensor *weights, kernel *code, const char *matrix, size_t spare) {
    size_t size = group_bytes(weights, code), tiled = (size_t)lc_tiled_rows(weights, code);
    char *tiles = calloc(lc_round_up(size) + MAX(size, spare) + 1, 1);
    if (!tiles) lc_stop("there is no memory left to multiply by tensor '%s'", weights->name);
    char *plain = tiles + lc_round_up(size);
    memcpy(plain, matrix + tiled * weights->nb[1], ((size_t)weights->ne[1] - tiled) * weights->nb[1]);
    code->pack(tiles, plain, code->tile_rows, weights->ne[0]);
    return tiles;
}

void lc_multiply_last_rows(const tensor *weights, kernel *code, const struct lc_part *part, const void *act,
                           char *scratch) {
    int64_t rows = weights->ne[1], tiled = lc_tiled_rows(weights, code), tile_rows = code->tile_rows;
    char *tiles = packed(weights, code, part->weights, (size_t)(part->tokens * tile_rows) * sizeof(float));
    float *results = (float *)(tiles + lc_round_up(group_bytes(weights, code)));
    lc_matmul(code, results, tile_rows, NULL, tiles, act, tile_rows, part->tokens, weights->ne[0], &code->access, scratch);
    for (int64_t token = 0; token < part->tokens; token++)
        memcpy(part->y + (part->y_index ? part->y_index[token] : token) * rows + tiled, results + token * tile_rows,
               (size_t)(rows - tiled) * sizeof(float));
    free(tiles);
}

void lc_look_up_last_row(float *y, const tensor *weights, kernel *code, const char *matrix, int64_t row) {
    char *tiles = packed(weights, code, matrix, 0);
    code->dequantize_row(y, tiles, row % code->tile_rows, weights->ne[0]);
    free(tiles);
}

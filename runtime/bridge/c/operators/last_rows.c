/* These stay in source order. They are few beside a matrix that is worth interleaving, so they go through the same
   kernel, by way of a copy that zeros fill up to a whole tile. */
#include "operators/product.h"

static int64_t tile_bytes(const tensor *weights, matmul_kernel *code) {
    return ROUND_UP((int64_t)weights->nb[1] * code->tile_rows, ALIGNMENT);
}

int64_t lc_last_rows_bytes(const tensor *weights, matmul_kernel *code) {
    return lc_tiled_rows(weights, code) < weights->ne[1] ? 2 * tile_bytes(weights, code) : 0;
}

const char *lc_pack_last_rows(const tensor *weights, matmul_kernel *code, const char *matrix, char *scratch) {
    const int64_t tiled = lc_tiled_rows(weights, code), size = tile_bytes(weights, code);
    char *plain = memset(scratch + size, 0, (size_t)size);
    memcpy(plain, matrix + tiled * weights->nb[1], (size_t)(weights->ne[1] - tiled) * weights->nb[1]);
    code->pack(scratch, plain, code->tile_rows, weights->ne[0]);
    return scratch;
}

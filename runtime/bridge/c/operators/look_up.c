/* ggml_get_rows, on an interleaved table. */
#include <inttypes.h>

#include "operators/product.h"

static bool match(struct lc_step *step) {
    step->weights = lc_interleaved_weights(lc_result(step)->src[0]);
    matmul_kernel *code = step->weights.code;
    if (code) step->code = &code->descriptor;
    return code && lc_has_float_rows(lc_result(step));
}

static struct layoutc_scratch scratch(const struct lc_step *step) {
    return (struct layoutc_scratch){.own = lc_last_rows_bytes(lc_result(step)->src[0], lc_matmul_of(step))};
}

static void run(const struct lc_step *step, const struct layoutc_team *team) {
    matmul_kernel *code = lc_matmul_of(step);
    const tensor *node = lc_result(step), *table = node->src[0], *ids = node->src[1];
    const struct layoutc_range share = lc_own_share(team, lc_row_count(node));
    for (int64_t i = share.first; i < share.end; i++) {
        const int64_t i1 = i / ids->ne[0] % ids->ne[1], i2 = i / ids->ne[0] / ids->ne[1];
        const int32_t row = lc_id(ids, i % ids->ne[0], i1, i2);
        if (row < 0 || row >= table->ne[1])
            lc_stop("the program looks up row %" PRId32 " of tensor '%s', which has %" PRId64 " rows; check its input",
                    row, table->name, table->ne[1]);
        const char *matrix = lc_matrix(step, i1, i2);
        float *y = (float *)lc_nth_row(node, i);
        int64_t rows = lc_tiled_rows(table, code), place = row;
        if (row >= rows)
            matrix = lc_pack_last_rows(table, code, matrix, team->own), place -= rows, rows = code->tile_rows;
        const struct lc_tiles tiles = lc_tiles_at(table, code, matrix, rows, 0);
        if (code->planes) code->planes->dequantize_row(y, tiles.high, tiles.low, place, node->ne[0]);
        else code->dequantize_row(y, matrix, place, node->ne[0]);
    }
}

const struct lc_operator lc_look_up = {
    .first_ops = "GET_ROWS ", .takes_weights = true, .match = match, .scratch = scratch, .run = run};

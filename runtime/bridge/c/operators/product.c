/* Multiplies a product's slices, on the rows that the scheduler gives each thread. */
#include "operators/product.h"

bool lc_match_product(struct lc_step *step, int64_t tokens, int64_t batch) {
    const tensor *weights = lc_result(step)->src[0];
    step->weights = lc_weights_of(lc_result(step), batch);
    if (!step->weights.code) return false;
    matmul_kernel *code = layoutc_kernel_for(step->weights.code, batch, lc_is_fast());
    step->code = &code->descriptor;
    step->trial = (struct lc_trial){.code = code, .k = weights->ne[0], .rows = weights->ne[1],
                                    .matrices = weights->ne[2] * weights->ne[3], .tokens = tokens};
    return true;
}

/* Only whole register tiles of a large batch are rounded, so smaller tiles would make results depend on the threads. */
struct lc_product_shape lc_shape_of(const struct lc_step *step, int threads) {
    const tensor *weights = lc_result(step)->src[0];
    matmul_kernel *code = lc_matmul_of(step), *exact = step->weights.code;
    return (struct lc_product_shape){
        .rows = weights->ne[1], .row_bytes = MAX((int64_t)weights->nb[1], 1),
        .row_step = code->row_step, .token_step = code->token_step,
        .fewest_rows = code == exact && code->tile_rows > 1 ? code->tile_rows : code->row_step,
        .fewest_tokens = code == exact ? code->token_step : MAX(exact->fewest_rounded, exact->fewest_batched),
        .threads = threads, .is_numa = lc_is_numa(),
    };
}

/* Offsets into a thread's scratch memory, which starts with the kernel's panel. */
struct memory {
    int64_t act, last_rows, last_results, end;
};

static struct memory lay_out(const struct lc_step *step, int64_t tokens) {
    const tensor *weights = lc_result(step)->src[0];
    matmul_kernel *code = lc_matmul_of(step);
    const int64_t last_rows_bytes = lc_last_rows_bytes(weights, code);
    struct memory memory = {.act = ROUND_UP(code->scratch_bytes, ALIGNMENT)};
    memory.last_rows = memory.act + (step->input.bytes ? 0 : (int64_t)code->act_size(tokens, weights->ne[0]));
    memory.last_results = memory.last_rows + last_rows_bytes;
    memory.end = memory.last_results + (last_rows_bytes ? tokens * code->tile_rows * (int64_t)sizeof(float) : 0);
    return memory;
}

struct layoutc_scratch lc_product_scratch(const struct lc_step *step, int64_t tokens) {
    return (struct layoutc_scratch){.own = MAX(lay_out(step, tokens).end, lc_quantising_bytes(step))};
}

struct worker {
    const tensor *weights;
    matmul_kernel *code;
    struct layoutc_access access;
    char *scratch;
    struct memory memory;
    const float *quantised; /* what its own activations hold */
};

static void call_kernel(const struct worker *worker, float *y, int64_t y_stride, const int64_t *y_index,
                        struct lc_tiles w, const void *act, int64_t rows, int64_t tokens) {
    matmul_kernel *code = worker->code;
    const int64_t k = worker->weights->ne[0];
    if (code->planes)
        code->planes->matmul_as(y, y_stride, y_index, w.high, w.low, act, rows, tokens, k, &worker->access,
                                worker->scratch);
    else if (code->matmul_as)
        code->matmul_as(y, y_stride, y_index, w.high, act, rows, tokens, k, &worker->access, worker->scratch);
    else code->matmul(y, y_stride, y_index, w.high, act, rows, tokens, k);
}

static void multiply_last_rows(const struct worker *worker, const struct lc_slice *slice, const void *act) {
    const int64_t rows = worker->weights->ne[1], tiled = lc_tiled_rows(worker->weights, worker->code);
    const int64_t tile_rows = worker->code->tile_rows;
    char *room = worker->scratch + worker->memory.last_rows;
    float *results = (float *)(worker->scratch + worker->memory.last_results);
    const char *tile = lc_pack_last_rows(worker->weights, worker->code, slice->weights, room);
    const struct lc_tiles tiles = lc_tiles_at(worker->weights, worker->code, tile, tile_rows, 0);
    call_kernel(worker, results, tile_rows, NULL, tiles, act, tile_rows, slice->tokens);
    for (int64_t token = 0; token < slice->tokens; token++)
        memcpy(slice->y + (slice->y_index ? slice->y_index[token] : token) * rows + tiled, results + token * tile_rows,
               (size_t)(rows - tiled) * sizeof(float));
}

static void multiply_rows(struct worker *worker, const struct lc_slice *slice, struct layoutc_range rows) {
    const tensor *weights = worker->weights;
    const int64_t all_tiled = lc_tiled_rows(weights, worker->code), tiled = MIN(rows.end, all_tiled);
    const struct lc_tiles tiles = lc_tiles_at(weights, worker->code, slice->weights, all_tiled, rows.first);
    char *own_act = worker->scratch + worker->memory.act;
    if (!slice->act && worker->quantised != slice->x) {
        for (int ahead = 0; ahead < 512; ahead += 64) __builtin_prefetch(tiles.high + ahead); /* arrives meanwhile */
        lc_quantize(worker->code, own_act, slice->x, slice->x_stride, NULL, slice->tokens, weights->ne[0]);
        worker->quantised = slice->x;
    }
    const void *act = slice->act ? slice->act : own_act;
    call_kernel(worker, slice->y + rows.first, weights->ne[1], slice->y_index, tiles, act, tiled - rows.first,
                slice->tokens);
    if (tiled < rows.end) multiply_last_rows(worker, slice, act);
}

void lc_multiply_rows(const struct lc_step *step, char *scratch, const struct lc_slice *slice,
                      struct layoutc_range rows) {
    matmul_kernel *code = lc_matmul_of(step);
    struct worker worker = {lc_result(step)->src[0], code, code->access, scratch, lay_out(step, slice->tokens), NULL};
    multiply_rows(&worker, slice, rows);
}

static struct lc_slice_place place_of(const struct lc_slice *slice, int64_t index) {
    return (struct lc_slice_place){index, slice->tokens_before, slice->tokens};
}

/* By bisection, so that a thread meets only the slices in its chunk. Under NUMA, that is some rows of every one. */
static int64_t first_slice_in(struct layoutc_range chunk, const struct lc_step *step, const struct lc_slices *slices,
                              const struct lc_schedule *schedule) {
    int64_t low = 0, high = slices->count - 1;
    while (low < high) {
        const int64_t middle = (low + high) / 2;
        const struct lc_slice slice = slices->slice(step, slices, middle);
        if (lc_slice_extent(schedule, place_of(&slice, middle)).end > chunk.first) high = middle;
        else low = middle + 1;
    }
    return low;
}

void lc_multiply(const struct lc_step *step, const struct layoutc_team *team, const struct lc_slices *slices) {
    if (slices->count == 0) return;
    const struct lc_schedule schedule = lc_schedule(&slices->shape, slices->tile, slices->count);
    struct worker worker = {lc_result(step)->src[0], lc_matmul_of(step), lc_begin_trial(&step->trial, team->thread),
                            team->own, lay_out(step, slices->shape.most_tokens), NULL};
    int64_t cost = 0;
    struct layoutc_range chunk;
    for (struct layoutc_cursor cursor = {0}; layoutc_next_chunk(&schedule.work, team, &cursor, &chunk);)
        for (int64_t index = first_slice_in(chunk, step, slices, &schedule); index < slices->count; index++) {
            const struct lc_slice slice = slices->slice(step, slices, index);
            if (lc_slice_extent(&schedule, place_of(&slice, index)).first >= chunk.end) break;
            const struct layoutc_range rows = lc_rows_in_chunk(&schedule, place_of(&slice, index), chunk);
            if (rows.first == rows.end || !slice.weights) continue;
            multiply_rows(&worker, &slice, rows);
            cost += lc_cost(rows.end - rows.first, slice.tokens);
        }
    lc_end_trial(&step->trial, team->thread, cost);
}

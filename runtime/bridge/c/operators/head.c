/* A model's head under LAYOUTC_FAST_HEAD. It scores every row by its high plane, and finishes the rows that may matter:
   first the likely ones, and then any that could still be among the best. docs/architecture.md has the method. */
#include "operators/best.h"
#include "operators/finishing.h"

/* Segments go to the threads in turn, as likely tokens lie together. The rows after the last one are always exact. */
enum { SEGMENT_ROWS = 512, ROW_STEP = 64 };

struct record {
    _Alignas(ALIGNMENT) float sums[LAYOUTC_RECORD_FLOATS];
    int32_t finished_rows;
};

/* What the thread of a token's number finds out about it, for all. */
struct verdict {
    _Alignas(CACHE_LINE) float threshold;
    float least; /* of the best results so far */
    float line[LAYOUTC_LINE_FLOATS];
};

/* One thread's view of the step. Without memory, it only counts the bytes. */
struct head {
    const struct lc_step *step;
    const struct layoutc_team *team;
    struct lc_planes *planes;
    const float *variances;
    int64_t rows, segments, tokens, tile_rows;
    /* Shared. */
    struct verdict *verdicts;
    struct lc_best *bests;  /* [token][thread] */
    struct record *records; /* [token][segment] */
    /* Its own. */
    char *coarse_act;
    float (*buffers)[SEGMENT_ROWS];
    struct lc_finishing likely;
    struct layoutc_scratch bytes;
};

static void *take(char *memory, int64_t *used, int64_t count, size_t size) {
    const int64_t start = ROUND_UP(*used, CACHE_LINE);
    *used = start + count * (int64_t)size;
    return memory ? memory + start : NULL;
}

static struct head lay_out(const struct lc_step *step, const struct layoutc_team *team) {
    const tensor *node = lc_result(step), *weights = node->src[0];
    struct head head = {step, team, step->planes, lc_variances(weights, step->weights.bytes),
                        .rows = node->ne[0] / ROW_STEP * ROW_STEP, .tokens = node->ne[1],
                        .tile_rows = lc_matmul_of(step)->tile_rows, .bytes = lc_product_scratch(step, node->ne[1])};
    head.segments = CEIL_DIV(head.rows, SEGMENT_ROWS);
    int64_t *shared = &head.bytes.shared, *own = &head.bytes.own;
    head.verdicts = take(team->shared, shared, head.tokens, sizeof *head.verdicts);
    head.bests = take(team->shared, shared, head.tokens * step->threads, sizeof *head.bests);
    head.records = take(team->shared, shared, head.tokens * head.segments, sizeof *head.records);
    head.coarse_act = take(team->own, own, 1, head.planes->code.coarse->act_size(head.tokens, weights->ne[0]));
    head.buffers = take(team->own, own, 3, sizeof *head.buffers);
    /* Each thread has room to finish all its segments. */
    const int64_t all = (head.segments + step->threads) * SEGMENT_ROWS;
    const int64_t share = CEIL_DIV(head.segments, team->threads) * SEGMENT_ROWS;
    int32_t *firsts = take(team->shared, shared, all / head.tile_rows, sizeof *firsts);
    float *results = take(team->shared, shared, all * head.tokens, sizeof *results);
    if (team->shared)
        head.likely = (struct lc_finishing){step, firsts + team->thread * share / head.tile_rows, .stride = share,
                                            .results = results + team->thread * share * head.tokens};
    head.likely.memory = take(team->own, own, lc_finishing_bytes(step), 1);
    return head;
}

static struct layoutc_scratch scratch(const struct lc_step *step) {
    return lay_out(step, &(struct layoutc_team){.threads = step->threads}).bytes;
}

static bool match(struct lc_step *step) {
    const tensor *node = lc_result(step), *weights = node->src[0];
    const int64_t tokens = lc_row_count(node);
    if (node != step->graph->logits.head || tokens != node->ne[1]) return false;
    /* The one token that ends a prompt, or the few that end a chunk of perplexity, would save nothing to speak of. */
    if (MAX(tokens, step->graph->first_tokens) > LC_HEAD_TOKENS) return false;
    if (!(step->planes = lc_planes_of(weights)) || !lc_match_product(step, tokens, tokens)) return false;
    step->trial.code = step->planes->code.coarse;
    return lc_begin_reading(step->planes, weights, tokens);
}

static float *results_of(const struct head *head, int64_t token) {
    return (float *)lc_row(lc_result(head->step), token, 0, 0);
}

static struct layoutc_range rows_of(const struct head *head, int64_t segment) {
    return (struct layoutc_range){segment * SEGMENT_ROWS, MIN((segment + 1) * SEGMENT_ROWS, head->rows)};
}

static struct lc_best *own_best(const struct head *head, int64_t token) {
    return &head->bests[token * head->team->threads + head->team->thread];
}

static struct record *record_of(const struct head *head, int64_t token, int64_t segment) {
    return &head->records[token * head->segments + segment];
}

static void score(const struct head *head) {
    const struct lc_step *step = head->step;
    const tensor *node = lc_result(step), *x = node->src[1];
    matmul_kernel *coarse = head->planes->code.coarse;
    const int64_t x_stride = (int64_t)(x->nb[1] / sizeof(float));
    lc_quantize(coarse, head->coarse_act, x->data, x_stride, NULL, head->tokens, x->ne[0]);
    if (head->team->thread == head->team->threads - 1 && head->rows < node->ne[0]) {
        const struct lc_slice all = {0, head->tokens, step->weights.bytes, .x = x->data, x_stride, node->data};
        lc_multiply_rows(step, head->team->own, &all, (struct layoutc_range){head->rows, node->ne[0]});
    }
    const struct lc_product_shape shape = {
        .rows = head->rows, .row_bytes = lc_high_row_bytes(node->src[0], lc_matmul_of(step)), .matrices = 1,
        .tokens = head->tokens, .most_tokens = head->tokens, .threads = head->team->threads, .is_numa = lc_is_numa()};
    const struct lc_schedule schedule = lc_schedule(&shape, (struct lc_tile){ROW_STEP, head->tokens}, 1);
    const struct lc_slice_place only_slice = {.tokens = head->tokens};
    const struct layoutc_access access = lc_begin_trial(&step->trial, head->team->thread);
    int64_t cost = 0;
    struct layoutc_range chunk;
    for (struct layoutc_cursor cursor = {0}; layoutc_next_chunk(&schedule.work, head->team, &cursor, &chunk);) {
        const struct layoutc_range rows = lc_rows_in_chunk(&schedule, only_slice, chunk);
        coarse->matmul_as(results_of(head, 0) + rows.first, node->ne[0], NULL,
                          step->weights.bytes + rows.first * shape.row_bytes, head->coarse_act, rows.end - rows.first,
                          head->tokens, x->ne[0], &access, NULL);
        cost += rows.end - rows.first;
    }
    lc_end_trial(&step->trial, head->team->thread, cost);
}

static void weigh(const struct head *head) {
    const struct lc_logits *logits = &head->step->graph->logits;
    for (int64_t token = 0; token < head->tokens; token++) lc_clear_best(own_best(head, token));
    for (int64_t segment = head->team->thread; segment < head->segments; segment += head->team->threads) {
        const struct layoutc_range rows = rows_of(head, segment);
        for (int64_t token = 0; token < head->tokens; token++) {
            const float *coarse = results_of(head, token) + rows.first;
            head->planes->choosing->weigh((uint8_t *)record_of(head, token, segment), (const uint8_t *)coarse,
                                          (const uint8_t *)(head->variances + rows.first), rows.end - rows.first,
                                          logits->slope, logits->cap);
            lc_add_to_best(own_best(head, token), coarse, rows.end - rows.first);
        }
    }
}

static float least_of_all(const struct head *head, int64_t token) {
    struct lc_best *bests = &head->bests[token * head->team->threads];
    for (int thread = 1; thread < head->team->threads; thread++) lc_add_to_best(bests, bests[thread].values, LC_BEST);
    return lc_least_of(bests);
}

/* A NaN anywhere makes it one, and then every row is finished. */
static void find_threshold(const struct head *head, int64_t token) {
    const tensor *x = lc_result(head->step)->src[1];
    const struct lc_logits *logits = &head->step->graph->logits;
    struct verdict *verdict = &head->verdicts[token];
    head->planes->choosing->threshold((uint8_t *)&verdict->threshold, (const uint8_t *)record_of(head, token, 0),
                                      sizeof(struct record), head->segments, head->rows,
                                      (const uint8_t *)lc_row(x, token, 0, 0), x->ne[0], logits->slope, logits->cap);
    const float least = least_of_all(head, token);
    if (least < verdict->threshold) verdict->threshold = least;
}

/* Sets the flag of each tile in which a value is not below the bound. */
static void flag_tiles(const struct head *head, bool *flags, const float *values, int64_t count, float bound) {
    const int row_bits = __builtin_ctzll((uint64_t)head->tile_rows);
    for (int64_t first = 0; first < count; first += LC_SCANNED) {
        if (lc_all_below(values + first, LC_SCANNED, bound)) continue;
        for (int64_t i = first; i < first + LC_SCANNED; i++) flags[i >> row_bits] |= !(values[i] < bound);
    }
}

static void list_tiles(const struct head *head, struct lc_finishing *chosen, const bool *flags, int64_t first_row) {
    const int64_t count = SEGMENT_ROWS / head->tile_rows;
    for (const bool *flag = flags; (flag = memchr(flag, true, (size_t)(flags + count - flag))); flag++)
        chosen->firsts[chosen->count++] = (int32_t)(first_row + (flag - flags) * head->tile_rows);
}

/* The tiles from `first` on that lie in that segment. */
static struct layoutc_range tiles_in(const struct lc_finishing *chosen, int64_t first, int64_t segment) {
    struct layoutc_range tiles = {first, first};
    while (tiles.end < chosen->count && chosen->firsts[tiles.end] / SEGMENT_ROWS == segment) tiles.end++;
    return tiles;
}

static void gather(const struct head *head, float *to, const float *all, struct layoutc_range tiles) {
    for (int64_t tile = tiles.first; tile < tiles.end; tile++, to += head->tile_rows)
        memcpy(to, all + head->likely.firsts[tile], (size_t)head->tile_rows * sizeof *to);
}

static void compare(const struct head *head, int64_t token) {
    const float centre = head->verdicts[token].threshold;
    const float *results = head->likely.results + token * head->likely.stride;
    float *exact = head->buffers[0], *coarse = head->buffers[1], *variances = head->buffers[2];
    struct layoutc_range tiles = {0};
    for (int64_t segment = head->team->thread; segment < head->segments; segment += head->team->threads) {
        tiles = tiles_in(&head->likely, tiles.end, segment);
        int64_t count = (tiles.end - tiles.first) * head->tile_rows;
        struct record *record = record_of(head, token, segment);
        record->finished_rows = (int32_t)count;
        memcpy(exact, results + tiles.first * head->tile_rows, (size_t)count * sizeof *exact);
        gather(head, coarse, results_of(head, token), tiles);
        gather(head, variances, head->variances, tiles);
        for (; count % LAYOUTC_OPERATOR_STEP; count++) exact[count] = coarse[count] = centre, variances[count] = 0;
        head->planes->choosing->compare((uint8_t *)record, (const uint8_t *)exact, (const uint8_t *)coarse,
                                        (const uint8_t *)variances, count, centre);
    }
    lc_clear_best(own_best(head, token));
    lc_add_to_best(own_best(head, token), results, head->likely.count * head->tile_rows);
}

static void finish_likely(struct head *head) {
    for (int64_t segment = head->team->thread; segment < head->segments; segment += head->team->threads) {
        const struct layoutc_range rows = rows_of(head, segment);
        bool flags[SEGMENT_ROWS] = {0};
        for (int64_t token = 0; token < head->tokens; token++)
            flag_tiles(head, flags, results_of(head, token) + rows.first, rows.end - rows.first,
                       head->verdicts[token].threshold);
        list_tiles(head, &head->likely, flags, rows.first);
    }
    lc_begin_finishing(&head->likely);
    lc_finish_tiles(&head->likely);
    for (int64_t token = 0; token < head->tokens; token++) compare(head, token);
}

static void fit(const struct head *head, int64_t token) {
    int64_t count = 0;
    for (int64_t segment = 0; segment < head->segments; segment++)
        count += record_of(head, token, segment)->finished_rows;
    head->planes->choosing->fit((uint8_t *)head->verdicts[token].line, (const uint8_t *)record_of(head, token, 0),
                                sizeof(struct record), head->segments, count);
    head->verdicts[token].least = least_of_all(head, token);
}

static void finish_close(struct head *head) {
    const struct lc_finishing *likely = &head->likely;
    struct lc_finishing close = *likely;
    close.firsts += likely->count, close.results += likely->count * head->tile_rows, close.count = 0;
    struct layoutc_range done = {0};
    for (int64_t segment = head->team->thread; segment < head->segments; segment += head->team->threads) {
        const struct layoutc_range rows = rows_of(head, segment);
        bool flags[SEGMENT_ROWS] = {0};
        for (int64_t token = 0; token < head->tokens; token++) {
            const struct verdict *verdict = &head->verdicts[token];
            float *margins = head->buffers[0];
            head->planes->choosing->correct((uint8_t *)(results_of(head, token) + rows.first), (uint8_t *)margins,
                                            (const uint8_t *)(head->variances + rows.first), rows.end - rows.first,
                                            (const uint8_t *)verdict->line, verdict->threshold, verdict->least);
            flag_tiles(head, flags, margins, rows.end - rows.first, 0);
        }
        done = tiles_in(likely, done.end, segment);
        for (int64_t tile = done.first; tile < done.end; tile++)
            flags[(likely->firsts[tile] - rows.first) / head->tile_rows] = false;
        list_tiles(head, &close, flags, rows.first);
    }
    lc_finish_tiles(&close);
    head->likely.count += close.count;
}

static void write_finished(const struct head *head) {
    const struct lc_finishing *all = &head->likely;
    for (int64_t token = 0; token < head->tokens; token++) {
        const float *exact = all->results + token * all->stride;
        for (int64_t tile = 0; tile < all->count; tile++, exact += head->tile_rows)
            memcpy(results_of(head, token) + all->firsts[tile], exact, (size_t)head->tile_rows * sizeof *exact);
    }
    const tensor *weights = lc_result(head->step)->src[0];
    int64_t bytes = all->count * head->tile_rows * (int64_t)weights->nb[1];
    if (head->team->thread == 0)
        bytes += head->rows * (lc_high_row_bytes(weights, lc_matmul_of(head->step)) + (int64_t)sizeof(float)) +
                 (weights->ne[1] - head->rows) * (int64_t)weights->nb[1];
    lc_count_reading(head->planes, head->tokens, bytes);
}

static void for_each_token(const struct head *head, void (*judge)(const struct head *, int64_t)) {
    head->team->barrier(head->team);
    for (int64_t token = head->team->thread; token < head->tokens; token += head->team->threads) judge(head, token);
    head->team->barrier(head->team);
}

static void run(const struct lc_step *step, const struct layoutc_team *team) {
    struct head head = lay_out(step, team);
    score(&head);
    team->barrier(team);
    weigh(&head);
    for_each_token(&head, find_threshold);
    finish_likely(&head);
    for_each_token(&head, fit);
    finish_close(&head);
    write_finished(&head);
}

const struct lc_operator lc_output_head = {
    .first_ops = "MUL_MAT ", .takes_weights = true, .match = match, .scratch = scratch, .run = run};

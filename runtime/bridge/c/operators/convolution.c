/* A recurrent block joins each channel's history to its new values, stores the end of that as the next history, and
   convolves it, perhaps with a bias and SiLU. This does it all at the place of the join, which is never made.

   For rollback, a graph stores several histories, from a view of the join's last columns. Then only those are made. */
#include "operators/states.h"

enum { STEP = LAYOUTC_OPERATOR_STEP };

/* The join's sources are [sequence][channel][time], and the second is a transposed view. */
static bool is_join(const tensor *node) {
    const tensor *history = node->src[0], *x = node->src[1];
    return history->ne[0] + 1 >= LAYOUTC_FEWEST_TAPS && history->ne[0] < LAYOUTC_MOST_TAPS && lc_has_only(node, 0, 2) &&
           lc_is_dense(node) && node->ne[1] % STEP == 0 && node->ne[3] == 1 && x->ne[0] > 0 && x->type == TYPE_F32 &&
           x->nb[1] == sizeof(float);
}

/* From the step's place to that one. */
static bool is_constant(const struct lc_step *step, const tensor *any, int64_t width, int64_t rows, int place) {
    return lc_root(any)->op == OP_NONE && lc_is_dense(any) && any->ne[0] == width && lc_row_count(any) == rows &&
           lc_can_move(step->graph, lc_region_of(any, false), lc_place(step), place);
}

static bool is_next_history(const tensor *view, const tensor *join) {
    return view->view_offs == (size_t)join->src[1]->ne[0] * sizeof(float) && view->type == TYPE_F32 &&
           !memcmp(view->ne, join->src[0]->ne, sizeof view->ne) && !memcmp(view->nb, join->nb, 3 * sizeof *view->nb);
}

/* Takes the node after that place if it is that op, and works in place on the one before. */
static bool take_next(struct lc_step *step, int *place, const char *op, int sources) {
    struct lc_graph *graph = step->graph;
    if (*place + 1 == graph->node_count) return false;
    const tensor *last = graph->nodes[*place], *next = graph->nodes[*place + 1], *bias = next->src[1];
    if (next->src[0] != last || next->data != last->data || !lc_is_op(next, op) || !lc_has_only(next, 1, sources) ||
        !lc_has_no_other_reader(graph, *place, *place + 1, *place + 1))
        return false;
    if (bias && !is_constant(step, bias, last->ne[0], 1, *place)) return false;
    graph->roles[++*place] = TAKEN;
    return true;
}

/* The result's memory is the convolution's only from its own place on. Until then it may hold anything. */
static bool can_write_early(const struct lc_step *step, int place) {
    const tensor *y = step->graph->nodes[place], *x = step->nodes[0]->src[1];
    const bool is_in_place = y->data == x->data && y->nb[1] == x->nb[0] && y->nb[2] == x->nb[2];
    const struct lc_region written = lc_region_of(y, true);
    struct lc_region regions[3];
    for (int i = lc_state_regions(&step->states, regions); i-- > 0;)
        if (lc_conflict(&written, &regions[i])) return false;
    return (is_in_place || !lc_overlap(y, x)) && lc_can_move(step->graph, written, lc_place(step), place);
}

/* These two find the join's other reader, and give its place. */
static int find_store(struct lc_step *step) {
    const int store = lc_find_reader(step, "CPY");
    const tensor *join = step->nodes[0];
    const bool can_take = store != NOWHERE && is_next_history(step->graph->nodes[store]->src[0], join) &&
                          lc_can_take_store(step, store, join->src[0], &step->states.after);
    return can_take ? store : NOWHERE;
}

static int find_last_columns(struct lc_step *step, int end) {
    const tensor *join = step->nodes[0];
    int place = lc_place(step) + 1;
    while (place < end && step->graph->nodes[place]->view_src != join) place++;
    const tensor *view = step->graph->nodes[place];
    size_t last = view->view_offs;
    for (int d = 0; d < 4; d++) last += (size_t)(view->ne[d] - 1) * (view->nb[d] % join->nb[1]);
    if (place == end || !lc_is_view(view) || lc_is_empty(view) || last >= join->nb[1]) return NOWHERE;
    step->states.after = (struct lc_state_rows){0};
    step->convolution.joined = join->ne[0] - (int64_t)(view->view_offs / sizeof(float));
    return place;
}

static bool match(struct lc_step *step) {
    struct lc_graph *graph = step->graph;
    const tensor *join = step->nodes[0], *history = join->src[0];
    int place = lc_is_wanted() && is_join(join) ? lc_find_reader(step, "SSM_CONV") : NOWHERE;
    if (place == NOWHERE) return false;
    const tensor *node = graph->nodes[place];
    const int64_t bytes = history->ne[0] * join->ne[1] * (int64_t)sizeof(float);
    step->states = (struct lc_states){bytes, join->ne[2], .snapshots = 1};
    step->convolution = (struct lc_convolution){.weights = node->src[1]};
    const int store = find_store(step), reader = store == NOWHERE ? find_last_columns(step, place) : store;
    if (reader == NOWHERE || node->src[0] != join || !lc_has_only(node, 0, 2) || !lc_is_dense(node) ||
        !is_constant(step, node->src[1], history->ne[0] + 1, join->ne[1], place) ||
        !lc_state_rows_of(history, &step->states, &step->states.before) ||
        !lc_has_no_other_reader(graph, lc_place(step), reader, place))
        return false;
    const int gather = lc_read_through_gather(step, history);
    const bool is_early = can_write_early(step, place);
    if ((!is_early && store == NOWHERE) || !lc_float_kernel("operator", "rowwise") ||
        !(step->code = lc_float_kernel("operator", "convolution")))
        return false;

    if (gather != NOWHERE) graph->roles[gather] = TAKEN;
    if (store != NOWHERE) graph->roles[store] = TAKEN;
    graph->roles[place] = is_early ? TAKEN : STAGED;
    step->convolution.y = is_early ? node->data : join->data;
    if (take_next(step, &place, "ADD", 2)) step->convolution.bias = graph->nodes[place]->src[1];
    step->convolution.has_silu = take_next(step, &place, "SILU", 1);
    lc_explain("a short convolution and its history are fused");
    return true;
}

static int regions(const struct lc_step *step, struct lc_region *regions) {
    const struct lc_convolution *its = &step->convolution;
    const tensor *x = step->nodes[0]->src[1];
    int count = lc_state_regions(&step->states, regions);
    regions[count++] = lc_region_of(x, false);
    regions[count++] = lc_region_of(its->weights, false);
    if (its->bias) regions[count++] = lc_region_of(its->bias, false);
    if (its->joined) regions[count++] = lc_region_of(step->nodes[0], true);
    const int64_t y_bytes = lc_count(x->ne, 0, 4) * (int64_t)sizeof(float);
    regions[count++] = (struct lc_region){(uintptr_t)its->y, y_bytes, .is_written = true};
    return count;
}

static struct layoutc_scratch scratch(const struct lc_step *step) {
    enum { UNUSED_HISTORY = LAYOUTC_CONVOLVED_CHANNELS * LAYOUTC_MOST_TAPS * sizeof(float) };
    return (struct layoutc_scratch){lc_state_scratch(&step->states), LAYOUTC_CONVOLUTION_SCRATCH + UNUSED_HISTORY};
}

static void join_last_columns(const struct lc_step *step, const float *history, int64_t sequence, int64_t channel,
                              int64_t count) {
    const tensor *join = step->nodes[0], *x = join->src[1];
    const int64_t columns = join->ne[0], earlier = join->src[0]->ne[0];
    float *rows = (float *)lc_row(join, channel, sequence, 0);
    for (int64_t column = columns - step->convolution.joined; column < columns; column++) {
        const bool is_new = column >= earlier;
        const float *from = is_new ? (float *)(lc_row(x, channel, sequence, 0) + (column - earlier) * x->nb[0])
                                   : history + column;
        const int64_t stride = is_new ? 1 : earlier;
        for (int64_t i = 0; i < count; i++) rows[i * columns + column] = from[i * stride];
    }
}

static void convolve(const struct lc_step *step, const struct lc_state_rows *before, int64_t sequence, int64_t channel,
                     int64_t count, char *scratch) {
    const struct lc_convolution *its = &step->convolution;
    const tensor *x = step->nodes[0]->src[1];
    const int64_t tokens = x->ne[0], taps = its->weights->ne[0];
    const int64_t at = channel * (int64_t)sizeof(float), y_stride = x->ne[1] * (int64_t)sizeof(float);
    uint8_t *y = its->y + sequence * tokens * y_stride + at;
    const uint8_t *history = lc_state_of(before, sequence, 0) + at * (taps - 1);
    uint8_t *next_history = (uint8_t *)scratch + LAYOUTC_CONVOLUTION_SCRATCH;
    if (its->joined) join_last_columns(step, (const float *)history, sequence, channel, count);
    else next_history = lc_state_of(&step->states.after, sequence, 0) + at * (taps - 1);
    const uint8_t *bias = its->bias ? (uint8_t *)its->bias->data + at : NULL;
    ((const struct layoutc_convolution *)step->code)->convolve(
        y, y_stride, (uint8_t *)lc_row(x, channel, sequence, 0), (int64_t)x->nb[0], next_history, history,
        (uint8_t *)its->weights->data + at * taps, bias, count, tokens, taps, bias != NULL, its->has_silu,
        (uint8_t *)scratch);
}

static void run(const struct lc_step *step, const struct layoutc_team *team) {
    const struct lc_state_rows before = lc_ready_states(&step->states, team);
    const int64_t steps = step->nodes[0]->ne[1] / STEP, longest = LAYOUTC_CONVOLVED_CHANNELS / STEP;
    const struct layoutc_work work = {steps * step->states.sequences, longest / 2, longest, .multiple = 1};
    struct layoutc_range chunk;
    for (struct layoutc_cursor cursor = {0}; layoutc_next_chunk(&work, team, &cursor, &chunk);)
        for (int64_t at = chunk.first, count; at < chunk.end; at += count) {
            count = MIN(MIN(chunk.end - at, steps - at % steps), longest);
            convolve(step, &before, at / steps, at % steps * STEP, count * STEP, team->own);
        }
}

const struct lc_operator lc_convolution = {
    .first_ops = "CONCAT ", .match = match, .scratch = scratch, .run = run, .regions = regions};

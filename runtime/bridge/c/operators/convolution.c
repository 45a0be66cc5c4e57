/* A recurrent block joins each channel's history to its new values, stores the end of that as the next history, and
   convolves it, perhaps with a bias and SiLU. This does it all at the place of the join, which is never made. */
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
        !lc_can_skip(graph, *place, *place + 1, *place + 1, 0))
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

static bool match(struct lc_step *step) {
    struct lc_graph *graph = step->graph;
    const tensor *join = step->nodes[0], *history = join->src[0];
    if (!lc_is_wanted() || !is_join(join)) return false;
    int place = lc_find_reader(step, "SSM_CONV");
    const int own = lc_place(step), store = lc_find_reader(step, "CPY");
    if (place == NOWHERE || store == NOWHERE) return false;
    const tensor *node = graph->nodes[place], *weights = node->src[1];
    struct lc_states *states = &step->states;
    *states = (struct lc_states){history->ne[0] * join->ne[1] * (int64_t)sizeof(float), join->ne[2], .snapshots = 1};
    if (node->src[0] != join || !lc_has_only(node, 0, 2) || !lc_is_dense(node) ||
        !is_constant(step, weights, history->ne[0] + 1, join->ne[1], place) ||
        !is_next_history(graph->nodes[store]->src[0], join) || !lc_state_rows_of(history, states, &states->before) ||
        !lc_can_take_store(step, store, history, &states->after) || !lc_can_skip(graph, own, store, place, 0) ||
        !lc_float_kernel("operator", "rowwise") || !(step->code = lc_float_kernel("operator", "convolution")))
        return false;

    lc_take_gather(step, history);
    const bool is_early = can_write_early(step, place);
    graph->roles[store] = TAKEN;
    graph->roles[place] = is_early ? TAKEN : STAGED;
    step->convolution = (struct lc_convolution){weights, .y = is_early ? node->data : join->data};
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
    const int64_t y_bytes = lc_count(x->ne, 0, 4) * (int64_t)sizeof(float);
    regions[count++] = (struct lc_region){(uintptr_t)its->y, y_bytes, .is_written = true};
    return count;
}

static struct layoutc_scratch scratch(const struct lc_step *step) {
    return (struct layoutc_scratch){lc_state_scratch(&step->states), LAYOUTC_CONVOLUTION_SCRATCH};
}

static void convolve(const struct lc_step *step, const struct lc_state_rows *before, int64_t sequence, int64_t channel,
                     int64_t count, char *scratch) {
    const struct lc_convolution *its = &step->convolution;
    const tensor *x = step->nodes[0]->src[1];
    const int64_t tokens = x->ne[0], taps = its->weights->ne[0];
    const int64_t at = channel * (int64_t)sizeof(float), y_stride = x->ne[1] * (int64_t)sizeof(float);
    uint8_t *y = its->y + sequence * tokens * y_stride + at;
    uint8_t *next_history = lc_state_of(&step->states.after, sequence, 0) + at * (taps - 1);
    const uint8_t *history = lc_state_of(before, sequence, 0) + at * (taps - 1);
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

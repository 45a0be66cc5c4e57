/* A job takes some rows of one head of one sequence through all its tokens. */
#include "operators/recurrence.h"

enum { JOBS_A_THREAD = 4 };

static int64_t y_stride(const struct lc_recurrence *its) { return its->heads * its->rows * (int64_t)sizeof(float); }

static int64_t y_bytes(const struct lc_step *step) {
    return step->states.sequences * step->recurrence.tokens * y_stride(&step->recurrence);
}

/* The node's one parameter is how many snapshots it has room for. Older versions have none, and one snapshot. */
bool lc_match_recurrence(struct lc_step *step, int64_t sequences) {
    const struct lc_recurrence *its = &step->recurrence;
    const tensor *node = step->nodes[0];
    const int64_t room = MAX(node->op_params[0], 1), bytes = y_stride(its) * its->width;
    step->states = (struct lc_states){bytes, sequences, .snapshots = MIN(room, its->tokens)};
    step->states.after =
        (struct lc_state_rows){(uint8_t *)node->data + y_bytes(step), bytes, sequences * bytes, sequences, NULL};
    return lc_is_wanted() && its->tokens > 0 && its->width % LAYOUTC_OPERATOR_STEP == 0 && lc_is_dense(node) &&
           (int64_t)REAL(ggml_nbytes)(node) == y_bytes(step) + room * sequences * bytes;
}

/* The place of the next view that holds y alone, whose readers may stand anywhere. */
static int find_view_of_y(const struct lc_step *step) {
    const tensor *node;
    for (int distance = 1; distance < LC_REACH && (node = lc_later_node(step, distance)); distance++)
        if (node->view_src == step->nodes[0] && lc_is_view(node) &&
            (int64_t)(node->view_offs + REAL(ggml_nbytes)(node)) <= y_bytes(step))
            return lc_place(step) + distance;
    return NOWHERE;
}

/* Before the store, a graph gathers the states that are only to be moved. It does so even if it then moves none. */
static void drop_unread_gathers(const struct lc_step *step, int store) {
    struct lc_graph *graph = step->graph;
    for (int place = lc_place(step) + 1; place < store; place++) {
        const tensor *node = graph->nodes[place];
        if (lc_is_op(node, "GET_ROWS") && !lc_is_empty(node) && lc_has_float_rows(node->src[0]) &&
            graph->nodes[place + 1]->view_src == node && lc_is_empty(graph->nodes[place + 1]) &&
            lc_root(graph->nodes[store]) != node && lc_has_no_other_reader(graph, place, store, store))
            graph->roles[place] = DROPPED;
    }
}

void lc_take_state_store(struct lc_step *step, const tensor *state) {
    const int store = lc_find_reader(step, "CPY");
    if (store == NOWHERE) return;
    drop_unread_gathers(step, store);
    const tensor *copied = step->graph->nodes[store]->src[0];
    struct lc_state_rows after;
    if (copied->data != step->states.after.start || !lc_is_dense(copied) ||
        !lc_can_take_store(step, store, state, &after) ||
        !lc_has_no_other_reader(step->graph, lc_place(step), store, find_view_of_y(step)))
        return;
    step->graph->roles[store] = TAKEN;
    step->states.after = after;
    lc_explain("a recurrence and the store of its state are fused");
}

int lc_recurrence_regions(const struct lc_step *step, struct lc_region *regions) {
    const tensor *node = step->nodes[0];
    int count = lc_state_regions(&step->states, regions);
    for (int i = 0; i < MAX_SOURCES; i++)
        if (node->src[i]) regions[count++] = lc_region_of(node->src[i], false);
    regions[count] = lc_region_of(node, true);
    return count + 1;
}

/* Each job of a head makes the chunks' records again, so heads are divided only where threads would wait. */
static int64_t job_rows(const struct lc_step *step) {
    const struct lc_recurrence *its = &step->recurrence;
    const int64_t wanted = step->threads > 1 ? JOBS_A_THREAD * step->threads : 1;
    const int64_t rows = CEIL_DIV(its->rows, CEIL_DIV(wanted, its->heads * step->states.sequences));
    return MIN(ROUND_UP(rows, LAYOUTC_RECURRENT_ROWS), its->most_rows);
}

struct layoutc_scratch lc_recurrence_scratch(const struct lc_step *step) {
    const int64_t own = step->recurrence.scratch_bytes(job_rows(step), step->recurrence.width);
    return (struct layoutc_scratch){lc_state_scratch(&step->states), own};
}

/* The tokens up to the oldest snapshot go in one call, and each later one starts from the snapshot before it. */
static void run_job(const struct lc_step *step, const struct lc_state_rows *states, int64_t sequence, int64_t head,
                    struct layoutc_range rows, char *scratch) {
    const struct lc_recurrence *its = &step->recurrence;
    const struct lc_head in = its->head(step->nodes[0], sequence, head, rows.first);
    const int64_t row_offset = (head * its->rows + rows.first) * (int64_t)sizeof(float);
    const struct lc_by_token y = {(char *)step->nodes[0]->data + sequence * its->tokens * y_stride(its) + row_offset,
                                  y_stride(its)};
    const uint8_t *before = lc_state_of(states, sequence, 0) + row_offset * its->width;
    for (int64_t snapshot = step->states.snapshots - 1, first = 0; snapshot >= 0; snapshot--) {
        uint8_t *after = lc_state_of(&step->states.after, sequence, snapshot) + row_offset * its->width;
        const int64_t end = its->tokens - snapshot;
#define FROM_FIRST(each) (uint8_t *)each.start + first * each.stride, each.stride
        its->function(FROM_FIRST(y), FROM_FIRST(in.q), FROM_FIRST(in.k), FROM_FIRST(in.v), FROM_FIRST(in.gate),
                      FROM_FIRST(in.rate), after, before, rows.end - rows.first, its->width, end - first,
                      (uint8_t *)scratch);
        before = after, first = end;
    }
}

void lc_run_recurrence(const struct lc_step *step, const struct layoutc_team *team) {
    const struct lc_recurrence *its = &step->recurrence;
    const struct lc_state_rows before = lc_ready_states(&step->states, team);
    const int64_t rows = job_rows(step), jobs_a_head = CEIL_DIV(its->rows, rows);
    const int64_t jobs = step->states.sequences * its->heads * jobs_a_head;
    const struct layoutc_work work = {.length = jobs, .shortest = 1, .longest = jobs, .multiple = 1};
    struct layoutc_range chunk;
    for (struct layoutc_cursor cursor = {0}; layoutc_next_chunk(&work, team, &cursor, &chunk);)
        for (int64_t job = chunk.first; job < chunk.end; job++) {
            const int64_t head = job / jobs_a_head, first = job % jobs_a_head * rows;
            run_job(step, &before, head / its->heads, head % its->heads,
                    (struct layoutc_range){first, MIN(first + rows, its->rows)}, team->own);
        }
}

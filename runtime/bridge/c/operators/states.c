#include "operators/states.h"

#include <inttypes.h>

int lc_find_reader(const struct lc_step *step, const char *op) {
    const tensor *node;
    for (int distance = 1; distance < LC_REACH && (node = lc_later_node(step, distance)); distance++)
        if (node->src[0] && lc_root(node->src[0]) == step->nodes[0] && lc_is_computed(node) && lc_is_op(node, op))
            return lc_place(step) + distance;
    return NOWHERE;
}

bool lc_state_rows_of(const tensor *any, const struct lc_states *states, struct lc_state_rows *rows) {
    const int64_t floats = states->bytes / (int64_t)sizeof(float), *ne = any->ne;
    *rows =
        (struct lc_state_rows){any->data, states->bytes, states->bytes * states->sequences, .count = states->sequences};
    if (any->type != TYPE_F32 || lc_count(ne, 0, 4) != floats * states->sequences * states->snapshots) return false;
    if (lc_is_dense(any)) return true;
    int sequences_from = 1, snapshots_from = 1;
    while (sequences_from < 4 && lc_count(ne, 0, sequences_from) < floats) sequences_from++;
    while (snapshots_from < 4 && lc_count(ne, snapshots_from, 4) > states->snapshots) snapshots_from++;
    int64_t stride;
    return lc_count(ne, 0, sequences_from) == floats && lc_count(ne, snapshots_from, 4) == states->snapshots &&
           lc_stride_through(ne, any->nb, 0, sequences_from, &stride) && stride == sizeof(float) &&
           lc_stride_through(ne, any->nb, sequences_from, snapshots_from, &rows->stride) &&
           lc_stride_through(ne, any->nb, snapshots_from, 4, &rows->snapshot_stride);
}

static struct lc_region region_of(const struct lc_state_rows *rows, int64_t bytes, int64_t snapshots, bool is_written) {
    if (!rows->start) return (struct lc_region){0};
    bytes += (rows->count - 1) * rows->stride + (snapshots - 1) * rows->snapshot_stride;
    return (struct lc_region){(uintptr_t)rows->start, bytes, .is_written = is_written};
}

static bool has_another_source_in(const tensor *node, const tensor *state, struct lc_region region) {
    for (int i = 0; i < MAX_SOURCES; i++) {
        if (!node->src[i] || node->src[i] == state) continue;
        const struct lc_region source = lc_region_of(node->src[i], false);
        if (lc_conflict(&source, &region)) return true;
    }
    return false;
}

int lc_read_through_gather(struct lc_step *step, const tensor *state) {
    const struct lc_graph *graph = step->graph;
    const tensor *gather = lc_root(state), *cache = gather->src[0], *ids = gather->src[1];
    if (!lc_is_op(gather, "GET_ROWS") || !lc_has_only(gather, 0, 2) || state->data != gather->data ||
        !lc_is_dense(state) || (int64_t)gather->nb[1] != step->states.bytes || !lc_has_float_rows(cache) ||
        lc_row_count(cache) != cache->ne[1] || ids->nb[0] != sizeof(int32_t))
        return NOWHERE;
    const int own = lc_place(step);
    int place = own;
    while (place > MAX(own - LC_REACH, 0) && graph->nodes[place] != gather) place--;
    if (graph->nodes[place] != gather || graph->roles[place] != UNTAKEN ||
        has_another_source_in(step->nodes[0], state, lc_region_of(gather, true)) ||
        !lc_can_move(graph, lc_region_of(cache, false), place, own + 1) ||
        !lc_can_move(graph, lc_region_of(ids, false), place, own + 1) ||
        !lc_has_no_other_reader(graph, place, own, own))
        return NOWHERE;
    step->states.before = (struct lc_state_rows){cache->data, (int64_t)cache->nb[1], 0, cache->ne[1], ids->data};
    return place;
}

bool lc_can_take_store(const struct lc_step *step, int store, const tensor *state, struct lc_state_rows *after) {
    const tensor *node = step->nodes[0], *copy = step->graph->nodes[store];
    const struct lc_region written = lc_region_of(copy, true);
    return lc_has_only(copy, 0, 2) && lc_state_rows_of(copy, &step->states, after) && !lc_overlap(copy, node) &&
           !has_another_source_in(node, state, written) && lc_can_move(step->graph, written, lc_place(step), store);
}

int lc_state_regions(const struct lc_states *states, struct lc_region *regions) {
    const int64_t ids_bytes = states->sequences * (int64_t)sizeof(int32_t);
    regions[0] = region_of(&states->before, states->bytes, 1, false);
    regions[1] = region_of(&states->after, states->bytes, states->snapshots, true);
    regions[2] = (struct lc_region){(uintptr_t)states->before.ids, .bytes = ids_bytes};
    return states->before.ids ? 3 : 2;
}

/* Its pages are seldom touched. */
int64_t lc_state_scratch(const struct lc_states *states) {
    struct lc_region regions[3];
    lc_state_regions(states, regions);
    return lc_conflict(&regions[0], &regions[1]) ? states->sequences * states->bytes : 0;
}

/* As when new sequences all start from one cleared state, or a state moves to another cell. */
static bool is_overwritten_by_another(const struct lc_states *states, int64_t sequence) {
    const struct lc_state_rows *after = &states->after;
    const intptr_t read = (intptr_t)lc_state_of(&states->before, sequence, 0);
    for (int64_t snapshot = 0; snapshot < states->snapshots; snapshot++) {
        const int64_t offset = read - (intptr_t)lc_state_of(after, 0, snapshot);
        const int64_t end = (states->sequences - 1) * after->stride + states->bytes;
        if (offset > -states->bytes && offset < end && offset != sequence * after->stride) return true;
    }
    return false;
}

struct lc_state_rows lc_ready_states(const struct lc_states *states, const struct layoutc_team *team) {
    const struct lc_state_rows *before = &states->before;
    bool must_copy = false;
    for (int64_t sequence = 0; sequence < states->sequences; sequence++) {
        if (before->ids && (before->ids[sequence] < 0 || before->ids[sequence] >= before->count))
            lc_stop("the program asks for recurrent state %" PRId32 " of %" PRId64 "; check its input",
                    before->ids[sequence], before->count);
        must_copy = must_copy || (states->after.start && is_overwritten_by_another(states, sequence));
    }
    if (!must_copy || !lc_state_scratch(states)) return *before;
    const struct lc_state_rows copies = {(uint8_t *)team->shared, .stride = states->bytes};
    const struct layoutc_range share = lc_own_share(team, states->bytes);
    for (int64_t sequence = 0; sequence < states->sequences; sequence++)
        memcpy(lc_state_of(&copies, sequence, 0) + share.first, lc_state_of(before, sequence, 0) + share.first,
               (size_t)(share.end - share.first));
    team->barrier(team);
    return copies;
}

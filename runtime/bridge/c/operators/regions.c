/* What a step may skip, reorder or overlap. ggml reuses memory, so this goes by addresses and not by tensors. */
#include "operators/operator.h"

struct lc_region lc_region_of(const tensor *any, bool is_written) {
    return (struct lc_region){(uintptr_t)any->data, (int64_t)REAL(ggml_nbytes)(any), .is_written = is_written};
}

static int list_sources(const tensor *node, struct lc_region *regions) {
    int count = 0;
    for (int i = 0; i < MAX_SOURCES; i++)
        if (node->src[i]) regions[count++] = lc_region_of(node->src[i], false);
    return count;
}

int lc_list_regions(const struct lc_step *step, struct lc_region *regions) {
    if (step->operator->regions) return step->operator->regions(step, regions);
    int count = list_sources(step->nodes[0], regions);
    if (step->count > 1) count += list_sources(lc_result(step), regions + count);
    regions[count] = lc_region_of(lc_result(step), true);
    return count + 1;
}

static uintptr_t end_of(const struct lc_region *region) {
    return region->start + (uintptr_t)(region->bytes + MAX(region->strips - 1, 0) * region->stride);
}

bool lc_conflict(const struct lc_region *one, const struct lc_region *other) {
    return (one->is_written || other->is_written) && one->start < end_of(other) && other->start < end_of(one);
}

static bool any_conflicts(const struct lc_region *region, const struct lc_region *others, int count) {
    while (count > 0 && !lc_conflict(region, &others[count - 1])) count--;
    return count > 0;
}

/* A step that has been matched may have moved a use of its own to a place in between. */
bool lc_can_move(const struct lc_graph *graph, struct lc_region region, int first, int last) {
    struct lc_region regions[MOST_REGIONS];
    for (int place = first + 1; place < last; place++) {
        const tensor *node = graph->nodes[place];
        if (lc_is_view(node) || !lc_is_computed(node) || graph->roles[place] == DROPPED) continue;
        regions[0] = lc_region_of(node, true);
        const int count = 1 + (region.is_written ? list_sources(node, regions + 1) : 0);
        if (any_conflicts(&region, regions, count)) return false;
    }
    for (int s = graph->step_count - 1; s >= 0 && lc_place(&graph->steps[s]) > first; s--)
        if (any_conflicts(&region, regions, lc_list_regions(&graph->steps[s], regions))) return false;
    return true;
}

/* ggml counts each node's readers in the whole graph, of which this may be one split. It also cuts a graph after each
   node that an observer asks for, and the observer may read that node's sources: so the last is never part of it. */
bool lc_is_closed(const struct lc_graph *graph, const int *places, int count, const int *ends, int end_count) {
    int ops[LC_LONGEST_FUSION];
    if (!graph->may_fuse || places[count - 1] == graph->node_count - 1 || !end_count) return false;
    for (int i = 0; i < count; i++) ops[i] = graph->nodes[places[i]]->op;
    return lc_ggml()->ggml_can_fuse_subgraph_ext(graph->whole, places, count, ops, ends, end_count);
}

bool lc_has_no_other_reader(const struct lc_graph *graph, int place, int one, int other) {
    enum { MOST = 16 };
    const tensor *value = graph->nodes[place];
    int places[MOST], ends[MOST], count = 0, end_count = 0;
    for (int at = place; at <= MAX(one, other); at++) {
        const tensor *node = graph->nodes[at];
        const bool is_view = node->view_src == value && lc_is_view(node);
        const bool reads_nothing = node->src[0] && lc_root(node->src[0]) == value && lc_is_empty(node);
        const bool is_end = at == one || at == other || (reads_nothing && !is_view);
        if (!is_end && !is_view && at != place) continue;
        if (count == MOST) return false;
        places[count++] = at;
        if (is_end) ends[end_count++] = at;
    }
    return lc_is_closed(graph, places, count, ends, end_count);
}

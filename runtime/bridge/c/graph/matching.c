/* Matches the table of operators against a graph. */
#include "graph/graph.h"

static bool can_fuse(const struct lc_step *step) {
    int places[LC_LONGEST_FUSION];
    if (step->count > LC_LONGEST_FUSION) return false;
    for (int i = 0; i < step->count; i++) places[i] = lc_place(step) + i;
    return lc_is_closed(step->graph, places, step->count, places + step->count - 1, 1);
}

static struct lc_step *find_step(struct lc_graph *graph, int place, int threads) {
    struct lc_step *step = &graph->steps[graph->step_count];
    for (const struct lc_operator *const *each = lc_operators_for(graph->nodes[place]->op); *each; each++) {
        *step = (struct lc_step){*each, graph, graph->nodes + place, .count = 1, .threads = threads};
        if ((*each)->match(step) && (step->count == 1 || can_fuse(step))) return step;
    }
    return NULL;
}

/* An operator may read interleaved bytes only as the weights that it has the kernel of. Every other reader of a plain
   tensor must find its own bytes. */
static void check_sources(const tensor *node, const struct lc_step *step) {
    for (int i = 0; i < MAX_SOURCES; i++) {
        if (!node->src[i]) continue;
        const bool is_served = i == 0 && step && node == lc_result(step) && step->operator->takes_weights;
        if (!is_served) lc_keep_original(node->src[i]);
        if (lc_interleaved(node->src[i]) && !(is_served && lc_is_plain_memory(node->src[i]))) lc_refuse_node(node);
    }
}

/* Only now is it known what is left: a step may take an earlier node. */
static void note_ggmls_nodes(struct lc_graph *graph) {
    int place = 0;
    for (struct lc_step *step = graph->steps; step < graph->steps + graph->step_count; step++) {
        step->follows_ggml = step->prelude;
        for (; place < lc_place(step); place++)
            if (graph->roles[place] == UNTAKEN && !lc_is_view(graph->nodes[place])) step->follows_ggml = true;
    }
}

void lc_match_graph(struct lc_graph *graph, int threads) {
    const char *no_fusion = lc_setting("GGML_CPU_DISABLE_FUSION");
    graph->may_fuse = lc_ggml()->ggml_can_fuse_subgraph_ext && !(no_fusion && !strcmp(no_fusion, "1"));
    for (int place = 0; place < graph->node_count; place++) {
        const tensor *node = graph->nodes[place];
        if (!lc_is_computed(node)) graph->roles[place] = DROPPED; /* ggml's threads would meet after it */
        if (graph->roles[place] >= TAKEN) continue;
        const struct lc_step *step = find_step(graph, place, threads);
        for (int i = 0; i < (step ? step->count : 1); i++) check_sources(graph->nodes[place + i], step);
        if (!step) continue;
        memset(graph->roles + place, TAKEN, (size_t)step->count);
        if (step->count > 1) lc_explain("%s are fused", step->operator->fusion);
        graph->step_count++;
    }
    note_ggmls_nodes(graph);
}

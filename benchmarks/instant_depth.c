/* Preloaded into llama-bench, so that it reaches a depth at once. It gets there in batches of SKIPPED tokens: those
   are not computed, and the cache is filled with small random numbers instead. What it times is left alone. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

#include "ggml-backend.h"

static struct ggml_tensor *cache_written_by(struct ggml_tensor *node) {
    return node->op == GGML_OP_SET_ROWS && !strncmp(node->view_src->name, "cache_", 6) ? node->view_src : NULL;
}

static int64_t tokens_of(struct ggml_cgraph *graph) {
    for (int n = 0; n < ggml_graph_n_nodes(graph); n++)
        if (cache_written_by(ggml_graph_node(graph, n))) return ggml_graph_node(graph, n)->src[0]->ne[1];
    return 0;
}

/* Each pair of bytes is an f16 from 2^-7 to 2^-6, of either sign, and so a fit scale for a block too. */
static void fill(struct ggml_tensor *cache) {
    uint64_t *words = cache->data, state = 1;
    const size_t count = ggml_nbytes(cache) / sizeof *words;
    if (words[count - 1]) return;
    for (size_t i = 0; i < count; i++)
        words[i] = ((state = state * 6364136223846793005u + 1) & 0x83ff83ff83ff83ffu) | 0x2000200020002000u;
}

enum ggml_status ggml_backend_sched_graph_compute_async(ggml_backend_sched_t sched, struct ggml_cgraph *graph) {
    __typeof__(&ggml_backend_sched_graph_compute_async) compute = dlsym(RTLD_NEXT, __func__);
    if (tokens_of(graph) != SKIPPED) return compute(sched, graph);
    for (int n = 0; n < ggml_graph_n_nodes(graph); n++)
        if (cache_written_by(ggml_graph_node(graph, n))) fill(cache_written_by(ggml_graph_node(graph, n)));
    return GGML_STATUS_SUCCESS;
}

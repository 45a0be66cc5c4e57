/* In a graph, an interleaved tensor may only be the weights of one of our nodes, on the CPU. */
#include "nodes.h"
#include "share.h"

/* Nodes are checked as they join a graph: not every graph meets a scheduler, but each is built by these calls. */

static void check_node(const tensor *node) {
    for (int i = 0; i < MAX_SOURCES; i++) {
        const tensor *weights = lc_interleaved(node->src[i]);
        if (!weights) continue;
        if (i > 0 || lc_role_of(node) == FOREIGN)
            lc_stop("tensor '%s' is interleaved, and this program would read it as if it were not, in a %s op; rewrite "
                    "the model with --exclude for it, or " USE_THE_ORIGINAL, weights->name, REAL(ggml_op_desc)(node));
        if (weights->buffer && !REAL(ggml_backend_buffer_is_host)(weights->buffer))
            lc_stop("tensor '%s' is interleaved, so it must stay in plain CPU memory, but it is in a %s buffer; leave "
                    "it out of --override-tensor", weights->name, REAL(ggml_backend_buffer_name)(weights->buffer));
    }
}

static int node_count(graph *nodes) { return lc_active ? REAL(ggml_graph_n_nodes)(nodes) : 0; }

static void check_nodes_from(graph *nodes, int first) {
    for (int n = first, count = node_count(nodes); n < count; n++) check_node(REAL(ggml_graph_nodes)(nodes)[n]);
}

void WRAPPER(ggml_build_forward_expand)(graph *nodes, tensor *result) {
    int first = node_count(nodes);
    REAL(ggml_build_forward_expand)(nodes, result);
    check_nodes_from(nodes, first);
}

void WRAPPER(ggml_build_forward_order)(graph *nodes, tensor *result) {
    int first = node_count(nodes);
    REAL(ggml_build_forward_order)(nodes, result);
    check_nodes_from(nodes, first);
}

tensor *WRAPPER(ggml_build_forward_select)(graph *nodes, tensor **results, int count, int chosen) {
    int first = node_count(nodes);
    tensor *result = REAL(ggml_build_forward_select)(nodes, results, count, chosen);
    check_nodes_from(nodes, first);
    return result;
}

void WRAPPER(ggml_graph_add_node)(graph *nodes, tensor *node) {
    if (lc_active) check_node(node);
    REAL(ggml_graph_add_node)(nodes, node);
}

/* With a GPU at hand llama.cpp copies weights outside any graph, and an RPC server would be sent our functions. */

backend *lc_other_than_cpu(scheduler *sched) {
    for (int i = 0; i < REAL(ggml_backend_sched_get_n_backends)(sched); i++) {
        backend *candidate = REAL(ggml_backend_sched_get_backend)(sched, i);
        int type = REAL(ggml_backend_dev_type)(REAL(ggml_backend_get_device)(candidate));
        if (type != DEVICE_CPU && type != DEVICE_CPU_HELPER) return candidate;
    }
    return NULL;
}

bool lc_admit(scheduler *sched, graph *nodes) {
    int count = node_count(nodes);
    backend *unfit = count ? lc_other_than_cpu(sched) : NULL;
    for (int n = 0; unfit && n < count; n++) {
        const tensor *weights = lc_interleaved(REAL(ggml_graph_nodes)(nodes)[n]->src[0]);
        if (!weights) continue;
        lc_say("tensor '%s' is interleaved, which is for the CPU alone, but the program also uses %s; pass "
               "`-dev none`, or " USE_THE_ORIGINAL, weights->name, REAL(ggml_backend_name)(unfit));
        return false;
    }
    return true;
}

bool WRAPPER(ggml_backend_sched_reserve)(scheduler *sched, graph *nodes) {
    if (!lc_admit(sched, nodes)) return false;
    lc_announce_share(nodes);
    return REAL(ggml_backend_sched_reserve)(sched, nodes);
}

bool WRAPPER(ggml_backend_sched_alloc_graph)(scheduler *sched, graph *nodes) {
    return lc_admit(sched, nodes) && REAL(ggml_backend_sched_alloc_graph)(sched, nodes);
}

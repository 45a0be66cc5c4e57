/* In a graph, an interleaved tensor may only be the weights of one of our operators, in plain CPU memory. */
#include "graph/graph.h"

void lc_refuse_node(const tensor *node) {
    const tensor *weights = lc_interleaved_source(node);
    if (!lc_is_plain_memory(weights))
        lc_stop("tensor '%s' is interleaved, so it must stay in plain CPU memory, but it is in a %s buffer; leave it "
                "out of --override-tensor", weights->name, REAL(ggml_backend_buffer_name)(weights->buffer));
    if (weights == node->src[0] && lc_is_product(node) && !lc_has_float_rows(node->src[1]))
        lc_stop("tensor '%s' is interleaved, and its kernels need activations in contiguous F32 rows; rewrite the "
                "model with --exclude for it", weights->name);
    lc_stop("tensor '%s' is interleaved, and this program would read it as if it were not, in a %s op; rewrite the "
            "model with --exclude for it, or " USE_THE_ORIGINAL, weights->name, REAL(ggml_op_desc)(node));
}

void lc_check_graph(cgraph *nodes) {
    for (int n = 0, count = lc_active ? REAL(ggml_graph_n_nodes)(nodes) : 0; n < count; n++) {
        const tensor *node = REAL(ggml_graph_nodes)(nodes)[n], *weights = lc_interleaved_source(node);
        if (weights && (weights != node->src[0] || !lc_is_plain_memory(weights) ||
                        !(lc_is_product(node) || lc_is_op(node, "GET_ROWS"))))
            lc_refuse_node(node);
    }
}

const tensor *lc_interleaved_in(cgraph *nodes) {
    const tensor *found = NULL;
    for (int n = 0, count = lc_active ? REAL(ggml_graph_n_nodes)(nodes) : 0; n < count && !found; n++)
        found = lc_interleaved_source(REAL(ggml_graph_nodes)(nodes)[n]);
    return found;
}

void lc_keep_originals(cgraph *nodes) {
    for (int n = 0, count = lc_has_copies() ? REAL(ggml_graph_n_nodes)(nodes) : 0; n < count; n++) {
        const tensor *node = REAL(ggml_graph_nodes)(nodes)[n];
        if (node->view_src) lc_drop_copy(node);
        for (int i = 0; i < MAX_SOURCES; i++) lc_keep_original(node->src[i]);
    }
}

bool lc_refuses_backend(backend *unfit, cgraph *nodes) {
    lc_keep_originals(nodes);
    const tensor *weights = lc_interleaved_in(nodes);
    if (weights)
        lc_say("tensor '%s' is interleaved, which is for ggml's CPU back end alone, but the program also uses %s; pass "
               "`-dev none`, or " USE_THE_ORIGINAL, weights->name, REAL(ggml_backend_name)(unfit));
    return weights;
}

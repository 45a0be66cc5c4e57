/* In a graph, an interleaved tensor may only be the weights of one of our operators, in plain CPU memory. */
#include "graph/graph.h"

bool lc_is_plain_memory(const tensor *weights) {
    return !weights->buffer || REAL(ggml_backend_buffer_is_host)(weights->buffer);
}

static bool is_product(const tensor *node) { return lc_is_op(node, "MUL_MAT") || lc_is_op(node, "MUL_MAT_ID"); }

void lc_refuse_node(const tensor *node) {
    const tensor *weights = lc_interleaved_source(node);
    if (!lc_is_plain_memory(weights))
        lc_stop("tensor '%s' is interleaved, so it must stay in plain CPU memory, but it is in a %s buffer; leave it "
                "out of --override-tensor", weights->name, REAL(ggml_backend_buffer_name)(weights->buffer));
    if (weights == node->src[0] && is_product(node) && !lc_has_float_rows(node->src[1]))
        lc_stop("tensor '%s' is interleaved, and its kernels need activations in contiguous F32 rows; rewrite the "
                "model with --exclude for it", weights->name);
    lc_stop("tensor '%s' is interleaved, and this program would read it as if it were not, in a %s op; rewrite the "
            "model with --exclude for it, or " USE_THE_ORIGINAL, weights->name, REAL(ggml_op_desc)(node));
}

void lc_check_graph(graph *nodes) {
    for (int n = 0, count = lc_active ? REAL(ggml_graph_n_nodes)(nodes) : 0; n < count; n++) {
        const tensor *node = REAL(ggml_graph_nodes)(nodes)[n], *weights = lc_interleaved_source(node);
        if (weights && (weights != node->src[0] || !lc_is_plain_memory(weights) ||
                        !(is_product(node) || lc_is_op(node, "GET_ROWS"))))
            lc_refuse_node(node);
    }
}

const tensor *lc_interleaved_in(graph *nodes) {
    const tensor *found = NULL;
    for (int n = 0, count = lc_active ? REAL(ggml_graph_n_nodes)(nodes) : 0; n < count && !found; n++)
        found = lc_interleaved_source(REAL(ggml_graph_nodes)(nodes)[n]);
    return found;
}

bool lc_refuses_backend(backend *unfit, graph *nodes) {
    const tensor *weights = lc_interleaved_in(nodes);
    if (weights)
        lc_say("tensor '%s' is interleaved, which is for ggml's CPU back end alone, but the program also uses %s; pass "
               "`-dev none`, or " USE_THE_ORIGINAL, weights->name, REAL(ggml_backend_name)(unfit));
    return weights;
}

static bool is_weights(const tensor *any) {
    const char *ending = strrchr(any->name, '.');
    return any->op == OP_NONE && ending && !strcmp(ending, ".weight");
}

/* The graph tells more than the file: a table that is only looked up costs no time, so it does not count. */
void lc_announce_share(graph *nodes) {
    size_t ours = 0, theirs = 0;
    for (int n = 0, count = lc_active ? REAL(ggml_graph_n_nodes)(nodes) : 0; n < count; n++) {
        const tensor *node = REAL(ggml_graph_nodes)(nodes)[n], *weights = node->src[0];
        if (!is_product(node)) continue;
        if (lc_kernel_of(weights)) ours += REAL(ggml_nbytes)(weights);
        else if (is_weights(weights->view_src ? weights->view_src : weights)) theirs += REAL(ggml_nbytes)(weights);
    }
    if (!ours) return;
    const size_t all = ours + theirs;
    lc_announce_matmuls();
    lc_say_once("%g%% of the %.1f MB of weights that are multiplied run on these kernels%s",
                (double)(1000 * ours / all) / 10, (double)all / 1e6,
                theirs > all / 20 ? "; `layoutc inspect` says why the rest do not" : "");
}

/* The graph tells more than the file: a table that is only looked up costs no time, so it does not count. */
#include "share.h"

#include "nodes.h"

static bool is_weights(const tensor *any) {
    const char *ending = strrchr(any->name, '.');
    return any->op == OP_NONE && ending && !strcmp(ending, ".weight");
}

void lc_announce_share(graph *nodes) {
    size_t ours = 0, theirs = 0;
    for (int n = 0, count = lc_active ? REAL(ggml_graph_n_nodes)(nodes) : 0; n < count; n++) {
        const tensor *node = REAL(ggml_graph_nodes)(nodes)[n], *weights = node->src[0];
        const enum lc_role role = lc_role_of(node);
        if (role == MULTIPLIES || role == MULTIPLIES_EXPERTS) ours += REAL(ggml_nbytes)(weights);
        else if ((node->op == lc_probe()->matmul_op || node->op == lc_probe()->experts_op) &&
                 is_weights(weights->view_src ? weights->view_src : weights))
            theirs += REAL(ggml_nbytes)(weights);
    }
    if (!ours) return;
    const size_t all = ours + theirs;
    lc_say_once("%g%% of the %.1f MB of weights that are multiplied run on these kernels%s",
                (double)(1000 * ours / all) / 10, (double)all / 1e6,
                theirs > all / 20 ? "; `layoutc inspect` says why the rest do not" : "");
}

/* The graph tells more than the file: a table that is only looked up costs no time, so it does not count. */
#include "graph/graph.h"

static bool is_weights(const tensor *any) {
    const char *ending = strrchr(any->name, '.');
    return any->op == OP_NONE && ending && !strcmp(ending, ".weight");
}

void lc_announce_share(cgraph *nodes) {
    size_t interleaved = 0, plain = 0, theirs = 0;
    const tensor *largest_left = NULL;
    for (int n = 0, count = REAL(ggml_graph_n_nodes)(nodes); n < count; n++) {
        const tensor *node = REAL(ggml_graph_nodes)(nodes)[n], *weights = node->src[0];
        if (!lc_is_product(node) || !(lc_kernel_of(weights) || is_weights(lc_root(weights)))) continue;
        const size_t size = REAL(ggml_nbytes)(weights);
        if (lc_kernel_of(weights)) interleaved += size;
        else if (!lc_active && !(weights->data && lc_is_plain_memory(weights))) continue; /* a dry run, or a GPU's */
        else if (lc_may_serve(node)) plain += size;
        else if (theirs += size, !largest_left || size > REAL(ggml_nbytes)(largest_left)) largest_left = weights;
    }
    const size_t all = interleaved + plain + theirs;
    if (!all || (!interleaved && !lc_serves_plain())) return;
    const double share = (double)(1000 * (all - theirs) / all) / 10, megabytes = (double)all / 1e6;
    const bool many_are_left = theirs > all / 20;
    lc_announce_matmuls();
    if (interleaved)
        lc_say_once("%g%% of the %.1f MB of weights that are multiplied run on these kernels%s", share, megabytes,
                    many_are_left ? "; `layoutc inspect` says why the rest do not" : "");
    else
        lc_say_once("%g%% of the %.1f MB of weights that the CPU multiplies suit layoutc's kernels%s%s", share,
                    megabytes, many_are_left ? "; the largest that ggml keeps are in " : "",
                    many_are_left ? REAL(ggml_type_name)(largest_left->type) : "");
}

/* Preloaded behind the bridge, it prints for each graph the ops that ggml's threads run. They meet after each. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

#include "ggml-cpu.h"

static bool is_run(const struct ggml_tensor *node) {
    const enum ggml_op op = node->op;
    const bool is_view =
        op == GGML_OP_VIEW || op == GGML_OP_RESHAPE || op == GGML_OP_PERMUTE || op == GGML_OP_TRANSPOSE;
    return op != GGML_OP_NONE && !is_view && node->flags & GGML_TENSOR_FLAG_COMPUTE;
}

enum ggml_status ggml_graph_compute(struct ggml_cgraph *graph, struct ggml_cplan *plan) {
    fputs("listed:", stderr);
    const struct ggml_tensor *last = NULL;
    for (int n = 0; n < ggml_graph_n_nodes(graph); n++) {
        const struct ggml_tensor *node = ggml_graph_node(graph, n);
        const bool is_fused = last && last->op == GGML_OP_RMS_NORM && node->op == GGML_OP_MUL && node->src[0] == last;
        if (is_run(node) && !is_fused) fprintf(stderr, " %s", ggml_op_name(node->op));
        last = node;
    }
    fputs("\n", stderr);
    return ((__typeof__(ggml_graph_compute) *)dlsym(RTLD_NEXT, "ggml_graph_compute"))(graph, plan);
}

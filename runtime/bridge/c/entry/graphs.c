/* The bridge stands at ggml_graph_compute, where only the CPU's share of a graph arrives. */
#include "entry/entry.h"
#include "graph/graph.h"

_Thread_local unsigned lc_arrivals;

struct call {
    struct lc_cpu_backend cpu;
    struct ggml_cplan *plan; /* or else the other two */
    context *ctx;
    int threads;
};

static int call_ggml(cgraph *nodes, void *argument) {
    const struct call *call = argument;
    if (call->plan) return call->cpu.ggml_graph_compute(nodes, call->plan);
    return call->cpu.ggml_graph_compute_with_ctx(call->ctx, nodes, call->threads);
}

int WRAPPER(ggml_graph_compute)(cgraph *nodes, struct ggml_cplan *plan) {
    ENTER();
    struct call call = {*lc_cpu_backend(__builtin_return_address(0)), .plan = plan};
    lc_arrivals++;
    if (!lc_takes_part()) return call_ggml(nodes, &call);
    return lc_compute(nodes, (struct lc_computer){call_ggml, &call, plan->n_threads});
}

/* The real one calls the other from the same object file, which may or may not reach us. */
int WRAPPER(ggml_graph_compute_with_ctx)(context *ctx, cgraph *nodes, int threads) {
    ENTER();
    enum { GGML_DEFAULT_THREADS = 4 };
    struct call call = {*lc_cpu_backend(__builtin_return_address(0)), .ctx = ctx, .threads = threads};
    if (!lc_takes_part()) return call_ggml(nodes, &call);
    if (threads <= 0) call.threads = GGML_DEFAULT_THREADS;
    return lc_compute(nodes, (struct lc_computer){call_ggml, &call, call.threads});
}

/* The one place where a whole graph is in sight, in its final order, with nothing running. A step here may change
   nodes in place but not add any, and is undone or done anew each time: the program reuses its graphs. */
#include "attending.h"
#include "fusing.h"
#include "inputs.h"
#include "marks.h"

static int compute(scheduler *sched, graph *nodes) {
    if (!lc_admit(sched, nodes)) return STATUS_FAILED;
    tensor **each = REAL(ggml_graph_nodes)(nodes);
    int count = REAL(ggml_graph_n_nodes)(nodes), status = STATUS_NO_MEMORY;
    struct lc_inputs inputs;
    if (lc_plan_inputs(&inputs, each, count)) {
        lc_plan_trials(each, count);
        struct lc_attending *taken = lc_take_attention(sched, each, count);
        struct lc_fusions *fusions = lc_fuse(sched, each, count);
        status = REAL(ggml_backend_sched_graph_compute_async)(sched, nodes);
        if (inputs.count || taken || fusions) REAL(ggml_backend_sched_synchronize)(sched);
        lc_unfuse(fusions);
        lc_return_attention(taken);
    } else {
        lc_say("there is no memory to quantise a batch; use a smaller one (--ubatch-size)");
    }
    lc_drop_inputs(&inputs, each, count);
    return status;
}

int WRAPPER(ggml_backend_sched_graph_compute_async)(scheduler *sched, graph *nodes) {
    return lc_takes_part() ? compute(sched, nodes) : REAL(ggml_backend_sched_graph_compute_async)(sched, nodes);
}

/* The real one calls the other, which would reach us in a shared build but not in a static one. */
int WRAPPER(ggml_backend_sched_graph_compute)(scheduler *sched, graph *nodes) {
    if (!lc_takes_part()) return REAL(ggml_backend_sched_graph_compute)(sched, nodes);
    int status = compute(sched, nodes);
    REAL(ggml_backend_sched_synchronize)(sched);
    return status;
}

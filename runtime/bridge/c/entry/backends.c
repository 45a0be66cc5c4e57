/* Interleaved bytes must never reach a stock kernel. So before a back end is given a graph, it is made sure of. */
#include "entry/entry.h"
#include "graph/graph.h"

/* The model loader asks this. On a no, it leaves the tensor in the mapped file, and does not repack it. */
bool WRAPPER(ggml_backend_dev_supports_op)(device *asked, const tensor *node) {
    ENTER();
    const tensor *weights = lc_active ? lc_interleaved_source(node) : NULL;
    if (weights && (REAL(ggml_backend_dev_type)(asked) != DEVICE_CPU || !lc_is_plain_memory(weights))) return false;
    const bool supported = REAL(ggml_backend_dev_supports_op)(asked, node);
    return !lc_takes_offer(asked, node, supported) && supported;
}

/* Once it has opened a model, a loader asks this of each device that it will use, before it places any tensor. */
void *WRAPPER(ggml_backend_dev_buffer_type)(device *used) {
    ENTER();
    lc_note_device(used);
    return REAL(ggml_backend_dev_buffer_type)(used);
}

static bool say_yes(void) { return true; }

/* llama.cpp asks whether the machine is NUMA for one purpose: if so, it maps a model without reading it all. */
void *WRAPPER(ggml_backend_reg_get_proc_address)(void *registry, const char *name) {
    ENTER();
    if (!strcmp(name, "ggml_backend_cpu_is_numa") && lc_model_is_in_store()) return (void *)say_yes;
    void *address = REAL(ggml_backend_reg_get_proc_address)(registry, name);
    if (address && !strcmp(name, "ggml_backend_dev_get_extra_bufts")) lc_note_wish_to_repack();
    return address;
}

static bool admit_backend(backend *on, cgraph *nodes) {
    if (!lc_takes_part() || (lc_type_of(on) == DEVICE_CPU && lc_secure_backend(on))) return true;
    return !lc_refuses_backend(on, nodes);
}

/* With a GPU at hand, llama.cpp copies weights outside any graph. A helper such as BLAS only needs securing. */
static bool admit_scheduler(scheduler *sched, cgraph *nodes) {
    for (int i = 0, count = lc_takes_part() ? REAL(ggml_backend_sched_get_n_backends)(sched) : 0; i < count; i++) {
        backend *each = REAL(ggml_backend_sched_get_backend)(sched, i);
        if (!(lc_type_of(each) == DEVICE_CPU_HELPER && lc_secure_backend(each)) && !admit_backend(each, nodes))
            return false;
    }
    return true;
}

/* ggml_opt drives a scheduler from inside ggml, and a rewritten file may yet be opened. So this cannot wait. */
scheduler *WRAPPER(ggml_backend_sched_new)(backend **backends, void **types, int count, size_t size, bool parallel,
                                           bool offloads) {
    ENTER();
    for (int i = 0; i < count && !lc_probe()->problem; i++)
        if (lc_active || lc_type_of(backends[i]) == DEVICE_CPU || lc_type_of(backends[i]) == DEVICE_CPU_HELPER)
            lc_secure_backend(backends[i]);
    return REAL(ggml_backend_sched_new)(backends, types, count, size, parallel, offloads);
}

/* An observer is handed each node, and may read the bytes of its weights with no call of ggml. */
void WRAPPER(ggml_backend_sched_set_eval_callback)(scheduler *sched, void *observer, void *userdata) {
    ENTER();
    if (observer) lc_keep_every_original();
    REAL(ggml_backend_sched_set_eval_callback)(sched, observer, userdata);
}

bool WRAPPER(ggml_backend_sched_reserve)(scheduler *sched, cgraph *nodes) {
    ENTER();
    if (!admit_scheduler(sched, nodes)) return false;
    if (lc_takes_part()) lc_check_graph(nodes), lc_announce_share(nodes);
    return REAL(ggml_backend_sched_reserve)(sched, nodes);
}

ADMITTED(bool, ggml_backend_sched_alloc_graph, (scheduler *sched, cgraph *nodes), (sched, nodes),
         admit_scheduler(sched, nodes), false)
ADMITTED(int, ggml_backend_sched_graph_compute, (scheduler *sched, cgraph *nodes), (sched, nodes),
         admit_scheduler(sched, nodes), STATUS_FAILED)
ADMITTED(int, ggml_backend_sched_graph_compute_async, (scheduler *sched, cgraph *nodes), (sched, nodes),
         admit_scheduler(sched, nodes), STATUS_FAILED)
ADMITTED(int, ggml_backend_graph_compute, (backend *on, cgraph *nodes), (on, nodes), admit_backend(on, nodes),
         STATUS_FAILED)
ADMITTED(int, ggml_backend_graph_compute_async, (backend *on, cgraph *nodes, int batch), (on, nodes, batch),
         admit_backend(on, nodes), STATUS_FAILED)
ADMITTED(bool, ggml_backend_compare_graph_backend,
         (backend *one, backend *other, cgraph *nodes, void *callback, void *data, const tensor *const *of, size_t n),
         (one, other, nodes, callback, data, of, n), admit_backend(one, nodes) && admit_backend(other, nodes), false)

/* Such a plan is computed by another method, which only ggml_graph_compute's wrapper sees. */
void *WRAPPER(ggml_backend_graph_plan_create)(backend *on, cgraph *nodes) {
    ENTER();
    lc_keep_originals(nodes);
    const tensor *weights = lc_interleaved_in(nodes);
    if (weights && (lc_type_of(on) != DEVICE_CPU || lc_is_bypassed(on)))
        lc_stop("tensor '%s' is interleaved, and in this build the bridge cannot serve a back end's graph plan; call "
                "ggml_backend_graph_compute, or " USE_THE_ORIGINAL, weights->name);
    return REAL(ggml_backend_graph_plan_create)(on, nodes);
}

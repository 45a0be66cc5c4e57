/* Some calls are made inside ggml, where a wrapper may never see them. A scheduler asks a device whether it supports a
   node, and has a back end compute a split. And the CPU back end calls ggml_graph_compute, past us if it was linked
   with -Bsymbolic or LTO, if it is a shared library that --wrap did not touch, or on macOS. Each goes through an
   object's table of methods, so one of ours takes that place. */
#include <pthread.h>

#include "entry/entry.h"
#include "graph/graph.h"

typedef void (*method)(void);
typedef int (*compute_method)(backend *, cgraph *, int);
typedef bool (*supports_method)(device *, const tensor *);

/* The tables differ between versions. So ggml is given an object whose every method tells its own place. */
#define PLACES(X)                                                                                                     \
    X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) X(12) X(13) X(14) X(15) X(16) X(17) X(18) X(19)      \
    X(20) X(21) X(22) X(23) X(24) X(25) X(26) X(27) X(28) X(29) X(30) X(31)
static _Thread_local int called;
#define DEFINE_TELLER(place) static int tell_##place(void) { return called = place, 0; }
#define LIST_TELLER(place) (method)tell_##place,
PLACES(DEFINE_TELLER)
static method tellers[] = {PLACES(LIST_TELLER)};

/* What each replaced method was, for each device and its back ends. */
static struct replaced {
    device *owner;
    method ours, real;
} replaced[32];
static atomic_int replaced_count;

static method real_method(device *owner, method ours) {
    for (int i = 0, count = replaced_count; i < count; i++)
        if (replaced[i].owner == owner && replaced[i].ours == ours) return replaced[i].real;
    return NULL;
}

/* In the place that ggml has just called. */
static bool replace(device *owner, void *object, method ours) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    if (called < 0) return false;
    method *slot = (method *)object + called;
    pthread_mutex_lock(&lock);
    if (*slot != ours && !real_method(owner, ours) && replaced_count < COUNT(replaced)) {
        replaced[replaced_count] = (struct replaced){owner, ours, *slot};
        replaced_count++;
    }
    if (*slot == real_method(owner, ours)) *slot = ours;
    const bool is_ours = *slot == ours;
    pthread_mutex_unlock(&lock);
    return is_ours;
}

static bool supports(device *asked, const tensor *node) {
    if (lc_interleaved_source(node) || lc_will_be_copied(node->src[0])) return false;
    return ((supports_method)real_method(asked, (method)supports))(asked, node);
}

static int compute(backend *on, cgraph *nodes, int batch);

struct call {
    backend *on;
    int batch; /* Ollama's: see abi.h */
};

static int call_real(cgraph *nodes, void *argument) {
    const struct call *call = argument;
    method real = real_method(REAL(ggml_backend_get_device)(call->on), (method)compute);
    return ((compute_method)real)(call->on, nodes, call->batch);
}

static context *small_context(void) {
    context *ctx = REAL(ggml_init)((struct ggml_init_params){.mem_size = 4096});
    if (!ctx) lc_stop("out of memory");
    return ctx;
}

/* A back end does not say how many threads it has, but its plan for a node that takes them all does. */
static int threads_of(backend *cpu) {
    context *ctx = small_context();
    cgraph *nodes = REAL(ggml_new_graph_custom)(ctx, 1, false);
    tensor *node = REAL(ggml_custom_4d)(ctx, TYPE_F32, 1, 1, 1, 1, NULL, 0, NULL, ALL_THREADS, NULL);
    REAL(ggml_build_forward_expand)(nodes, node);
    struct ggml_cplan *plan = REAL(ggml_backend_graph_plan_create)(cpu, nodes);
    const int threads = plan ? plan->n_threads : 1;
    if (plan) REAL(ggml_backend_graph_plan_free)(cpu, plan);
    REAL(ggml_free)(ctx);
    return threads;
}

static int compute(backend *on, cgraph *nodes, int batch) {
    struct call call = {on, batch};
    if (lc_type_of(on) != DEVICE_CPU) return lc_refuses_backend(on, nodes) ? STATUS_FAILED : call_real(nodes, &call);
    if (!lc_takes_part()) return call_real(nodes, &call);
    return lc_compute(nodes, (struct lc_computer){call_real, &call, threads_of(on)});
}

/* An empty graph shows it, and starts no thread. */
bool lc_is_bypassed(backend *cpu) {
    static _Atomic(device *) direct;
    device *owner = REAL(ggml_backend_get_device)(cpu);
    if (owner == direct) return false;
    if (real_method(owner, (method)compute)) return true;
    const unsigned before = lc_arrivals;
    context *ctx = small_context();
    REAL(ggml_backend_graph_compute_async)(cpu, REAL(ggml_new_graph_custom)(ctx, 1, false), -1);
    REAL(ggml_free)(ctx);
    if (lc_arrivals != before) direct = owner;
    return lc_arrivals == before;
}

bool lc_secure_backend(backend *any) {
    device *owner = REAL(ggml_backend_get_device)(any);
    const bool is_cpu = lc_type_of(any) == DEVICE_CPU;
    if (is_cpu && !lc_is_bypassed(any)) return true;
    called = -1;
    REAL(ggml_backend_graph_compute_async)((backend *)tellers, NULL, -1);
    if (!replace(owner, any, (method)compute)) return false;
    if (is_cpu) return true;
    called = -1;
    REAL(ggml_backend_dev_supports_op)((device *)tellers, &(tensor){0});
    return replace(owner, owner, (method)supports);
}

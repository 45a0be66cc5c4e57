/* Two calls are made inside ggml, where a wrapper may never see them. A scheduler asks a device whether it supports a
   node. And the CPU back end calls ggml_graph_compute, past us if it was linked with -Bsymbolic or LTO, if it is a
   shared library that --wrap did not touch, or on macOS. Both go through an object's table of methods, so one of ours
   takes that place. */
#include <pthread.h>

#include "entry/entry.h"
#include "graph/graph.h"

typedef void (*method)(void);
typedef int (*compute_method)(backend *, graph *);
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

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* What each replaced method was. There is one for each kind of back end. */
enum { MOST_DEVICES = 8 };
static struct replaced {
    device *owner;
    method real;
} replaced[MOST_DEVICES];
static atomic_int replaced_count;

static method real_method(device *owner) {
    for (int i = 0, count = replaced_count; i < count; i++)
        if (replaced[i].owner == owner) return replaced[i].real;
    return NULL;
}

static bool replace(device *owner, void *object, int place, method ours) {
    method *slot = (method *)object + place;
    pthread_mutex_lock(&lock);
    if (*slot != ours && !real_method(owner) && replaced_count < MOST_DEVICES) {
        replaced[replaced_count] = (struct replaced){owner, *slot};
        replaced_count++;
    }
    if (*slot == real_method(owner)) *slot = ours;
    const bool is_ours = *slot == ours;
    pthread_mutex_unlock(&lock);
    return is_ours;
}

static bool supports(device *asked, const tensor *node) {
    return !lc_interleaved_source(node) && ((supports_method)real_method(asked))(asked, node);
}

bool lc_keep_weights_from(backend *other) {
    device *owner = REAL(ggml_backend_get_device)(other);
    called = -1;
    REAL(ggml_backend_dev_supports_op)((device *)tellers, &(tensor){0});
    return called >= 0 && replace(owner, owner, called, (method)supports);
}

static void count_threads(tensor *node, int thread, int threads, void *count) {
    (void)node;
    if (thread == 0) *(int *)count = threads;
}

/* A back end does not say how many threads it has, but a graph of one node can ask. 0 if that fails. */
static int threads_of(backend *cpu, compute_method compute) {
    int threads = 0;
    context *ctx = REAL(ggml_init)((struct ggml_init_params){.mem_size = 4096});
    if (!ctx) return 0;
    graph *nodes = REAL(ggml_new_graph_custom)(ctx, 1, false);
    REAL(ggml_build_forward_expand)(
        nodes, REAL(ggml_custom_4d)(ctx, TYPE_F32, 1, 1, 1, 1, NULL, 0, count_threads, ALL_THREADS, &threads));
    compute(cpu, nodes);
    REAL(ggml_free)(ctx);
    return threads;
}

static compute_method real_compute(backend *cpu) {
    return (compute_method)real_method(REAL(ggml_backend_get_device)(cpu));
}

static int call_real(graph *nodes, void *cpu) { return real_compute(cpu)(cpu, nodes); }

static int compute(backend *cpu, graph *nodes) {
    const int threads = threads_of(cpu, real_compute(cpu));
    return threads ? lc_compute(nodes, threads, call_real, cpu) : STATUS_FAILED;
}

bool lc_is_bypassed(backend *cpu) {
    static _Atomic(device *) direct;
    device *owner = REAL(ggml_backend_get_device)(cpu);
    if (owner == direct) return false;
    if (real_method(owner)) return true;
    const unsigned before = lc_arrivals;
    threads_of(cpu, REAL(ggml_backend_graph_compute_async));
    if (lc_arrivals != before) direct = owner;
    return lc_arrivals == before;
}

bool lc_route_graphs(backend *cpu) {
    if (!lc_is_bypassed(cpu)) return true;
    called = -1;
    REAL(ggml_backend_graph_compute_async)((backend *)tellers, NULL);
    if (called >= 0 && replace(REAL(ggml_backend_get_device)(cpu), cpu, called, (method)compute)) return true;
    lc_say_once("this build of ggml computes graphs where the bridge cannot reach; " USE_THE_ORIGINAL);
    return false;
}

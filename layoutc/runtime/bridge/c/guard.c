/* In a graph, an interleaved tensor may only be the weights of one of our nodes, on the CPU. */
#include <pthread.h>
#include <stdlib.h>

#include "nodes.h"

/* Nodes are checked as they join a graph: not every graph meets a scheduler, but each is built by these calls. */

static void check_node(const tensor *node) {
    for (int i = 0; i < MAX_SOURCES; i++) {
        const tensor *weights = lc_interleaved(node->src[i]);
        if (!weights) continue;
        if (i > 0 || lc_role_of(node) == FOREIGN)
            lc_stop("tensor '%s' is interleaved, and this program would read it as if it were not, in a %s op; rewrite "
                    "the model with --exclude for it, or " USE_THE_ORIGINAL, weights->name, REAL(ggml_op_desc)(node));
        if (weights->buffer && !REAL(ggml_backend_buffer_is_host)(weights->buffer))
            lc_stop("tensor '%s' is interleaved, so it must stay in plain CPU memory, but it is in a %s buffer; leave "
                    "it out of --override-tensor", weights->name, REAL(ggml_backend_buffer_name)(weights->buffer));
    }
}

static int node_count(graph *nodes) { return lc_active ? REAL(ggml_graph_n_nodes)(nodes) : 0; }

static void check_nodes_from(graph *nodes, int first) {
    for (int n = first, count = node_count(nodes); n < count; n++) check_node(REAL(ggml_graph_nodes)(nodes)[n]);
}

void WRAPPER(ggml_build_forward_expand)(graph *nodes, tensor *result) {
    int first = node_count(nodes);
    REAL(ggml_build_forward_expand)(nodes, result);
    check_nodes_from(nodes, first);
}

void WRAPPER(ggml_build_forward_order)(graph *nodes, tensor *result) {
    int first = node_count(nodes);
    REAL(ggml_build_forward_order)(nodes, result);
    check_nodes_from(nodes, first);
}

tensor *WRAPPER(ggml_build_forward_select)(graph *nodes, tensor **results, int count, int chosen) {
    int first = node_count(nodes);
    tensor *result = REAL(ggml_build_forward_select)(nodes, results, count, chosen);
    check_nodes_from(nodes, first);
    return result;
}

void WRAPPER(ggml_graph_add_node)(graph *nodes, tensor *node) {
    if (lc_active) check_node(node);
    REAL(ggml_graph_add_node)(nodes, node);
}

/* With a GPU at hand llama.cpp copies weights outside any graph, and an RPC server would be sent our functions. */

static backend *other_than_cpu(scheduler *sched) {
    for (int i = 0; i < REAL(ggml_backend_sched_get_n_backends)(sched); i++) {
        backend *candidate = REAL(ggml_backend_sched_get_backend)(sched, i);
        int type = REAL(ggml_backend_dev_type)(REAL(ggml_backend_get_device)(candidate));
        if (type != DEVICE_CPU && type != DEVICE_CPU_HELPER) return candidate;
    }
    return NULL;
}

static bool admit(scheduler *sched, graph *nodes) {
    int count = node_count(nodes), n = 0;
    if (count == 0) return true;
    tensor **each = REAL(ggml_graph_nodes)(nodes);
    while (n < count && !lc_interleaved(each[n]->src[0])) n++;
    if (n == count) return true;
    backend *unfit = other_than_cpu(sched);
    if (unfit)
        lc_say("tensor '%s' is interleaved, which is for the CPU alone, but the program also uses %s; pass "
               "`-dev none`, or " USE_THE_ORIGINAL, each[n]->src[0]->name, REAL(ggml_backend_name)(unfit));
    else lc_share_activations(each, count);
    return !unfit;
}

bool WRAPPER(ggml_backend_sched_reserve)(scheduler *sched, graph *nodes) {
    return admit(sched, nodes) && REAL(ggml_backend_sched_reserve)(sched, nodes);
}

bool WRAPPER(ggml_backend_sched_alloc_graph)(scheduler *sched, graph *nodes) {
    return admit(sched, nodes) && REAL(ggml_backend_sched_alloc_graph)(sched, nodes);
}

/* An observer that collects stock matmuls, as llama-imatrix does, would silently miss ours. So when one declines a
   node of ours, ask whether it would have wanted the stock op. */

struct observer {
    observer_function function;
    void *userdata;
    struct observer *next;
};

static bool observe(tensor *node, bool ask, void *userdata) {
    const struct observer *observer = userdata;
    bool answer = observer->function(node, ask, observer->userdata);
    enum lc_role role = lc_role_of(node);
    if (ask && !answer && (role == MULTIPLIES || role == MULTIPLIES_EXPERTS)) {
        tensor stock = *node;
        stock.op = role == MULTIPLIES ? lc_probe()->matmul_op : lc_probe()->experts_op;
        stock.src[role == MULTIPLIES ? 2 : 3] = NULL;
        memset(stock.op_params, 0, sizeof stock.op_params);
        if (observer->function(&stock, true, observer->userdata))
            lc_stop("tensor '%s' is interleaved, and this program, which collects matmuls as llama-imatrix does, would "
                    "miss it; " USE_THE_ORIGINAL, node->src[0]->name);
    }
    return answer;
}

/* Programs set the same observer before every graph, so each is remembered once, and for good. */
static struct observer *remember(observer_function function, void *userdata) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct observer *all;
    pthread_mutex_lock(&lock);
    struct observer *observer = all;
    while (observer && (observer->function != function || observer->userdata != userdata)) observer = observer->next;
    if (!observer) {
        if (!(observer = malloc(sizeof *observer))) lc_stop("out of memory");
        *observer = (struct observer){function, userdata, all};
        all = observer;
    }
    pthread_mutex_unlock(&lock);
    return observer;
}

void WRAPPER(ggml_backend_sched_set_eval_callback)(scheduler *sched, observer_function function, void *userdata) {
    if (function && lc_active) REAL(ggml_backend_sched_set_eval_callback)(sched, observe, remember(function, userdata));
    else REAL(ggml_backend_sched_set_eval_callback)(sched, function, userdata);
}

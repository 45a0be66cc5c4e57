/* A program that watches a graph may look for stock matmuls, as llama-imatrix does. Our nodes have the same sources
   and result, so each wears the stock op while it is shown. Nothing is computed meanwhile. */
#include <pthread.h>
#include <stdlib.h>

#include "attending.h"
#include "nodes.h"

atomic_bool lc_is_observed;

struct observer {
    observer_function function;
    void *userdata;
    struct observer *next;
};

static bool make_stock_product(tensor *node) {
    enum lc_role role = lc_role_of(node);
    if (role == FOREIGN) return false;
    const struct lc_probe *ops = lc_probe();
    node->op = role == MULTIPLIES ? ops->matmul_op : role == MULTIPLIES_EXPERTS ? ops->experts_op : ops->rows_op;
    memset(node->op_params, 0, sizeof node->op_params);
    return true;
}

static bool observe(tensor *node, bool ask, void *userdata) {
    const struct observer *observer = userdata;
    const tensor ours = *node;
    if (!make_stock_product(node) && !lc_make_stock_attention(node))
        return observer->function(node, ask, observer->userdata);
    bool answer = observer->function(node, ask, observer->userdata);
    node->op = ours.op;
    memcpy(node->op_params, ours.op_params, sizeof node->op_params);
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
    if (function) lc_is_observed = true;
    if (function && lc_takes_part())
        REAL(ggml_backend_sched_set_eval_callback)(sched, observe, remember(function, userdata));
    else REAL(ggml_backend_sched_set_eval_callback)(sched, function, userdata);
}

#include "attending.h"

#include <stdlib.h>

#include "flash.h"
#include "meeting.h"
#include "nodes.h"

enum mode { UNREAD, AUTO, ALWAYS, OFF };

static enum mode mode(void) {
    static _Atomic enum mode read;
    if (read) return read;
    const char *text = lc_setting("LAYOUTC_ATTENTION");
    if (!text || !strcmp(text, "auto")) return read = AUTO;
    if (!strcmp(text, "always")) return read = ALWAYS;
    if (!strcmp(text, "off")) return read = OFF;
    lc_stop("LAYOUTC_ATTENTION is '%s'; set it to auto, always or off", text);
}

static void explain_plain(void) {
    lc_explain("llama.cpp computes the attention of a plain model, unless LAYOUTC_ATTENTION is always");
}

bool lc_takes_part(void) {
    if (mode() == AUTO && !lc_active) explain_plain();
    if (mode() == OFF) lc_explain("llama.cpp computes all attention, as LAYOUTC_ATTENTION is off");
    if (mode() != ALWAYS || lc_active) return lc_active;
    const char *problem = lc_probe()->problem;
    if (problem) lc_say_once("llama.cpp computes all attention, as the bridge cannot work with this ggml: %s", problem);
    return !problem;
}

struct lc_swap {
    tensor *node;
    int stock_op;
    int32_t stock_params[MAX_PARAMS];
    attention *code;
    struct lc_attending *shared;
};

/* It is on the heap because an observer's exception can skip the clean-up, and leave nodes that point here. */
struct lc_attending {
    struct lc_barrier barrier;
    int32_t tickets;
    void *memory; /* nodes run one after another, so they share it */
    size_t size;
    int count;
    struct lc_swap swaps[];
};

/* Only now is the number of threads known. They all see the same size, as it changes only between two meetings. */
static void make_room(struct lc_attending *shared, size_t size, int thread, int threads) {
    if (size <= shared->size) return;
    lc_meet(&shared->barrier, threads);
    if (thread == 0) {
        free(shared->memory);
        shared->size = size;
        if (!(shared->memory = malloc(size + ACT_ALIGNMENT)))
            lc_stop("there is no memory for attention; use a smaller batch, or set LAYOUTC_ATTENTION=off");
    }
    lc_meet(&shared->barrier, threads);
}

static void attend(tensor *node, int thread, int threads, void *userdata) {
    const struct lc_swap *swap = userdata;
    struct lc_attending *shared = swap->shared;
    const struct layoutc_attention_problem problem = lc_flash_problem(node, swap->stock_params);
    make_room(shared, swap->code->memory_size(&problem, threads), thread, threads);
    const struct layoutc_team team = {thread, threads, lc_aligned(shared->memory), &shared->tickets, lc_meet,
                                      &shared->barrier};
    swap->code->attend(&problem, &team);
}

bool lc_make_stock_attention(tensor *node) {
    if (node->op != lc_probe()->custom_op || lc_params(node).function != attend) return false;
    const struct lc_swap *swap = lc_params(node).swap;
    node->op = swap->stock_op;
    memcpy(node->op_params, swap->stock_params, sizeof node->op_params);
    return true;
}

static attention *code_for(const tensor *node) {
    const char *why = lc_flash_unknown(node);
    if (!why) {
        attention *code = lc_find_attention(node->src[1]->type, node->src[2]->type);
        const struct layoutc_attention_problem problem = lc_flash_problem(node, node->op_params);
        if (!code || !(why = code->refusal(&problem))) return code;
    }
    lc_explain("llama.cpp computes an attention node, as %s", why);
    return NULL;
}

static void take(struct lc_attending *shared, tensor *node, attention *code) {
    struct lc_swap *swap = &shared->swaps[shared->count++];
    *swap = (struct lc_swap){.node = node, .stock_op = node->op, .code = code, .shared = shared};
    memcpy(swap->stock_params, node->op_params, sizeof node->op_params);
    memcpy(node->op_params, &(struct node_params){attend, ALL_THREADS, .swap = swap}, sizeof(struct node_params));
    node->op = lc_probe()->custom_op;
}

/* Returns how many flash attention nodes the graph has, if they are wanted. */
static int survey(scheduler *sched, tensor **nodes, int count) {
    bool interleaved = false;
    int found = 0;
    for (int n = 0; n < count; n++) {
        lc_make_stock_attention(nodes[n]);
        interleaved = interleaved || lc_role_of(nodes[n]) != FOREIGN;
        found += lc_is_flash(nodes[n]);
    }
    if (!found) {
        if (interleaved) lc_explain("a graph has no flash attention; `-fa off`, for one, leaves it to llama.cpp");
    } else if (mode() == AUTO && !interleaved) {
        explain_plain();
    } else if (lc_other_than_cpu(sched)) {
        lc_explain("llama.cpp computes attention, as it also uses %s",
                   REAL(ggml_backend_name)(lc_other_than_cpu(sched)));
    } else {
        return found;
    }
    return 0;
}

struct lc_attending *lc_take_attention(scheduler *sched, tensor **nodes, int count) {
    int found = mode() == OFF ? 0 : survey(sched, nodes, count);
    struct lc_attending *shared = found ? calloc(1, sizeof *shared + (size_t)found * sizeof *shared->swaps) : NULL;
    attention *announced = NULL;
    for (int n = 0; shared && n < count; n++) {
        attention *code = lc_is_flash(nodes[n]) ? code_for(nodes[n]) : NULL;
        if (!code) continue;
        take(shared, nodes[n], code);
        if (code != announced)
            lc_say_once("using %s attention for %s keys and %s values", code->target, code->key.name, code->value.name);
        announced = code;
    }
    return shared;
}

void lc_return_attention(struct lc_attending *taken) {
    if (!taken) return;
    for (int i = 0; i < taken->count; i++) lc_make_stock_attention(taken->swaps[i].node);
    free(taken->memory);
    free(taken);
}

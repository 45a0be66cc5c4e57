/* Matches the table of operators against a graph. While ggml computes it, one custom node of ours stands in the
   graph's list at every match. The program's tensors are never changed, and the list is put back afterwards. */
#include "graph/graph.h"

struct plan {
    tensor **listed; /* the graph's own list */
    tensor **stock;  /* what it held */
    int node_count, step_count, threads;
    bool may_fuse;
    struct lc_step *steps;
    char *own, *shared; /* the first thread's scratch memory, and the team's: steps follow one another, so all use it */
    int64_t own_bytes;
    void *barrier_state;
    struct line {
        _Alignas(CACHE_LINE) int32_t value;
    } *counters, *next_steps; /* steps take turns with two counters; each thread counts the steps that it has run */
};

/* ggml counts each node's readers in the whole graph, of which this may be one split. It also cuts a graph after each
   node that an observer asks for, and the observer may read that node's sources: so the last is never fused. */
static bool can_fuse(graph *nodes, const struct plan *plan, const struct lc_step *step) {
    enum { LONGEST = 128 };
    const int first = (int)(step->nodes - plan->stock), last = first + step->count - 1;
    if (last == plan->node_count - 1 || step->count > LONGEST || !plan->may_fuse) return false;
    int places[LONGEST], ops[LONGEST];
    for (int i = 0; i < step->count; i++) places[i] = first + i, ops[i] = step->nodes[i]->op;
    return lc_ggml()->ggml_can_fuse_subgraph_ext(nodes, places, step->count, ops, &last, 1);
}

static bool find_step(graph *nodes, const struct plan *plan, int n, struct lc_step *step) {
    for (const struct lc_operator *const *each = lc_operators_for(plan->stock[n]->op); *each; each++) {
        *step = (struct lc_step){.operator = *each, .nodes = plan->stock + n, .count = 1, .threads = plan->threads};
        if ((*each)->match(step, plan->node_count - n) && (step->count == 1 || can_fuse(nodes, plan, step)))
            return true;
    }
    return false;
}

/* An operator may read interleaved bytes only as the weights that it has the kernel of. Every other reader of a plain
   tensor must find its own bytes. */
static void check_sources(const tensor *node, const struct lc_step *step) {
    for (int i = 0; i < MAX_SOURCES; i++) {
        if (!node->src[i]) continue;
        const bool is_served = i == 0 && step && node == lc_result(step) && step->operator->takes_weights;
        if (!is_served) lc_keep_original(node->src[i]);
        if (lc_interleaved(node->src[i]) && !(is_served && lc_is_plain_memory(node->src[i]))) lc_refuse_node(node);
    }
}

static void find_steps(graph *nodes, struct plan *plan) {
    for (int n = 0; n < plan->node_count;) {
        struct lc_step *step = &plan->steps[plan->step_count];
        if (!lc_is_computed(plan->stock[n])) {
            n++;
        } else if (find_step(nodes, plan, n, step)) {
            for (int i = 0; i < step->count; i++) check_sources(plan->stock[n++], step);
            if (step->count > 1) lc_explain("%s are fused", step->operator->fusion);
            plan->step_count++;
        } else {
            check_sources(plan->stock[n++], NULL);
        }
    }
}

/* ggml has every thread finish a node before any starts the next. */
static void run_step(tensor *node, int thread, int threads, void *userdata) {
    (void)node;
    const struct plan *plan = userdata;
    if (thread >= plan->threads) return;
    const int number = plan->next_steps[thread].value++;
    int32_t *next_counter = &plan->counters[(number + 1) % 2].value;
    if (thread == 0 && *next_counter) *next_counter = 0;
    const struct layoutc_team team = {
        .thread = thread, .threads = MIN(threads, plan->threads), .counter = &plan->counters[number % 2].value,
        .shared = plan->shared, .own = plan->own + thread * plan->own_bytes,
        .barrier = lc_barrier, .barrier_state = plan->barrier_state,
    };
    plan->steps[number].operator->run(&plan->steps[number], &team);
}

static void list_stand_in(struct plan *plan, tensor *stand_in) {
    static tensor nothing = {.ne = {1, 1, 1, 1}};
    *stand_in = (tensor){.ne = {1, 1, 1, 1}, .op = lc_probe()->custom_op, .flags = lc_probe()->computed_flag};
    memcpy(stand_in->op_params, &(struct custom_params){run_step, ALL_THREADS, plan}, sizeof(struct custom_params));
    for (const struct lc_step *step = plan->steps; step < plan->steps + plan->step_count; step++)
        for (int i = 0; i < step->count; i++)
            plan->listed[step->nodes - plan->stock + i] = i == step->count - 1 ? stand_in : &nothing;
}

/* Returns the scratch memory that holds all that the steps need, or NULL if there is none. */
static char *give_memory(struct plan *plan) {
    int64_t shared_bytes = 0;
    for (const struct lc_step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        if (!step->operator->scratch) continue;
        const struct layoutc_scratch wanted = step->operator->scratch(step);
        plan->own_bytes = MAX(plan->own_bytes, ROUND_UP(wanted.own, CACHE_LINE));
        shared_bytes = MAX(shared_bytes, ROUND_UP(wanted.shared, CACHE_LINE));
    }
    const int64_t barrier = plan->threads * plan->own_bytes, lines = barrier + lc_barrier_bytes(plan->threads);
    const int64_t shared = lines + (2 + plan->threads) * (int64_t)sizeof(struct line), inputs = shared + shared_bytes;
    char *scratch = lc_borrow_scratch(inputs + lc_share_inputs(plan->steps, plan->step_count));
    if (!scratch) return NULL;
    plan->own = scratch;
    plan->barrier_state = memset(scratch + barrier, 0, (size_t)(shared - barrier));
    plan->counters = (struct line *)(scratch + lines);
    plan->next_steps = plan->counters + 2;
    plan->shared = scratch + shared;
    for (int s = 0; s < plan->step_count; s++)
        plan->steps[s].input.memory = scratch + inputs + plan->steps[s].input.offset;
    return scratch;
}

static struct lc_trial *list_trials(const struct plan *plan) {
    struct lc_trial *first = NULL;
    for (int s = plan->step_count; s-- > 0;) {
        struct lc_trial *trial = &plan->steps[s].trial;
        if (trial->code) trial->next = first, first = trial;
    }
    return first;
}

static int no_memory(void) {
    lc_say("there is no memory to compute a batch; use a smaller one (--ubatch-size)");
    return STATUS_NO_MEMORY;
}

static int compute_steps(graph *nodes, struct plan *plan, struct lc_computer computer) {
    char *scratch = give_memory(plan);
    if (!scratch) return no_memory();
    tensor stand_in;
    list_stand_in(plan, &stand_in);
    lc_announce_matmuls();
    struct lc_tuning *tuning = lc_start_tuning(list_trials(plan), plan->threads);
    const int status = computer.compute(nodes, computer.argument);
    lc_finish_tuning(tuning);
    memcpy(plan->listed, plan->stock, (size_t)plan->node_count * sizeof *plan->stock);
    lc_return_scratch(scratch);
    return status;
}

int lc_compute(graph *nodes, struct lc_computer computer) {
    lc_make_copies(nodes, computer);
    const int count = REAL(ggml_graph_n_nodes)(nodes), threads = computer.threads;
    struct plan plan = {.listed = REAL(ggml_graph_nodes)(nodes), .node_count = count, .threads = threads};
    if (!(plan.steps = malloc((size_t)count * (sizeof *plan.steps + sizeof *plan.stock) + 1))) return no_memory();
    plan.stock = memcpy(plan.steps + count, plan.listed, (size_t)count * sizeof *plan.stock);
    const char *no_fusion = lc_setting("GGML_CPU_DISABLE_FUSION");
    plan.may_fuse = lc_ggml()->ggml_can_fuse_subgraph_ext && !(no_fusion && !strcmp(no_fusion, "1"));
    find_steps(nodes, &plan);
    const int status =
        plan.step_count ? compute_steps(nodes, &plan, computer) : computer.compute(nodes, computer.argument);
    free(plan.steps);
    return status;
}

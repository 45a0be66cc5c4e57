/* While ggml computes a graph, one custom node of ours stands in its list for each stage. The program's tensors are
   never changed, and the list is put back afterwards. */
#include "graph/graph.h"

struct plan {
    struct lc_graph graph;
    int threads;
    char *own, *shared; /* the first thread's scratch memory, and the team's: all steps use the same */
    int64_t own_bytes;
    void *barrier_state;
    struct line {
        _Alignas(CACHE_LINE) int32_t value;
    } *counters, *next_steps; /* stages take turns with two sets of counters; each thread counts its own steps */
};

static int32_t *counter_of(const struct plan *plan, int stage, int position) {
    return &plan->counters[stage % 2 * LC_STAGE_STEPS + position].value;
}

/* The stage before is over, and the next one will use its counters. A step with strips has used none. */
static void clear_counters(const struct plan *plan, const struct lc_step *first) {
    int count = 0;
    while (first - count > plan->graph.steps && first[-count - 1].stage == first->stage - 1) count++;
    for (int position = 0; position < count; position++) {
        int32_t *counter = counter_of(plan, first->stage - 1, position);
        if (!first[position - count].strips && *counter) *counter = 0;
    }
}

/* ggml has every thread finish a node before any starts the next. */
static void run_stage(tensor *node, int thread, int threads, void *userdata) {
    (void)node;
    const struct plan *plan = userdata;
    if (thread >= plan->threads) return;
    const struct lc_step *const first = plan->graph.steps + plan->next_steps[thread].value, *step = first;
    if (thread == 0) clear_counters(plan, first);
    for (; step < plan->graph.steps + plan->graph.step_count && step->stage == first->stage; step++) {
        const bool is_alone = step->strips == 1;
        if (step->is_deferred || (is_alone && thread > 0)) continue;
        const struct layoutc_team team = {
            .thread = thread, .threads = is_alone ? 1 : MIN(threads, plan->threads),
            .counter = is_alone ? &(int32_t){0} : counter_of(plan, step->stage, (int)(step - first)),
            .shared = plan->shared, .own = plan->own + thread * plan->own_bytes,
            .barrier = lc_barrier, .barrier_state = plan->barrier_state,
        };
        step->operator->run(step, &team);
    }
    plan->next_steps[thread].value += (int32_t)(step - first);
}

static void list_stand_in(struct plan *plan, tensor *stand_in, tensor **listed) {
    static tensor nothing = {.ne = {1, 1, 1, 1}};
    const struct lc_graph *graph = &plan->graph;
    *stand_in = (tensor){.ne = {1, 1, 1, 1}, .op = lc_probe()->custom_op, .flags = lc_probe()->computed_flag};
    memcpy(stand_in->op_params, &(struct custom_params){run_stage, ALL_THREADS, plan}, sizeof(struct custom_params));
    for (int place = 0; place < graph->node_count; place++)
        if (graph->roles[place] >= TAKEN) listed[place] = &nothing;
    for (const struct lc_step *step = graph->steps; step < graph->steps + graph->step_count; step++) {
        if (step == graph->steps || step->stage != step[-1].stage) listed[lc_place(step)] = stand_in;
        if (step->prelude) listed[lc_place(step) - 1] = step->prelude;
    }
}

/* Returns the scratch memory that holds all that the steps need, or NULL if there is none. */
static char *give_memory(struct plan *plan) {
    struct lc_step *const steps = plan->graph.steps, *const end = steps + plan->graph.step_count;
    int64_t shared_bytes = 0;
    for (const struct lc_step *step = steps; step < end; step++) {
        if (!step->operator->scratch) continue;
        const struct layoutc_scratch wanted = step->operator->scratch(step);
        plan->own_bytes = MAX(plan->own_bytes, ROUND_UP(wanted.own, CACHE_LINE));
        shared_bytes = MAX(shared_bytes, ROUND_UP(wanted.shared, CACHE_LINE));
    }
    const int64_t barrier = plan->threads * plan->own_bytes, lines = barrier + lc_barrier_bytes(plan->threads);
    const int64_t shared = lines + (2 * LC_STAGE_STEPS + plan->threads) * (int64_t)sizeof(struct line);
    const int64_t inputs = shared + shared_bytes;
    char *scratch = lc_borrow_scratch(inputs + lc_share_inputs(steps, plan->graph.step_count));
    if (!scratch) return NULL;
    plan->own = scratch;
    plan->barrier_state = memset(scratch + barrier, 0, (size_t)(shared - barrier));
    plan->counters = (struct line *)(scratch + lines);
    plan->next_steps = plan->counters + 2 * LC_STAGE_STEPS;
    plan->shared = scratch + shared;
    for (struct lc_step *step = steps; step < end; step++) step->input.memory = scratch + inputs + step->input.offset;
    return scratch;
}

static struct lc_trial *list_trials(const struct lc_graph *graph) {
    struct lc_trial *first = NULL;
    for (int s = graph->step_count; s-- > 0;) {
        struct lc_trial *trial = &graph->steps[s].trial;
        if (trial->code) trial->next = first, first = trial;
    }
    return first;
}

static int no_memory(void) {
    lc_say("there is no memory to compute a batch; use a smaller one (--ubatch-size)");
    return STATUS_NO_MEMORY;
}

static _Thread_local const cgraph *in_hand; /* one way into ggml may lead through another */

static int compute_steps(struct plan *plan, struct lc_computer computer) {
    const struct lc_graph *graph = &plan->graph;
    char *scratch = give_memory(plan);
    if (!scratch) return no_memory();
    lc_place_barriers(graph->steps, graph->step_count);
    tensor stand_in, **listed = REAL(ggml_graph_nodes)(graph->whole);
    list_stand_in(plan, &stand_in, listed);
    lc_announce_matmuls();
    struct lc_tuning *tuning = lc_start_tuning(list_trials(graph), plan->threads);
    in_hand = graph->whole;
    const int status = computer.compute(graph->whole, computer.argument);
    in_hand = NULL;
    lc_finish_tuning(tuning);
    memcpy(listed, graph->nodes, (size_t)graph->node_count * sizeof *listed);
    lc_return_scratch(scratch);
    return status;
}

int lc_compute(cgraph *whole, struct lc_computer computer) {
    if (whole == in_hand) return computer.compute(whole, computer.argument);
    const struct lc_logits logits = lc_find_logits(whole);
    lc_make_copies(whole, logits.head, computer);
    lc_announce_head(logits.head);
    const size_t count = (size_t)REAL(ggml_graph_n_nodes)(whole);
    struct plan plan = {{.whole = whole, .node_count = (int)count, .logits = logits}, .threads = computer.threads};
    struct lc_graph *graph = &plan.graph;
    if (!(graph->steps = malloc(count * (sizeof *graph->steps + sizeof *graph->nodes + 1) + 1))) return no_memory();
    graph->nodes = memcpy(graph->steps + count, REAL(ggml_graph_nodes)(whole), count * sizeof *graph->nodes);
    graph->roles = memset(graph->nodes + count, UNTAKEN, count);
    lc_match_graph(graph, plan.threads);
    const int status = graph->step_count ? compute_steps(&plan, computer) : computer.compute(whole, computer.argument);
    lc_free_angles(graph->angles);
    free(graph->steps);
    return status;
}

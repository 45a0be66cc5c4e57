/* ggml_mul_mat_id. A slot is one choice of one token. Slots are grouped by expert, so that prefill uses gemm, and the
   work is divided by rows, so that decode uses every thread. The id -1 skips a slot, whose output is zero. */
#include <inttypes.h>

#include "meeting.h"
#include "products.h"
#include "work.h"

enum { SKIP = -1 };

/* The quantised input. Sorted by expert, each slot has a place; an expert's first starts a token group. */
struct run {
    int64_t expert, first_place, slots;
};
struct routing {
    int64_t run_count;
    struct run runs[];
};
struct scratch {
    struct routing *routing;
    int64_t *x_offsets, *slots; /* by place */
    char *act;
};

static int64_t most_places(const tensor *node) {
    int64_t slots = node->ne[1] * node->ne[2];
    return slots + MIN(node->src[0]->ne[2], slots) * (lc_params(node).code->token_group - 1);
}

static size_t routing_size(const tensor *node) {
    return sizeof(struct routing) + (size_t)node->src[0]->ne[2] * sizeof(struct run);
}

static size_t tables_size(const tensor *node) {
    return lc_round_up(routing_size(node) + 2 * (size_t)most_places(node) * sizeof(int64_t));
}

size_t lc_experts_input_size(const tensor *node) {
    kernel *code = lc_params(node).code;
    int64_t tokens = node->ne[2], k = node->src[0]->ne[0];
    return tokens == 1 ? 0 : tables_size(node) + code->act_size(most_places(node), k);
}

static struct scratch divide_input(char *input, const tensor *node) {
    int64_t *by_place = (int64_t *)(input + routing_size(node));
    return (struct scratch){(struct routing *)input, by_place, by_place + most_places(node), input + tables_size(node)};
}

static int64_t x_offset(const tensor *x, int64_t choice, int64_t token) {
    return (int64_t)((choice % x->ne[1] * x->nb[1] + token * x->nb[2]) / sizeof(float));
}

static void count_slots(int32_t *counts, int64_t experts, const tensor *ids) {
    memset(counts, 0, (size_t)experts * sizeof *counts);
    for (int64_t token = 0; token < ids->ne[1]; token++)
        for (int64_t choice = 0; choice < ids->ne[0]; choice++) {
            int32_t expert = lc_id(ids, choice, token, 0);
            if (expert != SKIP) counts[expert]++;
        }
}

static void write_routing(struct routing *routing, int64_t experts, const int32_t *counts, const int32_t *starts) {
    routing->run_count = 0;
    for (int64_t expert = 0; expert < experts; expert++)
        if (counts[expert]) routing->runs[routing->run_count++] = (struct run){expert, starts[expert], counts[expert]};
}

/* To spare a second wait, every thread works out all the places, and fills in its own range of them. */
static void fill_input(char *input, const tensor *node, int thread, int threads) {
    kernel *code = lc_params(node).code;
    const tensor *x = node->src[1], *ids = node->src[2];
    int64_t experts = node->src[0]->ne[2], k = x->ne[0], groups = 0;
    struct scratch scratch = divide_input(input, node);
    int32_t *counts = (int32_t *)lc_scratch(2 * (size_t)experts * sizeof *counts), *next_place = counts + experts;
    count_slots(counts, experts, ids);
    for (int64_t expert = 0; expert < experts; expert++) {
        next_place[expert] = (int32_t)(groups * code->token_group);
        groups += CEIL_DIV(counts[expert], code->token_group);
    }
    if (thread == 0) write_routing(scratch.routing, experts, counts, next_place);

    int64_t from = groups * thread / threads * code->token_group;
    int64_t to = groups * (thread + 1) / threads * code->token_group;
    for (int64_t token = 0; token < ids->ne[1]; token++)
        for (int64_t choice = 0; choice < ids->ne[0]; choice++) {
            int32_t expert = lc_id(ids, choice, token, 0);
            int64_t place = expert == SKIP ? -1 : next_place[expert]++;
            if (place < from || place >= to) continue;
            scratch.x_offsets[place] = x_offset(x, choice, token);
            scratch.slots[place] = token * ids->ne[0] + choice;
        }
    for (int64_t expert = 0; expert < experts; expert++) {
        int64_t first = MAX(next_place[expert] - counts[expert], from), end = MIN(next_place[expert], to);
        if (first < end)
            lc_quantize_tokens(node, scratch.act + code->act_size(first, k), scratch.x_offsets + first, end - first);
    }
}

static const char *matrix(const tensor *weights, int64_t expert) {
    return (const char *)weights->data + expert * weights->nb[2];
}

static struct lc_part run_part(const struct lc_job *job, int64_t index) {
    const struct scratch *scratch = job->details;
    const tensor *weights = job->node->src[0];
    struct run run = scratch->routing->runs[index];
    return (struct lc_part){.weights = matrix(weights, run.expert), .tokens = run.slots,
                            .act = scratch->act + job->code->act_size(run.first_place, weights->ne[0]),
                            .y = job->node->data, .y_index = scratch->slots + run.first_place};
}

/* One token needs no sorting: each of its slots is a part. */
static struct lc_part slot_part(const struct lc_job *job, int64_t choice) {
    const tensor *weights = job->node->src[0], *x = job->node->src[1];
    int32_t expert = lc_id(job->node->src[2], choice, 0, 0);
    if (expert == SKIP) return (struct lc_part){0};
    return (struct lc_part){.weights = matrix(weights, expert), .tokens = 1,
                            .x = (const float *)x->data + x_offset(x, choice, 0),
                            .y = (float *)job->node->data + choice * weights->ne[1]};
}

/* Refuses ids that are out of range, and counts the slots that are not skipped. */
static int64_t check_slots(const tensor *node) {
    const tensor *weights = node->src[0], *ids = node->src[2];
    int64_t used = 0;
    for (int64_t token = 0; token < ids->ne[1]; token++)
        for (int64_t choice = 0; choice < ids->ne[0]; choice++) {
            int32_t expert = lc_id(ids, choice, token, 0);
            if (expert < SKIP || expert >= weights->ne[2])
                lc_stop("the program asks for expert %" PRId32 " of tensor '%s', which has %" PRId64
                        "; check its input", expert, weights->name, weights->ne[2]);
            used += expert != SKIP;
        }
    return used;
}

/* Not before the input is quantised: that of a fused gate may lie under the results. */
static void zero_skipped(tensor *node, int thread, int threads) {
    const tensor *ids = node->src[2];
    for (int64_t slot = thread; slot < ids->ne[0] * ids->ne[1]; slot += threads)
        if (lc_id(ids, slot % ids->ne[0], slot / ids->ne[0], 0) == SKIP)
            memset((char *)node->data + slot * node->nb[1], 0, node->nb[1]);
}

void lc_multiply_experts(tensor *node, int thread, int threads, void *code) {
    struct lc_job job = {.node = node, .code = code, .tokens = check_slots(node)};
    size_t size = lc_experts_input_size(node);
    char *input = size ? lc_take_input(node, size, fill_input, thread, threads) : NULL;
    zero_skipped(node, thread, threads);
    if (!input) {
        job.parts = node->ne[1];
        job.part = slot_part;
        job.private_act = job.code->act_size(1, node->src[0]->ne[0]);
        lc_run(&job, thread, threads);
        return;
    }
    struct scratch scratch = divide_input(input, node);
    job.parts = scratch.routing->run_count;
    job.part = run_part;
    job.details = &scratch;
    lc_run(&job, thread, threads);
    lc_return_input(node, input);
}

/* ggml_mul_mat_id. A slot is one choice of one token. Slots are sorted by expert, so that prefill uses gemm. The id -1
   skips a slot, whose output is zero. */
#include <inttypes.h>

#include "operators/product.h"

enum { SKIP = -1, NO_ROW = -1 };

/* The shared input starts with this. Each slot has a place in the activations, and each expert's first place starts a
   token group. One thread writes all but the activations. */
struct routing {
    struct lc_slices slices;
    int64_t places, skipped;
    struct expert_slice {
        int64_t expert, first_place, tokens_before, tokens;
    } *each;
    int64_t *next_place;     /* by expert */
    int64_t *slots, *x_rows; /* by place */
    char *act;
};

static int64_t slot_count(const tensor *node) { return node->ne[1] * node->ne[2]; }

static void *carve(char *memory, int64_t *used, int64_t count, size_t size) {
    void *start = memory ? memory + *used : NULL;
    *used += ROUND_UP(count * (int64_t)size, ALIGNMENT);
    return start;
}

/* Returns the bytes that it takes. With no memory it only counts them. */
static int64_t lay_out(const struct lc_step *step, char *memory, struct routing *routing) {
    matmul_kernel *code = lc_matmul_of(step);
    const int64_t slots = slot_count(lc_result(step)), experts = step->trial.matrices;
    const int64_t most_places = slots + MIN(experts, slots) * (code->token_group - 1);
    int64_t used = ROUND_UP((int64_t)sizeof *routing, ALIGNMENT);
    routing->each = carve(memory, &used, most_places / code->token_group, sizeof *routing->each);
    routing->next_place = carve(memory, &used, experts, sizeof(int64_t));
    routing->slots = carve(memory, &used, most_places, sizeof(int64_t));
    routing->x_rows = carve(memory, &used, most_places + 1, sizeof(int64_t));
    routing->act = carve(memory, &used, 1, code->act_size(most_places, step->trial.k));
    return used;
}

static bool match(struct lc_step *step) {
    const tensor *node = lc_result(step);
    const int64_t tokens = node->ne[2];
    if (!lc_match_product(step, tokens, slot_count(node) / MAX(node->src[0]->ne[2], 1))) return false;
    if (tokens > 1) step->input.bytes = lay_out(step, NULL, &(struct routing){0});
    return true;
}

static bool match_gated(struct lc_step *step) { return lc_match_gated(step, "MUL_MAT_ID", match); }

static struct layoutc_scratch scratch(const struct lc_step *step) {
    return lc_product_scratch(step, step->input.bytes ? slot_count(lc_result(step)) : 1);
}

static int64_t expert_of(const tensor *node, int64_t choice, int64_t token) {
    const tensor *weights = node->src[0];
    const int32_t expert = lc_id(node->src[2], choice, token, 0);
    if (expert < SKIP || expert >= weights->ne[2])
        lc_stop("the program asks for expert %" PRId32 " of tensor '%s', which has %" PRId64 "; check its input",
                expert, weights->name, weights->ne[2]);
    return expert;
}

static struct lc_slice sorted_slice(const struct lc_step *step, const struct lc_slices *slices, int64_t index) {
    (void)slices;
    const struct routing *routing = (const struct routing *)step->input.memory;
    const struct expert_slice slice = routing->each[index];
    return (struct lc_slice){
        .tokens_before = slice.tokens_before, .tokens = slice.tokens,
        .weights = lc_matrix(step, slice.expert, 0),
        .act = routing->act + lc_matmul_of(step)->act_size(slice.first_place, step->trial.k),
        .y = lc_result(step)->data, .y_index = routing->slots + slice.first_place,
    };
}

/* Leaves each expert's count of slots in `next_place`. */
static void count_slots(const tensor *node, struct routing *routing) {
    struct lc_product_shape *shape = &routing->slices.shape;
    int64_t *counts = memset(routing->next_place, 0, (size_t)node->src[0]->ne[2] * sizeof *counts);
    for (int64_t token = 0; token < node->ne[2]; token++)
        for (int64_t choice = 0; choice < node->ne[1]; choice++) {
            const int64_t expert = expert_of(node, choice, token);
            if (expert == SKIP) continue;
            shape->tokens++;
            shape->matrices += counts[expert]++ == 0;
            shape->most_tokens = MAX(shape->most_tokens, counts[expert]);
        }
    routing->skipped = slot_count(node) - shape->tokens;
}

static void cut_slices(const struct lc_step *step, struct routing *routing) {
    const int64_t longest = routing->slices.tile.tokens, group = lc_matmul_of(step)->token_group;
    for (int64_t expert = 0, before = 0; expert < step->trial.matrices; expert++) {
        const int64_t tokens = routing->next_place[expert], start = routing->places;
        for (int64_t first = 0; first < tokens; first += longest)
            routing->each[routing->slices.count++] =
                (struct expert_slice){expert, start + first, before + first, MIN(longest, tokens - first)};
        routing->next_place[expert] = start;
        routing->places += ROUND_UP(tokens, group);
        before += tokens;
    }
}

static void sort_slots(const tensor *node, struct routing *routing) {
    const int64_t x_choices = node->src[1]->ne[1];
    for (int64_t place = 0; place <= routing->places; place++) routing->x_rows[place] = NO_ROW;
    for (int64_t token = 0; token < node->ne[2]; token++)
        for (int64_t choice = 0; choice < node->ne[1]; choice++) {
            const int64_t expert = lc_id(node->src[2], choice, token, 0);
            if (expert == SKIP) continue;
            const int64_t place = routing->next_place[expert]++;
            routing->slots[place] = token * node->ne[1] + choice;
            routing->x_rows[place] = token * x_choices + choice % x_choices;
        }
}

static void route(const struct lc_step *step, int threads, struct routing *routing) {
    *routing = (struct routing){.slices = {.shape = lc_shape_of(step, threads), .slice = sorted_slice}};
    lay_out(step, step->input.memory, routing);
    count_slots(lc_result(step), routing);
    if (routing->slices.shape.tokens) routing->slices.tile = lc_choose_tile(&routing->slices.shape);
    cut_slices(step, routing);
    sort_slots(lc_result(step), routing);
}

static void fill_input(const struct lc_step *step, const struct layoutc_team *team) {
    matmul_kernel *code = lc_matmul_of(step);
    struct routing *routing = (struct routing *)step->input.memory;
    if (team->thread == 0) route(step, team->threads, routing);
    team->barrier(team);
    const struct layoutc_range groups = lc_own_share(team, routing->places / code->token_group);
    for (int64_t group = groups.first; group < groups.end; group++) {
        const int64_t first = group * code->token_group, *rows = routing->x_rows + first;
        int64_t tokens = code->token_group;
        while (rows[tokens - 1] == NO_ROW) tokens--;
        lc_quantize_group(step, team->own, routing->act + code->act_size(first, step->trial.k), rows, tokens);
    }
    team->barrier(team);
}

static void zero_skipped(const tensor *node, const struct layoutc_team *team) {
    const struct layoutc_range share = lc_own_share(team, slot_count(node));
    for (int64_t slot = share.first; slot < share.end; slot++)
        if (expert_of(node, slot % node->ne[1], slot / node->ne[1]) == SKIP)
            memset(lc_nth_row(node, slot), 0, node->nb[1]);
}

/* One token needs no sorting: each of its slots is a slice. */
static struct lc_slice slot_slice(const struct lc_step *step, const struct lc_slices *slices, int64_t choice) {
    (void)slices;
    const tensor *node = lc_result(step), *x = node->src[1];
    const int64_t expert = expert_of(node, choice, 0);
    return (struct lc_slice){
        .tokens_before = choice, .tokens = 1, .weights = expert == SKIP ? NULL : lc_matrix(step, expert, 0),
        .x = (const float *)lc_row(x, choice % x->ne[1], 0, 0), .y = (float *)lc_row(node, choice, 0, 0),
    };
}

static void run_one_token(const struct lc_step *step, const struct layoutc_team *team) {
    const tensor *node = lc_result(step);
    struct lc_slices slices = {.shape = lc_shape_of(step, team->threads), .count = node->ne[1], .slice = slot_slice};
    slices.shape.matrices = slices.shape.tokens = node->ne[1];
    slices.shape.most_tokens = 1;
    slices.tile = lc_choose_tile(&slices.shape);
    zero_skipped(node, team);
    lc_multiply(step, team, &slices);
}

static void run(const struct lc_step *step, const struct layoutc_team *team) {
    if (!step->input.bytes) {
        run_one_token(step, team);
        return;
    }
    if (step->input.filler == step) fill_input(step, team);
    const struct routing *routing = (const struct routing *)step->input.memory;
    struct lc_slices slices = routing->slices;
    if (step->input.filler != step) { /* the slices hold, but these weights may have another shape or kernel */
        const struct lc_product_shape filler = slices.shape;
        slices.shape = lc_shape_of(step, team->threads);
        slices.shape.matrices = filler.matrices, slices.shape.tokens = filler.tokens;
        slices.shape.most_tokens = filler.most_tokens;
        slices.tile.rows = slices.tile.rows < filler.row_step ? slices.shape.fewest_rows : slices.shape.row_step;
    }
    if (routing->skipped) zero_skipped(lc_result(step), team); /* not before: a gate may lie under the results */
    lc_multiply(step, team, &slices);
}

const struct lc_operator lc_expert_matmul = {
    .first_ops = "MUL_MAT_ID ", .takes_weights = true, .match = match, .scratch = scratch, .run = run};
const struct lc_operator lc_gated_expert_matmul = {
    .first_ops = "GLU ", .fusion = "a gate and the quantiser", .takes_weights = true,
    .match = match_gated, .scratch = scratch, .run = run};

/* ggml_ssm_scan, for Mamba and Mamba-2. It gathers its states itself, by their ids. */
#include "operators/recurrence.h"

enum { STATES, X, DT, A, B, C, IDS, SOURCES };
enum { OWN_HEADS = 128 }; /* in a job, where each head is one row: their states and gates stay in the L1 cache */

/* Neighbouring heads share a group's B and C. */
static struct lc_head head_of(const tensor *node, int64_t sequence, int64_t head, int64_t row) {
    tensor *const *src = node->src;
    const int64_t group = head / (src[X]->ne[1] / src[B]->ne[1]);
    return (struct lc_head){
        .q = lc_by_token(src[C], 0, group, sequence), .k = lc_by_token(src[B], 0, group, sequence),
        .v = lc_by_token(src[X], row, head, sequence), .gate = {lc_row(src[A], head, 0, 0), 0},
        .rate = {lc_row(src[DT], 0, sequence, 0) + head * sizeof(float), (int64_t)src[DT]->nb[1]},
    };
}

/* Heads of one row are taken as the rows of one head. */
static struct lc_head own_heads(const tensor *node, int64_t sequence, int64_t head, int64_t row) {
    return head_of(node, sequence, head + row, 0);
}

static bool has_shapes(const tensor *node) {
    tensor *const *src = node->src;
    const int64_t *ne = src[X]->ne, width = src[STATES]->ne[0], groups = src[B]->ne[1];
    return lc_has_float_rows(src[X]) && src[X]->nb[1] == (size_t)ne[0] * sizeof(float) &&
           lc_has_shape(src[STATES], width, ne[0], ne[1], src[STATES]->ne[3]) && lc_is_dense(src[STATES]) &&
           lc_has_shape(src[DT], ne[1], ne[2], ne[3], 1) && lc_is_dense(src[A]) &&
           lc_has_shape(src[A], src[A]->ne[0] == 1 ? 1 : width, ne[1], 1, 1) &&
           lc_has_shape(src[B], width, groups, ne[2], ne[3]) && lc_has_shape(src[C], width, groups, ne[2], ne[3]) &&
           groups > 0 && ne[1] % groups == 0 && (groups == 1 || lc_knows_order_of_heads()) &&
           src[IDS]->type == TYPE_I32 && src[IDS]->ne[0] == ne[3] && src[IDS]->nb[0] == sizeof(int32_t);
}

static bool match(struct lc_step *step) {
    const tensor *node = step->nodes[0], *states = node->src[STATES];
    if (!lc_has_only(node, 1, SOURCES) || !node->src[IDS] || !has_shapes(node)) return false;
    const int64_t *ne = node->src[X]->ne;
    const bool by_channel = node->src[A]->ne[0] > 1;
    const bool by_row = by_channel && ne[0] == 1 && ne[1] % LAYOUTC_OPERATOR_STEP == 0 && node->src[B]->ne[1] == 1;
    struct lc_recurrence *its = &step->recurrence;
    *its = (struct lc_recurrence){.tokens = ne[2], .heads = ne[1], .rows = ne[0], .width = states->ne[0],
                                  .most_rows = ne[0], .head = head_of};
    if (by_row) its->heads = 1, its->rows = ne[1], its->most_rows = OWN_HEADS, its->head = own_heads;
    if (!lc_match_recurrence(step, ne[3]) || !(step->code = lc_float_kernel("operator", "scan"))) return false;
    const struct layoutc_scan *code = (const struct layoutc_scan *)step->code;
    its->function = by_row ? code->by_row : by_channel ? code->by_channel : code->by_head;
    its->scratch_bytes = code->scratch_bytes;
    step->states.before =
        (struct lc_state_rows){states->data, step->states.bytes, 0, states->ne[3], node->src[IDS]->data};
    lc_take_state_store(step, states);
    return true;
}

const struct lc_operator lc_scan = {
    .first_ops = "SSM_SCAN ", .match = match, .scratch = lc_recurrence_scratch, .run = lc_run_recurrence,
    .regions = lc_recurrence_regions};

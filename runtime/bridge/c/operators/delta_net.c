/* ggml_gated_delta_net. Its sources but the state are [sequence][token][head][channel]. */
#include "operators/recurrence.h"

enum { Q, K, V, GATE, BETA, STATE, SOURCES };

/* Heads take turns with the queries and keys, and neighbouring sequences may share them. */
static struct lc_by_token shared(const tensor *any, const tensor *v, int64_t sequence, int64_t head) {
    return lc_by_token(any, 0, head % any->ne[1], sequence / (v->ne[3] / any->ne[3]));
}

static struct lc_head head_of(const tensor *node, int64_t sequence, int64_t head, int64_t row) {
    tensor *const *src = node->src;
    return (struct lc_head){
        .q = shared(src[Q], src[V], sequence, head), .k = shared(src[K], src[V], sequence, head),
        .v = lc_by_token(src[V], row, head, sequence), .gate = lc_by_token(src[GATE], 0, head, sequence),
        .rate = lc_by_token(src[BETA], 0, head, sequence),
    };
}

static bool can_share(const tensor *any, const int64_t *ne) {
    return lc_has_float_rows(any) && any->ne[0] == ne[0] && any->ne[2] == ne[2] && !lc_is_empty(any) &&
           ne[3] % any->ne[3] == 0 && (any->ne[1] == ne[1] || lc_knows_order_of_heads());
}

static bool match(struct lc_step *step) {
    const tensor *node = step->nodes[0], *gate = node->src[GATE], *state = node->src[STATE];
    if (!lc_has_only(node, 1, SOURCES) || !state) return false;
    const int64_t *ne = node->src[V]->ne;
    struct lc_recurrence *its = &step->recurrence;
    *its = (struct lc_recurrence){.tokens = ne[2], .heads = ne[1], .rows = ne[0], .width = ne[0], .most_rows = ne[0],
                                  .head = head_of};
    if (!lc_has_float_rows(node->src[V]) || !can_share(node->src[Q], ne) || !can_share(node->src[K], ne) ||
        !lc_has_shape(gate, gate->ne[0] == 1 ? 1 : ne[0], ne[1], ne[2], ne[3]) ||
        !lc_has_shape(node->src[BETA], 1, ne[1], ne[2], ne[3]) || !lc_match_recurrence(step, ne[3]))
        return false;
    struct lc_states one = step->states;
    one.snapshots = 1;
    if (!lc_state_rows_of(state, &one, &step->states.before)) return false;
    if (!(step->code = lc_float_kernel("operator", "delta_net"))) return false;
    const struct layoutc_delta_net *code = (const struct layoutc_delta_net *)step->code;
    its->function = gate->ne[0] == 1 ? code->by_head : code->by_channel;
    its->scratch_bytes = code->scratch_bytes;
    const int gather = lc_read_through_gather(step, state);
    if (gather != NOWHERE) step->graph->roles[gather] = TAKEN;
    lc_take_state_store(step, state);
    return true;
}

const struct lc_operator lc_delta_net = {
    .first_ops = "GATED_DELTA_NET ", .match = match, .scratch = lc_recurrence_scratch, .run = lc_run_recurrence,
    .regions = lc_recurrence_regions};

/* llama.cpp multiplies all of the experts' results by their weights, takes a view for each choice, and adds the views
   one after another. This does the same arithmetic in the same order, in one pass. */
#include "operators/operator.h"

enum { PIECE = 1024 }; /* floats of one token that a thread takes at a time */

static bool has_shape(const tensor *any, int64_t ne0, int64_t ne1, int64_t ne2) {
    return lc_has_shape(any, ne0, ne1, ne2, 1);
}

static bool match(struct lc_step *step) {
    tensor *const *nodes = step->nodes;
    const tensor *product = nodes[0];
    const int64_t width = product->ne[0], choices = product->ne[1], tokens = product->ne[2];
    if (!lc_is_wanted() || choices < 2 || width % LAYOUTC_OPERATOR_STEP ||
        !has_shape(product->src[1], 1, choices, tokens) || !has_shape(product->src[0], width, choices, tokens) ||
        2 * choices > step->graph->node_count - lc_place(step))
        return false;
    const tensor *total = nodes[1];
    for (int64_t choice = 0; choice < choices; choice++) {
        const tensor *view = nodes[1 + choice], *sum = nodes[choices + choice];
        if (view->view_src != product || !lc_is_op(view, "VIEW") || !has_shape(view, width, tokens, 1) ||
            view->view_offs != choice * product->nb[1] || view->nb[1] != product->nb[2])
            return false;
        if (choice == 0) continue;
        if (sum->src[0] != total || sum->src[1] != view || sum->view_src || !lc_is_op(sum, "ADD")) return false;
        total = sum;
    }
    step->count = (int)(2 * choices);
    return has_shape(total, width, tokens, 1) && !lc_overlap(total, product->src[0]) &&
           (step->code = lc_float_kernel("operator", "weighted_sum"));
}

static struct layoutc_scratch scratch(const struct lc_step *step) {
    return (struct layoutc_scratch){.own = lc_row_count(step->nodes[0]) * (int64_t)sizeof(float)};
}

static void run(const struct lc_step *step, const struct layoutc_team *team) {
    const struct layoutc_weighted_sum *code = (const struct layoutc_weighted_sum *)step->code;
    const tensor *results = step->nodes[0]->src[0], *weights = step->nodes[0]->src[1], *total = lc_result(step);
    const int64_t width = total->ne[0], choices = results->ne[1], pieces = CEIL_DIV(width, PIECE);
    const struct layoutc_range share = lc_own_share(team, total->ne[1] * pieces);

    float *own_weights = (float *)team->own; /* the total may be written over the originals */
    for (int64_t slot = share.first / pieces * choices; slot < CEIL_DIV(share.end, pieces) * choices; slot++)
        own_weights[slot] = *(const float *)lc_nth_row(weights, slot);
    if (lc_overlap(total, weights)) team->barrier(team);

    for (int64_t piece = share.first; piece < share.end; piece++) {
        const int64_t token = piece / pieces, first = piece % pieces * PIECE, at = first * (int64_t)sizeof(float);
        code->weighted_sum((uint8_t *)lc_row(total, token, 0, 0) + at, (uint8_t *)lc_row(results, 0, token, 0) + at,
                           (uint8_t *)(own_weights + token * choices), (int64_t)results->nb[1], choices,
                           MIN(PIECE, width - first));
    }
}

const struct lc_operator lc_weighted_sum = {
    .first_ops = "MUL ", .fusion = "the experts' weighted sum and its terms",
    .match = match, .scratch = scratch, .run = run};

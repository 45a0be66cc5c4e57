/* ggml_rms_norm, and the ggml_mul that gives it its gains. */
#include "operators.h"
#include "operators/operator.h"

/* A row is read whole before it is written, so it may be written over itself, but over no other. */
static bool can_write_over(const tensor *y, const tensor *x) {
    return !lc_overlap(y, x) || (y->data == x->data && !memcmp(y->nb, x->nb, sizeof y->nb));
}

static bool match(struct lc_step *step, int available) {
    const tensor *norm = step->nodes[0], *y = available > 1 ? step->nodes[1] : NULL;
    if (!lc_is_wanted() || !y || y->src[0] != norm || !lc_is_op(y, "MUL")) return false;
    const tensor *x = norm->src[0], *gains = y->src[1];
    step->count = 2;
    return lc_has_float_rows(x) && lc_has_float_rows(gains) && lc_has_float_rows(y) && gains != norm &&
           gains->ne[0] == x->ne[0] && x->ne[0] % LAYOUTC_OPERATOR_STEP == 0 && can_write_over(y, x) &&
           !lc_overlap(y, gains) && (step->code = lc_float_kernel("operator", "rms_norm"));
}

static void run(const struct lc_step *step, const struct layoutc_team *team) {
    layoutc_rms_norm *rms_norm = LAYOUTC_FUNCTION(layoutc_rms_norm, step->code);
    const tensor *y = lc_result(step), *x = step->nodes[0]->src[0], *gains = y->src[1];
    float epsilon;
    memcpy(&epsilon, step->nodes[0]->op_params, sizeof epsilon);
    const struct layoutc_range share = lc_own_share(team, lc_row_count(y));
    for (int64_t row = share.first; row < share.end; row++) {
        const int64_t i1 = row % y->ne[1], i2 = row / y->ne[1] % y->ne[2], i3 = row / y->ne[1] / y->ne[2];
        const float *its_gains = (float *)lc_row(gains, i1 % gains->ne[1], i2 % gains->ne[2], i3 % gains->ne[3]);
        rms_norm((float *)lc_row(y, i1, i2, i3), (float *)lc_row(x, i1, i2, i3), its_gains, epsilon, y->ne[0]);
    }
}

const struct lc_operator lc_rms_norm = {
    .first_op = "RMS_NORM", .fusion = "RMS norm and its multiply", .match = match, .run = run};

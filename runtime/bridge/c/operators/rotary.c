/* ggml_rope. Its angles have many forms, and cost ggml a sine and a cosine for every pair in every layer. So ggml is
   asked, once for all the layers, to rotate pairs of 1 and 0, which gives a table of those in whatever form it has. */
#include "operators/operator.h"

enum { DIMS = 1, MODE = 2, OFFSET = 15 }; /* among op_params */
enum { NEIGHBOURS = 0, HALVES = 2, SECTIONS = 8, VISION = 24, INTERLEAVED_SECTIONS = 40 };

struct lc_angles {
    struct lc_angles *next;
    int good_until; /* the place up to which its sources are known to be unchanged */
    tensor table, unit;
    float floats[]; /* the unit's row, and then the table's */
};

static bool is_table_for(const tensor *table, const tensor *node) {
    return table->src[1] == node->src[1] && table->src[2] == node->src[2] && table->ne[0] == node->ne[0] &&
           table->ne[2] == node->ne[2] && !memcmp(table->op_params, node->op_params, sizeof node->op_params);
}

/* An op that writes in place is a view of what it overwrites. */
static bool is_still_good(struct lc_angles *angles, const struct lc_step *step) {
    const tensor *positions = lc_root(angles->table.src[1]), *factors = angles->table.src[2];
    for (; angles->good_until < lc_place(step); angles->good_until++) {
        const tensor *node = step->graph->nodes[angles->good_until], *written = node->view_src;
        if (written && (written == positions || (factors && written == lc_root(factors))) && !lc_is_view(node))
            return false;
    }
    return true;
}

static struct lc_angles *new_angles(const tensor *node, int64_t rotated) {
    const int64_t width = node->ne[0], tokens = node->ne[2];
    const size_t row = (size_t)width * sizeof(float);
    struct lc_angles *angles = malloc(sizeof *angles + (size_t)(1 + tokens) * row);
    if (!angles) return NULL;
    for (int64_t i = 0; i < width; i++)
        angles->floats[i] = node->op_params[MODE] == NEIGHBOURS ? i % 2 == 0 : i < rotated / 2;
    angles->unit = (tensor){TYPE_F32, .ne = {width, 1, tokens, 1}, .nb = {sizeof(float)}, .data = angles->floats};
    angles->table = (tensor){
        TYPE_F32, .ne = {width, 1, tokens, 1}, .nb = {sizeof(float), row, row, row * (size_t)tokens}, .op = node->op,
        .flags = lc_probe()->computed_flag, .src = {&angles->unit, node->src[1], node->src[2]},
        .data = angles->floats + width};
    memcpy(angles->table.op_params, node->op_params, sizeof node->op_params);
    return angles;
}

/* A new table takes the place of the node before, which must be one that ggml need not see. */
static const tensor *table_for(struct lc_step *step, int64_t rotated) {
    struct lc_graph *graph = step->graph;
    struct lc_angles *angles = graph->angles;
    while (angles && !is_table_for(&angles->table, step->nodes[0])) angles = angles->next;
    if (angles && is_still_good(angles, step)) return &angles->table;
    const int place = lc_place(step);
    const bool follows_fusion = graph->step_count && step[-1].count > 1 && lc_place(step - 1) + step[-1].count == place;
    if (!place || !(follows_fusion || lc_is_view(step->nodes[-1])) || !(angles = new_angles(step->nodes[0], rotated)))
        return NULL;
    angles->good_until = place;
    angles->next = graph->angles, graph->angles = angles;
    return step->prelude = &angles->table;
}

void lc_free_angles(struct lc_angles *angles) {
    for (struct lc_angles *next; angles; angles = next) next = angles->next, free(angles);
}

static struct lc_operand operand_of(const tensor *any, int64_t rotated) {
    return (struct lc_operand){any->data, (int64_t)any->nb[2], any->ne[1] > 1 ? (int64_t)any->nb[1] : 0,
                               rotated * (int64_t)sizeof(float)};
}

static bool match(struct lc_step *step) {
    const tensor *node = step->nodes[0], *x = node->src[0];
    const int mode = node->op_params[MODE];
    const int64_t rotated = mode == VISION ? node->ne[0] : node->op_params[DIMS];
    const bool has_halves = mode == HALVES || mode == SECTIONS || mode == VISION || mode == INTERLEAVED_SECTIONS;
    const bool is_in_place = node->data == x->data && !memcmp(node->nb, x->nb, 3 * sizeof *x->nb);
    if (!lc_is_wanted() || !(has_halves || mode == NEIGHBOURS) || node->op_params[OFFSET] ||
        !lc_has_only(node, MAX_PARAMS, 3) || !lc_has_float_rows(node) || !lc_has_float_rows(x) || node->ne[3] > 1 ||
        rotated <= 0 || rotated > node->ne[0] || rotated % ((1 + has_halves) * LAYOUTC_OPERATOR_STEP) ||
        !(is_in_place || (rotated == node->ne[0] && !lc_overlap(node, x))) ||
        !(step->code = lc_float_kernel("operator", "rowwise")))
        return false;
    const tensor *table = table_for(step, rotated);
    if (!table) return false;
    const struct layoutc_rowwise *code = (const struct layoutc_rowwise *)step->code;
    step->strips = node->ne[2];
    step->rows = (struct lc_rows){
        has_halves ? code->rotate_halves : code->rotate_neighbours, .strips = step->strips, .rows = node->ne[1],
        .width = rotated, .y = operand_of(node, rotated), .a = operand_of(x, rotated), .b = operand_of(table, rotated)};
    return true;
}

const struct lc_operator lc_rotary = {
    .first_ops = "ROPE ", .match = match, .run = lc_run_rows, .regions = lc_row_regions};

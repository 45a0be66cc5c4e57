/* Ops that take each row of floats by itself: arithmetic, activations, gates and norms. Each is a step of its own, and
   graph/barriers.c chains those that follow one another, so that a token passes through them all in the L1 cache. */
#include <stddef.h>

#include "operators/operator.h"

enum { FEW_FLOATS = 8192 };    /* in a strip: one thread is done with these before a barrier would be */
enum { MANY_FLOATS = 32768 };  /* ggml may share a longer strip among threads that we would leave idle */
enum { NARROW = 128 };         /* floats: in a shorter row, padding the last step costs more than the others gain */
enum { FEW_NARROW_ROWS = 64 };
enum { GATE_PIECE = 256 };     /* floats */

static const struct formula {
    const char *op;
    size_t function;
    enum { COPY, UNARY, BINARY, GATE, NORM } kind;
    int codes, numbers; /* in its op_params: words that say which op it is, and then floats */
} formulas[] = {
#define FUNCTION(name) offsetof(struct layoutc_rowwise, name)
    {"ADD", FUNCTION(add), BINARY, 0, 0},
    {"MUL", FUNCTION(multiply), BINARY, 0, 0},
    {"RMS_NORM", FUNCTION(rms_norm), NORM, 0, 1},
    {"L2_NORM", FUNCTION(l2_norm), NORM, 0, 1},
    {"NORM", FUNCTION(layer_norm), NORM, 0, 1},
    {"SCALE", FUNCTION(scale), UNARY, 0, 2},
    {"CONT", FUNCTION(copy), COPY, 0, 0},
    {"SIGMOID", FUNCTION(sigmoid), UNARY, 1, 0},
    {"SILU", FUNCTION(silu), UNARY, 1, 0},
    {"SOFTPLUS", FUNCTION(softplus), UNARY, 1, 0},
    {"GELU", FUNCTION(gelu), UNARY, 1, 0},
    {"GELU_ERF", FUNCTION(gelu_erf), UNARY, 1, 0},
    {"SWIGLU", FUNCTION(swiglu), GATE, 2, 0},
    {"GEGLU", FUNCTION(geglu), GATE, 2, 0},
    {"GEGLU_ERF", FUNCTION(geglu_erf), GATE, 2, 0},
    {"GEGLU_QUICK", FUNCTION(geglu_quick), GATE, 2, 0},
    {"SWIGLU_OAI", FUNCTION(swiglu_oai), GATE, 2, 2},
};

/* NULL if there is none, or if the node has a parameter or a source that is new to us. */
static const struct formula *formula_of(const tensor *node) {
    const char *op = REAL(ggml_op_desc)(node);
    for (const struct formula *each = formulas; each < formulas + COUNT(formulas); each++)
        if (each->op[0] == op[0] && !strcmp(each->op, op)) {
            const int sources = each->kind == BINARY || each->kind == GATE ? 2 : 1;
            return lc_has_only(node, each->codes + each->numbers, sources) ? each : NULL;
        }
    return NULL;
}

/* Operands of one shape. A stride is 0 where one is broadcast. */
struct call {
    const struct formula *formula;
    size_t function;
    const int64_t *ne;
    struct strided {
        uint8_t *start; /* NULL for a `b` that is not read */
        size_t nb[4];
    } y, a, b;
};

static bool take(struct strided *operand, const tensor *any, const int64_t ne[4]) {
    operand->start = any->data;
    for (int d = 0; d < 4; d++) {
        if (any->ne[d] != ne[d] && any->ne[d] != 1) return false;
        operand->nb[d] = any->ne[d] == ne[d] ? any->nb[d] : 0;
    }
    return any->type == TYPE_F32 && any->data;
}

/* A gate with one source has its two halves in each row. */
static bool take_halves(struct call *call, const tensor *node) {
    tensor half = *node->src[0];
    half.ne[0] /= 2;
    if (!take(&call->a, &half, call->ne)) return false;
    call->b = call->a;
    (node->op_params[1] ? &call->a : &call->b)->start += half.ne[0] * half.nb[0];
    return true;
}

/* ggml_cont may also reshape. */
static bool take_copied(struct call *call, const tensor *node) {
    call->ne = node->src[0]->ne;
    call->y = (struct strided){node->data, {sizeof(float)}};
    for (int d = 1; d < 4; d++) call->y.nb[d] = call->y.nb[d - 1] * (size_t)call->ne[d - 1];
    return lc_is_dense(node) && take(&call->a, node->src[0], call->ne);
}

static bool describe(struct call *call, const tensor *node) {
    const struct formula *formula = formula_of(node);
    if (!formula || !lc_is_wanted()) return false;
    *call = (struct call){formula, formula->function, .ne = node->ne};
    if (formula->kind == COPY) return take_copied(call, node);
    if (!take(&call->y, node, call->ne)) return false;
    if (formula->kind == GATE && !node->src[1]) return take_halves(call, node);
    return take(&call->a, node->src[0], call->ne) && (!node->src[1] || take(&call->b, node->src[1], call->ne));
}

/* The dimensions up to `rows_from` make a row, and those from `strips_from` on count the strips. */
static bool cut_operand(struct lc_operand *out, const struct strided *in, const int64_t ne[4], int rows_from,
                        int strips_from) {
    int64_t stride;
    if (!lc_stride_through(ne, in->nb, 0, rows_from, &stride) || (stride && stride != sizeof(float))) return false;
    *out = (struct lc_operand){in->start, .row_bytes = (stride ? lc_count(ne, 0, rows_from) : 1) * (int)sizeof(float)};
    return lc_stride_through(ne, in->nb, rows_from, strips_from, &out->row_stride) &&
           lc_stride_through(ne, in->nb, strips_from, 4, &out->strip_stride);
}

/* With rows as long as they can be. */
static bool cut(struct lc_rows *rows, struct call *call, int strips_from) {
    const int64_t *ne = call->ne;
    for (int from = call->formula->kind == NORM ? 1 : strips_from; from >= 1; from--) {
        if (!cut_operand(&rows->y, &call->y, ne, from, strips_from) ||
            !cut_operand(&rows->a, &call->a, ne, from, strips_from) || rows->a.row_bytes != rows->y.row_bytes ||
            !cut_operand(&rows->b, &call->b, ne, from, strips_from))
            continue;
        if (rows->b.start && rows->b.row_bytes != rows->y.row_bytes) {
            if (call->function != FUNCTION(multiply)) continue;
            call->function = FUNCTION(multiply_by_one);
        }
        rows->width = lc_count(ne, 0, from);
        rows->rows = lc_count(ne, from, strips_from);
        rows->strips = lc_count(ne, strips_from, 4);
        return true;
    }
    return false;
}

/* Strips are tokens where they can be, as they then line up from step to step. */
static bool cut_for(struct lc_step *step, struct call *call) {
    const int64_t tokens = step->graph->tokens;
    int from = 1;
    while (from < 4 && lc_count(call->ne, from, 4) != tokens) from++;
    const bool suits = lc_count(call->ne, 0, from) <= FEW_FLOATS || tokens >= 4 * step->threads;
    const bool has_tokens = lc_count(call->ne, from, 4) == tokens && suits;
    return (has_tokens && cut(&step->rows, call, from)) || cut(&step->rows, call, 1) || cut(&step->rows, call, 2);
}

static descriptor *find_function(struct lc_rows *rows, const struct call *call, const tensor *node) {
    descriptor *code = lc_float_kernel("operator", "rowwise");
    if (code) memcpy(&rows->function, (const char *)code + call->function, sizeof rows->function);
    memcpy(rows->numbers, node->op_params + call->formula->codes, sizeof rows->numbers);
    return code;
}

bool lc_gate_rows(const tensor *node, struct lc_rows *rows) {
    struct call call;
    return describe(&call, node) && call.formula->kind == GATE && cut(rows, &call, 1) &&
           find_function(rows, &call, node);
}

struct lc_region lc_region_of_operand(const struct lc_rows *rows, const struct lc_operand *operand) {
    const int64_t bytes = operand->start ? (rows->rows - 1) * operand->row_stride + operand->row_bytes : 0;
    return (struct lc_region){(uintptr_t)operand->start, bytes, rows->strips, operand->strip_stride,
                              .is_written = operand == &rows->y};
}

/* A row may be written over itself, but over no other. */
static bool can_write_over(const struct lc_rows *rows, const struct lc_operand *source) {
    const struct lc_region written = lc_region_of_operand(rows, &rows->y), read = lc_region_of_operand(rows, source);
    return !lc_conflict(&written, &read) || !memcmp(source, &rows->y, sizeof *source);
}

/* Between two products there are barriers anyway, so all threads may as well share one token's gate. */
static void share_gate(struct lc_step *step) {
    struct lc_rows *rows = &step->rows;
    const bool follows_product = step->graph->step_count && step[-1].weights.code;
    if (rows->strips * rows->rows > 1 || rows->width % GATE_PIECE || !follows_product) return;
    rows->strips = rows->width / GATE_PIECE;
    rows->width = GATE_PIECE;
    rows->y.strip_stride = rows->a.strip_stride = rows->b.strip_stride = GATE_PIECE * sizeof(float);
    rows->y.row_bytes = rows->a.row_bytes = rows->b.row_bytes = GATE_PIECE * sizeof(float);
}

static bool match_call(struct lc_step *step, struct call *call) {
    struct lc_rows *rows = &step->rows;
    if (!cut_for(step, call) || !can_write_over(rows, &rows->a) || !can_write_over(rows, &rows->b)) return false;
    if (call->formula->kind == GATE) share_gate(step);
    const bool has_many_narrow_rows = rows->width < NARROW && rows->strips * rows->rows > FEW_NARROW_ROWS;
    if (rows->width % LAYOUTC_OPERATOR_STEP && (call->formula->kind == NORM || has_many_narrow_rows)) return false;
    if (rows->rows * rows->width > MANY_FLOATS && rows->strips < step->threads) return false;
    step->strips = rows->strips;
    return (step->code = find_function(rows, call, step->nodes[0]));
}

static bool match(struct lc_step *step) {
    struct call call;
    return describe(&call, step->nodes[0]) && match_call(step, &call);
}

static bool match_with_gains(struct lc_step *step) {
    const tensor *norm = step->nodes[0], *product = lc_later_node(step, 1);
    struct call call;
    if (!product || product->src[0] != norm || product->src[1] == norm || !lc_is_op(product, "MUL") ||
        !describe(&call, norm) || !take(&call.y, product, call.ne) || !take(&call.b, product->src[1], call.ne))
        return false;
    call.function = FUNCTION(rms_norm_multiply);
    step->count = 2;
    return match_call(step, &call);
}

/* convolution.c has left the result in its source's memory, row after row. */
static bool match_staged(struct lc_step *step) {
    if (step->graph->roles[lc_place(step)] != STAGED) return false;
    const tensor *node = step->nodes[0];
    const struct lc_operand y = {node->data, .strip_stride = (int64_t)node->nb[1], .row_bytes = (int64_t)node->nb[1]};
    step->code = lc_float_kernel("operator", "rowwise");
    step->strips = lc_row_count(node);
    step->rows = (struct lc_rows){((const struct layoutc_rowwise *)step->code)->copy, .strips = step->strips, .rows = 1,
                                  .width = node->ne[0], .y = y, .a = y};
    step->rows.a.start = node->src[0]->data;
    return true;
}

int lc_row_regions(const struct lc_step *step, struct lc_region *regions) {
    const struct lc_rows *rows = &step->rows;
    regions[0] = lc_region_of_operand(rows, &rows->y);
    regions[1] = lc_region_of_operand(rows, &rows->a);
    regions[2] = lc_region_of_operand(rows, &rows->b);
    return rows->b.start ? 3 : 2;
}

static void run_strip(const struct lc_rows *rows, int64_t strip) {
    const struct lc_operand *y = &rows->y, *a = &rows->a, *b = rows->b.start ? &rows->b : a;
    rows->function(y->start + strip * y->strip_stride, y->row_stride, a->start + strip * a->strip_stride, a->row_stride,
                   b->start + strip * b->strip_stride, b->row_stride, rows->rows, rows->width, rows->numbers[0],
                   rows->numbers[1]);
}

void lc_run_chain(const struct lc_step *step, int64_t strip) {
    for (const struct lc_step *each = step - step->chained; each < step; each++) run_strip(&each->rows, strip);
}

void lc_run_rows(const struct lc_step *step, const struct layoutc_team *team) {
    const struct layoutc_range share = lc_own_share(team, step->strips);
    for (int64_t strip = share.first; strip < share.end; strip++) {
        lc_run_chain(step, strip);
        run_strip(&step->rows, strip);
    }
}

#define AS_ROWS .run = lc_run_rows, .regions = lc_row_regions
const struct lc_operator lc_rms_norm = {
    .first_ops = "RMS_NORM ", .fusion = "RMS norm and its multiply", .match = match_with_gains, AS_ROWS};
const struct lc_operator lc_rowwise = {
    .first_ops = "ADD MUL RMS_NORM L2_NORM NORM SCALE CONT UNARY GLU ", .match = match, AS_ROWS};
const struct lc_operator lc_staged = {.first_ops = "SSM_CONV ", .match = match_staged, AS_ROWS};

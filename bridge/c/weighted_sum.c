/* llama.cpp multiplies all of the experts' results by their weights, takes a view for each choice, and adds the views
   one after another. This does the same arithmetic in the same order, in one pass. */
#include <stdlib.h>

#include "fusing.h"

enum { PIECE = 1024 }; /* floats of one token, whose totals stay in the L1 cache */
enum { LINE = 16 };    /* floats */

typedef float four_floats __attribute__((vector_size(16), aligned(4), may_alias));

static bool overlap(const tensor *a, const tensor *b) {
    uintptr_t first = (uintptr_t)a->data, second = (uintptr_t)b->data;
    return first < second + REAL(ggml_nbytes)(b) && second < first + REAL(ggml_nbytes)(a);
}

static bool has_shape(const tensor *any, int64_t ne0, int64_t ne1, int64_t ne2) {
    return lc_has_float_rows(any) && any->ne[0] == ne0 && any->ne[1] == ne1 && any->ne[2] == ne2;
}

int lc_weighted_sum_length(tensor **nodes, int count) {
    const tensor *product = nodes[0];
    int64_t width = product->ne[0], choices = product->ne[1], tokens = product->ne[2];
    if (choices < 2 || 2 * choices > count || width % LINE || !has_shape(product->src[1], 1, choices, tokens) ||
        !has_shape(product->src[0], width, choices, tokens) || !lc_is_op(product, "MUL"))
        return 0;
    const tensor *total = nodes[1];
    for (int64_t choice = 0; choice < choices; choice++) {
        const tensor *view = nodes[1 + choice], *sum = nodes[choices + choice];
        if (view->view_src != product || !lc_is_op(view, "VIEW") || !has_shape(view, width, tokens, 1) ||
            view->view_offs != choice * product->nb[1] || view->nb[1] != product->nb[2])
            return 0;
        if (choice == 0) continue;
        if (sum->src[0] != total || sum->src[1] != view || sum->view_src || !lc_is_op(sum, "ADD")) return 0;
        total = sum;
    }
    return has_shape(total, width, tokens, 1) && !overlap(total, product->src[0]) ? (int)(2 * choices) : 0;
}

static const char *row(const tensor *any, int64_t choice, int64_t token) {
    return (const char *)any->data + choice * any->nb[1] + token * any->nb[2];
}

/* The next results lie `ahead` bytes on. */
static void add(float *totals, const float *results, float weight, int64_t count, bool first, size_t ahead) {
    for (int64_t line = 0; line < count; line += LINE) {
        __builtin_prefetch((const void *)((uintptr_t)(results + line) + ahead));
        for (int i = 0; i < LINE; i += 4) {
            four_floats *total = (four_floats *)(totals + line + i);
            const four_floats term = *(const four_floats *)(results + line + i) * weight;
            if (first) *total = term;
            else *total += term; /* ISO C fuses no two statements, so this rounds as ggml does */
        }
    }
}

void lc_add_weighted(tensor *node, int thread, int threads, void *userdata) {
    struct lc_weighted_sum *sum = userdata;
    int64_t width = node->ne[0], choices = sum->results->ne[1], pieces = CEIL_DIV(width, PIECE);
    int64_t first = node->ne[1] * pieces * thread / threads, end = node->ne[1] * pieces * (thread + 1) / threads;
    if (width == 0) return;

    int64_t first_token = first / pieces, count = (CEIL_DIV(end, pieces) - first_token) * choices;
    float *weights = malloc((size_t)count * sizeof *weights + 1);
    if (!weights) lc_stop("there is no memory left to add up the experts' results");
    for (int64_t i = 0; i < count; i++)
        weights[i] = *(const float *)row(sum->weights, i % choices, first_token + i / choices);
    if (overlap(node, sum->weights)) lc_meet(&sum->barrier, threads);

    for (int64_t piece = first; piece < end; piece++) {
        int64_t token = piece / pieces, start = piece % pieces * PIECE;
        for (int64_t choice = 0; choice < choices; choice++)
            add((float *)row(node, token, 0) + start, (const float *)row(sum->results, choice, token) + start,
                weights[(token - first_token) * choices + choice], MIN(PIECE, width - start), choice == 0,
                sum->results->nb[1]);
    }
    free(weights);
}

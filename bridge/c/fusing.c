/* A fusion is a stretch of the graph whose last node does the work of all. The others are skipped, and hold no values,
   so nothing else may read them, and a program that has an observer gets no fusions.

   The graph's memory was planned for the stock nodes. As nothing runs inside a stretch, what its first node reads is
   still there for the last, but may lie where the last one writes. */
#include "fusing.h"

#include <stdlib.h>

#include "nodes.h"

enum { FLAG_OUTPUT = 2 };

struct fusion {
    int first, last; /* places in the graph */
    bool wanted_elsewhere;
    struct lc_weighted_sum sum; /* zeros for a gate */
};

struct lc_fusions {
    tensor **nodes;
    int *stock_ops; /* by place */
    int count;
    struct fusion each[];
};

static bool has_even_rows(const tensor *any, const tensor *like) {
    return lc_has_float_rows(any) && !memcmp(any->ne, like->ne, sizeof any->ne) &&
           (any->ne[2] == 1 || any->nb[2] == any->ne[1] * any->nb[1]);
}

/* The threads quantise a shared input before any of them writes a result, so gate and up may lie under those. */
static int gate_length(tensor **nodes, int count) {
    const tensor *gate = nodes[0], *product = count > 1 && nodes[1]->src[1] == gate ? nodes[1] : NULL;
    const struct lc_input *input = product && lc_role_of(product) != FOREIGN ? lc_input_of(product) : NULL;
    bool fits = input && input->memory && input->reader == product && lc_params(product).code->swiglu &&
                lc_is_op(gate, "SWIGLU") && has_even_rows(gate, gate) && has_even_rows(gate->src[0], gate) &&
                has_even_rows(gate->src[1], gate);
    return fits ? 2 : 0;
}

/* Flags also say which branch of a graph is computed. */
static bool may_be_skipped(tensor **nodes, int length) {
    for (int n = 0; n < length - 1; n++) {
        bool writes_elsewhere = nodes[n]->view_src && nodes[n]->view_src != nodes[0];
        if (writes_elsewhere || nodes[n]->flags != (nodes[length - 1]->flags & ~FLAG_OUTPUT)) return false;
    }
    return length > 0;
}

static void find_fusions(struct lc_fusions *fusions, int count) {
    for (int n = 0; n < count; n++) {
        tensor **nodes = fusions->nodes + n;
        int summing = lc_weighted_sum_length(nodes, count - n);
        int length = summing ? summing : gate_length(nodes, count - n);
        if (!may_be_skipped(nodes, length)) continue;
        struct fusion *fusion = &fusions->each[fusions->count++];
        *fusion = (struct fusion){.first = n, .last = n + length - 1};
        if (summing) fusion->sum = (struct lc_weighted_sum){.results = nodes[0]->src[0], .weights = nodes[0]->src[1]};
        n = fusion->last;
    }
}

/* For the moment each node to be skipped bears its fusion's number, in a word that none of their ops uses. */
static void number_skipped(const struct lc_fusions *fusions, bool numbered) {
    for (int i = 0; i < fusions->count; i++)
        for (int n = fusions->each[i].first; n < fusions->each[i].last; n++)
            fusions->nodes[n]->op_params[TICKET] = numbered ? i + 1 : 0;
}

static void note_reading(struct lc_fusions *fusions, const tensor *source, int place) {
    uint32_t number = (uint32_t)source->op_params[TICKET] - 1;
    struct fusion *fusion = number < (uint32_t)fusions->count ? &fusions->each[number] : NULL;
    if (fusion && (place < fusion->first || place > fusion->last)) fusion->wanted_elsewhere = true;
}

static void find_other_readers(struct lc_fusions *fusions, int count) {
    number_skipped(fusions, true);
    for (int n = 0; n < count; n++)
        for (int i = 0; i < MAX_SOURCES; i++) {
            const tensor *source = fusions->nodes[n]->src[i];
            for (; source; source = source->view_src) note_reading(fusions, source, n);
        }
    number_skipped(fusions, false);
}

static void apply(struct lc_fusions *fusions, struct fusion *fusion) {
    for (int n = fusion->first; n <= fusion->last; n++) fusions->stock_ops[n] = fusions->nodes[n]->op;
    if (fusion->wanted_elsewhere) return;
    for (int n = fusion->first; n < fusion->last; n++) fusions->nodes[n]->op = OP_NONE;
    tensor *last = fusions->nodes[fusion->last];
    if (fusion->sum.results) {
        last->op = lc_probe()->custom_op;
        memcpy(last->op_params, &(struct node_params){lc_add_weighted, ALL_THREADS, .sum = &fusion->sum},
               sizeof(struct node_params));
    } else {
        lc_input_of(last)->gated = true;
    }
    lc_explain("%s fused", fusion->sum.results ? "the experts' weighted sum is" : "SwiGLU and the quantiser are");
}

static bool has_our_nodes(tensor **nodes, int count) {
    for (int n = 0; n < count; n++)
        if (lc_role_of(nodes[n]) != FOREIGN) return true;
    return false;
}

struct lc_fusions *lc_fuse(scheduler *sched, tensor **nodes, int count) {
    if (lc_is_observed || !has_our_nodes(nodes, count) || lc_other_than_cpu(sched)) return NULL;
    size_t most = (size_t)count / 2;
    struct lc_fusions *fusions = malloc(sizeof *fusions + most * sizeof(struct fusion) + (size_t)count * sizeof(int));
    if (!fusions) return NULL;
    *fusions = (struct lc_fusions){nodes, (int *)(fusions->each + most), 0};
    find_fusions(fusions, count);
    if (fusions->count) find_other_readers(fusions, count);
    for (int i = 0; i < fusions->count; i++) apply(fusions, &fusions->each[i]);
    return fusions;
}

void lc_unfuse(struct lc_fusions *fusions) {
    for (int i = fusions ? fusions->count : 0; i-- > 0;) {
        const struct fusion *fusion = &fusions->each[i];
        for (int n = fusion->first; n <= fusion->last; n++) fusions->nodes[n]->op = fusions->stock_ops[n];
        if (fusion->sum.results) memset(fusions->nodes[fusion->last]->op_params, 0, sizeof(struct node_params));
    }
    free(fusions);
}

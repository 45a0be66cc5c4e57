/* Finds a model's head, by going back from the graph's logits through ops that keep their order. */
#include "plain/copies.h"

#define STAYS_EXACT "--fast-head leaves the head exact, as "

/* The flag alone would also find embeddings, whose every number matters. */
static bool is_logits(const tensor *node) { return node->flags & FLAG_OUTPUT && !strcmp(node->name, "result_output"); }

/* 0 unless it only multiplies, by a positive number. */
static float factor_of(const tensor *node) {
    float factor;
    memcpy(&factor, node->op_params, sizeof factor);
    return lc_is_op(node, "SCALE") && lc_has_only(node, 1, 1) && factor > 0 ? factor : 0;
}

static bool has_one_reader(cgraph *nodes, const tensor *value) {
    tensor *const *listed = REAL(ggml_graph_nodes)(nodes);
    int readers = 0;
    for (int n = REAL(ggml_graph_n_nodes)(nodes) - 1; n >= 0 && listed[n] != value; n--)
        for (int i = 0; i < MAX_SOURCES; i++) readers += listed[n]->src[i] == value;
    return readers <= 1 && !(value->flags & FLAG_OUTPUT);
}

struct lc_logits lc_find_logits(cgraph *nodes) {
    tensor *const *listed = REAL(ggml_graph_nodes)(nodes);
    int place = lc_wants_fast_head() ? REAL(ggml_graph_n_nodes)(nodes) - 1 : -1;
    while (place >= 0 && !is_logits(listed[place])) place--;
    if (place < 0) return (struct lc_logits){0};
    struct lc_logits logits = {listed[place], .slope = 1};
    for (const tensor *node; !lc_is_op(node = logits.head, "MUL_MAT"); logits.head = node->src[0]) {
        const bool caps = lc_is_op(node, "TANH") && !logits.cap;
        if (!(caps || factor_of(node)) || !has_one_reader(nodes, node->src[0])) {
            lc_say_once(STAYS_EXACT "the op %s follows it, such as for a bias or an adapter", REAL(ggml_op_desc)(node));
            return (struct lc_logits){0};
        }
        if (caps) logits.cap = logits.slope;
        else logits.slope *= factor_of(node);
    }
    const tensor *weights = logits.head->src[0];
    if (weights->ne[1] < FEWEST_HEAD_ROWS) lc_say_once(STAYS_EXACT "it has under %d rows", FEWEST_HEAD_ROWS);
    else if (!lc_can_split(weights->type))
        lc_say_once(STAYS_EXACT "it does not split %s weights into bit planes", REAL(ggml_type_name)(weights->type));
    else return logits;
    return (struct lc_logits){0};
}

void lc_announce_head(const tensor *head) {
    if (!head) return;
    const tensor *weights = head->src[0];
    if (lc_planes_of(weights))
        lc_say_once("--fast-head: steps of up to %d tokens read the high bits of '%s' first", LC_HEAD_TOKENS,
                    weights->name);
    else if (!lc_copy_of(weights) || !lc_is_usual_product(head))
        lc_say_once(STAYS_EXACT "it is left to ggml, or the program did not load it with ggml's reader of GGUF files");
    else if (!lc_head_kernels_for(weights->type).planes)
        lc_say_once(STAYS_EXACT "there are no vector kernels for its bit planes; %s",
                    lc_can_build() ? "see `layoutc doctor`" : "add --fast-head to the `layoutc bridge` command");
    else lc_say_once(STAYS_EXACT "it was first used in another way, or the free memory would not hold its bit planes");
}

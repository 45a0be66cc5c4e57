#include "marks.h"

#include "nodes.h"

enum { LEAST_MODEL = 32 << 20 };            /* bytes: less stays in the caches */
enum { MOST_FEW = 15, FEWEST_MANY = 128 }; /* tokens: between these, no choice matters much */

static bool has_choices(const tensor *node) {
    enum lc_role role = lc_role_of(node);
    return (role == MULTIPLIES || role == MULTIPLIES_EXPERTS) && lc_params(node).code->matmul_as;
}

static enum lc_batch batch_of(const tensor *node) {
    int64_t tokens = lc_tokens_of(node);
    return tokens == 1 ? ONE_TOKEN : tokens <= MOST_FEW ? FEW_TOKENS : tokens >= FEWEST_MANY ? MANY_TOKENS : NO_BATCH;
}

/* The first product speaks for the graph: a prompt's last few products may see one token alone. */
static struct mark survey(tensor **nodes, int count) {
    struct mark mark = {0};
    size_t bytes = 0;
    for (int n = 0; n < count; n++) {
        if (!has_choices(nodes[n])) continue;
        if (!mark.model && !(mark.batch = batch_of(nodes[n]))) break;
        if (batch_of(nodes[n]) != mark.batch) continue;
        mark.model = with_shape(mark.model, nodes[n]);
        bytes += nodes[n]->src[0]->nb[3];
    }
    return bytes >= LEAST_MODEL ? mark : (struct mark){0};
}

void lc_plan_trials(tensor **nodes, int count) {
    static atomic_uint graphs;
    const struct mark all = lc_switch("LAYOUTC_CALIBRATE", true) ? survey(nodes, count) : (struct mark){0};
    uint64_t graph_number = mixed(all.model, graphs++);
    for (int n = 0; n < count; n++) {
        if (!has_choices(nodes[n])) continue;
        struct mark mark = batch_of(nodes[n]) == all.batch ? all : (struct mark){0};
        mark.lot = (uint32_t)(mixed(mixed(graph_number, (uint64_t)n), 0) >> 32);
        memcpy(nodes[n]->op_params + MARK, &mark, sizeof mark);
    }
}

/* Q, K and V quantise the same input, as do gate and up. With the whole graph in sight, and in order, a repeated
   preparing node can safely become a view of the first, which ggml neither runs nor waits for. */
#include "nodes.h"

enum { REMEMBERED = 4 };

static bool same_result(const tensor *a, const tensor *b) {
    struct node_params first = lc_params(a), second = lc_params(b);
    return first.function == second.function && first.code->act_format == second.code->act_format &&
           first.code->token_group == second.code->token_group && a->src[0] == b->src[0] && a->src[1] == b->src[1] &&
           memcmp(a->ne, b->ne, sizeof a->ne) == 0 && a->op_params[EXPERT_COUNT] == b->op_params[EXPERT_COUNT] &&
           a->flags == b->flags; /* which say, among other things, whether it will be computed at all */
}

/* An op that writes in place is a view of what it overwrites. Views that only read are given up on too. */
static bool may_change_input(const tensor *node, const tensor *preparing) {
    for (int i = 0; i < 2; i++) {
        const tensor *input = preparing->src[i];
        if (input && node->view_src == (input->view_src ? input->view_src : input)) return true;
    }
    return false;
}

static void become_view(tensor *node, tensor *first) {
    node->op = lc_probe()->view_op;
    memcpy(node->op_params, (int32_t[16]){0, 1, 2, 3}, sizeof node->op_params); /* the identity permutation */
    node->view_src = node->src[1] = first;
}

void lc_share_activations(tensor **nodes, int count) {
    tensor *recent[REMEMBERED] = {0};
    for (int n = 0, added = 0; n < count; n++) {
        tensor *node = nodes[n];
        for (int i = 0; i < REMEMBERED && node->view_src; i++)
            if (recent[i] && may_change_input(node, recent[i])) recent[i] = NULL;
        if (lc_role_of(node) != PREPARES || node->data) continue;
        int i = 0;
        while (i < REMEMBERED && !(recent[i] && same_result(recent[i], node))) i++;
        if (i < REMEMBERED) become_view(node, recent[i]);
        else recent[added++ % REMEMBERED] = node;
    }
}

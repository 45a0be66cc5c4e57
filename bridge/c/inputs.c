/* Quantised inputs, which live outside the graph. Q, K and V read the same x, as do gate and up: the threads of
   whichever comes first quantise it together, and the others find it ready. */
#include "inputs.h"

#include <stdlib.h>

#include "nodes.h"
#include "products.h"

enum { REMEMBERED = 4 }; /* how many inputs can wait for a later reader, and so be alive at once */

static size_t input_size(const tensor *node) {
    enum lc_role role = lc_role_of(node);
    if (role == MULTIPLIES) return lc_dense_input_size(node);
    return role == MULTIPLIES_EXPERTS ? lc_experts_input_size(node) : 0;
}

static bool same_input(const tensor *a, const tensor *b) {
    kernel *first = lc_params(a).code, *second = lc_params(b).code;
    return a->src[1] == b->src[1] && a->src[2] == b->src[2] && a->src[0]->ne[2] == b->src[0]->ne[2] &&
           a->src[0]->ne[3] == b->src[0]->ne[3] && first->act_format == second->act_format &&
           first->token_group == second->token_group && lc_rounds_scales(first) == lc_rounds_scales(second);
}

/* An op that writes in place is a view of what it overwrites. Views that only read are given up on too. */
static bool may_change_input(const tensor *node, const tensor *reader) {
    for (int i = 1; i <= 2; i++) {
        const tensor *source = reader->src[i];
        if (source && node->view_src == (source->view_src ? source->view_src : source)) return true;
    }
    return false;
}

/* A node can hold a pointer from an earlier plan, if an observer's exception cut that one short. */
static bool belongs(const struct lc_input *input, const struct lc_inputs *inputs) {
    return (uintptr_t)input - (uintptr_t)inputs->each < (size_t)inputs->count * sizeof *input;
}

static bool find_inputs(struct lc_inputs *inputs, tensor **nodes, int count) {
    struct lc_input *recent[REMEMBERED] = {0};
    for (int n = 0; n < count; n++) {
        tensor *node = nodes[n];
        for (int i = 0; inputs->count && node->view_src && i < REMEMBERED; i++)
            if (recent[i] && may_change_input(node, recent[i]->reader)) recent[i] = NULL;
        size_t size = input_size(node);
        if (size == 0) continue;
        if (belongs(lc_input_of(node), inputs)) { /* it is in the graph twice, and x may differ between the two */
            lc_input_of(node)->size = 0;
            continue;
        }
        if (!inputs->each && !(inputs->each = malloc((size_t)count * sizeof *inputs->each))) return false;
        int i = 0;
        while (i < REMEMBERED && !(recent[i] && same_input(recent[i]->reader, node))) i++;
        if (i == REMEMBERED) {
            i = inputs->count % REMEMBERED;
            recent[i] = &inputs->each[inputs->count++];
            *recent[i] = (struct lc_input){.reader = node, .first = n, .size = lc_round_up(size)};
        }
        recent[i]->last = n;
        lc_set_input(node, recent[i]);
    }
    return true;
}

/* Each input takes the lowest slot whose last reader is past, so most reuse the first, which is then in cache. */
static bool place_inputs(struct lc_inputs *inputs) {
    struct lc_input *end = inputs->each + inputs->count;
    int free_from[REMEMBERED] = {0};
    size_t sizes[REMEMBERED] = {0}, starts[REMEMBERED + 1] = {0};
    for (struct lc_input *input = inputs->each; input < end; input++) {
        while (free_from[input->slot] > input->first) input->slot++;
        free_from[input->slot] = input->last + 1;
        sizes[input->slot] = MAX(sizes[input->slot], input->size);
    }
    for (int slot = 0; slot < REMEMBERED; slot++) starts[slot + 1] = starts[slot] + sizes[slot];
    if (!(inputs->memory = malloc(starts[REMEMBERED] + ACT_ALIGNMENT))) return false;
    for (struct lc_input *input = inputs->each; input < end; input++)
        if (input->size) input->memory = lc_aligned(inputs->memory) + starts[input->slot];
    return true;
}

/* Allocating for every graph keeps no state between them, and costs little: hundreds of products use each page. */
bool lc_plan_inputs(struct lc_inputs *inputs, tensor **nodes, int count) {
    *inputs = (struct lc_inputs){0};
    return find_inputs(inputs, nodes, count) && (inputs->count == 0 || place_inputs(inputs));
}

void lc_drop_inputs(struct lc_inputs *inputs, tensor **nodes, int count) {
    for (int n = 0; inputs->count && n < count; n++)
        if (lc_role_of(nodes[n]) != FOREIGN) lc_set_input(nodes[n], NULL);
    free(inputs->each);
    free(inputs->memory);
}

/* Q, K and V read the same x, as do gate and up: the threads of whichever comes first quantise it together, and the
   others find it ready. */
#include "operators/product.h"

enum { PLACES = 4 }; /* how many inputs can wait for a later reader, and so be alive at once */

static bool have_same_input(const struct lc_step *one, const struct lc_step *other) {
    const tensor *a = lc_result(one), *b = lc_result(other);
    matmul_kernel *first = lc_matmul_of(one), *second = lc_matmul_of(other);
    return a->src[1] == b->src[1] && a->src[2] == b->src[2] && a->src[0]->ne[2] == b->src[0]->ne[2] &&
           a->src[0]->ne[3] == b->src[0]->ne[3] && first->act_format == second->act_format &&
           first->token_group == second->token_group && lc_rounds_scales(first) == lc_rounds_scales(second);
}

/* An op that writes in place is a view of what it overwrites. Views that only read are given up on too. A graph may
   also compute a node twice. */
static bool may_change_input(const tensor *node, const tensor *reader) {
    for (int i = 1; i <= 2; i++) {
        const tensor *source = reader->src[i], *root = source ? lc_root(source) : NULL;
        if (root && (node == root || node->view_src == root)) return true;
    }
    return false;
}

static void find_fillers(struct lc_step *steps, int count) {
    struct lc_step *recent[PLACES] = {0};
    tensor *const *node = count ? steps->nodes : NULL;
    for (int s = 0, made = 0; s < count; s++) {
        struct lc_step *step = &steps[s];
        if (!step->input.bytes) continue;
        for (; node < step->nodes + step->count; node++)
            for (int i = 0; i < PLACES; i++)
                if (recent[i] && may_change_input(*node, lc_result(recent[i]))) recent[i] = NULL;
        int i = 0;
        while (i < PLACES && !(recent[i] && have_same_input(recent[i], step))) i++;
        if (i == PLACES) recent[i = made++ % PLACES] = step;
        step->input.filler = recent[i];
        recent[i]->input.last_reader = s;
    }
}

/* Each input takes the lowest place whose last reader is past, so most reuse the first, which is then in cache. */
int64_t lc_share_inputs(struct lc_step *steps, int count) {
    int free_from[PLACES] = {0};
    int64_t sizes[PLACES] = {0}, starts[PLACES + 1] = {0};
    find_fillers(steps, count);
    for (int s = 0; s < count; s++) {
        struct lc_input *input = &steps[s].input;
        if (input->filler != &steps[s]) continue;
        for (input->place = 0; free_from[input->place] > s;) input->place++;
        free_from[input->place] = input->last_reader + 1;
        sizes[input->place] = MAX(sizes[input->place], ROUND_UP(input->bytes, CACHE_LINE));
    }
    for (int place = 0; place < PLACES; place++) starts[place + 1] = starts[place] + sizes[place];
    for (struct lc_step *step = steps; step < steps + count; step++)
        if (step->input.filler) step->input.offset = starts[step->input.filler->input.place];
    return starts[PLACES];
}

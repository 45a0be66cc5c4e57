/* Which bytes a product reads, and with which kernel. */
#include "plain/copies.h"

enum { FEWEST_ROWS = 16 }; /* a vector's lanes are rows */

static const struct lc_choice *mapped_choice(const tensor *product) {
    const tensor *weights = product->src[0];
    if (weights->ne[1] < FEWEST_ROWS || lc_mark_of(weights).is_left) return NULL;
    if (!lc_is_quantised(weights) && !lc_is_float_matrix(weights)) return NULL;
    return lc_choice_for(weights->type, MAPPED);
}

static bool is_candidate(const tensor *product) { return lc_serves_plain() && lc_is_usual_product(product); }

bool lc_may_serve(const tensor *product) {
    const tensor *weights = product->src[0];
    return is_candidate(product) &&
           ((lc_will_be_copied(weights) && lc_interleaving_kernel(weights)) || mapped_choice(product));
}

struct lc_weights lc_interleaved_weights(const tensor *any) {
    const struct lc_copy *copy = any->view_src ? NULL : lc_copy_of(any);
    if (copy && copy->state == MADE && copy->original == any->data) return (struct lc_weights){copy->code, copy->bytes};
    return (struct lc_weights){lc_kernel_of(any), any->data};
}

struct lc_weights lc_weights_of(const tensor *product, int64_t batch) {
    const tensor *weights = product->src[0];
    if (!(lc_kernel_of(weights) ? lc_has_float_rows(product->src[1]) : is_candidate(product)))
        return (struct lc_weights){0};
    const struct lc_weights interleaved = lc_interleaved_weights(weights);
    if (interleaved.code) return interleaved;
    const struct lc_choice *choice = mapped_choice(product);
    if (!choice || !lc_suits_batch(choice, weights->type, batch)) return (struct lc_weights){0};
    lc_note_in_use(choice->code);
    return (struct lc_weights){choice->code, weights->data};
}

/* The record of each offered tensor. A copy lies beside its original, and lasts until the tensor's context is freed,
   so a graph on another thread can never lose it. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sys/mman.h>

#include "plain/copies.h"

enum { AMPLE_TILES = 16 }; /* beside fewer, a matrix's last rows would cost more than the tiles gain */

static struct lc_copy copies[1 << 14];
static atomic_int used;
static atomic_bool keeps_every_original;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void lc_lock_copies(void) { pthread_mutex_lock(&lock); }
void lc_unlock_copies(void) { pthread_mutex_unlock(&lock); }

bool lc_has_copies(void) { return used && !lc_is_second_ggml(); }

int lc_new_copy(context *owner, const tensor *weights, struct lc_mark mark) {
    lc_lock_copies();
    int place = 0;
    while (place < used && copies[place].weights) place++;
    if (place < COUNT(copies)) {
        struct lc_copy *copy = &copies[place];
        copy->state = mark.is_offered ? OFFERED : ONLY_AS_HEAD;
        copy->keeps_original = keeps_every_original || !mark.is_offered;
        copy->is_table = mark.is_table, copy->original_is_lost = false;
        copy->source = mark.source, copy->code = NULL, copy->bytes = NULL;
        copy->size = (int64_t)REAL(ggml_nbytes)(weights);
        copy->owner = owner;
        copy->weights = weights;
        if (place == used) used++;
    }
    lc_unlock_copies();
    return place < COUNT(copies) ? place + 1 : 0;
}

struct lc_copy *lc_copy_of(const tensor *any) {
    if (!any || !lc_has_copies()) return NULL;
    const int number = lc_mark_of(lc_root(any)).copy;
    return number > 0 && number <= used && copies[number - 1].weights == lc_root(any) ? &copies[number - 1] : NULL;
}

struct lc_planes *lc_planes_of(const tensor *weights) {
    const struct lc_copy *copy = lc_copy_of(weights);
    return copy && copy->state == MADE && copy->original == weights->data ? copy->planes : NULL;
}

/* A table counts once it has turned out to be the head too. */
int64_t lc_offered_bytes(const context *owner) {
    int64_t total = 0;
    for (const struct lc_copy *copy = copies; copy < copies + used; copy++)
        if (copy->owner == owner && copy->state == OFFERED && (!copy->is_table || copy->code)) total += copy->size;
    return total;
}

matmul_kernel *lc_interleaving_kernel(const tensor *weights) {
    if (!lc_is_worth_copying(weights)) return NULL;
    const struct lc_choice *choice = lc_choice_for(weights->type, INTERLEAVED);
    if (!choice || choice->fewest_tokens > 1) return NULL; /* a copy must serve every batch */
    if (!lc_is_quantised(weights) && !choice->code->rounding) return NULL;
    const int64_t rows = weights->ne[1], tile_rows = choice->code->tile_rows;
    return rows % tile_rows == 0 || rows >= AMPLE_TILES * tile_rows ? choice->code : NULL;
}

/* As ggml makes one today, on a whole tensor. With a hint, ggml may not read floats at all. */
bool lc_is_usual_product(const tensor *node) {
    const tensor *weights = node->src[0];
    if (!lc_is_product(node) || weights->op != OP_NONE || weights->view_src || !weights->data) return false;
    for (int i = lc_is_op(node, "MUL_MAT") ? 2 : 3; i < MAX_SOURCES; i++)
        if (node->src[i]) return false;
    if (!lc_is_quantised(weights) && !lc_has_only(node, 1, 3)) return false;
    const size_t row = REAL(ggml_type_size)(weights->type) * (weights->ne[0] / REAL(ggml_blck_size)(weights->type));
    return weights->nb[1] == row && weights->nb[2] == row * weights->ne[1] &&
           weights->nb[3] == weights->nb[2] * weights->ne[2] && lc_is_plain_memory(weights) &&
           lc_has_float_rows(node->src[1]) && lc_has_float_rows(node);
}

bool lc_will_be_copied(const tensor *any) {
    const struct lc_copy *copy = lc_copy_of(any);
    return copy && (copy->state == OFFERED || copy->state == MADE) && !any->view_src;
}

static int64_t group_rows(const struct lc_copy *copy) {
    return copy->planes ? PLANES_GROUP_ROWS : copy->code->tile_rows;
}

int64_t lc_groups_in_matrix(const struct lc_copy *copy) { return CEIL_DIV(copy->weights->ne[1], group_rows(copy)); }

struct lc_group lc_group_at(const struct lc_copy *copy, int64_t index) {
    const tensor *weights = copy->weights;
    const int64_t most = group_rows(copy), row_bytes = (int64_t)weights->nb[1];
    const int64_t matrix = index / lc_groups_in_matrix(copy), first = index % lc_groups_in_matrix(copy) * most;
    const int64_t rows = MIN(most, weights->ne[1] - first);
    return (struct lc_group){(matrix * weights->ne[1] + first) * row_bytes, rows * row_bytes, rows == most};
}

static void restore(const struct lc_copy *copy) {
    const tensor *weights = copy->weights;
    const int64_t rows = lc_tiled_rows(weights, copy->code), tiled = rows * (int64_t)weights->nb[1];
    for (int64_t at = 0; at < copy->size; at += (int64_t)weights->nb[2]) {
        copy->code->unpack(copy->original + at, copy->bytes + at, rows, weights->ne[0]);
        memcpy(copy->original + at + tiled, copy->bytes + at + tiled, weights->nb[2] - (size_t)tiled);
    }
}

static void keep_original(struct lc_copy *copy) {
    if (copy->original_is_lost && copy->original == copy->weights->data) restore(copy);
    copy->original_is_lost = false;
    copy->keeps_original = true;
}

void lc_keep_original(const tensor *any) {
    struct lc_copy *copy = lc_copy_of(any);
    if (!copy || copy->keeps_original) return;
    lc_lock_copies();
    keep_original(copy);
    lc_unlock_copies();
}

void lc_keep_every_original(void) {
    if (keeps_every_original || lc_is_second_ggml()) return;
    lc_lock_copies();
    for (struct lc_copy *copy = copies; copy < copies + used; copy++)
        if (copy->weights) keep_original(copy);
    keeps_every_original = true;
    lc_unlock_copies();
}

void lc_give_up_copy(const tensor *any) {
    struct lc_copy *copy = lc_copy_of(any);
    if (!copy || copy->state == DROPPED) return;
    lc_keep_original(any);
    copy->state = DROPPED;
}

/* A loader's own writes come before there is a copy. */
void lc_drop_copy(const tensor *any) {
    const struct lc_copy *copy = lc_copy_of(any);
    if (copy && copy->state == MADE) lc_give_up_copy(any);
}

void lc_forget_copies(context *ctx) {
    for (struct lc_copy *copy = copies, *end = copies + used; ctx && copy < end; copy++) {
        if (copy->owner != ctx) continue;
        lc_lock_copies();
        if (copy->bytes) munmap(copy->bytes, (size_t)copy->mapped_size);
        lc_forget_planes(copy);
        copy->owner = NULL;
        copy->weights = NULL;
        lc_unlock_copies();
    }
}

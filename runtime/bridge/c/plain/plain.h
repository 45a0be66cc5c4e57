/* Plain weights: those that the program holds in their source order. They are multiplied from an interleaved copy where
   the loader has offered to repack them, and otherwise where they lie. docs/architecture.md has the reasons. */
#ifndef LAYOUTC_PLAIN_H
#define LAYOUTC_PLAIN_H

#include "registry/registry.h"

/* mode.c */
enum lc_mode lc_plain_mode(void); /* MODE_OTHER is "mapped" */
static inline bool lc_serves_plain(void) { return lc_plain_mode() != MODE_OFF && lc_can_work(); }
static inline bool lc_is_wanted(void) { return lc_active || lc_plain_mode() != MODE_OFF; } /* for any model */
void lc_note_device(device *used);

/* loading.c follows a loader from its files to its tensors. */
void lc_start_model(void);
void lc_note_plain_file(context *ctx, const char *path); /* the path may be NULL */
void lc_note_wish_to_repack(void);
void lc_leave_the_rest(context *ctx);                    /* what a rewritten file keeps plain is ggml's */
bool lc_takes_offer(device *asked, const tensor *node, bool is_supported);
void lc_pass_mark(context *ctx, const tensor *original, tensor *duplicate);
bool lc_model_is_in_store(void); /* so that little of its own files will be read */

/* copies.c. Any tensor, a view or NULL may be given, and most have no copy. */
bool lc_has_copies(void);
bool lc_will_be_copied(const tensor *any); /* or has been */
void lc_keep_original(const tensor *any);  /* before anything else reads it */
void lc_keep_every_original(void);         /* from now on */
void lc_drop_copy(const tensor *any);      /* before anything writes it */
void lc_forget_copies(context *ctx);

/* making.c. A computer has ggml compute a graph, on up to that many threads, and returns its status. */
struct lc_computer {
    int (*compute)(cgraph *nodes, void *argument);
    void *argument;
    int threads;
};
void lc_make_copies(cgraph *nodes, const tensor *head, struct lc_computer computer); /* those that its products lack */

/* logits.c. A head's result y becomes the logit slope * y, or with a cap, cap * tanh(slope * y / cap). */
struct lc_logits {
    const tensor *head; /* the product, or NULL unless LAYOUTC_FAST_HEAD is set and may serve it */
    float slope, cap;
};
struct lc_logits lc_find_logits(cgraph *nodes);
void lc_announce_head(const tensor *head);

/* planes.c: a head's copy, in bit planes. */
enum { LC_HEAD_TOKENS = 4 }; /* at most: more are bound by arithmetic, and want too many rows between them */
struct lc_planes {
    struct lc_head_kernels code;
    const struct layoutc_head *choosing;
    /* What recent steps have read, for each number of tokens, and all steps together. */
    struct lc_reading {
        _Atomic int64_t steps, bytes;
    } recent[LC_HEAD_TOKENS], total;
};
struct lc_planes *lc_planes_of(const tensor *weights); /* or NULL */
/* They follow the copy's weights. Each is of what a row's low bits add, if x were all ones. */
static inline float *lc_variances(const tensor *weights, const char *copy) {
    return (float *)(copy + ROUND_UP(weights->nb[2], 64));
}
/* Counts a step. False while so many rows remain that it is faster to read everything. */
bool lc_begin_reading(struct lc_planes *planes, const tensor *weights, int64_t tokens);
void lc_count_reading(struct lc_planes *planes, int64_t tokens, int64_t bytes);

/* weights.c. `batch` is how many tokens meet one matrix. */
struct lc_weights {
    matmul_kernel *code; /* NULL if the product is ggml's */
    const char *bytes;   /* with the tensor's own strides */
};
struct lc_weights lc_interleaved_weights(const tensor *any); /* its own bytes or its copy, if either is interleaved */
struct lc_weights lc_weights_of(const tensor *product, int64_t batch);
bool lc_may_serve(const tensor *product); /* of plain weights, at some size of batch */

#endif

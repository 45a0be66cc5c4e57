/* Finds generated kernels for this CPU: in this library, in the cache, or by having them built. */
#ifndef LAYOUTC_REGISTRY_H
#define LAYOUTC_REGISTRY_H

#include "model/model.h"

typedef const struct layoutc_descriptor descriptor;

/* layoutc writes these for each build. Each list ends with a NULL. */
struct lc_target {
    const char *name;
    const char *owner; /* the value of LAYOUTC_TARGET that asks for it */
    bool serves_plain; /* it is known to be faster than ggml's own code */
    const char *const *floats; /* the types of float weights on which it is, too */
    const struct lc_feature *features;
    const struct lc_target *extension; /* NULL, or the same with dot instructions on its `floats` */
};
extern const struct lc_target lc_matmul_targets[], lc_float_targets[]; /* best first */
extern descriptor *const lc_built_in[];
extern const char *const lc_cache_types[]; /* all that attention can be generated for */
extern const char *const lc_formats[];     /* and products */
extern const char *const lc_head_formats[]; /* and bit planes */

struct lc_request {
    const char *kind, *key, *target; /* all three are safe in a path */
    bool is_fast;                    /* it must also be able to round its weights */
    FILE *file;                      /* holds the text that it is generated from, or NULL */
    int64_t text_offset, text_size;
    descriptor *found;
};
static inline bool lc_answers(descriptor *code, const struct lc_request *request) {
    return code->abi == LAYOUTC_KERNEL_ABI && !strcmp(code->key, request->key) && !strcmp(code->kind, request->kind) &&
           !strcmp(code->target, request->target);
}

/* on_demand.c: answers the requests that it can, side by side. */
bool lc_can_build(void);
void lc_build(struct lc_request *requests, int count);

/* find.c */
const char *lc_missing_feature(const struct lc_target *target); /* NULL if this CPU can run it */
const struct lc_target *lc_best_target(const struct lc_target *targets); /* NULL if none fits */
void lc_find(struct lc_request *requests, int count);
descriptor *lc_float_kernel(const char *kind, const char *key); /* looked for once; NULL if there is none */

/* layouts.c: fills in a kernel for each layout that the file uses, or says why not. */
bool lc_find_matmuls(const struct lc_header *header, FILE *file, const char *path, matmul_kernel **found);
void lc_note_in_use(matmul_kernel *code);
void lc_announce_matmuls(void);

/* formats.c. A choice names the kernel for plain weights: its kind is the way, and its key the format. */
enum lc_way { INTERLEAVED, MAPPED, PLANES, COARSE, VARIANCE, WAYS };
struct lc_choice {
    struct layoutc_descriptor descriptor;
    matmul_kernel *code;
    int32_t fewest_tokens; /* for fewer, ggml's own kernel may be faster */
    int32_t most_against_narrow_sums; /* tokens: for more, a ggml that sums these floats in 16 bits is faster */
};
const char *lc_target_for(int type); /* the best target's name, or its extension's */
bool lc_has_blocks_of(matmul_kernel *code, int type);
void lc_expect_type(int type); /* so that its kernel is built beside the first that is needed */
const struct lc_choice *lc_choice_for(int type, enum lc_way way); /* NULL if there is none */
bool lc_suits_batch(const struct lc_choice *choice, int type, int64_t tokens);
bool lc_can_split(int type);                                      /* into bit planes */
struct lc_head_kernels {
    matmul_kernel *planes, *coarse, *variance; /* the last two read the high plane alone */
};
struct lc_head_kernels lc_head_kernels_for(int type); /* all or none */

#endif

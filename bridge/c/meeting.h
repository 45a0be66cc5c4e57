/* A node's threads can wait for each other, so they quantise its input together, in memory that inputs.c lends it. */
#ifndef LAYOUTC_MEETING_H
#define LAYOUTC_MEETING_H

#include "params.h"

/* It starts as zeros, and serves any number of times. */
struct lc_barrier {
    atomic_int arrived;
    atomic_uint meetings;
};
void lc_meet(void *barrier, int threads);

struct lc_input {
    const tensor *reader; /* the first */
    int first, last;      /* its readers' places in the graph */
    size_t size;
    int slot;
    char *memory; /* NULL if it cannot be shared */
    bool gated;   /* x is a SwiGLU node that is skipped */
    struct lc_barrier filled;
};

static inline struct lc_input *lc_input_of(const tensor *node) {
    struct lc_input *input;
    memcpy(&input, node->op_params + INPUT, sizeof input);
    return input;
}

static inline void lc_set_input(tensor *node, struct lc_input *input) {
    memcpy(node->op_params + INPUT, &input, sizeof input);
}

/* Every thread of a node calls these. The first returns once `fill` has written all of the input. */
typedef void (*lc_fill)(char *input, const tensor *node, int thread, int threads);
char *lc_take_input(const tensor *node, size_t size, lc_fill fill, int thread, int threads);
/* For `fill`: quantises the tokens that lie at these offsets of x, which count floats. */
void lc_quantize_tokens(const tensor *node, char *act, const int64_t *offsets, int64_t tokens);
void lc_return_input(const tensor *node, char *input);

#endif

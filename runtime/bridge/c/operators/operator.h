/* An operator takes over one node of a graph, or several in a row. table.c lists them all. */
#ifndef LAYOUTC_OPERATOR_H
#define LAYOUTC_OPERATOR_H

#include "autotuner/autotuner.h"
#include "parallel/parallel.h"
#include "plain/plain.h"

/* Quantised activations, which outlive a step so that later products can read them too. */
struct lc_input {
    int64_t bytes;          /* 0 if each thread quantises its own */
    struct lc_step *filler; /* the first step that reads it */
    int64_t offset;         /* among all the graph's inputs */
    char *memory;
    int last_reader, place; /* inputs.c's */
};

/* One use of an operator in a graph. */
struct lc_step {
    const struct lc_operator *operator;
    tensor *const *nodes; /* the program's own, which are never changed */
    int count, threads;
    descriptor *code;
    struct lc_weights weights; /* these three are zeros except in a product */
    struct lc_trial trial;
    struct lc_input input;
};

/* A fusion writes only its last node's result. The graph's memory was planned for the stock nodes, so what its first
   node reads is still there, but may lie under that result. */
struct lc_operator {
    const char *first_op;   /* ggml's name for it */
    const char *fusion;     /* what to call it, if it matches several nodes */
    bool takes_weights;     /* as the first source of its last node, which it reads through `weights` alone */
    /* Can it compute the first of these `available` nodes? If so, it sets `code`, and `count` if that is over 1. */
    bool (*match)(struct lc_step *step, int available);
    struct layoutc_scratch (*scratch)(const struct lc_step *step); /* for up to step->threads; NULL for none */
    void (*run)(const struct lc_step *step, const struct layoutc_team *team); /* on every thread */
};

/* table.c: the operators that start with that op, in the order in which to try them, and a NULL. */
const struct lc_operator *const *lc_operators_for(int op);

/* attention.c: whether LAYOUTC_ATTENTION asks for ours in this program. */
bool lc_wants_attention(void);

/* inputs.c: finds the products that can share an input, and returns the bytes that all inputs need. */
int64_t lc_share_inputs(struct lc_step *steps, int count);

static inline tensor *lc_result(const struct lc_step *step) { return step->nodes[step->count - 1]; }

#endif

/* An operator takes over one node of a graph, or several. table.c lists them all. */
#ifndef LAYOUTC_OPERATOR_H
#define LAYOUTC_OPERATOR_H

#include "autotuner/autotuner.h"
#include "operators.h"
#include "parallel/parallel.h"
#include "plain/plain.h"

/* A graph that is being matched. A node is known by its place in the list. */
enum lc_role {
    UNTAKEN,
    STAGED,  /* an earlier step has left its result in its first source's memory */
    TAKEN,   /* a step does its work, here or elsewhere */
    DROPPED, /* nothing needs it */
};
struct lc_graph {
    cgraph *whole;
    tensor **nodes; /* the program's own, which are never changed */
    uint8_t *roles;
    int node_count, step_count;
    struct lc_step *steps;
    int64_t first_tokens, tokens; /* of the first product, and of the latest */
    struct lc_logits logits;
    bool may_fuse;
    struct lc_angles *angles; /* rotary.c's */
};

/* Quantised activations, which outlive a step so that later products can read them too. */
struct lc_input {
    int64_t bytes;          /* 0 if each thread quantises its own */
    struct lc_step *filler; /* the first step that reads it */
    int64_t offset;         /* among all the graph's inputs */
    char *memory;
    int last_reader, place; /* inputs.c's */
};

/* A call of a row function for each strip. A strip is the rows that one thread takes together: usually a token's. */
struct lc_rows {
    layoutc_row_function *function;
    float numbers[2];
    int64_t strips, rows, width; /* rows in a strip */
    struct lc_operand {
        uint8_t *start;
        int64_t strip_stride, row_stride, row_bytes;
    } y, a, b;
};

/* Where a recurrent block finds each sequence's state, and where it leaves it. */
struct lc_states {
    int64_t bytes, sequences, snapshots; /* snapshot n is the state before the last n tokens */
    struct lc_state_rows {
        uint8_t *start;
        int64_t stride, snapshot_stride, count;
        const int32_t *ids; /* each sequence's row, or NULL if that is its own number */
    } before, after;
};

struct lc_convolution {
    const tensor *weights, *bias;
    bool has_silu;
    uint8_t *y;
    int64_t joined; /* how many of the last columns of the join it writes, for a reader that is left to ggml */
};

struct lc_recurrence {
    layoutc_recurrence *function;
    int64_t (*scratch_bytes)(int64_t rows, int64_t width);
    struct lc_head (*head)(const tensor *node, int64_t sequence, int64_t head, int64_t row);
    int64_t tokens, heads, rows, width;
    int64_t most_rows; /* in one job */
};

/* One use of an operator in a graph. */
struct lc_step {
    const struct lc_operator *operator;
    struct lc_graph *graph;
    tensor *const *nodes; /* those that it matches in a row */
    int count, threads;
    descriptor *code;
    int64_t strips; /* which threads take in even shares, so one strip is the first thread's; or else 0 */
    tensor *prelude; /* NULL, or a node for ggml to compute first, in the place before the step's */
    bool follows_ggml; /* one of ggml's nodes lies between the step before and this one */
    /* graph/barriers.c's */
    int stage;        /* steps with the same number have no barrier between them */
    int chained;      /* how many steps before it it runs, strip by strip, in their place */
    bool is_deferred; /* it is one of those */
    /* What is not its operator's stays zeros. */
    struct lc_weights weights;
    struct lc_trial trial;
    struct lc_input input;
    union {
        struct lc_rows rows;
        struct lc_planes *planes;
        struct {
            struct lc_states states;
            union {
                struct lc_convolution convolution;
                struct lc_recurrence recurrence;
            };
        };
    };
};

/* Memory that a step reads or writes: `bytes` for each of its strips, or for the whole step if it has none. */
struct lc_region {
    uintptr_t start;
    int64_t bytes, strips, stride;
    bool is_written;
};
enum { MOST_REGIONS = 2 * MAX_SOURCES + 1 };

/* A fusion of nodes in a row writes only its last node's result. The graph's memory was planned for the stock nodes, so
   what its first node reads is still there, but may lie under that result. */
struct lc_operator {
    const char *first_ops;  /* ggml's names for those that it may start with, each followed by a space */
    const char *fusion;     /* what to call it, if it matches several nodes in a row */
    bool takes_weights;     /* as the first source of its last node, which it reads through `weights` alone */
    /* Can it compute the first of these nodes? If so, it sets `code`, and `count` if that is over 1. */
    bool (*match)(struct lc_step *step);
    struct layoutc_scratch (*scratch)(const struct lc_step *step); /* for up to step->threads; NULL for none */
    void (*run)(const struct lc_step *step, const struct layoutc_team *team); /* on every thread */
    /* Each lists some regions, and returns their number. NULL for the sources and the result. */
    int (*regions)(const struct lc_step *step, struct lc_region *regions);
    /* If it can run a chain of that many strips before its own barrier: what it reads until then. NULL or 0 if not. */
    int (*chained_regions)(const struct lc_step *step, int64_t strips, struct lc_region *regions);
};

/* table.c: the operators that start with that op, in the order in which to try them, and a NULL. */
const struct lc_operator *const *lc_operators_for(int op);

/* attention.c: whether LAYOUTC_ATTENTION asks for ours in this program. */
bool lc_wants_attention(void);

/* inputs.c: finds the products that can share an input, and returns the bytes that all inputs need. */
int64_t lc_share_inputs(struct lc_step *steps, int count);

/* rowwise.c. The first is false unless the node is a gate. It gives a strip for each row. */
bool lc_gate_rows(const tensor *node, struct lc_rows *rows);
struct lc_region lc_region_of_operand(const struct lc_rows *rows, const struct lc_operand *operand);
int lc_row_regions(const struct lc_step *step, struct lc_region *regions);
void lc_run_rows(const struct lc_step *step, const struct layoutc_team *team);
void lc_run_chain(const struct lc_step *step, int64_t strip); /* the steps that are chained to it */

/* rotary.c */
void lc_free_angles(struct lc_angles *angles);

/* regions.c */
struct lc_region lc_region_of(const tensor *any, bool is_written);
int lc_list_regions(const struct lc_step *step, struct lc_region *regions);
bool lc_conflict(const struct lc_region *one, const struct lc_region *other);
/* Could a use of that region move past all the nodes between these two places? */
bool lc_can_move(const struct lc_graph *graph, struct lc_region region, int first, int last);
/* Are the nodes at these places, but for the `ends` among them, read by no others? Their results can go unwritten. */
enum { LC_LONGEST_FUSION = 128 };
bool lc_is_closed(const struct lc_graph *graph, const int *places, int count, const int *ends, int end_count);
/* The same for one node, which those two may read, directly or through views. */
bool lc_has_no_other_reader(const struct lc_graph *graph, int place, int one, int other);

static inline tensor *lc_result(const struct lc_step *step) { return step->nodes[step->count - 1]; }
static inline int lc_place(const struct lc_step *step) { return (int)(step->nodes - step->graph->nodes); }

/* The node that many places on, or NULL past the graph's end. */
static inline const tensor *lc_later_node(const struct lc_step *step, int distance) {
    return lc_place(step) + distance < step->graph->node_count ? step->nodes[distance] : NULL;
}

#endif

#ifndef LAYOUTC_ATTENTION_H
#define LAYOUTC_ATTENTION_H

#include "kernel.h"
#include "team.h"

/* Rows that are each contiguous. Strides count bytes. */
struct layoutc_rows {
    const void *data;
    int64_t stride, head_stride, stream_stride;
};

/* For each stream, token and head: out = softmax(cap(scale * query . key) + slope * mask) . value, over the cells.
   A cell that a mask of minus infinity hides from a query changes no bit of its result, whatever it holds, and one that
   is hidden from every query is never read. A query that sees none gives zeros.
   A stream is llama.cpp's: one of several separate KV caches, with the tokens that attend to it. */
struct layoutc_attention_problem {
    int64_t streams, tokens, heads, cells;
    int64_t cache_streams, cache_heads; /* they divide `streams` and `heads`, and neighbours share one */
    int64_t mask_streams, mask_heads;   /* at least 1; the mask repeats along each */
    int64_t key_size, value_size;
    struct layoutc_rows queries;      /* f32; one for each token */
    struct layoutc_rows keys, values; /* one for each cell */
    struct layoutc_rows mask;         /* f16; one for each token, or NULL */
    struct layoutc_rows cell_rows;    /* int32; for each stream, each cell's row of the cache (or < 0), or NULL */
    const float *sinks;               /* for each head, a score that has no value, or NULL */
    float scale;
    float cap;      /* cap(s) = cap * tanh(s / cap), or s if this is 0 */
    float max_bias; /* gives ALiBi's slopes; all are 1 if this is 0 */
    float *out;     /* [stream][token][head][value_size]; it overlaps no input */
};

struct layoutc_cache_type {
    const char *name;    /* as ggml spells it */
    int32_t piece_bytes; /* of 32 values */
};

/* A kernel of the kind "attention". Its key is "KEY_TYPE+VALUE_TYPE". */
struct layoutc_attention {
    struct layoutc_descriptor descriptor;
    struct layoutc_cache_type key, value;
    /* The first two read sizes alone, and no data. `refusal` says why it cannot solve the problem, or gives NULL. */
    const char *(*refusal)(const struct layoutc_attention_problem *problem);
    struct layoutc_scratch (*scratch)(const struct layoutc_attention_problem *problem, int threads);
    void (*attend)(const struct layoutc_attention_problem *problem, const struct layoutc_team *team);
};

#endif

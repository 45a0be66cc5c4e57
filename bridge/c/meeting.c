#define _GNU_SOURCE
#include "meeting.h"

#include <sched.h>
#include <stdlib.h>

enum { SPINS_BEFORE_YIELD = 1024 };
enum { PREFETCHED_FLOATS = 512 };

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb"); /* `yield` does nothing on a core without SMT */
#endif
}

/* ggml runs a node on all its threads at once, so they can wait for each other. They may outnumber the cores. */
void lc_meet(void *place, int threads) {
    struct lc_barrier *barrier = place;
    unsigned before = atomic_load_explicit(&barrier->meetings, memory_order_relaxed);
    if (atomic_fetch_add_explicit(&barrier->arrived, 1, memory_order_acq_rel) == threads - 1) {
        atomic_store_explicit(&barrier->arrived, 0, memory_order_relaxed);
        atomic_store_explicit(&barrier->meetings, before + 1, memory_order_release);
    }
    for (int spins = 0; atomic_load_explicit(&barrier->meetings, memory_order_acquire) == before;)
        if (spins < SPINS_BEFORE_YIELD) spins++, relax();
        else sched_yield();
}

static struct lc_input *shared_input(const tensor *node) {
    struct lc_input *input = lc_input_of(node);
    return input && input->memory ? input : NULL;
}

char *lc_take_input(const tensor *node, size_t size, lc_fill fill, int thread, int threads) {
    struct lc_input *input = shared_input(node);
    if (!input) { /* as in a graph that is computed without a scheduler: each thread makes its own */
        void *own;
        if (posix_memalign(&own, ACT_ALIGNMENT, size))
            lc_stop("there is no memory for the input of tensor '%s'; use a smaller batch", node->src[0]->name);
        fill(own, node, 0, 1);
        return own;
    }
    if (!atomic_load_explicit(&input->filled.meetings, memory_order_acquire)) {
        fill(input->memory, node, thread, threads);
        lc_meet(&input->filled, threads);
    }
    return input->memory;
}

void lc_return_input(const tensor *node, char *input) {
    if (!shared_input(node)) free(input);
}

static const float *row_of(const tensor *any, int64_t row) {
    return (const float *)((const char *)any->data + row * any->nb[1]);
}

/* An expert's tokens are short and scattered, so the hardware would find each too late. */
static void prefetch_start(const float *row, int64_t k) {
    for (int64_t at = 0; at < MIN(k, PREFETCHED_FLOATS); at += 16) __builtin_prefetch(row + at);
}

void lc_quantize_tokens(const tensor *node, char *act, const int64_t *offsets, int64_t tokens) {
    kernel *code = lc_params(node).code;
    const tensor *x = node->src[1];
    int64_t k = x->ne[0], stride = (int64_t)(x->nb[1] / sizeof(float));
    if (!shared_input(node) || !shared_input(node)->gated) {
        lc_quantize(code, act, x->data, 1, offsets, tokens, k);
        return;
    }
    float *group = malloc((size_t)(code->token_group * k) * sizeof *group); /* it stays in the cache */
    if (!group) lc_stop("there is no memory for the input of tensor '%s'", node->src[0]->name);
    for (int64_t first = 0; first < tokens; first += code->token_group) {
        int64_t count = MIN(code->token_group, tokens - first);
        for (int64_t i = 0; i < count; i++) {
            int64_t row = offsets[first + i] / stride, next = offsets[MIN(first + i + 1, tokens - 1)] / stride;
            for (int source = 0; next != row && source < 2; source++) prefetch_start(row_of(x->src[source], next), k);
            code->swiglu(group + i * k, row_of(x->src[0], row), row_of(x->src[1], row), k);
        }
        lc_quantize(code, act + code->act_size(first, k), group, k, NULL, count, k);
    }
    free(group);
}

#define _GNU_SOURCE
#include "meeting.h"

#include <sched.h>
#include <stdlib.h>

enum { SPINS_BEFORE_YIELD = 1024 };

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

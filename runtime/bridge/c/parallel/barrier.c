/* A combining tree: threads arrive in groups, and the last of each goes on to the level above. So no counter has more
   than a few writers, however many threads there are. ggml runs a node on all its threads at once, which lets them
   wait for each other, but they may outnumber the cores. */
#define _GNU_SOURCE
#include <sched.h>

#include "parallel/parallel.h"

enum { GROUP = 8, SPINS_BEFORE_YIELD = 1024 };

struct counter {
    _Alignas(CACHE_LINE) atomic_uint value;
};
struct barrier {
    struct counter phase;
    struct counter arrivals[]; /* of each group, level by level */
};

int64_t lc_barrier_bytes(int threads) {
    int64_t counters = 1;
    for (int members = threads; members > 1; members = CEIL_DIV(members, GROUP)) counters += CEIL_DIV(members, GROUP);
    return counters * (int64_t)sizeof(struct counter);
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb"); /* `yield` does nothing on a core without SMT */
#endif
}

static bool arrives_last(struct counter *level, int member, int members) {
    for (; members > 1; member /= GROUP, members = CEIL_DIV(members, GROUP)) {
        const int group = member / GROUP, size = MIN(GROUP, members - group * GROUP);
        if ((int)atomic_fetch_add_explicit(&level[group].value, 1, memory_order_acq_rel) < size - 1) return false;
        atomic_store_explicit(&level[group].value, 0, memory_order_relaxed);
        level += CEIL_DIV(members, GROUP);
    }
    return true;
}

void lc_barrier(const struct layoutc_team *team) {
    struct barrier *barrier = team->barrier_state;
    const unsigned phase = atomic_load_explicit(&barrier->phase.value, memory_order_relaxed);
    if (arrives_last(barrier->arrivals, team->thread, team->threads))
        atomic_store_explicit(&barrier->phase.value, phase + 1, memory_order_release);
    for (int spins = 0; atomic_load_explicit(&barrier->phase.value, memory_order_acquire) == phase;)
        if (spins < SPINS_BEFORE_YIELD) spins++, relax();
        else sched_yield();
}

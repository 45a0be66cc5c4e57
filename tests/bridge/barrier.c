/* barrier THREADS: counts the times that a thread came out of the barrier before all had gone in. */
#include <pthread.h>

#include "parallel/parallel.h"

enum { ROUNDS = 20, MOST_THREADS = 192 };
static atomic_int arrivals, early;

static void *work(void *argument) {
    const struct layoutc_team *team = argument;
    for (int round = 1; round <= ROUNDS; round++) {
        arrivals++;
        lc_barrier(team);
        early += arrivals < round * team->threads;
    }
    return NULL;
}

int main(int count, char **arguments) {
    static struct layoutc_team teams[MOST_THREADS];
    static pthread_t each[MOST_THREADS];
    const int threads = count == 2 ? atoi(arguments[1]) : 1;
    const size_t bytes = (size_t)lc_barrier_bytes(threads);
    void *state = memset(aligned_alloc(CACHE_LINE, bytes), 0, bytes);
    for (int i = 0; i < threads; i++) {
        teams[i] = (struct layoutc_team){.thread = i, .threads = threads, .barrier_state = state};
        if (pthread_create(&each[i], NULL, work, &teams[i])) return 1;
    }
    for (int i = 0; i < threads; i++) pthread_join(each[i], NULL);
    printf("%d early\n", early);
}

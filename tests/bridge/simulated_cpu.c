/* The bridge's autotuner, on a machine that is only arithmetic: a big core, a little one, and a noisy neighbour.

   Usage: simulated_cpu TOKENS GRAPHS GAIN SEED. The big core's best access is GAIN times as fast as any other, and so
   is the little one's, which differs. Prints, for each core, the accesses that it used in the last graph. */
#define _GNU_SOURCE
#include <stdarg.h>
#include <stdlib.h>
#include <time.h>

#include "autotuner/search.h"

enum { NODES = 112, CORES = 2 };
static const struct layoutc_access best_for_one[CORES] = {{1, 4096, 1, 100, 100}, {2, 1024, 2, 100, 100}};
static const struct layoutc_access best_for_many[CORES] = {{4, 100, 2, 48 << 10, 768 << 10},
                                                           {4, 100, 2, 20 << 10, 128 << 10}};
static int64_t now;
static int core;

int clock_gettime(clockid_t clock, struct timespec *time) {
    (void)clock;
    *time = (struct timespec){now / 1000000000, now % 1000000000};
    return 0;
}
int lc_current_design(void) { return core; }
uint64_t lc_design_id(int design) { return design < CORES ? (uint64_t)design + 1 : 0; }
void lc_emit(enum lc_occasion occasion, const char *format, ...) { (void)occasion, (void)format; }
void lc_stop(const char *format, ...) {
    fputs(format, stderr);
    exit(1);
}

static void any_matmul(float *y, int64_t a, const int64_t *b, const void *c, const void *d, int64_t e, int64_t f,
                       int64_t g, const void *h, void *i) {}

int main(int argc, char **argv) {
    const int tokens = atoi(argv[1]), graphs = atoi(argv[2]);
    const double gain = atof(argv[3]);
    srand48(atoi(argv[4]));
    static const struct layoutc_kernel code = {
        .descriptor = {.key = "0123456789", .target = "any"}, .block_size = 256, .block_bytes = 144,
        .matmul_as = any_matmul, .access = {4, 100, 2, 100, 100}, .stream_counts = 7};
    static struct lc_trial trials[NODES];
    double neighbour = 1;
    for (int graph = 0; graph < graphs; graph++) {
        for (int n = 0; n < NODES; n++)
            trials[n] = (struct lc_trial){&code, 2048, 512 << n % 4, 1, tokens, n + 1 < NODES ? &trials[n + 1] : NULL};
        core = 0;
        struct lc_tuning *tuning = lc_start_tuning(trials, CORES);
        for (int n = 0; n < NODES; n++) {
            if (drand48() < 0.005) neighbour = 1 + drand48() / 4;
            for (core = 0; core < CORES; core++) {
                const struct layoutc_access access = lc_begin_trial(&trials[n], core);
                const struct layoutc_access *best = (tokens == 1 ? best_for_one : best_for_many) + core;
                const bool is_best = !memcmp(&access, best, sizeof *best);
                const bool is_own = !memcmp(&access, &code.access, sizeof *best);
                double cost = (1 + core) * (2 - n % 4 * 0.25) * neighbour * (1 + drand48() / 10);
                if (is_best) cost /= gain;
                if (drand48() < 0.03) cost *= 20; /* the thread loses its core */
                now += (int64_t)(cost * 100 * (double)trials[n].rows);
                lc_end_trial(&trials[n], core, trials[n].rows);
                if (graph == graphs - 1) printf("%d %s\n", core, is_best ? "best" : is_own ? "own" : "other");
            }
        }
        lc_finish_tuning(tuning);
    }
}

/* The bridge's calibration, on a machine that is only arithmetic: a big core, a little one, and a noisy neighbour.

   Usage: simulated_cpu TOKENS GRAPHS GAIN SEED. The big core's best access is GAIN times as fast as any other, and so
   is the little one's, which differs. Prints, for each core, the accesses that it used in the last graph. */
#define _GNU_SOURCE
#include <stdarg.h>
#include <stdlib.h>
#include <time.h>

#include "calibration.h"
#include "marks.h"
#include "nodes.h"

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
uint64_t lc_core_kind(void) { return (uint64_t)core; }
enum lc_role lc_role_of(const tensor *node) { return node ? MULTIPLIES : FOREIGN; }
void lc_explain(const char *format, ...) { (void)format; }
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
    static const struct layoutc_kernel code = {.digest = "0123456789", .target = "any", .matmul_as = any_matmul,
                                               .access = {4, 100, 2, 100, 100}, .stream_counts = 7};
    static tensor weights[NODES], nodes[NODES], *each[NODES];
    for (int n = 0; n < NODES; n++) {
        int64_t rows = 512 << n % 4;
        weights[n] = (tensor){.ne = {2048, rows, 1, 1}, .nb = {144, 1152, 1152 * rows, 1152 * rows}};
        nodes[n] = (tensor){.ne = {rows, tokens, 1, 1}, .src = {&weights[n]}};
        memcpy(nodes[n].op_params, &(struct node_params){.code = &code}, sizeof(struct node_params));
        each[n] = &nodes[n];
    }
    double neighbour = 1;
    for (int graph = 0; graph < graphs; graph++) {
        lc_plan_trials(each, NODES);
        for (int n = 0; n < NODES; n++) {
            if (drand48() < 0.005) neighbour = 1 + drand48() / 4;
            for (core = 0; core < CORES; core++) {
                const struct lc_trial trial = lc_begin_trial(each[n], CORES);
                const struct layoutc_access *best = (tokens == 1 ? best_for_one : best_for_many) + core;
                const bool is_best = !memcmp(&trial.access, best, sizeof *best);
                const bool is_own = !memcmp(&trial.access, &code.access, sizeof *best);
                double cost = (1 + core) * (2 - n % 4 * 0.25) * neighbour * (1 + drand48() / 10);
                if (is_best) cost /= gain;
                if (drand48() < 0.03) cost *= 20; /* the thread loses its core */
                now += (int64_t)(cost * 100 * (double)nodes[n].ne[0]);
                lc_end_trial(&trial, each[n], nodes[n].ne[0]);
                if (graph == graphs - 1) printf("%d %s\n", core, is_best ? "best" : is_own ? "own" : "other");
            }
        }
    }
}

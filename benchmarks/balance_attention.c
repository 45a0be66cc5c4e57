/* Follows generated attention and balance.h. One sequence's tokens are the last of the cells, under a causal mask. */
#include <stdlib.h>

struct causal {
    problem *p;
    struct span span;
    int64_t splits;
};

/* Its rows, with the spare ones of its last group, times the cells that it is shown. */
static double job_cost(const void *context, struct layoutc_range chunk, int thread) {
    (void)thread;
    const struct causal *causal = context;
    if (chunk.first == chunk.end) return 0;
    problem *p = causal->p;
    const struct job job = job_of(p, &causal->span, causal->splits, chunk.first);
    const int64_t seen = p->cells - p->tokens + (job.first_row + job.rows - 1) / sharing_of(p) + 1;
    const struct layoutc_range cells = split_of(&job, causal->splits, (struct layoutc_range){0, seen});
    return (double)(job.heads * round_up(job.rows, job.kernel->rows) * MAX(cells.end - cells.first, 0));
}

/* Returns the number of jobs. */
int64_t play_attention(int64_t tokens, int64_t cells, int64_t heads, int64_t cache_heads, int64_t head_size,
                       int64_t threads, const double *speeds, double *costs) {
    problem p = {.streams = 1, .tokens = tokens, .heads = heads, .cells = cells, .cache_streams = 1,
                 .cache_heads = cache_heads, .key_size = head_size, .value_size = head_size};
    bool *follows = memset(malloc((size_t)tokens), true, (size_t)tokens);
    const struct division division = divide(&p, follows, (int)threads);
    const struct causal causal = {&p, span_from(&p, follows, 0, (int)threads), division.splits};
    const struct layoutc_work work = one_at_a_time(division.jobs);
    play(&work, (int)threads, speeds, costs, job_cost, &causal);
    free(follows);
    return division.jobs;
}

/* Plays a team's threads on one, in the order in which they would come for work. */
enum { MOST_THREADS = 256 };

/* Adds to `costs` what each thread does. One with speed 2 gets through its chunks twice as fast. */
static void play(const struct layoutc_work *work, int threads, const double *speeds, double *costs,
                 double (*cost_of)(const void *context, struct layoutc_range chunk, int thread), const void *context) {
    struct layoutc_cursor cursors[MOST_THREADS] = {0};
    bool is_done[MOST_THREADS] = {0};
    int32_t counter = 0;
    for (int busy = threads; busy > 0;) {
        int next = -1;
        for (int i = 0; i < threads; i++)
            if (!is_done[i] && (next < 0 || costs[i] / speeds[i] < costs[next] / speeds[next])) next = i;
        const struct layoutc_team team = {.thread = next, .threads = threads, .counter = &counter};
        struct layoutc_range chunk;
        if (layoutc_next_chunk(work, &team, &cursors[next], &chunk)) costs[next] += cost_of(context, chunk, next);
        else is_done[next] = true, busy--;
    }
}

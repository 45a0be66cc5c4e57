/* A job: its queries are staged in the kernel's order, it attends to its cells, and its partial results are merged. */

static void merge(problem *p, int64_t row, float *partials, int64_t splits) {
    const float sink = p->sinks ? p->sinks[row % p->heads] : -__builtin_inff();
    merge_partials((uint8_t *)(p->out + row * p->value_size), (uint8_t *)partials, splits, p->value_size, sink);
}

enum { NO_STREAM = -1 };

struct worker {
    problem *p;
    int64_t splits;
    struct memory memory;
    char *own;
    float *partials;
    struct job listed; /* whose cells `own` holds */
    struct listing listing;
};

static uint8_t *group_of(const struct worker *w, const struct job *job, int64_t head, int64_t row) {
    const int64_t rows = job->kernel->rows;
    return (uint8_t *)w->own + (head * ceil_div(job->rows, rows) + row / rows) * group_bytes(w->p, job->kernel);
}

/* A group's spare rows repeat the last, and are dropped afterwards. */
static void stage(const struct worker *w, const struct job *job) {
    problem *p = w->p;
    const struct kernel *kernel = job->kernel;
    const int64_t sharing = sharing_of(p), regular_heads = INT64_C(1) << (63 - __builtin_clzll((uint64_t)p->heads));
    for (int64_t cache_head = 0; cache_head < job->heads; cache_head++)
        for (int64_t first = 0; first < job->rows; first += kernel->rows) {
            uint8_t *group = group_of(w, job, cache_head, first);
            memset(group, 0, (size_t)group_bytes(p, kernel));
            for (int64_t row = 0; row < kernel->rows; row++) {
                const int64_t number = job->first_row + MIN(first + row, job->rows - 1), token = number / sharing;
                const int64_t head = (job->first_head + cache_head) * sharing + number % sharing;
                struct row *entry = (struct row *)(group + kernel->rows_offset) + row;
                entry->mask = mask_offset(p, token, head, job->stream);
                write_slope((uint8_t *)&entry->slope, p->max_bias, head, regular_heads);
                const int64_t query = offset_of(&p->queries, token, head, job->stream);
                kernel->stage(group, row, (const uint8_t *)p->queries.data + query, p->key_size, p->scale, p->cap);
            }
        }
}

/* A row whose scores are sound, but not its outputs, may have taken 0 times a hidden infinity or NaN. */
static bool has_nan_from_values(problem *p, const float *partial) {
    int found = 0;
    for (int64_t i = 0; i < p->value_size; i++) found |= partial[2 + i] != partial[2 + i];
    return found && partial[1] == partial[1];
}

/* Returns whether a hidden cell may have spoilt a result. */
static bool finish(const struct worker *w, const struct job *job, struct listing listing) {
    bool spoilt = false;
    problem *p = w->p;
    const struct kernel *kernel = job->kernel;
    const int64_t sharing = sharing_of(p), splits = w->splits;
    for (int64_t cache_head = 0; cache_head < job->heads; cache_head++)
        for (int64_t row = 0; row < job->rows; row++) {
            const int64_t token = (job->first_row + row) / sharing;
            const int64_t head = (job->first_head + cache_head) * sharing + (job->first_row + row) % sharing;
            const int64_t result = (job->stream * p->tokens + token) * p->heads + head;
            float *partial = splits > 1 ? w->partials + (result * splits + job->split) * partial_floats(p)
                                        : (float *)(w->own + w->memory.row);
            uint8_t *group = group_of(w, job, cache_head, row);
            kernel->write_partial((uint8_t *)partial, group, row % kernel->rows, p->key_size, p->value_size);
            spoilt |= listing.plain < listing.count && has_nan_from_values(p, partial);
            if (splits == 1) merge(p, result, partial, 1);
        }
    return spoilt;
}

static struct cell *cells_of(const struct worker *w) { return (struct cell *)(w->own + w->memory.cells); }

static struct listing list_for(const struct worker *w, const struct job *job) {
    return list_cells(w->p, job, w->splits, cells_of(w), (uint16_t *)(w->own + w->memory.summary));
}

static bool compute(const struct worker *w, const struct job *job, struct listing listing) {
    problem *p = w->p;
    stage(w, job);
    const int64_t stream = job->stream / (p->streams / p->cache_streams);
    job->kernel->attend((uint8_t *)w->own, (uint8_t *)w->own + w->memory.scores,
                        (const uint8_t *)p->keys.data + offset_of(&p->keys, 0, job->first_head, stream),
                        (const uint8_t *)p->values.data + offset_of(&p->values, 0, job->first_head, stream),
                        (const uint8_t *)cells_of(w), p->mask.data, p->cap, job->heads, p->keys.head_stride,
                        p->values.head_stride, ceil_div(job->rows, job->kernel->rows), group_bytes(p, job->kernel),
                        p->key_size, p->value_size, listing.count, listing.plain);
    return finish(w, job, listing);
}

/* A kernel multiplies every row by every listed value, so rows with different masks are now computed apart. This is
   rare, and testing the values beforehand would slow every job. */
static void recompute_by_mask(struct worker *w, const struct job *job) {
    problem *p = w->p;
    const int64_t sharing = sharing_of(p), alike = p->mask_heads > 1 ? 1 : sharing, end = job->first_row + job->rows;
    struct job some = *job;
    some.heads = 1;
    for (some.first_head = job->first_head; some.first_head < job->first_head + job->heads; some.first_head++)
        for (some.first_row = job->first_row; some.first_row < end; some.first_row += some.rows) {
            some.rows = MIN(alike - some.first_row % alike, end - some.first_row);
            const int64_t token = some.first_row / sharing, head = some.first_head * sharing + some.first_row % sharing;
            const uint16_t *mask = mask_row(p, token, head, job->stream);
            compute(w, &some, replace_hidden_values(mask, cells_of(w), list_for(w, job)));
        }
    w->listed.stream = NO_STREAM;
}

static void run_job(struct worker *w, const struct job *job) {
    if (job->stream != w->listed.stream || job->first_row != w->listed.first_row || job->split != w->listed.split ||
        w->p->mask_heads > 1) {
        w->listing = list_for(w, job);
        w->listed = *job;
    }
    if (compute(w, job, w->listing)) recompute_by_mask(w, job);
}

static const bool *find_spans(problem *p, const struct layoutc_team *team) {
    bool *follows = (bool *)team->shared;
    const struct layoutc_range share = layoutc_even_share(all_tokens(p), team->thread, team->threads);
    for (int64_t token = share.first; token < share.end; token++)
        follows[token] = follows_on(p, token % p->tokens, token / p->tokens);
    if (team->threads > 1) team->barrier(team);
    return follows;
}

static void attend(problem *p, const struct layoutc_team *team) {
    struct worker w = {.p = p, .memory = lay_out(p, team->threads), .own = team->own, .listed = {.stream = NO_STREAM}};
    w.partials = (float *)(team->shared + w.memory.partials);
    const bool *follows = p->tokens > 1 ? find_spans(p, team) : NULL;
    const struct division d = divide(p, follows, team->threads);
    w.splits = d.splits;

    const struct layoutc_work jobs = one_at_a_time(d.jobs);
    struct span span = {0};
    struct layoutc_range chunk, in_span = {0};
    for (struct layoutc_cursor cursor = {0}; layoutc_next_chunk(&jobs, team, &cursor, &chunk);) {
        if (chunk.first == chunk.end) continue;
        while (chunk.first >= in_span.end) {
            span = span_from(p, follows, span.end, team->threads);
            in_span = (struct layoutc_range){in_span.end, in_span.end + span.blocks * span.ranges * d.splits};
        }
        const struct job job = job_of(p, &span, d.splits, chunk.first - in_span.first);
        run_job(&w, &job);
    }
    if (d.splits == 1) return;
    team->barrier(team);
    const struct layoutc_range rows = layoutc_even_share(all_tokens(p) * p->heads, team->thread, team->threads);
    for (int64_t row = rows.first; row < rows.end; row++)
        merge(p, row, w.partials + row * d.splits * partial_floats(p), d.splits);
}

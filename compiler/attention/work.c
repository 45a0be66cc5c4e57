/* A job: its queries go into the kernel's order, and its results come out again. Scores count in powers of two. */

#define LOG2_E 1.44269504f
#define NO_SCORE -1e30f /* above a hidden cell's, which therefore has no weight even if no other is seen */

static float alibi_slope(problem *p, int64_t head) {
    if (p->max_bias == 0) return 1;
    const int64_t regular = INT64_C(1) << (63 - __builtin_clzll((uint64_t)p->heads));
    const float steps = head < regular ? (float)(head + 1) : (float)(head - regular) + 0.5f;
    return power_of_two(-p->max_bias * steps / (float)regular);
}

/* Where the piece from `slot` on starts in a head. The last may overlap the one before. */
static int64_t piece_start(int64_t slot, int64_t size) { return LEAST(slot, size - PIECE); }

/* Rounds a piece of a query to bytes, in the form that dots.py describes. A NaN or an infinity ends up in its scale. */
static void stage_bytes(const struct kernel *kernel, const float *query, float scale, float *to) {
    int32_t bits[PIECE], greatest = 0, sum = 0;
    memcpy(bits, query, sizeof bits);
    for (int i = 0; i < PIECE; i++) greatest = MOST(greatest, bits[i] & INT32_MAX);
    const float top = f32_value((uint32_t)greatest), step = top / 127 * scale;
    const float inverse = top > 0x1p-120f ? 127 / top : 0; /* or it would overflow */
    int8_t bytes[PIECE];
    for (int i = 0; i < PIECE; i++) {
        float rounded = query[i] * inverse;
        rounded += 0x1.8p23f; /* leaves the nearest integer in the lowest bits */
        memcpy(&bits[i], &rounded, sizeof rounded);
        sum += bytes[i] = (int8_t)bits[i];
    }
    const int64_t run = kernel->query_run, stride = run * kernel->rows;
    for (int64_t word = 0; word < PIECE / 4; word += run, to += stride)
        for (int64_t i = 0; i < run; i++) memcpy(to + i, bytes + 4 * (word + i), 4);
    /* A run's lanes are added up in the end: each needs the scale, but only one may hold the start and the sum. */
    enum { SCALE, START, SUM };
    for (int64_t i = 0; i < run; i++) to[SCALE * stride + i] = step;
    memcpy(to + START * stride, &(int32_t){-KEY_BIAS * sum}, 4);
    to[SUM * stride] = step * (float)sum;
}

static void stage_row(problem *p, const struct kernel *kernel, char *group, int64_t row, const float *query) {
    const float scale = p->cap > 0 ? 2 * LOG2_E * p->scale / p->cap : LOG2_E * p->scale;
    const int64_t step = kernel == many ? kernel->rows : 1;
    for (int64_t slot = 0; slot < p->key_size; slot += PIECE) {
        float *to = (float *)(group + kernel->queries_offset) + slot * kernel->rows + row * kernel->query_run;
        const int64_t start = piece_start(slot, p->key_size);
        if (DOTS) stage_bytes(kernel, query + start, scale, to);
        else /* the overlap stays 0 */
            for (int64_t i = slot - start; i < PIECE; i++) to[i * step] = query[start + i] * scale;
    }
}

static void take_row(problem *p, const struct kernel *kernel, const char *group, int64_t row, float *partial) {
    const float *tops = (const float *)group, *sums = tops + kernel->width;
    const float *queries = (const float *)(group + kernel->queries_offset);
    const float *outputs = queries + round_up(p->key_size, PIECE) * kernel->rows;
    const int64_t step = kernel == many ? kernel->rows : 1, run = kernel == many ? 1 : PIECE;
    partial[0] = tops[row];
    partial[1] = 0;
    for (int64_t lane = row; lane < kernel->width; lane += kernel->rows) partial[1] += sums[lane];
    for (int64_t slot = 0; slot < p->value_size; slot += PIECE) {
        const float *from = outputs + slot * kernel->rows + row * run;
        float *to = partial + 2 + piece_start(slot, p->value_size);
        for (int64_t i = 0; i < PIECE; i++) to[i] = from[i * step];
    }
}

/* One row of the result, from that of each split. The sink joins here, so that it counts once. */
static void merge(problem *p, int64_t row, const float *partials, int64_t splits) {
    const int64_t size = p->value_size, stride = partial_floats(p);
    const float sink = p->sinks ? p->sinks[row % p->heads] * LOG2_E : NO_SCORE;
    float top = sink;
    for (int64_t split = 0; split < splits; split++) top = MOST(top, partials[split * stride]);
    float sum = p->sinks ? power_of_two(sink - top) : 0, *restrict out = p->out + row * size;
    memset(out, 0, (size_t)size * sizeof *out);
    for (const float *partial = partials; partial < partials + splits * stride; partial += stride) {
        const float keep = power_of_two(partial[0] - top);
        sum += partial[1] * keep;
        for (int64_t i = 0; i < size; i++) out[i] += partial[2 + i] * keep;
    }
    const float inverse = sum == 0 ? 0 : 1 / sum;
    for (int64_t i = 0; i < size; i++) out[i] *= inverse;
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

static char *group_of(const struct worker *w, const struct job *job, int64_t head, int64_t row) {
    const int64_t rows = job->kernel->rows;
    return w->own + (head * ceil_div(job->rows, rows) + row / rows) * group_bytes(w->p, job->kernel);
}

/* A group's spare rows repeat the last, and are dropped afterwards. */
static void stage(const struct worker *w, const struct job *job) {
    problem *p = w->p;
    const struct kernel *kernel = job->kernel;
    const int64_t sharing = sharing_of(p);
    for (int64_t cache_head = 0; cache_head < job->heads; cache_head++)
        for (int64_t first = 0; first < job->rows; first += kernel->rows) {
            char *group = group_of(w, job, cache_head, first);
            memset(group, 0, (size_t)group_bytes(p, kernel));
            for (int64_t lane = 0; lane < kernel->width; lane++) ((float *)group)[lane] = NO_SCORE;
            for (int64_t row = 0; row < kernel->rows; row++) {
                const int64_t number = job->first_row + LEAST(first + row, job->rows - 1), token = number / sharing;
                const int64_t head = (job->first_head + cache_head) * sharing + number % sharing;
                const struct row entry = {mask_offset(p, token, head, job->stream), alibi_slope(p, head) * LOG2_E};
                memcpy(group + kernel->rows_offset + row * (int64_t)sizeof entry, &entry, sizeof entry);
                const char *query = (const char *)p->queries.data + offset_of(&p->queries, token, head, job->stream);
                stage_row(p, kernel, group, row, (const float *)query);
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
            take_row(p, kernel, group_of(w, job, cache_head, row), row % kernel->rows, partial);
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
                        (const uint8_t *)cells_of(w), p->mask.data, p->cap * LOG2_E, job->heads, p->keys.head_stride,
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
            some.rows = LEAST(alike - some.first_row % alike, end - some.first_row);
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

/* A thread's first job is its own number, and it draws one after each. Whoever draws last resets the counter. */
static int64_t next_job(const struct layoutc_team *team, int64_t jobs) {
    const int32_t draw = __atomic_fetch_add(team->tickets, 1, __ATOMIC_RELAXED);
    if (draw == jobs - 1) __atomic_store_n(team->tickets, 0, __ATOMIC_RELAXED);
    return team->threads + draw;
}

static const bool *find_spans(problem *p, const struct layoutc_team *team, bool *follows) {
    const int64_t tokens = all_tokens(p), end = tokens * (team->thread + 1) / team->threads;
    for (int64_t token = tokens * team->thread / team->threads; token < end; token++)
        follows[token] = follows_on(p, token % p->tokens, token / p->tokens);
    if (team->threads > 1) team->meet(team->meeting, team->threads);
    return follows;
}

static void attend(problem *p, const struct layoutc_team *team) {
    struct worker w = {.p = p, .memory = lay_out(p, team->threads), .listed = {.stream = NO_STREAM}};
    w.own = (char *)team->memory + team->thread * w.memory.own;
    w.partials = (float *)((char *)team->memory + w.memory.partials);
    const bool *follows = p->tokens > 1 ? find_spans(p, team, (bool *)team->memory + w.memory.follows) : NULL;
    const struct division d = divide(p, follows, team->threads);
    w.splits = d.splits;
    struct span span = {0};
    for (int64_t number = team->thread, first = 0, end = 0; number < d.jobs; number = next_job(team, d.jobs)) {
        while (number >= end) {
            span = span_from(p, follows, span.end, team->threads);
            first = end;
            end += span.blocks * span.ranges * d.splits;
        }
        const struct job job = job_of(p, &span, d.splits, number - first);
        run_job(&w, &job);
    }
    if (d.splits == 1) return;
    team->meet(team->meeting, team->threads);
    const int64_t rows = all_tokens(p) * p->heads;
    for (int64_t row = rows * team->thread / team->threads; row < rows * (team->thread + 1) / team->threads; row++)
        merge(p, row, w.partials + row * d.splits * partial_floats(p), d.splits);
}

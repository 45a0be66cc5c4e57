/* Division into jobs. A row is one token's query for one head. A job takes a block of the rows that share a KV head,
   for one KV head or several, and shows them all the cells or one split of them. */

typedef const struct layoutc_attention_problem problem;

#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define MOST(a, b) ((a) > (b) ? (a) : (b))
static int64_t ceil_div(int64_t count, int64_t step) { return (count + step - 1) / step; }
static int64_t round_up(int64_t count, int64_t step) { return ceil_div(count, step) * step; }

enum { LINE = 64, LARGEST_HEAD = 4096, LARGEST_BIAS = 32 };
enum { MOST_ROWS = 192 };              /* more would save under 1% in decoding cells */
enum { MOST_STATE = 256 * 1024 };      /* of a job: it stays in L2 */
enum { LEAST_SPLIT = 256 };            /* cells; fewer do not repay merging */
enum { JOBS_A_THREAD = 4 };            /* so that a slow core holds up the others only briefly */

static const char *refusal(problem *p) {
    if (p->streams < 1 || p->tokens < 1 || p->heads < 1 || p->cells < 1) return "it is empty";
    if (p->key_size < PIECE || p->value_size < PIECE) return "its heads have fewer than 32 values";
    if (p->key_size > LARGEST_HEAD || p->value_size > LARGEST_HEAD) return "its heads have more than 4096 values";
    if (p->key_size % KEY_UNIT || p->value_size % VALUE_UNIT) return "its heads are not made of whole blocks";
    if (p->cache_heads < 1 || p->heads % p->cache_heads || p->cache_streams < 1 || p->streams % p->cache_streams)
        return "its queries do not share the cache evenly";
    if (!(p->max_bias >= 0 && p->max_bias <= LARGEST_BIAS)) return "its ALiBi bias is not between 0 and 32";
    return p->cap >= 0 ? NULL : "its cap is not positive";
}

struct division {
    const struct kernel *kernel;
    int64_t group_bytes;
    int64_t spans, span_rows; /* blocks stay within a span: all the tokens, or one */
    int64_t blocks, block_rows;
    int64_t ranges, range_heads;
    int64_t splits, jobs;
};

static const struct kernel *kernel_for(int64_t rows) {
    const struct kernel *kernel = kernels, *many = kernels + sizeof kernels / sizeof *kernels - 1;
    /* With more than a quarter of its lanes empty, it loses to the others. */
    if (rows > 2 * many->rows || 4 * rows >= 3 * round_up(rows, many->rows)) return many;
    while (kernel + 1 < many && kernel->rows < rows) kernel++;
    return kernel;
}

static int64_t wanted_jobs(int threads) { return threads == 1 ? 1 : threads * JOBS_A_THREAD; }

static int64_t rows_of_block(problem *p, const struct division *d, int threads) {
    const int64_t sharing = p->heads / p->cache_heads, step = d->kernel->rows;
    /* Under a causal mask, a block's first token is shown the cells that only its last can see. */
    const int64_t unwasteful = sharing * p->cells / 8;
    const int64_t even = d->span_rows / ceil_div(wanted_jobs(threads), p->streams * d->spans * p->cache_heads);
    const int64_t most = LEAST(LEAST(MOST_ROWS, MOST_STATE / d->group_bytes * step), LEAST(unwasteful, even));
    return MOST(most / step, 1) * step;
}

static struct division divide(problem *p, bool together, int threads) {
    struct division d = {.spans = together ? 1 : p->tokens};
    d.span_rows = p->tokens / d.spans * (p->heads / p->cache_heads);
    d.kernel = kernel_for(d.span_rows);
    const bool many = d.kernel->run == 1;
    const int64_t slots = round_up(p->key_size, PIECE) + round_up(p->value_size, PIECE);
    d.group_bytes = d.kernel->queries_offset + slots * d.kernel->rows * (int64_t)sizeof(float);
    d.block_rows = many ? rows_of_block(p, &d, threads) : round_up(d.span_rows, d.kernel->rows);
    d.blocks = ceil_div(d.span_rows, d.block_rows);

    /* With few queries memory is the limit, and the heads of a cell are neighbours there: a job takes several. */
    const int64_t outer = p->streams * d.spans * d.blocks, most_splits = MOST(p->cells / LEAST_SPLIT, 1);
    const int64_t fitting = MOST_STATE / (d.block_rows / d.kernel->rows * d.group_bytes);
    const int64_t ranges = MOST(ceil_div(p->cache_heads, many ? 1 : MOST(fitting, 1)),
                                ceil_div(threads, outer * most_splits));
    d.range_heads = ceil_div(p->cache_heads, ranges);
    d.ranges = ceil_div(p->cache_heads, d.range_heads);

    const int64_t unsplit = outer * d.ranges;
    d.splits = LEAST(most_splits, ceil_div(wanted_jobs(threads), unsplit));
    if (unsplit * d.splits > threads) d.splits = MOST(unsplit * d.splits / threads * threads / unsplit, 1);
    d.jobs = unsplit * d.splits;
    return d;
}

/* Offsets into the team's memory. Each thread has its own of all but the partial results. */
struct memory {
    int64_t scores, cells, summary, row, own, partials, all;
};

static int64_t partial_floats(problem *p) { return 2 + p->value_size; } /* top, sum, outputs */

static struct memory lay_out(problem *p, const struct division *d, int threads) {
    const struct kernel *kernel = d->kernel;
    const int64_t slots = round_up(p->key_size, PIECE) + round_up(p->value_size, PIECE);
    const int64_t row_bytes = partial_floats(p) * (int64_t)sizeof(float);
    struct memory m = {.scores = d->range_heads * d->block_rows / kernel->rows * d->group_bytes};
    const int64_t panels = (kernel->run == 1) * slots * kernel->tile * (int64_t)sizeof(float);
    m.cells = m.scores + kernel->scores_bytes + panels;
    m.summary = m.cells + round_up((p->cells + 2 * kernel->tile) * (int64_t)sizeof(struct cell), LINE);
    m.row = m.summary + round_up(2 * p->cells * (int64_t)sizeof(uint16_t), LINE);
    m.own = m.row + round_up(row_bytes, LINE);
    m.partials = threads * m.own;
    m.all = m.partials + (d->splits > 1) * p->streams * p->tokens * p->heads * d->splits * row_bytes;
    return m;
}

static size_t memory_size(problem *p, int threads) {
    const struct division together = divide(p, true, threads), apart = divide(p, false, threads);
    return (size_t)MOST(lay_out(p, &together, threads).all, lay_out(p, &apart, threads).all);
}

struct job {
    int64_t stream, first_row, rows, first_head, heads, split; /* its heads are KV heads */
};

/* Later tokens see more cells, so they go first and leave the short jobs for the end. */
static struct job job_of(problem *p, const struct division *d, int64_t number) {
    struct job job = {.first_head = number % d->ranges * d->range_heads, .split = number / d->ranges % d->splits};
    number /= d->ranges * d->splits;
    const int64_t start = (d->blocks - 1 - number % d->blocks) * d->block_rows;
    number /= d->blocks;
    job.first_row = number % d->spans * d->span_rows + start;
    job.rows = LEAST(d->block_rows, d->span_rows - start);
    job.heads = LEAST(d->range_heads, p->cache_heads - job.first_head);
    job.stream = number / d->spans;
    return job;
}

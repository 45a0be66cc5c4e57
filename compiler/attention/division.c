/* Division into jobs. A row is one token's query for one head, and a span is adjacent tokens that see nearly the same
   cells. A job takes a block of a span's rows, for one KV head or several, and shows them one split of the cells. */

typedef const struct layoutc_attention_problem problem;

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
static int64_t ceil_div(int64_t count, int64_t step) { return (count + step - 1) / step; }
static int64_t round_up(int64_t count, int64_t step) { return ceil_div(count, step) * step; }

enum { LINE = 64, LARGEST_HEAD = 4096, LARGEST_BIAS = 32 };
enum { MOST_ROWS = 192 };              /* more would save under 1% in unpacking cells */
enum { MOST_STATE = 256 * 1024 };      /* of a job: it stays in L2 */
enum { LEAST_SPLIT = 256 };            /* cells; fewer do not repay merging */
enum { FINEST_SPLIT = 64 };            /* unless threads would wait longer than that takes */
enum { JOBS_A_THREAD = 4 };            /* so that a slow core holds up the others only briefly */
enum { BALANCED = 108 };               /* the busiest thread's share, in hundredths of the mean */
enum { FURTHEST_SPLITS = 16 };         /* from the count that is wanted: every thread repeats that search */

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

static const struct kernel *const prefill = kernels + sizeof kernels / sizeof *kernels - 1;

static int64_t all_tokens(problem *p) { return p->streams * p->tokens; }
static int64_t sharing_of(problem *p) { return p->heads / p->cache_heads; }
static int64_t padded_dims(problem *p) { return round_up(p->key_size, PIECE) + round_up(p->value_size, PIECE); }
static int64_t most_splits(problem *p) { return MAX(p->cells / LEAST_SPLIT, 1); }
static int64_t wanted_jobs(int threads) { return threads == 1 ? 1 : threads * JOBS_A_THREAD; }

static int64_t group_bytes(problem *p, const struct kernel *kernel) {
    return kernel->queries_offset + padded_dims(p) * kernel->rows * (int64_t)sizeof(float);
}

static int64_t most_groups(problem *p, const struct kernel *kernel) {
    return MAX(MOST_STATE / group_bytes(p, kernel), 1);
}

static const struct kernel *kernel_for(int64_t rows) {
    /* With more than a quarter of its lanes empty, it loses to the decode kernels. */
    if (rows > 2 * prefill->rows || 4 * rows >= 3 * round_up(rows, prefill->rows)) return prefill;
    const struct kernel *kernel = kernels;
    while (kernel + 1 < prefill && kernel->rows < rows) kernel++;
    return kernel;
}

struct span {
    int64_t first, end; /* among the tokens of all the streams */
    const struct kernel *kernel;
    int64_t rows, blocks, block_rows;
    int64_t ranges, range_heads; /* of KV heads */
};

/* `follows` says of each token but a stream's first whether it is in the span of the one before. */
static struct span span_from(problem *p, const bool *follows, int64_t first, int threads) {
    struct span s = {.first = first, .end = first + 1};
    while (s.end % p->tokens && follows[s.end]) s.end++;
    s.rows = (s.end - first) * sharing_of(p);
    const int64_t its_threads = ceil_div(threads * (s.end - first), all_tokens(p));
    const int64_t its_jobs = ceil_div(wanted_jobs(threads) * (s.end - first), all_tokens(p));

    /* Rows in different jobs each read the cache, so they are separated only where a thread would otherwise idle. */
    const int64_t together = ceil_div(s.rows, ceil_div(its_threads, p->cache_heads * most_splits(p)));
    s.kernel = kernel_for(together);
    int64_t groups = ceil_div(together, s.kernel->rows);
    if (s.kernel == prefill) {
        /* Under a causal mask, a block's first token is shown the cells that only its last can see. */
        const int64_t unwasteful = sharing_of(p) * p->cells / 8, even = s.rows / ceil_div(its_jobs, p->cache_heads);
        groups = MAX(MIN(MOST_ROWS, MIN(unwasteful, even)) / prefill->rows, 1);
    }
    groups = MIN(groups, most_groups(p, s.kernel));
    s.block_rows = groups * s.kernel->rows;
    s.blocks = ceil_div(s.rows, s.block_rows);

    /* Memory bounds decode, and the heads of a cell are neighbours there: a job takes several. */
    const int64_t fitting = s.kernel == prefill ? 1 : most_groups(p, s.kernel) / groups;
    const int64_t ranges = MAX(ceil_div(p->cache_heads, fitting), ceil_div(its_threads, s.blocks * most_splits(p)));
    s.range_heads = ceil_div(p->cache_heads, ranges);
    while (p->cache_heads % s.range_heads) s.range_heads--; /* equal jobs balance */
    s.ranges = p->cache_heads / s.range_heads;
    return s;
}

struct division {
    int64_t splits, jobs;
};

static int64_t splits_for(problem *p, int64_t unsplit_jobs, int64_t jobs) {
    return MIN(most_splits(p), ceil_div(jobs, unsplit_jobs));
}

/* A short conversation's single token has too little work for finer splits. */
static int64_t finest_splits(problem *p, int64_t unsplit_jobs, int threads) {
    const bool is_short = p->tokens * p->cells < 16 * LEAST_SPLIT;
    const int64_t finest = MAX(p->cells / (is_short ? LEAST_SPLIT : FINEST_SPLIT), 1);
    return MIN(finest, ceil_div(2 * wanted_jobs(threads), unsplit_jobs));
}

/* The busiest thread's share over the mean, in hundredths. Under a causal mask the batch's tokens see half of
   one another, but the last job sees them all. */
static int64_t imbalance(problem *p, int64_t unsplit_jobs, int64_t splits, int threads) {
    const int64_t tiles = ceil_div(p->cells, prefill->tile), rounds = ceil_div(unsplit_jobs * splits, threads);
    const int64_t of_rounds = 100 * ceil_div(rounds * tiles, splits) * threads / (unsplit_jobs * tiles);
    const int64_t of_last_job = 100 * ceil_div(tiles, splits) * threads / (unsplit_jobs * tiles);
    return MAX(of_rounds, of_last_job * p->cells / (p->cells - MIN(p->tokens, p->cells) / 2));
}

/* The count nearest to the one wanted whose jobs fill whole rounds of threads, or else the one that comes closest. */
static int64_t choose_splits(problem *p, int64_t unsplit_jobs, int threads) {
    const int64_t jobs = unsplit_jobs * splits_for(p, unsplit_jobs, wanted_jobs(threads));
    const int64_t wanted = MAX((jobs > threads ? jobs - jobs % threads : jobs) / unsplit_jobs, 1);
    const int64_t most = finest_splits(p, unsplit_jobs, threads);
    int64_t best = wanted, least = imbalance(p, unsplit_jobs, wanted, threads);
    for (int64_t distance = 1; distance <= FURTHEST_SPLITS && least > BALANCED; distance++)
        for (int64_t splits = wanted - distance; splits <= MIN(wanted + distance, most); splits += 2 * distance) {
            const int64_t found = splits > 0 ? imbalance(p, unsplit_jobs, splits, threads) : least;
            if (found < least) best = splits, least = found;
        }
    return best;
}

static struct division divide(problem *p, const bool *follows, int threads) {
    int64_t unsplit = 0;
    for (struct span s = {0}; s.end < all_tokens(p); unsplit += s.blocks * s.ranges)
        s = span_from(p, follows, s.end, threads);
    const int64_t splits = choose_splits(p, unsplit, threads);
    return (struct division){splits, unsplit * splits};
}

/* Offsets into scratch memory, with room for any spans. */
struct memory {
    int64_t scores, cells, summary, row, own; /* a thread's own, which starts with a job's state */
    int64_t partials, shared;                 /* the team's, which starts with `follows` */
};

static int64_t partial_floats(problem *p) { return 2 + p->value_size; } /* running max, running sum, outputs */

static struct memory lay_out(problem *p, int threads) {
    const int64_t rows = p->tokens * sharing_of(p), row_bytes = partial_floats(p) * (int64_t)sizeof(float);
    struct memory m = {0};
    int64_t state_bytes = 0, tile_bytes = 0;
    /* kernel_for gives no kernel that is half empty. */
    for (const struct kernel *kernel = kernels; kernel <= prefill && kernel->rows < 2 * rows; kernel++) {
        const int64_t groups = MIN(p->cache_heads * ceil_div(rows, kernel->rows), most_groups(p, kernel));
        const int64_t panels = (kernel == prefill) * padded_dims(p) * kernel->tile * (int64_t)sizeof(float);
        state_bytes = MAX(state_bytes, groups * group_bytes(p, kernel));
        tile_bytes = MAX(tile_bytes, kernel->scores_bytes + panels);
    }
    m.scores = state_bytes;
    m.cells = m.scores + tile_bytes;
    m.summary = m.cells + round_up((p->cells + 2 * prefill->tile) * (int64_t)sizeof(struct cell), LINE);
    m.row = m.summary + round_up(2 * p->cells * (int64_t)sizeof(uint16_t), LINE);
    m.own = m.row + round_up(row_bytes, LINE);
    m.partials = round_up(all_tokens(p), LINE);
    /* No job has more state than that, and the fewer the jobs, the more splits `divide` may choose. */
    const int64_t results = all_tokens(p) * p->heads;
    const int64_t fewest_jobs = ceil_div(results * padded_dims(p) * (int64_t)sizeof(float), state_bytes);
    const int64_t splits = finest_splits(p, fewest_jobs, threads);
    m.shared = m.partials + (splits > 1 ? results * splits * row_bytes : 0);
    return m;
}

static struct layoutc_scratch scratch(problem *p, int threads) {
    const struct memory m = lay_out(p, threads);
    return (struct layoutc_scratch){.shared = m.shared, .own = m.own};
}

struct job {
    const struct kernel *kernel;
    int64_t stream, first_row, rows, first_head, heads, split; /* its heads are KV heads */
};

/* Later tokens see more cells, so they go first and leave the short jobs for the end. */
static struct job job_of(problem *p, const struct span *s, int64_t splits, int64_t number) {
    const int64_t start = (s->blocks - 1 - number / s->ranges / splits) * s->block_rows;
    const int64_t first_head = number % s->ranges * s->range_heads;
    return (struct job){
        .kernel = s->kernel, .stream = s->first / p->tokens, .split = number / s->ranges % splits,
        .first_row = s->first % p->tokens * sharing_of(p) + start, .rows = MIN(s->block_rows, s->rows - start),
        .first_head = first_head, .heads = s->range_heads,
    };
}

/* A job's share of the cells that its rows see, in whole tiles. */
static struct layoutc_range split_of(const struct job *job, int64_t splits, struct layoutc_range seen) {
    const int64_t tile = job->kernel->tile, tiles = ceil_div(seen.end - seen.first, tile);
    const struct layoutc_range share = layoutc_even_share(tiles, job->split, splits);
    return (struct layoutc_range){seen.first + share.first * tile, MIN(seen.first + share.end * tile, seen.end)};
}

/* Under a mask, what a job costs is not known beforehand. */
static struct layoutc_work one_at_a_time(int64_t jobs) {
    return (struct layoutc_work){.length = jobs, .shortest = 1, .longest = 1, .multiple = 1};
}

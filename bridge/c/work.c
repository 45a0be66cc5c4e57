/* Divides a node's rows among ggml's threads, with no lock.

   The parts' rows lie end to end on a line, each stretched by its cost. Chunks of the line go out in rounds of one a
   thread, and each round covers half of what is left. So prefetch streams are long at first, and at the end a slow
   core holds up the others for only a small chunk. */
#include "work.h"

#include "calibration.h"
#include "last_rows.h"

enum { GEMV_BYTES = 16384 }; /* less is not worth a ticket and a new stream */
enum { GEMM_TOKENS = 16 };
enum { FETCH_COST = 3 }; /* fetching a row takes about as long as multiplying it by this many tokens */

struct line {
    int64_t length, least;
    int64_t round, start; /* the round that this thread has reached */
};

static int64_t chunk_size(const struct line *line, int threads) {
    int64_t left = line->length - line->start, half = left / (2 * threads);
    return half >= line->least && threads > 1 ? half : CEIL_DIV(left, threads);
}

static int count_chunks(struct line line, int threads) {
    int chunks = 0;
    for (; line.start < line.length; line.start += threads * chunk_size(&line, threads)) chunks += threads;
    return chunks;
}

/* A thread's first ticket is its own number, and it draws one more after each chunk. So there are as many draws as
   chunks, and whoever makes the last can reset the counter for the graph's next run. */
static int draw_ticket(tensor *node, int chunks, int threads) {
    if (chunks == threads) return chunks;
    int32_t *counter = &node->op_params[TICKET];
    int draw = __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED);
    if (draw == chunks - 1) __atomic_store_n(counter, 0, __ATOMIC_RELAXED);
    return threads + draw;
}

struct worker {
    const struct lc_job *job;
    int64_t k, rows, row_bytes;
    int64_t step, steps; /* rows are divided in whole steps */
    char *scratch, *private_act;
    const float *quantised; /* what private_act holds */
    const struct layoutc_access *access;
    int64_t done; /* the cost of its rows so far */
};

static void multiply(struct worker *worker, const struct lc_part *part, int64_t first_step, int64_t end_step) {
    int64_t first = first_step * worker->step, end = MIN(end_step * worker->step, worker->rows);
    if (first >= end || part->tokens == 0) return;
    kernel *code = worker->job->code;
    const char *weights = part->weights + first * worker->row_bytes;
    if (!part->act && worker->quantised != part->x) {
        for (int ahead = 0; ahead < 512; ahead += 64) __builtin_prefetch(weights + ahead); /* arrives meanwhile */
        lc_quantize(code, worker->private_act, part->x, part->x_stride, NULL, part->tokens, worker->k);
        worker->quantised = part->x;
    }
    const tensor *matrices = worker->job->node->src[0];
    const void *act = part->act ? part->act : worker->private_act;
    int64_t tiled = MIN(end, lc_tiled_rows(matrices, code));
    int64_t rows = tiled - first, k = worker->k;
    float *y = part->y + first;
    lc_matmul(code, y, worker->rows, part->y_index, weights, act, rows, part->tokens, k, worker->access, worker->scratch);
    worker->done += (end - first) * (part->tokens + FETCH_COST);
    if (tiled < end) lc_multiply_last_rows(matrices, code, part, act, worker->scratch);
}

/* Under NUMA a thread always reads the same rows of a matrix, so that their pages stay on its node. */
static void run_fixed(struct worker *worker, int thread, int threads) {
    for (int64_t index = 0; index < worker->job->parts; index++) {
        struct lc_part part = worker->job->part(worker->job, index);
        multiply(worker, &part, worker->steps * thread / threads, worker->steps * (thread + 1) / threads);
    }
}

static void run_chunks(struct worker *worker, int thread, int threads) {
    const struct lc_job *job = worker->job;
    int64_t cost = job->tokens + FETCH_COST * job->parts;
    int64_t least_rows = job->tokens >= GEMM_TOKENS * job->parts ? GEMM_ROWS : CEIL_DIV(GEMV_BYTES, worker->row_bytes);
    struct line line = {worker->steps * cost, CEIL_DIV(least_rows, worker->step) * cost / job->parts, 0, 0};
    int chunks = count_chunks(line, threads);

    int64_t index = 0, part_start = 0;
    struct lc_part part = job->part(job, 0);
    for (int ticket = thread; ticket < chunks; ticket = draw_ticket(job->node, chunks, threads)) {
        for (; line.round < ticket / threads; line.round++) line.start += threads * chunk_size(&line, threads);
        int64_t size = chunk_size(&line, threads), from = line.start + ticket % threads * size, to = from + size;
        for (;;) { /* a step belongs to the chunk in which it starts */
            int64_t step_cost = part.tokens + FETCH_COST, part_end = part_start + worker->steps * step_cost;
            if (from < part_end)
                multiply(worker, &part, CEIL_DIV(MAX(from - part_start, 0), step_cost),
                         CEIL_DIV(to - part_start, step_cost));
            if (to <= part_end || index + 1 == job->parts) break;
            part_start = part_end;
            part = job->part(job, ++index);
        }
    }
}

void lc_run(const struct lc_job *job, int thread, int threads) {
    const tensor *weights = job->node->src[0];
    if (job->parts == 0) return;
    struct worker worker = {job, .k = weights->ne[0], .rows = weights->ne[1], .row_bytes = MAX(weights->nb[1], 1)};
    bool fixed = lc_is_numa();
    bool plenty = worker.rows * (fixed ? 1 : job->parts) >= (int64_t)job->code->row_step * threads;
    bool rounds = job->code != lc_kernel_of(weights); /* only whole steps are rounded, whichever thread has them */
    worker.step = plenty || rounds ? job->code->row_step : job->code->tile_rows;
    worker.steps = CEIL_DIV(worker.rows, worker.step);
    worker.private_act = lc_scratch(job->private_act + (size_t)job->code->scratch_bytes);
    worker.scratch = worker.private_act + job->private_act;
    const struct lc_trial trial = lc_begin_trial(job->node, threads);
    worker.access = &trial.access;
    (fixed ? run_fixed : run_chunks)(&worker, thread, threads);
    lc_end_trial(&trial, job->node, worker.done);
}

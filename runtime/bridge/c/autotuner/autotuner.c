/* A choice is kept under a tuning key: one model, size of batch, number of threads and design of core. Each product
   tries a candidate at random, the same on all its threads, so other load on the machine falls on all alike. */
#define _GNU_SOURCE
#include <pthread.h>
#include <time.h>

#include "autotuner/search.h"

enum { MOST_KEYS = 128 };
enum { LEAST_MODEL = 32 << 20 };           /* bytes: less stays in the caches */
enum { LEAST_MATRIX = 128 << 10 };         /* bytes: less is over too soon */
enum { MOST_FEW = 15, FEWEST_MANY = 128 }; /* tokens: between these, no choice matters much */

struct choice {
    uint64_t key;
    const struct lc_candidate *best;
    struct lc_search *search; /* until that is known */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct choice choices[MOST_KEYS];
static int choice_count;

struct sample {
    int64_t nanoseconds, work;
    int design;
    bool is_timed;
};

struct lc_tuning {
    struct lc_trial *trials;
    int count, threads;
    enum lc_batch batch;
    uint64_t seed;
    struct design {
        struct choice *choice;
        const struct lc_candidate *best;
        struct lc_shortlist shortlist;
    } designs[MOST_DESIGNS];  /* as they stood when the graph began */
    struct sample *samples;   /* [thread][trial], or NULL once every design has its choice */
};

static uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * UINT64_C(0x9e3779b97f4a7c15);
    return hash ^ hash >> 29;
}

/* With the kernel's own access, since a choice was only ever compared with that. */
static uint64_t mix_shape(uint64_t hash, const struct lc_trial *trial) {
    const struct layoutc_kernel *code = trial->code;
    uint64_t digits, access[sizeof code->access / sizeof digits];
    memcpy(&digits, code->descriptor.key, sizeof digits);
    memcpy(access, &code->access, sizeof access);
    for (int i = 0; i < COUNT(access); i++) hash = mix(hash, access[i]);
    for (const char *letter = code->descriptor.target; *letter; letter++) hash = mix(hash, (uint64_t)*letter);
    hash = mix(mix(mix(hash, digits), code->act_format), (uint64_t)code->token_step);
    return mix(mix(hash, (uint64_t)trial->k), (uint64_t)trial->rows);
}

static int64_t matrix_bytes(const struct lc_trial *trial) {
    return trial->rows * (trial->k / trial->code->block_size) * trial->code->block_bytes;
}

static enum lc_batch batch_of(const struct lc_trial *trial) {
    if (!trial->code->matmul_as) return NO_BATCH;
    if (trial->tokens <= MOST_FEW) return trial->tokens == 1 ? ONE_TOKEN : FEW_TOKENS;
    return trial->tokens >= FEWEST_MANY ? MANY_TOKENS : NO_BATCH;
}

static void settle(struct choice *choice, const struct lc_candidate *best, const char *how) {
    char text[CANDIDATE_TEXT];
    lc_explain("calibration %016llx %s: %s", (unsigned long long)choice->key, how, lc_describe_candidate(text, best));
    free(choice->search);
    *choice = (struct choice){choice->key, best, NULL};
}

/* NULL if there is no room for another. */
static struct choice *choice_for(uint64_t key, enum lc_batch batch, int stream_counts) {
    for (int i = 0; i < choice_count; i++)
        if (choices[i].key == key) return &choices[i];
    if (choice_count == MOST_KEYS) return NULL;
    struct choice *choice = &choices[choice_count++];
    choice->key = key;
    const struct lc_candidate *recalled = lc_recall(key, batch);
    if (recalled) settle(choice, recalled, "is remembered");
    else choice->search = lc_new_search(batch, stream_counts);
    return choice;
}

/* Returns whether any design is still being searched for. */
static bool copy_choices(struct lc_tuning *tuning, uint64_t model, int stream_counts) {
    static uint64_t graphs;
    const uint64_t key = mix(mix(model, tuning->batch), (uint64_t)tuning->threads);
    bool is_searching = false;
    lc_current_design();
    pthread_mutex_lock(&lock);
    tuning->seed = mix(model, graphs++);
    for (int design = 0; design < MOST_DESIGNS && lc_design_id(design); design++) {
        struct choice *choice = choice_for(mix(key, lc_design_id(design)), tuning->batch, stream_counts);
        if (!choice) continue;
        tuning->designs[design] = (struct design){.choice = choice, .best = choice->best};
        if (choice->search) tuning->designs[design].shortlist = lc_shortlist(choice->search), is_searching = true;
    }
    pthread_mutex_unlock(&lock);
    return is_searching;
}

/* The first product speaks for the graph: a prompt's last few products may see one token alone. */
struct lc_tuning *lc_start_tuning(struct lc_trial *trials, int threads) {
    while (trials && !trials->code->matmul_as) trials = trials->next;
    const enum lc_batch batch = trials && lc_switch("LAYOUTC_CALIBRATE", true) ? batch_of(trials) : NO_BATCH;
    if (batch == NO_BATCH) return NULL;
    uint64_t model = 0;
    int64_t bytes = 0;
    for (const struct lc_trial *trial = trials; trial; trial = trial->next)
        if (batch_of(trial) == batch) model = mix_shape(model, trial), bytes += trial->matrices * matrix_bytes(trial);
    struct lc_tuning *tuning = bytes >= LEAST_MODEL ? malloc(sizeof *tuning) : NULL;
    if (!tuning) return NULL;
    *tuning = (struct lc_tuning){.trials = trials, .threads = threads, .batch = batch};
    for (struct lc_trial *trial = trials; trial; trial = trial->next)
        if (batch_of(trial) == batch) trial->tuning = tuning, trial->index = tuning->count++;
    if (copy_choices(tuning, model, trials->code->stream_counts))
        tuning->samples = calloc((size_t)threads * (size_t)tuning->count, sizeof *tuning->samples);
    return tuning;
}

static int candidate_of(const struct lc_trial *trial, int design) {
    const struct lc_shortlist *shortlist = &trial->tuning->designs[design].shortlist;
    const uint64_t random = mix(mix(trial->tuning->seed, (uint64_t)trial->index), 0) >> 32;
    return shortlist->candidates[random % (uint64_t)shortlist->count];
}

static struct sample *sample_of(const struct lc_trial *trial, int thread) {
    const struct lc_tuning *tuning = trial->tuning;
    return tuning && tuning->samples ? &tuning->samples[thread * tuning->count + trial->index] : NULL;
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

struct layoutc_access lc_begin_trial(const struct lc_trial *trial, int thread) {
    if (!trial->tuning) return trial->code->access;
    const int design = lc_current_design();
    const struct lc_candidate *candidate = trial->tuning->designs[design].best;
    struct sample *sample = sample_of(trial, thread);
    if (sample && trial->tuning->designs[design].shortlist.count && matrix_bytes(trial) >= LEAST_MATRIX) {
        candidate = lc_candidates(trial->tuning->batch).first + candidate_of(trial, design);
        *sample = (struct sample){.nanoseconds = -nanoseconds(), .design = design, .is_timed = true};
    }
    return candidate ? lc_access_of(candidate, trial->code) : trial->code->access;
}

void lc_end_trial(const struct lc_trial *trial, int thread, int64_t work) {
    struct sample *sample = sample_of(trial, thread);
    if (!sample || !sample->is_timed) return;
    sample->nanoseconds += nanoseconds();
    sample->work = work;
}

/* The threads on one design of core give one timing between them. */
static void add_timing(const struct lc_trial *trial, int design) {
    struct lc_timing timing = {.bytes = trial->matrices * matrix_bytes(trial)};
    for (int thread = 0; thread < trial->tuning->threads; thread++) {
        const struct sample *sample = sample_of(trial, thread);
        if (sample->design != design || sample->work == 0) continue;
        timing.nanoseconds += sample->nanoseconds;
        timing.work += sample->work;
    }
    if (timing.work == 0) return;
    timing.shape = mix_shape((uint64_t)trial->tokens, trial);
    timing.candidate = candidate_of(trial, design);
    struct choice *choice = trial->tuning->designs[design].choice;
    const struct lc_candidate *best = lc_add_timing(choice->search, &timing);
    if (!best) return;
    settle(choice, best, "has found");
    lc_remember(choice->key, best);
}

void lc_finish_tuning(struct lc_tuning *tuning) {
    if (!tuning) return;
    pthread_mutex_lock(&lock);
    for (int design = 0; tuning->samples && design < MOST_DESIGNS; design++) {
        const struct choice *choice = tuning->designs[design].choice;
        for (const struct lc_trial *trial = tuning->trials; trial && choice && choice->search; trial = trial->next)
            if (trial->tuning) add_timing(trial, design);
    }
    pthread_mutex_unlock(&lock);
    free(tuning->samples);
    free(tuning);
}

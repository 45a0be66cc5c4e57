/* A study is of one model, size of batch, number of threads and kind of core. Each product draws a candidate by lot,
   the same on all its threads, so whatever else the machine is doing falls on all candidates alike. */
#define _GNU_SOURCE
#include "calibration.h"

#include <pthread.h>
#include <stdlib.h>
#include <time.h>

#include "contest.h"
#include "marks.h"

enum { MOST_STUDIES = 128 };
enum { LEAST_MATRIX = 128 << 10 }; /* bytes: less is over too soon */

struct lc_study {
    uint64_t key;
    _Atomic(const struct lc_candidate *) chosen;
    struct lc_contest *contest; /* until then */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct lc_study studies[MOST_STUDIES];
static atomic_int study_count;

static struct mark mark_of(const tensor *node) {
    struct mark mark;
    memcpy(&mark, node->op_params + MARK, sizeof mark);
    return mark;
}

static struct lc_study *known_study(uint64_t key) {
    for (int i = 0, count = study_count; i < count; i++)
        if (studies[i].key == key) return &studies[i];
    return NULL;
}

static void choose(struct lc_study *study, const struct lc_candidate *candidate, const char *how) {
    char text[CANDIDATE_TEXT];
    lc_describe_candidate(text, candidate);
    lc_explain("calibration %016llx %s: %s", (unsigned long long)study->key, how, text);
    study->chosen = candidate;
}

static struct lc_study *new_study(uint64_t key, enum lc_batch batch, kernel *code) {
    pthread_mutex_lock(&lock);
    struct lc_study *study = known_study(key);
    if (!study && study_count < MOST_STUDIES) {
        study = &studies[study_count];
        study->key = key;
        const struct lc_candidate *recalled = lc_recall(key, batch);
        if (recalled) choose(study, recalled, "is remembered");
        else if (!(study->contest = lc_new_contest(batch, code))) study->chosen = lc_candidates(batch);
        study_count++;
    }
    pthread_mutex_unlock(&lock);
    return study;
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

struct lc_trial lc_begin_trial(const tensor *node, int threads) {
    const struct mark mark = mark_of(node);
    kernel *code = lc_params(node).code;
    struct lc_trial trial = {.access = code->access};
    if (!mark.model) return trial;
    uint64_t key = mixed(mixed(mixed(mark.model, mark.batch), (uint64_t)threads), lc_core_kind());
    struct lc_study *study = known_study(key);
    if (!study && (study_count == MOST_STUDIES || !(study = new_study(key, mark.batch, code)))) return trial;
    const struct lc_candidate *candidate = study->chosen;
    if (!candidate && node->src[0]->nb[2] >= LEAST_MATRIX) {
        pthread_mutex_lock(&lock);
        if (study->contest) {
            trial.candidate = lc_draw(study->contest, mark.lot);
            candidate = lc_candidates(mark.batch) + trial.candidate;
            trial.study = study;
        }
        pthread_mutex_unlock(&lock);
        trial.start = nanoseconds();
    }
    if (candidate) trial.access = lc_access_of(candidate, code);
    return trial;
}

void lc_end_trial(const struct lc_trial *trial, const tensor *node, int64_t work) {
    struct lc_study *study = trial->study;
    if (!study || work == 0) return;
    const struct lc_timing timing = {
        .nanoseconds = nanoseconds() - trial->start,
        .work = work,
        .bytes = (int64_t)node->src[0]->nb[3],
        .shape = with_shape((uint64_t)lc_tokens_of(node), node),
        .lot = mark_of(node).lot,
        .candidate = trial->candidate,
    };
    pthread_mutex_lock(&lock);
    const struct lc_candidate *winner = study->contest ? lc_record(study->contest, &timing) : NULL;
    if (winner) {
        free(study->contest);
        study->contest = NULL;
        choose(study, winner, "has found");
    }
    pthread_mutex_unlock(&lock);
    if (winner) lc_remember(study->key, winner);
}

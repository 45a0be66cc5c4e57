#include <pthread.h>

#include "registry/registry.h"

const char *lc_missing_feature(const struct lc_target *target) {
    const struct lc_feature *feature = target->features;
    while (feature->name && lc_cpu_has(feature)) feature++;
    return feature->name;
}

const struct lc_target *lc_best_target(const struct lc_target *targets) {
    const char *forced = lc_setting("LAYOUTC_TARGET");
    for (const struct lc_target *target = targets; target->name; target++)
        if ((!forced || !strcmp(forced, target->owner)) && !lc_missing_feature(target)) return target;
    return NULL;
}

void lc_find(struct lc_request *requests, int count) {
    for (struct lc_request *request = requests; request < requests + count; request++)
        for (descriptor *const *code = lc_built_in; *code && !request->found; code++)
            if (lc_answers(*code, request)) request->found = *code;
    if (lc_can_build()) lc_build(requests, count);
}

struct answer {
    struct answer *next;
    descriptor *code;
    const char *kind;
    char key[];
};
static _Atomic(struct answer *) answers;

static struct answer *known_answer(const char *kind, const char *key) {
    struct answer *answer = answers;
    while (answer && (strcmp(answer->key, key) || strcmp(answer->kind, kind))) answer = answer->next;
    return answer;
}

descriptor *lc_float_kernel(const char *kind, const char *key) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    struct answer *answer = known_answer(kind, key);
    if (answer) return answer->code;
    pthread_mutex_lock(&lock);
    if (!(answer = known_answer(kind, key))) {
        const struct lc_target *target = lc_best_target(lc_float_targets);
        struct lc_request request = {.kind = kind, .key = key, .target = target ? target->name : NULL};
        if (target) lc_find(&request, 1);
        answer = lc_allocate(sizeof *answer + strlen(key) + 1);
        *answer = (struct answer){answers, request.found, kind};
        strcpy(answer->key, key);
        answers = answer;
    }
    pthread_mutex_unlock(&lock);
    return answer->code;
}

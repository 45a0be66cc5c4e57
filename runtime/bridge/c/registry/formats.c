/* A kernel for plain weights of one of ggml's types. Forks number their types as they like, so it goes by the type's
   name, and checks the size of its blocks. */
#define _GNU_SOURCE
#include <pthread.h>
#include <strings.h>

#include "registry/registry.h"

enum { MOST_TYPES = 64 };

static const char *const kinds[WAYS] = {"interleaved", "mapped"};
static _Atomic uint64_t expected, known[WAYS]; /* types, as bits */
static const struct lc_choice *choices[WAYS][MOST_TYPES];

static uint64_t bit(int type) { return type >= 0 && type < MOST_TYPES ? UINT64_C(1) << type : 0; }

void lc_expect_type(int type) { expected |= bit(type); }

/* Our own copy of its name, which may then go into a path. */
static const char *format_of(int type) {
    const char *const *name = lc_formats;
    while (*name && strcasecmp(*name, REAL(ggml_type_name)(type))) name++;
    return *name;
}

static const struct lc_choice *checked(int type, const struct lc_request *request) {
    const struct lc_choice *choice = (const struct lc_choice *)request->found;
    if (!choice && lc_can_build())
        lc_say_once("ggml multiplies some weights itself, as our kernels could not be built; see `layoutc doctor`");
    else if (!choice)
        lc_say_once("ggml multiplies some weights itself, as this library has no kernels for them; name the plain "
                    "model in the `layoutc bridge` command that built it");
    else if (REAL(ggml_blck_size)(type) != choice->code->block_size ||
             REAL(ggml_type_size)(type) != (size_t)choice->code->block_bytes)
        lc_say_once("ggml multiplies its %s weights itself, as their blocks have another size than ours", request->key);
    else return choice;
    return NULL;
}

static void find_choices(uint64_t types, enum lc_way way) {
    static struct lc_request requests[MOST_TYPES]; /* under the lock, because the caller's stack may be small */
    const char *target = lc_best_target(lc_matmul_targets)->name;
    int count = 0;
    for (int type = 0; type < MOST_TYPES; type++)
        if (types & bit(type) && format_of(type))
            requests[count++] = (struct lc_request){kinds[way], format_of(type), target, .is_fast = lc_is_fast()};
    lc_find(requests, count);
    for (int type = 0, next = 0; type < MOST_TYPES; type++)
        if (types & bit(type) && format_of(type)) choices[way][type] = checked(type, &requests[next++]);
    known[way] |= types;
}

const struct lc_choice *lc_choice_for(int type, enum lc_way way) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    if (!bit(type) || REAL(ggml_blck_size)(type) == 1) return NULL;
    if (!(known[way] & bit(type))) {
        pthread_mutex_lock(&lock);
        find_choices((atomic_exchange(&expected, 0) | bit(type)) & ~known[way], way);
        pthread_mutex_unlock(&lock);
    }
    return choices[way][type];
}

/* Finds attention for a pair of cache types and this CPU. Each pair is looked for once. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "bridge.h"

enum { PIECE = 32 };

static const char *described(int type) {
    const char *const *name = lc_cache_types;
    while (*name && strcmp(*name, REAL(ggml_type_name)(type))) name++;
    if (!*name) lc_say_once("llama.cpp computes attention, as we have none for a %s cache", REAL(ggml_type_name)(type));
    return *name;
}

static bool has_our_size(int type, const struct layoutc_cache_type *ours) {
    return (int64_t)REAL(ggml_type_size)(type) * PIECE == ours->piece_bytes * REAL(ggml_blck_size)(type);
}

static attention *built_in(const char *target, const char *key, const char *value) {
    attention *const *code = lc_attentions;
    while (*code && (strcmp((*code)->target, target) || strcmp((*code)->key.name, key) ||
                     strcmp((*code)->value.name, value)))
        code++;
    return *code;
}

static attention *search(int key_type, int value_type) {
    const char *target = lc_attention_target(), *key = described(key_type), *value = described(value_type);
    if (!target) lc_say("llama.cpp computes attention, as none here suits this CPU and LAYOUTC_TARGET");
    if (!target || !key || !value) return NULL;
    attention *code = built_in(target, key, value);
    if (!code && !lc_build_attention(target, key, value, &code))
        lc_say("llama.cpp computes attention, which is slower, as this library has none for this cache; add "
               "`--cache-type %s/%s` to the `layoutc bridge` command that built it", key, value);
    else if (!code)
        lc_say("llama.cpp computes attention, which is slower, as ours could not be built; see `layoutc doctor`");
    else if (!has_our_size(key_type, &code->key) || !has_our_size(value_type, &code->value))
        lc_explain("llama.cpp computes attention, as its %s or %s has another size than ours", key, value);
    else return code;
    return NULL;
}

attention *lc_find_attention(int key_type, int value_type) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct pair {
        int key_type, value_type;
        attention *code;
        struct pair *next;
    } *all;
    pthread_mutex_lock(&lock);
    struct pair *pair = all;
    while (pair && (pair->key_type != key_type || pair->value_type != value_type)) pair = pair->next;
    if (!pair) {
        if (!(pair = malloc(sizeof *pair))) lc_stop("out of memory");
        *pair = (struct pair){key_type, value_type, search(key_type, value_type), all};
        all = pair;
    }
    pthread_mutex_unlock(&lock);
    return pair->code;
}

/* A kernel for plain weights of one of ggml's types. Forks number their types as they like, so it goes by the type's
   name, and checks the size of its blocks. */
#define _GNU_SOURCE
#include <pthread.h>
#include <strings.h>

#include "registry/registry.h"

enum { MOST_TYPES = 64 };

static const char *const kinds[WAYS] = {"interleaved", "mapped", "planes", "coarse", "variance"};
static _Atomic uint64_t expected, known[WAYS]; /* types, as bits */
static const struct lc_choice *choices[WAYS][MOST_TYPES];

static uint64_t bit(int type) { return type >= 0 && type < MOST_TYPES ? UINT64_C(1) << type : 0; }

void lc_expect_type(int type) { expected |= bit(type); }

/* Our own copy of its name, which may then go into a path. */
static const char *name_among(const char *const *name, int type) {
    while (*name && strcasecmp(*name, REAL(ggml_type_name)(type))) name++;
    return *name;
}

static const char *format_of(int type) {
    return name_among(REAL(ggml_blck_size)(type) > 1 ? lc_formats : lc_best_target(lc_matmul_targets)->floats, type);
}

/* An extension's instructions round the activations, which costs nothing where ggml does so too. A file may name a
   type that this ggml lacks, so ggml is asked only of those that every version has. */
const char *lc_target_for(int type) {
    const struct lc_target *target = lc_best_target(lc_matmul_targets), *extension = target->extension;
    if (!extension || (type != TYPE_F16 && type != TYPE_BF16) || !name_among(extension->floats, type))
        return target->name;
    return lc_activation_type(type) == type && !lc_missing_feature(extension) ? extension->name : target->name;
}

bool lc_can_split(int type) { return name_among(lc_head_formats, type); }

/* To ggml, each float is a block. */
bool lc_has_blocks_of(matmul_kernel *code, int type) {
    const int64_t size = REAL(ggml_blck_size)(type), count = size == 1 ? code->block_size : 1;
    return count * size == code->block_size && count * (int64_t)REAL(ggml_type_size)(type) == code->block_bytes;
}

static const struct lc_choice *checked(int type, enum lc_way way, const struct lc_request *request) {
    const struct lc_choice *choice = (const struct lc_choice *)request->found;
    if (way > PLANES) return choice; /* its blocks are those of the high plane */
    if (choice && lc_has_blocks_of(choice->code, type)) return choice;
    if (way == PLANES) return NULL; /* the head's own message says it */
    if (choice)
        lc_say_once("ggml multiplies its %s weights itself, as their blocks have another size than ours", request->key);
    else if (lc_can_build())
        lc_say_once("ggml multiplies some weights itself, as our kernels could not be built; see `layoutc doctor`");
    else
        lc_say_once("ggml multiplies some weights itself, as this library has no kernels for them; name the plain "
                    "model in the `layoutc bridge` command that built it");
    return NULL;
}

/* For each of those types, in the ways from `first` to `last`. They are built side by side. */
static void find_choices(uint64_t types, enum lc_way first, enum lc_way last) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct lc_request requests[WAYS * MOST_TYPES]; /* under the lock, because the caller's stack may be small */
    pthread_mutex_lock(&lock);
    types &= ~known[first];
    struct lc_request *request = requests;
    for (enum lc_way way = first; way <= last; way++)
        for (int type = 0; type < MOST_TYPES; type++)
            if (types & bit(type) && format_of(type))
                *request++ = (struct lc_request){kinds[way], format_of(type), lc_target_for(type),
                                                 .is_fast = way <= PLANES && lc_is_fast()};
    lc_find(requests, (int)(request - requests));
    request = requests;
    for (enum lc_way way = first; way <= last; way++)
        for (int type = 0; type < MOST_TYPES; type++)
            if (types & bit(type) && format_of(type)) choices[way][type] = checked(type, way, request++);
    known[first] |= types;
    pthread_mutex_unlock(&lock);
}

/* Floats are mostly left alone, which says nothing of how the expected types will be read. */
static uint64_t companions_of(int type) { return REAL(ggml_blck_size)(type) == 1 ? 0 : atomic_exchange(&expected, 0); }

const struct lc_choice *lc_choice_for(int type, enum lc_way way) {
    if (!bit(type)) return NULL;
    if (!(known[way] & bit(type))) find_choices(companions_of(type) | bit(type), way, way);
    return choices[way][type];
}

struct lc_head_kernels lc_head_kernels_for(int type) {
    const struct lc_target *target = lc_best_target(lc_matmul_targets);
    if (!bit(type) || !lc_can_split(type) || !target || !target->serves_plain) return (struct lc_head_kernels){0};
    if (!(known[PLANES] & bit(type))) find_choices(bit(type), PLANES, VARIANCE);
    const struct lc_choice *planes = choices[PLANES][type], *coarse = choices[COARSE][type];
    if (!planes || !coarse || !choices[VARIANCE][type]) return (struct lc_head_kernels){0};
    return (struct lc_head_kernels){planes->code, coarse->code, choices[VARIANCE][type]->code};
}

bool lc_suits_batch(const struct lc_choice *choice, int type, int64_t tokens) {
    if (tokens <= choice->most_against_narrow_sums || lc_activation_type(type) == TYPE_F32)
        return MAX(tokens, 1) >= choice->fewest_tokens;
    return lc_is_fast() && choice->code->rounding && tokens >= choice->code->fewest_rounded;
}

#include "plain/copies.h"

#define MAGIC UINT64_C(0x026374756f79616c) /* "layoutc", and not a tag's number */

enum { FIRST_WORD = SEALED + 2 };
_Static_assert(sizeof(struct lc_mark) <= (MAX_PARAMS - FIRST_WORD) * sizeof(int32_t), "a mark fits");

static atomic_bool has_marked; /* until then, ggml's structures may not have been checked */

struct lc_mark lc_mark_of(const tensor *any) {
    struct lc_mark mark = {0};
    if (!has_marked || !any || lc_is_second_ggml() || any->op != OP_NONE) return mark;
    const int32_t *words = any->op_params + FIRST_WORD;
    if (!memcmp(words, &(uint64_t){MAGIC}, sizeof mark.magic)) memcpy(&mark, words, sizeof mark);
    return mark;
}

void lc_set_mark(const tensor *leaf, struct lc_mark mark) {
    mark.magic = MAGIC;
    memcpy((void *)(leaf->op_params + FIRST_WORD), &mark, sizeof mark);
    has_marked = true;
}

/* A mark in each product's op_params tells its threads which study it belongs to, and which lot it drew. */
#ifndef LAYOUTC_MARKS_H
#define LAYOUTC_MARKS_H

#include "contest.h"
#include "params.h"

/* For a graph that is about to be computed. A product without a mark uses its kernel's own access. */
void lc_plan_trials(tensor **nodes, int count);

struct mark {
    uint64_t model; /* 0 for none */
    uint32_t lot;
    enum lc_batch batch;
};
_Static_assert(sizeof(struct mark) <= (TICKET - MARK) * sizeof(int32_t), "a mark fits its place in op_params");

static inline uint64_t mixed(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * UINT64_C(0x9e3779b97f4a7c15);
    return hash ^ hash >> 29;
}

/* With the kernel's schedule, since a choice was only ever compared with that. */
static inline uint64_t with_shape(uint64_t hash, const tensor *node) {
    kernel *code = lc_params(node).code;
    uint64_t digits, access[sizeof code->access / sizeof digits];
    memcpy(&digits, code->digest, sizeof digits);
    memcpy(access, &code->access, sizeof access);
    for (size_t i = 0; i < sizeof access / sizeof *access; i++) hash = mixed(hash, access[i]);
    for (const char *letter = code->target; *letter; letter++) hash = mixed(hash, (uint64_t)*letter);
    hash = mixed(mixed(mixed(hash, digits), code->act_format), (uint64_t)code->token_step);
    return mixed(mixed(hash, (uint64_t)node->src[0]->ne[0]), (uint64_t)node->src[0]->ne[1]);
}

#endif

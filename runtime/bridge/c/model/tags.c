/* The tag on an interleaved tensor lives in its own op_params, which a leaf does not use: llama.cpp copies tensors by
   value, so a table keyed by address would lose track. */
#include "model/model.h"

#define MAGIC UINT64_C(0x016374756f79616c) /* "layoutc", version 1 */

struct tag {
    uint64_t magic;
    matmul_kernel *code;
    int64_t k, rows;
};
_Static_assert(sizeof(struct tag) <= SEALED * sizeof(int32_t), "the seal follows the tag");

atomic_bool lc_active;

void lc_tag(tensor *weights, matmul_kernel *code) {
    memcpy(weights->op_params, &(struct tag){MAGIC, code, weights->ne[0], weights->ne[1]}, sizeof(struct tag));
    lc_active = true;
}

matmul_kernel *lc_kernel_of(const tensor *weights) {
    /* Some versions of ggml start an op's result as a duplicate of its input, so only leaves count. */
    if (!lc_active || !weights || weights->op != OP_NONE) return NULL;
    struct tag tag;
    memcpy(&tag, weights->op_params, sizeof tag);
    if (tag.magic != MAGIC) return NULL;
    bool only_tiles = (weights->ne[1] | tag.rows) % tag.code->tile_rows == 0;
    if (weights->ne[0] != tag.k || (weights->ne[1] != tag.rows && !only_tiles) ||
        weights->nb[1] != (size_t)(tag.k / tag.code->block_size * tag.code->block_bytes))
        lc_stop("tensor '%s' is interleaved, and this program reshapes it across its tiles; rewrite the model with "
                "--exclude for it", weights->name);
    return tag.code;
}

const tensor *lc_interleaved(const tensor *any) {
    if (!lc_active || !any) return NULL;
    return lc_kernel_of(lc_root(any)) ? lc_root(any) : NULL;
}

const tensor *lc_interleaved_source(const tensor *node) {
    const tensor *found = NULL;
    for (int i = 0; i < MAX_SOURCES && !found; i++) found = node->src[i] ? lc_interleaved(node->src[i]) : NULL;
    return found;
}

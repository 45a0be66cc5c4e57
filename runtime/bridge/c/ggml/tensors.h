/* Questions about tensors that many parts ask. */
#ifndef LAYOUTC_TENSORS_H
#define LAYOUTC_TENSORS_H

#include "ggml/ggml.h"

static inline bool lc_is_op(const tensor *node, const char *name) { return !strcmp(REAL(ggml_op_desc)(node), name); }

static inline bool lc_is_product(const tensor *node) {
    return lc_is_op(node, "MUL_MAT") || lc_is_op(node, "MUL_MAT_ID");
}

static inline bool lc_is_computed(const tensor *node) {
    const int32_t flag = lc_probe()->computed_flag;
    return (node->flags & flag) == flag && node->ne[0] && node->ne[1] && node->ne[2] && node->ne[3];
}

static inline const tensor *lc_root(const tensor *any) { return any->view_src ? any->view_src : any; }

static inline bool lc_is_plain_memory(const tensor *any) {
    return !any->buffer || REAL(ggml_backend_buffer_is_host)(any->buffer);
}

static inline char *lc_row(const tensor *any, int64_t i1, int64_t i2, int64_t i3) {
    return (char *)any->data + i1 * any->nb[1] + i2 * any->nb[2] + i3 * any->nb[3];
}

/* Counting through all of its rows, whatever the strides. */
static inline char *lc_nth_row(const tensor *any, int64_t n) {
    return lc_row(any, n % any->ne[1], n / any->ne[1] % any->ne[2], n / any->ne[1] / any->ne[2]);
}

static inline int64_t lc_row_count(const tensor *any) { return any->ne[1] * any->ne[2] * any->ne[3]; }

static inline bool lc_has_float_rows(const tensor *any) {
    return any && any->type == TYPE_F32 && any->nb[0] == sizeof(float) &&
           (any->nb[1] | any->nb[2] | any->nb[3]) % sizeof(float) == 0;
}

static inline bool lc_overlap(const tensor *a, const tensor *b) {
    const uintptr_t first = (uintptr_t)a->data, second = (uintptr_t)b->data;
    return first < second + REAL(ggml_nbytes)(b) && second < first + REAL(ggml_nbytes)(a);
}

#endif

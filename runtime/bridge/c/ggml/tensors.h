/* Questions about tensors that many parts ask. */
#ifndef LAYOUTC_TENSORS_H
#define LAYOUTC_TENSORS_H

#include "ggml/ggml.h"

static inline bool lc_is_op(const tensor *node, const char *name) { return !strcmp(REAL(ggml_op_desc)(node), name); }

static inline bool lc_is_product(const tensor *node) {
    return lc_is_op(node, "MUL_MAT") || lc_is_op(node, "MUL_MAT_ID");
}

static inline bool lc_is_empty(const tensor *any) { return !(any->ne[0] && any->ne[1] && any->ne[2] && any->ne[3]); }

static inline bool lc_is_computed(const tensor *node) {
    const int32_t flag = lc_probe()->computed_flag;
    return (node->flags & flag) == flag && !lc_is_empty(node);
}

/* Or a leaf: there is nothing to compute. */
static inline bool lc_is_view(const tensor *node) {
    if (node->op == OP_NONE || !node->view_src) return node->op == OP_NONE;
    const char *op = REAL(ggml_op_name)(node->op);
    return !strcmp(op, "VIEW") || !strcmp(op, "RESHAPE") || !strcmp(op, "PERMUTE") || !strcmp(op, "TRANSPOSE");
}

/* A later ggml may give an op more parameters or sources, and it then means something else. */
static inline bool lc_has_only(const tensor *node, int params, int sources) {
    while (params < MAX_PARAMS && !node->op_params[params]) params++;
    while (sources < MAX_SOURCES && !node->src[sources]) sources++;
    return params == MAX_PARAMS && sources == MAX_SOURCES;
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

static inline bool lc_has_shape(const tensor *any, int64_t ne0, int64_t ne1, int64_t ne2, int64_t ne3) {
    return lc_has_float_rows(any) && !memcmp(any->ne, (int64_t[]){ne0, ne1, ne2, ne3}, sizeof any->ne);
}

/* These two take some dimensions as one. A stride is 0 if nothing follows, and there is none if they are uneven. */
static inline int64_t lc_count(const int64_t ne[4], int first, int end) {
    int64_t count = 1;
    while (first < end) count *= ne[first++];
    return count;
}

static inline bool lc_stride_through(const int64_t ne[4], const size_t nb[4], int first, int end, int64_t *stride) {
    *stride = 0;
    for (int64_t count = 1; first < end; count *= ne[first++]) {
        if (ne[first] == 1) continue;
        if (count == 1) *stride = (int64_t)nb[first];
        if ((int64_t)nb[first] != *stride * count) return false;
    }
    return true;
}

/* Floats with no gaps. */
static inline bool lc_is_dense(const tensor *any) {
    int64_t stride;
    return any->type == TYPE_F32 && lc_stride_through(any->ne, any->nb, 0, 4, &stride) &&
           (stride == sizeof(float) || lc_count(any->ne, 0, 4) == 1);
}

static inline bool lc_overlap(const tensor *a, const tensor *b) {
    const uintptr_t first = (uintptr_t)a->data, second = (uintptr_t)b->data;
    return first < second + REAL(ggml_nbytes)(b) && second < first + REAL(ggml_nbytes)(a);
}

#endif

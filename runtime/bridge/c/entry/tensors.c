/* What may be done to a tensor outside a graph, if it is interleaved or has an interleaved copy. */
#include "entry/entry.h"
#include "plain/plain.h"

tensor *WRAPPER(ggml_dup_tensor)(context *ctx, const tensor *original) {
    ENTER();
    tensor *copy = REAL(ggml_dup_tensor)(ctx, original);
    matmul_kernel *code = lc_kernel_of(original);
    if (code) {
        lc_tag(copy, code);
        memcpy(copy->name, original->name, sizeof copy->name); /* for our messages */
        copy->op_params[SEALED] = original->buffer && original->data;
    } else {
        lc_keep_original(original); /* the duplicate may be pointed at its bytes, as in ggml_opt */
    }
    lc_pass_mark(ctx, original, copy);
    return copy;
}

GUARDED(ggml_free, (context *ctx), (ctx), lc_forget_copies(ctx))

/* It is given no tensor, so it cannot be told which bytes are interleaved, and takes them for invalid scales. */
bool WRAPPER(ggml_validate_row_data)(int type, const void *bytes, size_t size) {
    ENTER();
    bool valid = REAL(ggml_validate_row_data)(type, bytes, size);
    if (!valid && lc_active)
        lc_say_once("ggml's check of tensor data (--check-tensors) fails on interleaved tensors even if they are "
                    "sound; leave it out, and check the file with `layoutc verify`");
    return valid;
}

/* Admits the use of a plain tensor. */
static void refuse_interleaved(const tensor *any, const char *verb) {
    lc_keep_original(any);
    const tensor *weights = lc_interleaved(any);
    if (weights)
        lc_stop("tensor '%s' is interleaved, and this program %s its bytes as if it were not; rewrite the model with "
                "--exclude for it, or " USE_THE_ORIGINAL, weights->name, verb);
}

/* Reads any range of bytes as they were in the original file, a group of rows at a time. */
static void read_unpacked(const tensor *weights, matmul_kernel *code, char *out, size_t offset, size_t size) {
    size_t total = REAL(ggml_nbytes)(weights), group_bytes = weights->nb[1] * (size_t)code->tile_rows;
    size_t matrix_bytes = weights->nb[1] * (size_t)weights->ne[1];
    if (size == 0) return;
    char *group = malloc(group_bytes);
    if (!group || !weights->data || offset > total || size > total - offset ||
        (weights->buffer && !REAL(ggml_backend_buffer_is_host)(weights->buffer)))
        lc_stop("cannot read %zu bytes at %zu of interleaved tensor '%s'; " USE_THE_ORIGINAL, size, offset,
                weights->name);
    __atomic_store_n((int32_t *)&weights->op_params[SEALED], 1, __ATOMIC_RELAXED);
    for (size_t end = offset + size, piece; offset < end; offset += piece, out += piece) {
        size_t in_matrix = offset % matrix_bytes, within = in_matrix % group_bytes;
        size_t here = MIN(group_bytes, matrix_bytes - (in_matrix - within));
        const char *stored = (const char *)weights->data + offset - within;
        piece = MIN(here - within, end - offset);
        if (here == group_bytes) code->unpack(group, stored, code->tile_rows, weights->ne[0]);
        memcpy(out, (here == group_bytes ? group : stored) + within, piece);
    }
    free(group);
}

static bool read_if_interleaved(const tensor *from, void *out, size_t offset, size_t size) {
    matmul_kernel *code = lc_kernel_of(from);
    if (code) read_unpacked(from, code, out, offset, size);
    else refuse_interleaved(from, "views");
    return code != NULL;
}

void WRAPPER(ggml_backend_tensor_get)(const tensor *from, void *out, size_t offset, size_t size) {
    ENTER();
    if (!read_if_interleaved(from, out, offset, size)) REAL(ggml_backend_tensor_get)(from, out, offset, size);
}

void WRAPPER(ggml_backend_tensor_get_async)(backend *on, const tensor *from, void *out, size_t offset, size_t size) {
    ENTER();
    if (!read_if_interleaved(from, out, offset, size)) REAL(ggml_backend_tensor_get_async)(on, from, out, offset, size);
}

/* Loaders fill a tagged tensor with the file's bytes, so that must pass. */
static void admit_write(const tensor *to) {
    lc_drop_copy(to);
    const tensor *weights = lc_interleaved(to);
    if (weights && weights->op_params[SEALED]) refuse_interleaved(weights, "replaces");
}

#define RANGE size_t offset, size_t size
#define ROWS RANGE, size_t count, size_t own_stride, size_t other_stride
#define ROW_ARGUMENTS offset, size, count, own_stride, other_stride
GUARDED(ggml_backend_tensor_set, (tensor *to, const void *bytes, RANGE), (to, bytes, offset, size), admit_write(to))
GUARDED(ggml_backend_tensor_memset, (tensor *to, uint8_t value, RANGE), (to, value, offset, size), admit_write(to))
GUARDED(ggml_backend_tensor_set_async, (backend *on, tensor *to, const void *bytes, RANGE),
        (on, to, bytes, offset, size), admit_write(to))
GUARDED(ggml_backend_tensor_set_2d, (tensor *to, const void *bytes, ROWS), (to, bytes, ROW_ARGUMENTS), admit_write(to))
GUARDED(ggml_backend_tensor_set_2d_async, (backend *on, tensor *to, const void *bytes, ROWS),
        (on, to, bytes, ROW_ARGUMENTS), admit_write(to))
GUARDED(ggml_backend_tensor_get_2d, (const tensor *from, void *out, ROWS), (from, out, ROW_ARGUMENTS),
        refuse_interleaved(from, "reads"))
GUARDED(ggml_backend_tensor_get_2d_async, (backend *on, const tensor *from, void *out, ROWS),
        (on, from, out, ROW_ARGUMENTS), refuse_interleaved(from, "reads"))

void WRAPPER(ggml_backend_tensor_get_n)(const tensor *const *from, void *out, const size_t *offsets,
                                        const size_t *sizes, const size_t *out_offsets, size_t count) {
    ENTER();
    for (size_t i = 0; i < count; i++) refuse_interleaved(from[i], "reads");
    REAL(ggml_backend_tensor_get_n)(from, out, offsets, sizes, out_offsets, count);
}

static void admit_copy(const tensor *from, const tensor *to) {
    refuse_interleaved(from, "copies");
    refuse_interleaved(to, "replaces");
    lc_drop_copy(to);
}

GUARDED(ggml_backend_tensor_copy, (const tensor *from, tensor *to), (from, to), admit_copy(from, to))
GUARDED(ggml_backend_tensor_copy_async, (backend *from_on, backend *to_on, const tensor *from, tensor *to),
        (from_on, to_on, from, to), admit_copy(from, to))

void WRAPPER(ggml_backend_tensor_copy_n)(const tensor *const *from, tensor *const *to, size_t count) {
    ENTER();
    for (size_t i = 0; i < count; i++) admit_copy(from[i], to[i]);
    REAL(ggml_backend_tensor_copy_n)(from, to, count);
}

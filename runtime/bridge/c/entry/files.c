/* Opening and writing GGUF files. ggml reads a rewritten header through a stream that puts the source type ids back.
   A layout keeps a tensor's size, so every offset holds, and llama.cpp maps the real file as usual. */
#define _GNU_SOURCE
#include <sys/stat.h>

#include "entry/entry.h"
#include "plain/plain.h"

struct disguise {
    FILE *file;
    const struct lc_header *header;
};

static ssize_t read_disguised(void *cookie, char *out, size_t size) {
    const struct disguise *disguise = cookie;
    const struct lc_header *header = disguise->header;
    int64_t start = ftello(disguise->file), got = (int64_t)fread(out, 1, size, disguise->file);
    if (start < 0 || ferror(disguise->file)) return -1;
    const struct lc_record *record = header->records, *end = record + header->record_count;
    if (start >= end[-1].type_offset + 4) return got;
    for (; record < end && record->type_offset < start + got; record++) {
        uint32_t type = header->layouts[record->layout].source_type;
        for (int64_t byte = 0, at = record->type_offset - start; byte < 4; byte++, at++)
            if (at >= 0 && at < got) out[at] = (char)(type >> 8 * byte);
    }
    return got;
}

static int64_t seek_real_file(void *cookie, int64_t offset, int whence) {
    FILE *file = ((const struct disguise *)cookie)->file;
    return fseeko(file, offset, whence) ? -1 : ftello(file);
}

#if defined(__APPLE__) || defined(__ANDROID__)
static int read_hook(void *cookie, char *out, int size) { return (int)read_disguised(cookie, out, (size_t)size); }
static fpos_t seek_hook(void *cookie, fpos_t offset, int whence) { return seek_real_file(cookie, offset, whence); }
static FILE *open_disguised(struct disguise *disguise) { return funopen(disguise, read_hook, NULL, seek_hook, NULL); }
#else
static int seek_hook(void *cookie, off_t *offset, int whence) {
    return (*offset = seek_real_file(cookie, *offset, whence)) < 0 ? -1 : 0;
}
static FILE *open_disguised(struct disguise *disguise) {
    return fopencookie(disguise, "rb", (cookie_io_functions_t){.read = read_disguised, .seek = seek_hook});
}
#endif

static bool tag_tensors(context *ctx, const struct lc_header *header, matmul_kernel *const *kernels, const char *path) {
    for (const struct lc_record *record = header->records; record < header->records + header->record_count; record++) {
        tensor *weights = REAL(ggml_get_tensor)(ctx, record->name);
        matmul_kernel *code = kernels[record->layout];
        if (!weights || weights->type != (int)header->layouts[record->layout].source_type ||
            !lc_has_blocks_of(code, weights->type) || weights->ne[0] % code->block_size ||
            (header->version == 1 && weights->ne[1] % code->tile_rows)) {
            lc_say("%s: the type or shape of tensor '%s' does not suit its layout, so the file is damaged; copy it "
                   "again, or rewrite the original", path, record->name);
            return false;
        }
        lc_tag(weights, code);
    }
    lc_leave_the_rest(ctx);
    return true;
}

static gguf *open_rewritten(FILE *file, const char *path, const struct lc_header *header,
                            struct gguf_init_params params) {
    lc_require_one_ggml();
    if (lc_problem_with_rewritten()) {
        lc_say("%s: tensor '%s' is interleaved, and the bridge cannot work with this ggml: %s; use a llama.cpp from "
               "b9222 on with the latest layoutc, or " USE_THE_ORIGINAL, path, header->records->name,
               lc_problem_with_rewritten());
        return NULL;
    }
    if (!lc_header_is_intact(header, file, path)) return NULL;
    matmul_kernel *kernels[MAX_LAYOUTS] = {0};
    if (params.ctx && !lc_find_matmuls(header, file, path, kernels)) return NULL; /* no context: metadata alone */

    struct disguise disguise = {file, header};
    FILE *stream = open_disguised(&disguise);
    if (!stream) return NULL;
    gguf *opened = fseeko(stream, header->start, SEEK_SET) ? NULL : REAL(gguf_init_from_file_ptr)(stream, params);
    int64_t end = ftello(stream);
    fclose(stream);
    if (!opened) return NULL;
    bool sound = lc_original_header_is_intact(header, file, path, opened) &&
                 (!params.ctx || tag_tensors(*params.ctx, header, kernels, path));
    fseeko(file, end, SEEK_SET);
    if (sound) return opened;
    if (params.ctx) {
        REAL(ggml_free)(*params.ctx);
        *params.ctx = NULL;
    }
    REAL(gguf_free)(opened);
    return NULL;
}

/* False, with the position unchanged, if the file is the real function's to open or to refuse. */
static bool open_if_rewritten(FILE *file, const char *path, const void *caller, struct gguf_init_params params,
                              gguf **opened) {
    int64_t start = ftello(file);
    if (start < 0) return false;
    struct lc_header *header = lc_allocate(sizeof *header); /* the caller's stack may be small */
    bool rewritten = lc_read_header(file, header);
    if (header->shard == 0) lc_start_model();
    if (header->problem) lc_say("%s %s", path, header->problem);
    bool stray = !lc_shard_belongs(header, path);
    if (stray || !rewritten) fseeko(file, start, SEEK_SET);
    else if (lc_is_real_opener(caller)) /* the program went round our wrapper, so its matmuls would too */
        lc_say("tensor '%s' is interleaved, and this program takes ggml's functions from that library's own handle, "
               "past the bridge; look them up in the global scope, or " USE_THE_ORIGINAL, header->records->name);
    else *opened = open_rewritten(file, path, header, params);
    free(header->records);
    free(header);
    return rewritten || stray;
}

static _Thread_local bool known_plain; /* the real path variant calls the FILE variant, which is us again */

gguf *WRAPPER(gguf_init_from_file)(const char *path, struct gguf_init_params params) {
    ENTER();
    struct stat status;
    FILE *file = stat(path, &status) == 0 && S_ISREG(status.st_mode) ? fopen(path, "rbe") : NULL;
    gguf *opened = NULL;
    bool rewritten = file && open_if_rewritten(file, path, NULL, params, &opened);
    if (file) fclose(file);
    if (rewritten) return opened;
    known_plain = true;
    opened = REAL(gguf_init_from_file)(path, params);
    known_plain = false;
    if (opened && params.ctx) lc_note_plain_file(*params.ctx, path);
    return opened;
}

gguf *WRAPPER(gguf_init_from_file_ptr)(FILE *file, struct gguf_init_params params) {
    ENTER();
    gguf *opened = NULL;
    const void *caller = __builtin_return_address(0);
    if (!file || known_plain) return REAL(gguf_init_from_file_ptr)(file, params);
    if (open_if_rewritten(file, "the model", caller, params, &opened)) return opened;
    opened = REAL(gguf_init_from_file_ptr)(file, params);
    if (opened && params.ctx) lc_note_plain_file(*params.ctx, NULL);
    return opened;
}

/* Writers see the source type ids too, and would save interleaved bytes under them. */

void WRAPPER(gguf_add_tensor)(gguf *file, const tensor *added) {
    ENTER();
    const tensor *weights = lc_interleaved(added);
    if (weights)
        lc_stop("tensor '%s' is interleaved, and this program would write it to a file as if it were not; "
                USE_THE_ORIGINAL, weights->name);
    lc_keep_original(added);
    REAL(gguf_add_tensor)(file, added);
}

static bool admit_writing(const gguf *file) {
    if (REAL(gguf_find_key)(file, VERSION_KEY) < 0) return true;
    lc_stop("this program would write a rewritten model's interleaved tensors as if they were plain; "
            USE_THE_ORIGINAL);
}

ADMITTED(bool, gguf_write_to_file, (const gguf *file, const char *path, bool only_header), (file, path, only_header),
         admit_writing(file), false)
ADMITTED(bool, gguf_write_to_file_ptr, (const gguf *file, FILE *to, bool only_header), (file, to, only_header),
         admit_writing(file), false)
GUARDED(gguf_get_meta_data, (const gguf *file, void *out), (file, out), admit_writing(file))

/* One flipped bit in a header can give a tensor another layout of the same size, which would run as garbage. So the
   header is held to its checksums (docs/file-format.md). No weight is read: that is for `layoutc verify`. */
#define _GNU_SOURCE
#include "model/model.h"

enum { KEY_COUNT_OFFSET = 16 };

/* Ranges of a file, end to end. */
struct excerpt {
    FILE *file;
    char *bytes;
    size_t size;
    bool failed;
};

static void append(struct excerpt *excerpt, int64_t from, int64_t to) {
    if (excerpt->failed || from >= to) return;
    size_t size = (size_t)(to - from);
    char *grown = realloc(excerpt->bytes, excerpt->size + size);
    if (grown) excerpt->bytes = grown;
    excerpt->failed = !grown || fseeko(excerpt->file, from, SEEK_SET) ||
                      !fread(grown + excerpt->size, size, 1, excerpt->file);
    excerpt->size += size;
}

static bool matches(const struct excerpt *excerpt, const struct lc_checksum *checksum) {
    return !excerpt->failed && lc_checksum_matches(checksum->digits, excerpt->bytes, excerpt->size);
}

/* Frees the excerpt, and passes `intact` on. */
static bool conclude(struct excerpt *excerpt, bool intact, const char *path) {
    if (excerpt->failed) lc_say("%s: cannot read its header again to check it; run `layoutc verify`", path);
    else if (!intact)
        lc_say("%s: its header does not match its checksum, so the file is damaged or was edited; copy it again, or "
               "rewrite the original", path);
    free(excerpt->bytes);
    return intact;
}

static struct excerpt all_but_own_keys(const struct lc_header *header, FILE *file) {
    struct excerpt excerpt = {.file = file};
    append(&excerpt, header->start, header->own_keys_start);
    append(&excerpt, header->keys_end, header->end);
    return excerpt;
}

bool lc_header_is_intact(const struct lc_header *header, FILE *file, const char *path) {
    const struct lc_checksum *of_keys = &header->checksums[KEYS], *of_header = &header->checksums[HEADER];
    struct excerpt excerpt = {.file = file};
    append(&excerpt, header->own_keys_start, of_keys->entry);
    if (of_keys->entry && !conclude(&excerpt, matches(&excerpt, of_keys), path)) return false;
    if (!of_header->entry) return true;
    excerpt = all_but_own_keys(header, file);
    return conclude(&excerpt, matches(&excerpt, of_header), path);
}

static void make_original(char *bytes, const struct lc_header *header) {
    memcpy(bytes + KEY_COUNT_OFFSET, &header->original_key_count, sizeof(uint64_t));
    for (const struct lc_record *record = header->records; record < header->records + header->record_count; record++)
        memcpy(bytes + record->type_offset - (header->keys_end - header->own_keys_start),
               &header->layouts[record->layout].source_type, sizeof(uint32_t));
}

/* The first release checksummed the header only as it was in the original, and together with the padding. */
bool lc_original_header_is_intact(const struct lc_header *header, FILE *file, const char *path, const gguf *opened) {
    /* A model inside another file has no known end. */
    if (header->checksums[HEADER].entry || !header->checksums[REST].entry || header->start) return true;
    struct excerpt excerpt = all_but_own_keys(header, file);
    if (!excerpt.failed) make_original(excerpt.bytes, header);
    int64_t file_end = fseeko(file, 0, SEEK_END) ? 0 : ftello(file), at = header->end;
    for (int64_t i = 0; i < REAL(gguf_get_n_tensors)(opened); i++) {
        int64_t start = (int64_t)(REAL(gguf_get_data_offset)(opened) + REAL(gguf_get_tensor_offset)(opened, i));
        int64_t end = start + (int64_t)REAL(gguf_get_tensor_size)(opened, i);
        if (end > file_end) return conclude(&excerpt, true, path); /* cut off, which the loader reports better */
        append(&excerpt, at, start);
        at = end;
    }
    /* A copy may have gained bytes at its end, which do no harm. So try each place where the original could end. */
    int64_t alignment = (int64_t)REAL(gguf_get_alignment)(opened);
    const int64_t ends[] = {at, MIN(CEIL_DIV(at, alignment) * alignment, file_end), file_end};
    bool intact = false;
    for (size_t i = 0; i < sizeof ends / sizeof *ends && !intact; at = ends[i++]) {
        append(&excerpt, at, ends[i]);
        intact = matches(&excerpt, &header->checksums[REST]);
    }
    return conclude(&excerpt, intact, path);
}

/* A loader opens the shards of a set in order, on one thread. Any of them may be plain. */
bool lc_shard_belongs(const struct lc_header *header, const char *path) {
    static _Thread_local struct lc_checksum set;
    static _Thread_local int next_shard;
    const struct lc_checksum *own = &header->checksums[SHARD_SET];
    if (header->shard == 0 || header->shard != next_shard) set.entry = 0;
    next_shard = header->shard + 1;
    if (!set.entry) set = *own;
    if (!own->entry || strcmp(own->digits, set.digits) == 0) return true;
    lc_say("%s was rewritten from another model than the shards before it; run `layoutc rewrite --force` again", path);
    return false;
}

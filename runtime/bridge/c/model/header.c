/* Files come from strangers: every count and length is checked against a limit and against the file's size. */
#define _GNU_SOURCE
#include "model/header.h"

enum { LATEST_VERSION = 3, LAST_PUBLIC_TYPE = 65535 };
enum { MAX_KEYS = 8192, MAX_TENSORS = 65536, MAX_HEADER = 1 << 30, MAX_DIMENSIONS = 4 };
enum { U16 = 2, U32 = 4, STRING = 8, ARRAY = 9, VALUE_TYPES = 13 };
static const uint8_t value_sizes[VALUE_TYPES] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

/* A vocabulary is half a million short strings, so read through a window. After a failure, everything reads as 0. */
struct reader {
    FILE *file;
    int64_t at, end, window_start, window_end;
    bool failed;
    char window[16384];
};

static void skip(struct reader *in, uint64_t count, uint64_t size) {
    if (in->failed || count > (uint64_t)(in->end - in->at) / size) in->failed = true;
    else in->at += (int64_t)(count * size);
}

static void read_bytes(struct reader *in, void *out, size_t size) {
    int64_t from = in->at;
    skip(in, size, 1);
    if (!in->failed && in->at > in->window_end) {
        size_t got = fseeko(in->file, from, SEEK_SET) ? 0 : fread(in->window, 1, sizeof in->window, in->file);
        in->window_start = from;
        in->window_end = from + (int64_t)got;
        in->failed = got < size;
    }
    if (in->failed) memset(out, 0, size);
    else memcpy(out, in->window + (from - in->window_start), size);
}

static uint32_t read_u32(struct reader *in) {
    uint32_t value;
    read_bytes(in, &value, sizeof value);
    return value;
}

static uint64_t read_u64(struct reader *in) {
    uint64_t value;
    read_bytes(in, &value, sizeof value);
    return value;
}

/* A string that is too long, or holds a NUL, reads as empty and gives false. */
static bool read_string(struct reader *in, char *out, size_t capacity) {
    uint64_t size = read_u64(in);
    bool fits = size < capacity;
    if (fits) read_bytes(in, out, size);
    else skip(in, size, 1);
    fits = fits && !memchr(out, 0, size);
    out[fits ? size : 0] = 0;
    return fits;
}

static void skip_value(struct reader *in, uint32_t type) {
    uint64_t count = 1;
    if (type == ARRAY) {
        type = read_u32(in);
        count = read_u64(in);
    }
    if (type == STRING)
        while (count-- && !in->failed) skip(in, read_u64(in), 1);
    else if (type < VALUE_TYPES && value_sizes[type]) skip(in, count, value_sizes[type]);
    else in->failed = true;
}

/* The four parallel arrays that describe the layouts. */
enum column { TYPES, SOURCE_TYPES, DIGESTS, TEXTS, COLUMNS };
static const char *const column_keys[COLUMNS] = {"layoutc.layout.types", "layoutc.layout.source_types",
                                                 "layoutc.layout.digests", "layoutc.layout.texts"};

static void read_cell(struct reader *in, enum column column, struct lc_layout *layout) {
    if (column == TYPES) layout->type = read_u32(in);
    if (column == SOURCE_TYPES) layout->source_type = read_u32(in);
    if (column == DIGESTS) {
        read_string(in, layout->digest, sizeof layout->digest);
        in->failed |= !layout->digest[0] || layout->digest[strspn(layout->digest, "0123456789abcdef")];
    }
    if (column == TEXTS) {
        uint64_t size = read_u64(in);
        layout->text_offset = in->at;
        skip(in, size, 1);
        layout->text_size = in->at - layout->text_offset;
    }
}

static int read_column(struct reader *in, uint32_t type, enum column column, struct lc_header *header) {
    in->failed |= type != ARRAY || read_u32(in) != (column < DIGESTS ? U32 : STRING);
    uint64_t count = read_u64(in);
    in->failed |= count > MAX_LAYOUTS;
    for (uint64_t i = 0; i < count && !in->failed; i++) read_cell(in, column, &header->layouts[i]);
    return in->failed ? 0 : (int)count;
}

static const char *const checksum_keys[COVERS] = {"layoutc.checksum.keys", "layoutc.checksum.header",
                                                  "layoutc.checksum.rest", "layoutc.fingerprint.set"};

static void read_checksum(struct reader *in, uint32_t type, int64_t entry, struct lc_checksum *checksum) {
    in->failed |= type != STRING;
    read_string(in, checksum->digits, sizeof checksum->digits);
    checksum->entry = entry;
}

static int position_of(const char *key, const char *const *keys, int count) {
    int position = 0;
    while (position < count && strcmp(key, keys[position])) position++;
    return position;
}

/* Returns the format version, or 0 if there is none. */
static uint32_t read_keys(struct reader *in, uint64_t count, struct lc_header *header) {
    uint32_t version = 0;
    int lengths[COLUMNS] = {0};
    for (uint64_t index = 0; index < count && !in->failed && version <= LATEST_VERSION; index++) {
        char key[64];
        int64_t entry = in->at;
        read_string(in, key, sizeof key);
        uint32_t type = read_u32(in);
        int column = position_of(key, column_keys, COLUMNS), covers = position_of(key, checksum_keys, COVERS);
        if (type == U32 && strcmp(key, VERSION_KEY) == 0) {
            in->failed |= version != 0;
            version = in->failed ? version : read_u32(in);
            header->own_keys_start = entry;
            header->original_key_count = index;
        } else if (version && column < COLUMNS) lengths[column] = read_column(in, type, column, header);
        else if (version && covers < COVERS) read_checksum(in, type, entry, &header->checksums[covers]);
        else if (type == U16 && strcmp(key, "split.no") == 0) read_bytes(in, &header->shard, sizeof header->shard);
        else skip_value(in, type);
    }
    header->keys_end = in->at;
    for (int column = 0; column < COLUMNS; column++) in->failed |= lengths[column] != lengths[0];
    header->layout_count = lengths[0];
    return version;
}

static void read_record(struct reader *in, struct lc_header *header) {
    struct lc_record *record = &header->records[header->record_count];
    bool named = read_string(in, record->name, sizeof record->name);
    uint32_t dimensions = read_u32(in);
    in->failed |= dimensions > MAX_DIMENSIONS;
    skip(in, dimensions, sizeof(int64_t));
    record->type_offset = in->at;
    uint32_t type = read_u32(in);
    skip(in, 1, sizeof(uint64_t));
    if (type <= LAST_PUBLIC_TYPE) return;

    record->layout = 0;
    while (record->layout < header->layout_count && header->layouts[record->layout].type != type) record->layout++;
    in->failed |= !named || record->layout == header->layout_count;
    if (in->failed) return;
    struct lc_layout *layout = &header->layouts[record->layout];
    in->failed |= layout->source_type > LAST_PUBLIC_TYPE;
    if (!layout->user) layout->user = record;
    header->record_count++;
}

bool lc_read_header(FILE *file, struct lc_header *header) {
    memset(header, 0, sizeof *header);
    struct reader in = {.file = file, .at = ftello(file)};
    if (in.at < 0 || fseeko(file, 0, SEEK_END) || (in.end = ftello(file)) < in.at) return false;
    if (in.end - in.at > MAX_HEADER) in.end = in.at + MAX_HEADER;
    header->start = in.at;

    char magic[4];
    read_bytes(&in, magic, sizeof magic);
    uint32_t container = read_u32(&in);
    uint64_t tensors = read_u64(&in), keys = read_u64(&in);
    if (memcmp(magic, "GGUF", 4) || container < 2 || container > 3 || tensors > MAX_TENSORS || keys > MAX_KEYS)
        return false;

    uint32_t version = header->version = read_keys(&in, keys, header);
    if (version > LATEST_VERSION) header->problem = "was written by a later layoutc; upgrade layoutc and its bridge";
    if (version == 0 || version > LATEST_VERSION) return false;
    if (!(header->records = calloc(tensors + 1, sizeof *header->records))) return false;
    while (tensors-- && !in.failed) read_record(&in, header);
    header->end = in.at;
    if (in.failed) header->problem = "has a damaged header; copy it again, or rewrite the original";
    return !in.failed && header->record_count > 0;
}

/* Reads from a GGUF header which tensors are interleaved, and how (docs/file-format.md). */
#ifndef LAYOUTC_HEADER_H
#define LAYOUTC_HEADER_H

#include "base/base.h"

#define VERSION_KEY "layoutc.version"

enum { MAX_LAYOUTS = 64, MAX_DIGEST = 64, MAX_NAME = 63 };

struct lc_layout {
    uint32_t type, source_type;
    char digest[MAX_DIGEST + 1]; /* lower-case hex, so safe in a path */
    int64_t text_offset, text_size;
    const struct lc_record *user; /* the first tensor in this layout, or NULL */
};

struct lc_record {
    char name[MAX_NAME + 1];
    int64_t type_offset; /* where in the file its type id is */
    int layout;
};

enum lc_covers { KEYS, HEADER, REST, SHARD_SET, COVERS };

struct lc_checksum {
    int64_t entry; /* where its key starts, or 0 if the file has none */
    char digits[CHECKSUM_DIGITS + 1];
};

struct lc_header {
    int64_t start, own_keys_start, keys_end, end; /* places in the file */
    uint64_t original_key_count;
    uint32_t version;
    uint16_t shard; /* its place in its set, from 0 */
    struct lc_checksum checksums[COVERS];
    struct lc_layout layouts[MAX_LAYOUTS];
    int layout_count;
    struct lc_record *records; /* of the interleaved tensors, in file order; the caller frees it */
    int record_count;
    const char *problem; /* set if the file is layoutc's, but not one that can be run */
};

/* True if the file, from its current position, is clearly ours and has interleaved tensors. Moves the position. */
bool lc_read_header(FILE *file, struct lc_header *header);

#endif

/* libFuzzer's entry point to the bridge's GGUF header parser. Run it with fuzz/bridge_header.sh. */
#define _GNU_SOURCE
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "model/header.h"

/* What the rest of the bridge takes on trust. */
static void check(const struct lc_header *header, const uint8_t *data, int64_t size) {
    assert(header->record_count > 0 && header->layout_count <= MAX_LAYOUTS && !header->problem);
    assert(0 < header->own_keys_start && header->own_keys_start < header->keys_end && header->end <= size);
    for (int i = 0; i < COVERS; i++) assert(header->checksums[i].entry < header->keys_end);
    int64_t previous = header->keys_end;
    for (const struct lc_record *record = header->records; record < header->records + header->record_count; record++) {
        assert(record->layout >= 0 && record->layout < header->layout_count && strlen(record->name) <= MAX_NAME);
        assert(record->type_offset > previous && record->type_offset + 4 <= header->end);
        previous = record->type_offset;
        const struct lc_layout *layout = &header->layouts[record->layout];
        assert(layout->user && memcmp(data + record->type_offset, &layout->type, 4) == 0);
        assert(layout->digest[0] && strspn(layout->digest, "0123456789abcdef") == strlen(layout->digest));
        assert(layout->text_offset > 0 && layout->text_size >= 0 && layout->text_offset + layout->text_size <= size);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    FILE *file = size ? fmemopen((void *)data, size, "rb") : NULL;
    if (!file) return 0;
    struct lc_header header;
    if (lc_read_header(file, &header)) check(&header, data, (int64_t)size);
    free(header.records);
    fclose(file);
    return 0;
}

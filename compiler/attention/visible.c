/* Which cells a job is shown. It goes by the mask alone, so windows, holes and other sequences need no cases. */

enum { MINUS_INFINITY = 0xfc00 }; /* as an f16 */

static int64_t offset_of(const struct layoutc_rows *rows, int64_t row, int64_t head, int64_t stream) {
    return row * rows->stride + head * rows->head_stride + stream * rows->stream_stride;
}

static int64_t mask_offset(problem *p, int64_t token, int64_t head, int64_t stream) {
    return offset_of(&p->mask, token, head % p->mask_heads, stream % p->mask_streams);
}

static const uint16_t *mask_row(problem *p, int64_t token, int64_t head, int64_t stream) {
    return (const uint16_t *)((const char *)p->mask.data + mask_offset(p, token, head, stream));
}

/* Tokens of one sequence share the reading of its cells. Those of different ones would waste it. */
static bool follows_on(problem *p, int64_t token, int64_t stream) {
    if (token == 0 || !p->mask.data) return true;
    const uint16_t *a = mask_row(p, token - 1, 0, stream), *b = mask_row(p, token, 0, stream);
    int64_t surplus = 0; /* of the cells that both see, over those that only one does */
    for (int64_t first = 0; first < p->cells; first += INT16_MAX) {
        int16_t subtotal = 0; /* as narrow as the mask, so that it vectorises well */
        for (int64_t column = first, end = MIN(p->cells, first + INT16_MAX); column < end; column++) {
            const bool one = a[column] != MINUS_INFINITY, other = b[column] != MINUS_INFINITY;
            subtotal += (one & other) - (one ^ other);
        }
        surplus += subtotal;
    }
    return surplus >= 0;
}

/* For each of those columns, whether any of the job's rows sees it, and whether any has a mask but 0 for it. */
static void summarise(problem *p, const struct job *job, struct layoutc_range columns, uint16_t *restrict seen,
                      uint16_t *restrict biased) {
    const int64_t sharing = sharing_of(p), count = MAX(columns.end - columns.first, 0);
    memset(seen + columns.first, !p->mask.data, (size_t)count * sizeof *seen);
    memset(biased + columns.first, 0, (size_t)count * sizeof *biased);
    const uint16_t *previous = NULL;
    for (int64_t head = 0; p->mask.data && head < (p->mask_heads > 1 ? job->heads : 1); head++)
        for (int64_t row = job->first_row; row < job->first_row + job->rows; row++) {
            const int64_t query_head = (job->first_head + head) * sharing + row % sharing;
            const uint16_t *mask = mask_row(p, row / sharing, query_head, job->stream);
            if (mask == previous) continue;
            previous = mask;
            for (int64_t column = columns.first; column < columns.end; column++) {
                seen[column] |= mask[column] ^ MINUS_INFINITY;
                biased[column] |= mask[column];
            }
        }
}

/* From the first column that the job sees to the last. It looks inwards from each end, ever further, since a job with
   one split of many must not read the whole mask. */
static struct layoutc_range seen_range(problem *p, const struct job *job, uint16_t *seen, uint16_t *biased) {
    int64_t first = 0, end = p->cells;
    for (int64_t reach = LINE, known = 0; first == known && first < end; reach *= 2) {
        known = MIN(first + reach, end);
        summarise(p, job, (struct layoutc_range){first, known}, seen, biased);
        while (first < known && !seen[first]) first++;
    }
    for (int64_t reach = LINE, known = end; end == known && first < end; reach *= 2) {
        known = MAX(end - reach, first);
        summarise(p, job, (struct layoutc_range){known, end}, seen, biased);
        while (end > known && !seen[end - 1]) end--;
    }
    return (struct layoutc_range){first, end};
}

struct listing {
    int64_t count, plain; /* the first `plain` cells need no mask */
};

/* Repeats the last cell for two tiles, so that padding and prefetching stay among cells that may be read. */
static struct listing list_cells(problem *p, const struct job *job, int64_t splits, struct cell *cells,
                                 uint16_t *summary) {
    uint16_t *seen = summary, *biased = summary + p->cells;
    struct layoutc_range split = {0, p->cells};
    if (splits > 1) split = split_of(job, splits, seen_range(p, job, seen, biased));
    summarise(p, job, split, seen, biased);
    while (split.first < split.end && !seen[split.end - 1]) split.end--;

    const char *rows = p->cell_rows.data;
    const int32_t *row_of = rows ? (const int32_t *)(rows + job->stream * p->cell_rows.stream_stride) : NULL;
    const int64_t key_stride = p->keys.stride, value_stride = p->values.stride;
    int64_t count = 0, plain = 0;
    for (int64_t column = split.first; column < split.end; column++) {
        const int64_t row = row_of ? row_of[column] : column;
        if (!seen[column] || row < 0) continue;
        int64_t place = count++;
        if (!biased[column]) {
            if (plain < place) cells[place] = cells[plain];
            place = plain++;
        }
        cells[place] = (struct cell){row * key_stride, row * value_stride, column * (int64_t)sizeof(uint16_t)};
    }
    for (int64_t extra = 0; count && extra < 2 * job->kernel->tile; extra++) cells[count + extra] = cells[count - 1];
    return (struct listing){count, plain};
}

static bool hides(const uint16_t *mask, const struct cell *cell) {
    return mask[cell->column / (int64_t)sizeof *mask] == MINUS_INFINITY;
}

/* Gives the cells that this mask hides the value of one that it shows. The order stays, and so do the sums' bits. */
static struct listing replace_hidden_values(const uint16_t *mask, struct cell *cells, struct listing listing) {
    const struct cell *shown = cells, *end = cells + listing.count;
    while (shown < end && hides(mask, shown)) shown++;
    if (shown == end) return (struct listing){0};
    for (struct cell *cell = cells + listing.plain; cell < end; cell++)
        if (hides(mask, cell)) cell->value = shown->value;
    return listing;
}

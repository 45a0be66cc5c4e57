/* Follows the bridge's scheduler.c and balance.h. */
struct product {
    struct lc_schedule schedule;
    struct lc_slice_place *slices;
    int64_t count;
    int64_t *reach; /* for each thread, its first row and its end, in any matrix */
};

static double product_cost(const void *context, struct layoutc_range chunk, int thread) {
    const struct product *product = context;
    int64_t cost = 0, *reach = product->reach + 2 * thread;
    for (int64_t i = 0; i < product->count; i++) {
        const struct layoutc_range rows = lc_rows_in_chunk(&product->schedule, product->slices[i], chunk);
        cost += lc_cost(rows.end - rows.first, product->slices[i].tokens);
        if (rows.first < rows.end) reach[0] = MIN(reach[0], rows.first), reach[1] = MAX(reach[1], rows.end);
    }
    return (double)cost;
}

/* `tokens` meet each matrix. Returns the cost of the whole product. */
int64_t play_product(const int64_t kernel[3], int64_t rows, int64_t row_bytes, const int64_t *tokens, int64_t matrices,
                     int64_t threads, int64_t is_numa, const double *speeds, double *costs, int64_t *reach) {
    struct lc_product_shape shape = {
        .rows = rows, .row_bytes = row_bytes, .matrices = matrices, .fewest_rows = kernel[0], .row_step = kernel[1],
        .token_step = kernel[2], .fewest_tokens = kernel[2], .threads = (int)threads, .is_numa = is_numa};
    for (int64_t m = 0; m < matrices; m++)
        shape.tokens += tokens[m], shape.most_tokens = MAX(shape.most_tokens, tokens[m]);
    const struct lc_tile tile = lc_choose_tile(&shape);
    struct product product = {.slices = malloc((size_t)shape.tokens * sizeof *product.slices), .reach = reach};
    int64_t whole = 0;
    for (int64_t m = 0, before = 0; m < matrices; before += tokens[m++])
        for (int64_t first = 0; first < tokens[m]; first += tile.tokens, product.count++) {
            const int64_t length = MIN(tile.tokens, tokens[m] - first);
            product.slices[product.count] = (struct lc_slice_place){product.count, before + first, length};
            whole += lc_cost(rows, length);
        }
    product.schedule = lc_schedule(&shape, tile, product.count);
    play(&product.schedule.work, (int)threads, speeds, costs, product_cost, &product);
    free(product.slices);
    return whole;
}

/* The loops around the kernels. Unpacked weights stay in the L1 cache, and a slab of activations in the L2. */

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

/* The size, in whole `step`s, that cuts `total` into the fewest equal shares of at most `limit`. */
static inline int64_t share(int64_t total, int64_t limit, int64_t step) {
    const int64_t steps = total / step, most = limit < step ? 1 : limit / step, shares = (steps + most - 1) / most;
    return (steps + shares - 1) / shares * step;
}

static inline size_t group_bytes(int64_t k) { return ((size_t)(k / BLOCK_SIZE) * ACT_BLOCK_BYTES + 63) / 64 * 64; }

static size_t act_size(int64_t tokens, int64_t k) {
    return (size_t)((tokens + TOKEN_GROUP - 1) / TOKEN_GROUP) * group_bytes(k);
}

static inline size_t scale_offset(int64_t token, int64_t block, int64_t k) {
    const size_t in_group = (size_t)(block * ACT_BLOCK_BYTES + ACT_SCALE_OFFSET + token % TOKEN_GROUP * 4);
    return (size_t)(token / TOKEN_GROUP) * group_bytes(k) + in_group;
}

static void quantize(void *act, const float *x, int64_t x_stride, const int64_t *x_index, int64_t tokens, int64_t k) {
    for (int64_t token = 0; token < tokens; token++) {
        const int place = (int)(token % TOKEN_GROUP), lone = TOKEN_GROUP > 1 && place == 0 && token == tokens - 1;
        const float *in = x + (x_index ? x_index[token] : token) * x_stride;
        uint8_t *block = (uint8_t *)act + (size_t)(token / TOKEN_GROUP) * group_bytes(k);
        for (int64_t done = 0; done < k; done += BLOCK_SIZE, block += ACT_BLOCK_BYTES) {
            if (lone) quantize_block(block, 0, TOKEN_GROUP, in + done); /* it fills its group */
            else quantize_block(block, place, 1, in + done);
        }
    }
}

struct job {
    float *y;
    int64_t y_stride;
    const int64_t *y_index;
    const uint8_t *w, *act;
    int64_t blocks, act_stride;
};

static inline float *output(const struct job *job, int64_t token, int64_t row) {
    return job->y + (job->y_index ? job->y_index[token] : token) * job->y_stride + row;
}

static inline const uint8_t *tile_at(const struct job *job, int64_t row, int64_t block) {
    return job->w + (row / TILE_ROWS * job->blocks + block) * TILE_BYTES;
}

/* Runs one kernel down the rows. Past the last row or token, it repeats that one and drops the result. */
static void stream_rows(const struct job *job, int64_t row, int64_t end_row, int64_t token, int count) {
    const struct stream chosen = streams[count - 1];
    const uint8_t *w[STREAM_ROWS / TILE_ROWS], *x[STREAM_TOKENS];
    float spare[STREAM_TOKENS][STREAM_ROWS], *y[STREAM_TOKENS];
    for (int t = 0; t < chosen.tokens; t++) {
        x[t] = job->act + (token + least(t, count - 1)) / TOKEN_GROUP * job->act_stride;
        y[t] = spare[t];
    }
    for (; row < end_row; row += chosen.rows) {
        const int ragged = row + chosen.rows > end_row;
        for (int i = 0; i < STREAM_ROWS / TILE_ROWS; i++) w[i] = tile_at(job, least(row + i * TILE_ROWS, end_row - 1), 0);
        for (int t = 0; t < count; t++) y[t] = ragged ? spare[t] : output(job, token + t, row);
        chosen.kernel(y, w, x, job->blocks);
        for (int t = 0; ragged && t < count; t++)
            memcpy(output(job, token + t, row), spare[t], (size_t)(end_row - row) * sizeof(float));
    }
}

/* Reads each weight from memory once: if the tokens need several kernels, those take a few rows in turns. */
static void stream(const struct job *job, int64_t row, int64_t end_row, int64_t first_token, int64_t end_token) {
    const int64_t turn = end_token - first_token > STREAM_TOKENS ? STREAM_ROWS : end_row - row;
    for (; row < end_row; row += turn)
        for (int64_t token = first_token; token < end_token; token += STREAM_TOKENS)
            stream_rows(job, row, least(row + turn, end_row), token, (int)least(end_token - token, STREAM_TOKENS));
}

/* Unpacks `blocks` of one panel of rows, and sweeps the tokens over it while the next panel's weights arrive. */
static void panel_times_tokens(const struct job *job, int64_t row, int64_t block, int64_t blocks, int64_t token,
                               int64_t end_token) {
    _Alignas(64) uint8_t panel[PANEL_BLOCKS * PANEL_BLOCK_BYTES];
    const uint8_t *w[PANEL_ROWS / TILE_ROWS];
    for (int i = 0; i < PANEL_ROWS / TILE_ROWS; i++) w[i] = tile_at(job, row + i * TILE_ROWS, block);
    fill_panel(panel, w, blocks);

    const int64_t next_panel = PANEL_ROWS / TILE_ROWS * job->blocks * TILE_BYTES;
    const int64_t per_sweep = blocks * TILE_BYTES * SWEEP_TOKENS / (end_token - token) + 1;
    for (int64_t fetched = 0, due = per_sweep; token < end_token; token += SWEEP_TOKENS, due += per_sweep) {
        for (; PREFETCH > 0 && fetched < due; fetched += 64)
            for (int i = 0; i < PANEL_ROWS / TILE_ROWS; i++) prefetch_far(w[i], next_panel + fetched);
        float *y[SWEEP_TOKENS];
        for (int t = 0; t < SWEEP_TOKENS; t++) {
            y[t] = output(job, token + t, row);
            for (int i = 0; i < PANEL_ROWS; i += 16) prefetch_output(y[t] + i); /* tokens lie far apart */
        }
        const uint8_t *x = job->act + token / TOKEN_GROUP * job->act_stride + block * ACT_BLOCK_BYTES;
        sweep_panel(y, panel, x, job->act_stride, blocks, block > 0);
    }
}

static void gemm(const struct job *job, int64_t rows, int64_t tokens) {
    const int64_t slab_blocks = share(job->blocks, PANEL_BLOCKS, 1);
    const int64_t slab_tokens = share(tokens, SLAB_BYTES * TOKEN_GROUP / (slab_blocks * ACT_BLOCK_BYTES), SWEEP_TOKENS);
    for (int64_t token = 0; token < tokens; token += slab_tokens)
        for (int64_t block = 0; block < job->blocks; block += slab_blocks)
            for (int64_t row = 0; row < rows; row += PANEL_ROWS)
                panel_times_tokens(job, row, block, least(slab_blocks, job->blocks - block), token,
                                   least(token + slab_tokens, tokens));
}

static void matmul(float *y, int64_t y_stride, const int64_t *y_index, const void *w, const void *act, int64_t rows,
                   int64_t tokens, int64_t k) {
    const struct job job = {y, y_stride, y_index, w, act, k / BLOCK_SIZE, (int64_t)group_bytes(k)};
    /* Filling a panel costs about as much as three tokens, and pays for itself at about sixteen. */
    const int many = tokens >= 16 && tokens >= SWEEP_TOKENS && k > 0;
    const int64_t panel_rows = many ? rows - rows % PANEL_ROWS : 0, swept = tokens - tokens % SWEEP_TOKENS;
    if (panel_rows) gemm(&job, panel_rows, swept);
    if (swept < tokens) stream(&job, 0, panel_rows, swept, tokens);
    stream(&job, panel_rows, rows, 0, tokens);
}

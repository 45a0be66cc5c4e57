/* Takes one head through a batch on one thread, for the cycle model. With -DCODE it calls that generated kernel, and
   otherwise ggml's op. -DIS_DELTA is 1 or 0. Usage: PROGRAM by_head|by_channel|by_row ROWS TOKENS WIDTH */
#include "cycles.h"

/* expf has a quick way out at 0. */
static void *gates(int64_t count) {
    float *all = zeros(count * sizeof *all);
    for (int64_t i = 0; i < count; i++) all[i] = -0.1f;
    return all;
}

#ifdef CODE
#include "operators/operators.h"

#if IS_DELTA
extern const struct layoutc_delta_net CODE;
#define BY_ROW NULL
#else
extern const struct layoutc_scan CODE;
#define BY_ROW CODE.by_row
#endif

static void trace(const char *form, int64_t rows, int64_t tokens, int64_t width) {
    layoutc_recurrence *function = strcmp(form, "by_head") ? CODE.by_channel : CODE.by_head;
    if (!strcmp(form, "by_row")) function = BY_ROW;
    const int64_t stride = 4 * (rows + width);
    uint8_t *y = zeros(tokens * stride), *inputs = zeros(tokens * stride), *state = zeros(4 * rows * width);
    uint8_t *gate = gates((tokens + rows) * width), *scratch = zeros(CODE.scratch_bytes(rows, width));
    trace_mark();
    function(y, stride, inputs, stride, inputs, stride, inputs, stride, gate, IS_DELTA * 4 * width, inputs, stride,
             state, state, rows, width, tokens, scratch);
    trace_mark();
}

#else
#include "peer_pool.h"

static struct ggml_context *ctx;

static struct ggml_tensor *tensor(int type, int64_t ne0, int64_t ne1, int64_t ne2) {
    struct ggml_tensor *made = ggml_new_tensor_3d(ctx, type, ne0, ne1, ne2);
    made->data = zeros(ggml_nbytes(made));
    return made;
}
#define FLOATS(...) tensor(GGML_TYPE_F32, __VA_ARGS__)

static void trace(const char *form, int64_t rows, int64_t tokens, int64_t width) {
    ctx = ggml_init((struct ggml_init_params){.mem_size = 1 << 16, .no_alloc = true});
    const int64_t heads = strcmp(form, "by_row") ? 1 : rows, columns = strcmp(form, "by_head") ? width : 1;
    struct ggml_tensor *state = FLOATS(width, rows / heads, heads), *values = FLOATS(rows / heads, heads, tokens);
    struct ggml_tensor *keys = FLOATS(width, 1, tokens), *gate = FLOATS(columns, heads, IS_DELTA ? tokens : 1);
    gate->data = gates(ggml_nelements(gate));
    struct ggml_tensor *node =
        IS_DELTA ? ggml_gated_delta_net(ctx, keys, keys, values, gate, FLOATS(1, 1, tokens), state, 1)
                 : ggml_ssm_scan(ctx, state, values, FLOATS(heads, tokens, 1), gate, keys, keys,
                                 tensor(GGML_TYPE_I32, 1, 1, 1), 1);
    node->data = zeros(ggml_nbytes(node));
    const struct ggml_compute_params one_thread = {.nth = 1, .wsize = 1 << 20, .wdata = zeros(1 << 20)};
    void *cache = zeros(ggml_nbytes(state));
    trace_mark();
    if (IS_DELTA) memcpy(state->data, cache, ggml_nbytes(state)); /* the graph's gather, which we do without */
    (IS_DELTA ? ggml_compute_forward_gated_delta_net : ggml_compute_forward_ssm_scan)(&one_thread, node);
    memcpy(cache, (char *)node->data + ggml_nbytes(values), ggml_nbytes(state)); /* and its store */
    trace_mark();
}
#endif

int main(int argc, char **argv) {
    if (argc != 5) return 2;
    const struct work work = work_from(argv);
    trace(argv[1], work.rows, work.tokens, work.k);
    return 0;
}

/* Calls llama.cpp's flash attention on one thread, for the cycle model. -DKEY and -DVALUE name the cache's types. */
#include "cycles_attention.h"
#include "peer_pool.h"

static struct ggml_tensor *tensor(struct ggml_context *ctx, int type, int64_t size, int64_t rows, int64_t heads) {
    struct ggml_tensor *made = ggml_new_tensor_3d(ctx, type, size, rows, heads);
    made->data = small_numbers(ggml_nbytes(made));
    return made;
}

int main(int argc, char **argv) {
    if (argc != 6) return 2;
    const struct shape s = shape_from(argv);
    struct ggml_context *ctx = ggml_init((struct ggml_init_params){.mem_size = 1 << 16, .no_alloc = true});
    struct ggml_tensor *q = tensor(ctx, GGML_TYPE_F32, s.key_size, s.tokens, s.sharing);
    struct ggml_tensor *mask = tensor(ctx, GGML_TYPE_F16, s.cells, s.tokens, 1);
    struct ggml_tensor *node = ggml_flash_attn_ext(ctx, q, tensor(ctx, KEY, s.key_size, s.cells, 1),
                                                   tensor(ctx, VALUE, s.value_size, s.cells, 1), mask, 1, 0, 0);
    ggml_prec_set_acc(node, GGML_PREC_F32); /* as llama.cpp does */
    q->data = queries_of(s);
    mask->data = causal_mask(s);
    node->data = zeros(ggml_nbytes(node));
    const struct ggml_compute_params one_thread = {.nth = 1, .wsize = 1 << 22, .wdata = zeros(1 << 22)};
    trace_mark();
    ggml_compute_forward_flash_attn_ext(&one_thread, node);
    trace_mark();
    return 0;
}

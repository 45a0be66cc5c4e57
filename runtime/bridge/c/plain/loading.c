/* A loader reads a file's tensors without their bytes, asks for each whether a buffer that repacks would suit it, and
   then duplicates it. That question is an offer: the loader is ready to do without those bytes, and the user to pay
   for a private copy. We answer no for the buffer, so that the bytes stay as they are, and make the copy ourselves. */
#include "plain/copies.h"

/* Of the model that this thread is loading. */
static _Thread_local int64_t opened_bytes, stored_bytes;
static _Thread_local bool wants_repacking;

void lc_start_model(void) {
    opened_bytes = stored_bytes = 0;
    wants_repacking = lc_device_offloads = false;
}

void lc_note_wish_to_repack(void) { wants_repacking = true; }

bool lc_model_is_in_store(void) { return stored_bytes > opened_bytes / 10 * 9 && !lc_is_beside_device; }

/* Only a graph will tell which is the head. The user has asked for its copy, so that needs no offer. */
static void note_possible_heads(context *ctx) {
    for (tensor *each = REAL(ggml_get_first_tensor)(ctx); each; each = REAL(ggml_get_next_tensor)(ctx, each)) {
        struct lc_mark mark = lc_mark_of(each);
        mark.may_be_head = lc_wants_fast_head() && lc_is_quantised(each) && !mark.is_left &&
                           each->ne[1] >= FEWEST_HEAD_ROWS && lc_row_count(each) == each->ne[1];
        if (mark.may_be_head) lc_set_mark(each, mark);
    }
}

void lc_note_plain_file(context *ctx, const char *path) {
    lc_say_if_no_target();
    if (lc_wants_fast_head() && !lc_serves_plain())
        lc_say_once("--fast-head leaves the head exact, as ggml runs plain models itself");
    if (!lc_serves_plain()) return;
    const int source = path ? lc_new_source(path) : 0;
    for (tensor *each = REAL(ggml_get_first_tensor)(ctx); each; each = REAL(ggml_get_next_tensor)(ctx, each)) {
        opened_bytes += (int64_t)REAL(ggml_nbytes)(each);
        if (!lc_is_quantised(each)) continue;
        lc_expect_type(each->type);
        if (source) lc_set_mark(each, (struct lc_mark){.source = source});
    }
    note_possible_heads(ctx);
}

void lc_leave_the_rest(context *ctx) {
    for (tensor *each = REAL(ggml_get_first_tensor)(ctx); each; each = REAL(ggml_get_next_tensor)(ctx, each))
        if (lc_is_quantised(each) && !lc_kernel_of(each)) lc_set_mark(each, (struct lc_mark){.is_left = true});
    note_possible_heads(ctx);
}

/* A scheduler asks the same question, but of nodes in a graph, which have names. A loader that has looked for buffers
   that repack, in a build that has none, asks it of plain memory. */
static bool is_offer(device *asked, const tensor *node) {
    const tensor *weights = node->src[0];
    return !node->name[0] && weights && weights->op == OP_NONE && weights->buffer && !weights->data &&
           (wants_repacking || !lc_is_plain_memory(weights)) && REAL(ggml_backend_dev_type)(asked) == DEVICE_CPU;
}

/* Other buffers, such as KleidiAI's, may be faster than our kernels. */
static bool is_slower(buffer *repacking) {
    const char *name = REAL(ggml_backend_buffer_name)(repacking);
    return !strcmp(name, "CPU_REPACK") || !strcmp(name, "AMX");
}

/* Repacked weights are never sent to a GPU, and plain ones are: so where one would take them, our no would change what
   is offloaded. A table is marked too, because a model's head may turn out to be that very tensor. */
bool lc_takes_offer(device *asked, const tensor *node, bool is_supported) {
    if (!lc_serves_plain() || !is_offer(asked, node)) return false;
    const tensor *weights = node->src[0];
    struct lc_mark mark = lc_mark_of(weights);
    if (mark.is_left || lc_kernel_of(weights)) return false; /* of a rewritten file */
    const bool repacks = !lc_is_plain_memory(weights);
    if (lc_plain_mode() == MODE_OTHER) return repacks; /* no byte may move */
    if (lc_device_offloads || !lc_is_worth_copying(weights)) return false;
    if (repacks && is_supported && !is_slower(weights->buffer)) return false;
    const bool is_table = lc_is_op(node, "GET_ROWS");
    if (!is_table && !(lc_is_product(node) && lc_interleaving_kernel(weights))) return false;
    mark.is_offered = true, mark.is_table = is_table;
    lc_set_mark(weights, mark);
    return repacks && !is_table;
}

/* ggml also starts an op's result as a duplicate, but of a tensor that has memory. */
void lc_pass_mark(context *ctx, const tensor *original, tensor *duplicate) {
    const struct lc_mark mark = lc_mark_of(original);
    if (!mark.magic || mark.copy || original->data || original->buffer) return;
    const int copy = mark.is_offered || mark.may_be_head ? lc_new_copy(ctx, duplicate, mark) : 0;
    if (copy && mark.is_offered && lc_source_is_stored(mark.source))
        stored_bytes += (int64_t)REAL(ggml_nbytes)(original);
    if (copy || mark.is_left) lc_set_mark(duplicate, (struct lc_mark){.copy = copy, .is_left = mark.is_left});
}

/* Versions of ggml differ in where this node keeps what. So have the loaded one build a node, and look. */
#include "operators/flash.h"

#include <pthread.h>

enum { Q, K, V, MASK, USUAL_SOURCES };
enum { NOWHERE = -1 };

static struct {
    bool are_known;
    int scale, max_bias, cap, precision, most_cells; /* among op_params */
    int sinks, cell_rows;                            /* among src */
} places;

static int place_of(const void *wanted, const void *array, size_t size, int count) {
    for (int i = 0; i < count; i++)
        if (memcmp(wanted, (const char *)array + i * size, size) == 0) return i;
    return NOWHERE;
}

static int param_place(const tensor *node, const void *word) {
    return place_of(word, node->op_params, sizeof *node->op_params, MAX_PARAMS);
}

static int source_place(const tensor *node, const tensor *source) {
    return place_of(&source, node->src, sizeof *node->src, MAX_SOURCES);
}

/* Its setter has had several names, and its getter one. */
static int precision_place(tensor node) {
    for (int i = 0; i < MAX_PARAMS; i++) node.op_params[i] = i + 1;
    return lc_ggml()->ggml_flash_attn_ext_get_prec(&node) - 1;
}

static void learn_from(context *ctx) {
    const struct lc_ggml *ggml = lc_ggml();
    enum { KEY_SIZE = 2, VALUE_SIZE = 3, TOKENS = 5, CELLS = 64, MOST_CELLS = 7 };
    const float scale = 2, max_bias = 3, cap = 5;
    tensor *q = REAL(ggml_new_tensor_2d)(ctx, TYPE_F32, KEY_SIZE, TOKENS);
    tensor *k = REAL(ggml_new_tensor_2d)(ctx, TYPE_F16, KEY_SIZE, CELLS);
    tensor *v = REAL(ggml_new_tensor_2d)(ctx, TYPE_F16, VALUE_SIZE, CELLS);
    tensor *mask = REAL(ggml_new_tensor_2d)(ctx, TYPE_F16, CELLS, CELLS);
    tensor *sinks = REAL(ggml_new_tensor_2d)(ctx, TYPE_F32, 1, 1);
    tensor *rows = REAL(ggml_new_tensor_2d)(ctx, TYPE_I32, CELLS, 1);

    tensor *node = ggml->ggml_flash_attn_ext(ctx, q, k, v, mask, scale, max_bias, cap);
    if (ggml->ggml_flash_attn_ext_add_sinks) ggml->ggml_flash_attn_ext_add_sinks(node, sinks);
    if (ggml->ggml_flash_attn_ext_set_n_kv_max) ggml->ggml_flash_attn_ext_set_n_kv_max(node, MOST_CELLS);
    places.scale = param_place(node, &scale);
    places.max_bias = param_place(node, &max_bias);
    places.cap = param_place(node, &cap);
    places.precision = ggml->ggml_flash_attn_ext_get_prec ? precision_place(*node) : NOWHERE;
    places.most_cells = param_place(node, &(int32_t){MOST_CELLS});
    places.sinks = source_place(node, sinks);
    places.cell_rows = ggml->ggml_flash_attn_ext_rows
                           ? source_place(ggml->ggml_flash_attn_ext_rows(ctx, q, k, v, mask, rows, 1, 0, 0), rows)
                           : NOWHERE;
    if (MIN(places.scale, MIN(places.max_bias, places.cap)) != NOWHERE &&
        !memcmp(node->src, (tensor *[]){q, k, v, mask}, USUAL_SOURCES * sizeof q) &&
        !memcmp(node->ne, (int64_t[]){VALUE_SIZE, 1, TOKENS, 1}, sizeof node->ne))
        places.are_known = true;
}

static void learn(void) {
    context *ctx = REAL(ggml_init)((struct ggml_init_params){.mem_size = 16384, .no_alloc = true});
    if (ctx && lc_ggml()->ggml_flash_attn_ext && !strcmp(REAL(ggml_type_name)(TYPE_F16), "f16")) learn_from(ctx);
    REAL(ggml_free)(ctx);
}

static bool knows_form(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, learn);
    return places.are_known;
}

/* For `layoutc doctor`, once layoutc_ggml_problem has found none. */
EXPORTED int layoutc_ggml_attention_is_known(void) { return knows_form(); }

static const tensor *source_at(const tensor *node, int place) { return place == NOWHERE ? NULL : node->src[place]; }

static bool has_rows(const tensor *any, int type) {
    return !any || (any->type == type && any->nb[0] == REAL(ggml_type_size)(type));
}

static bool has_shapes(const tensor *node) {
    const int64_t *q = node->src[Q]->ne, *k = node->src[K]->ne, *v = node->src[V]->ne;
    const tensor *mask = node->src[MASK], *sinks = source_at(node, places.sinks);
    const tensor *rows = source_at(node, places.cell_rows);
    const int64_t cells = rows ? rows->ne[0] : k[1];
    return k[0] == q[0] && !memcmp(k + 1, v + 1, 3 * sizeof *k) &&
           !memcmp(node->ne, (int64_t[]){v[0], q[2], q[1], q[3]}, sizeof node->ne) &&
           node->nb[3] == (size_t)(v[0] * q[2] * q[1]) * sizeof(float) &&
           (!mask || (mask->ne[0] >= cells && mask->ne[1] >= q[1] && mask->ne[2] > 0 && mask->ne[3] > 0)) &&
           (!sinks || sinks->ne[0] == q[2]) && (!rows || rows->ne[1] == q[3]);
}

/* Two parameters are only hints: we always sum in f32, and always skip hidden cells. */
const char *lc_flash_unknown(const tensor *node) {
    if (!knows_form()) return "it has a form that is new to us";
    for (int i = 0; i < MAX_PARAMS; i++)
        if (node->op_params[i] && i != places.scale && i != places.max_bias && i != places.cap &&
            i != places.precision && i != places.most_cells)
            return "it has a parameter that is new to us";
    for (int i = USUAL_SOURCES; i < MAX_SOURCES; i++)
        if (node->src[i] && i != places.sinks && i != places.cell_rows) return "it has an input that is new to us";
    const tensor *k = node->src[K], *v = node->src[V];
    if (!has_rows(node, TYPE_F32) || !has_rows(node->src[Q], TYPE_F32) || !has_rows(k, k->type) ||
        !has_rows(v, v->type) || !has_rows(node->src[MASK], TYPE_F16) ||
        !has_rows(source_at(node, places.sinks), TYPE_F32) || !has_rows(source_at(node, places.cell_rows), TYPE_I32))
        return "an input has another type, or rows that do not lie in one piece";
    return has_shapes(node) ? NULL : "the shapes of its inputs do not match one another";
}

static struct layoutc_rows rows_of(const tensor *any) {
    if (!any) return (struct layoutc_rows){0};
    return (struct layoutc_rows){any->data, (int64_t)any->nb[1], (int64_t)any->nb[2], (int64_t)any->nb[3]};
}

struct layoutc_attention_problem lc_flash_problem(const tensor *node) {
    const tensor *q = node->src[Q], *k = node->src[K], *v = node->src[V], *mask = node->src[MASK];
    const tensor *sinks = source_at(node, places.sinks), *rows = source_at(node, places.cell_rows);
    float numbers[MAX_PARAMS];
    memcpy(numbers, node->op_params, sizeof numbers);
    return (struct layoutc_attention_problem){
        .streams = q->ne[3], .tokens = q->ne[1], .heads = q->ne[2], .cells = rows ? rows->ne[0] : k->ne[1],
        .cache_streams = k->ne[3], .cache_heads = k->ne[2],
        .mask_streams = mask ? mask->ne[3] : 1, .mask_heads = mask ? mask->ne[2] : 1,
        .key_size = k->ne[0], .value_size = v->ne[0],
        .queries = rows_of(q), .keys = rows_of(k), .values = rows_of(v), .mask = rows_of(mask),
        .cell_rows = {.data = rows ? rows->data : NULL, .stream_stride = rows ? (int64_t)rows->nb[1] : 0},
        .sinks = sinks ? sinks->data : NULL,
        .scale = numbers[places.scale], .cap = numbers[places.cap], .max_bias = numbers[places.max_bias],
        .out = node->data,
    };
}

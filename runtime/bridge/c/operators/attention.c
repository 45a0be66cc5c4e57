/* ggml_flash_attn_ext. */
#include "operators/flash.h"
#include "operators/operator.h"

typedef const struct layoutc_attention attention_kernel;

enum { PIECE = 32 };

bool lc_wants_attention(void) {
    static _Atomic enum lc_mode mode;
    if (!mode) mode = lc_mode("LAYOUTC_ATTENTION", "always");
    if (mode == MODE_OFF) lc_explain("llama.cpp computes all attention, as LAYOUTC_ATTENTION is off");
    else if (mode == MODE_AUTO && !lc_is_wanted())
        lc_explain("llama.cpp computes the attention of a plain model that is left to it, unless LAYOUTC_ATTENTION is "
                   "always");
    else return true;
    return false;
}

/* Our own copy of its name, which may then go into a path. */
static const char *cache_type(int type) {
    const char *const *name = lc_cache_types;
    while (*name && strcmp(*name, REAL(ggml_type_name)(type))) name++;
    if (!*name) lc_say_once("llama.cpp computes attention, as we have none for a %s cache", REAL(ggml_type_name)(type));
    return *name;
}

static bool has_our_size(int type, int32_t piece_bytes) {
    return (int64_t)REAL(ggml_type_size)(type) * PIECE == piece_bytes * REAL(ggml_blck_size)(type);
}

static void explain_no_kernel(const char *key, const char *value) {
    if (!lc_best_target(lc_float_targets))
        lc_say_once("llama.cpp computes attention, as none here suits this CPU and LAYOUTC_TARGET");
    else if (lc_can_build())
        lc_say_once("llama.cpp computes attention, which is slower, as ours could not be built; see `layoutc doctor`");
    else
        lc_say_once("llama.cpp computes attention, which is slower, as this library has none for this cache; add "
                    "`--cache-type %s/%s` to the `layoutc bridge` command that built it", key, value);
}

static attention_kernel *kernel_for(int key_type, int value_type) {
    const char *key = cache_type(key_type), *value = cache_type(value_type);
    if (!key || !value) return NULL;
    char pair[64];
    snprintf(pair, sizeof pair, "%s+%s", key, value);
    attention_kernel *code = (attention_kernel *)lc_float_kernel("attention", pair);
    if (!code) explain_no_kernel(key, value);
    else if (!has_our_size(key_type, code->key.piece_bytes) || !has_our_size(value_type, code->value.piece_bytes))
        lc_explain("llama.cpp computes attention, as its %s or %s has another size than ours", key, value);
    else return code;
    return NULL;
}

static bool refuses(const char *why) {
    if (why) lc_explain("llama.cpp computes an attention node, as %s", why);
    return why;
}

static bool match(struct lc_step *step) {
    static _Thread_local struct { int key, value; attention_kernel *code; } last; /* a graph's nodes are alike */
    const tensor *node = lc_result(step);
    if (!lc_wants_attention() || refuses(lc_flash_unknown(node))) return false;
    const int key = node->src[1]->type, value = node->src[2]->type;
    const bool is_new = !last.code || last.key != key || last.value != value;
    attention_kernel *code = is_new ? kernel_for(key, value) : last.code;
    const struct layoutc_attention_problem problem = lc_flash_problem(node);
    if (!code || refuses(code->refusal(&problem))) return false;
    if (is_new)
        lc_say_once("using %s attention for %s keys and %s values", code->descriptor.target, code->key.name,
                    code->value.name);
    last.key = key, last.value = value, last.code = code;
    step->code = &code->descriptor;
    return true;
}

static struct layoutc_scratch scratch(const struct lc_step *step) {
    const struct layoutc_attention_problem problem = lc_flash_problem(lc_result(step));
    return ((attention_kernel *)step->code)->scratch(&problem, step->threads);
}

static void run(const struct lc_step *step, const struct layoutc_team *team) {
    const struct layoutc_attention_problem problem = lc_flash_problem(lc_result(step));
    ((attention_kernel *)step->code)->attend(&problem, team);
}

const struct lc_operator lc_attention = {
    .first_ops = "FLASH_ATTN_EXT ", .match = match, .scratch = scratch, .run = run};

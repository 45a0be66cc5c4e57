/* Checks abi.h against the loaded ggml, once, before the bridge touches any of its structures. */
#include <pthread.h>

#include "ggml/ggml.h"

enum { OBJECT_HEADER = 32 }; /* what ggml keeps in front of each tensor */

static struct lc_probe probe;

static const char *missing_function(void) {
#define REQUIRE(result, name, parameters) \
    if (!lc_ggml()->name) return "it lacks " #name;
    CALLED_FUNCTIONS(REQUIRE)
    REQUIRE(, ggml_free, )
    return NULL;
}

static bool named(int type, const char *name) { return strcmp(REAL(ggml_type_name)(type), name) == 0; }

static void never_run(tensor *node, int thread, int threads, void *userdata) {
    (void)node, (void)thread, (void)threads, (void)userdata;
}

static bool is_zero(const void *bytes, size_t size) {
    const char *at = bytes;
    return at[0] == 0 && memcmp(at, at + 1, size - 1) == 0;
}

/* Has ggml build a few tensors, and looks for each field where we expect it. */
static bool fields_agree(context *ctx) {
    tensor *matrix = REAL(ggml_set_name)(REAL(ggml_new_tensor_2d)(ctx, TYPE_F32, 3, 5), "probe");
    tensor *ids = REAL(ggml_new_tensor_2d)(ctx, TYPE_I32, 5, 1);
    const int64_t ne[] = {3, 5, 1, 1};
    const size_t nb[] = {4, 12, 60, 60};
    if (ids->type != TYPE_I32 || matrix->buffer || memcmp(matrix->ne, ne, sizeof ne) ||
        memcmp(matrix->nb, nb, sizeof nb) || matrix->op != OP_NONE || matrix->data != (void *)(matrix + 1) ||
        !is_zero(matrix->op_params, sizeof matrix->op_params) || strcmp(matrix->name, "probe"))
        return false;

    tensor *view = REAL(ggml_permute)(ctx, matrix, 0, 1, 2, 3);
    tensor *custom = REAL(ggml_custom_4d)(ctx, TYPE_F32, 1, 1, 1, 1, (tensor *[]){matrix, view}, 2, never_run, 1, ctx);
    struct custom_params params;
    memcpy(&params, custom->op_params, sizeof params);
    if (view->view_src != matrix || custom->src[0] != matrix || custom->src[1] != view ||
        params.function != never_run || params.threads != 1 || params.userdata != ctx)
        return false;
    REAL(ggml_build_forward_expand)(REAL(ggml_new_graph_custom)(ctx, 4, false), custom);
    probe.custom_op = custom->op;
    probe.computed_flag = custom->flags;
    return true;
}

static const char *find_problem(void) {
    const char *missing = missing_function();
    if (missing) return missing;
    if (!named(TYPE_F32, "f32") || !named(TYPE_I32, "i32")) return "its type ids differ";
    if (REAL(ggml_tensor_overhead)() != OBJECT_HEADER + sizeof(tensor)) return "its tensors have another size";
    context *ctx = REAL(ggml_init)((struct ggml_init_params){.mem_size = 16384});
    if (!ctx) return "it cannot make a context";
    bool agree = fields_agree(ctx);
    REAL(ggml_free)(ctx);
    return agree ? NULL : "its tensors have other fields";
}

static void run_probe(void) { probe.problem = find_problem(); }

const struct lc_probe *lc_probe(void) {
    static const struct lc_probe second = {.problem = "another copy of ggml came first in this process"};
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (lc_is_second_ggml()) return &second;
    pthread_once(&once, run_probe);
    return &probe;
}

const char *lc_problem_with_rewritten(void) {
    if (lc_probe()->problem) return lc_probe()->problem;
    return lc_ggml()->gguf_init_from_file_ptr ? NULL : "it lacks gguf_init_from_file_ptr";
}

bool lc_can_work(void) {
    const char *problem = lc_probe()->problem;
    if (problem) lc_say_once("ggml computes everything itself, as the bridge cannot work with it: %s", problem);
    return !problem;
}

/* For `layoutc doctor`: why the loaded ggml cannot be used, or NULL. */
EXPORTED const char *layoutc_ggml_problem(void) { return lc_probe()->problem; }
EXPORTED int layoutc_ggml_opens_rewritten(void) { return !lc_problem_with_rewritten(); }

/* The ggml that is loaded in this process. */
#ifndef LAYOUTC_GGML_H
#define LAYOUTC_GGML_H

#include "base/base.h"
#include "ggml/abi.h"

/* symbols.c */
struct lc_ggml {
#define DECLARE_POINTER(result, name, parameters) result(*name) parameters;
    CALLED_FUNCTIONS(DECLARE_POINTER)
    OPTIONAL_FUNCTIONS(DECLARE_POINTER)
    WRAPPED_FUNCTIONS(DECLARE_POINTER)
};
/* A process may hold several copies of ggml. Each call goes on to its caller's, and the bridge serves only one. */
void lc_enter(const void *caller);
bool lc_is_second_ggml(void);
const struct lc_ggml *lc_ggml(void);
_Noreturn void lc_missing(const char *name);
#define REAL(name) (lc_ggml()->name ? lc_ggml()->name : (lc_missing(#name), lc_ggml()->name))

/* The CPU back end may be a plug-in, which comes and goes, so its functions are found by who calls them. */
struct lc_cpu_backend {
    WRAPPED_CPU_FUNCTIONS(DECLARE_POINTER)
};
const struct lc_cpu_backend *lc_cpu_backend(const void *caller);

void lc_require_one_ggml(void);              /* stops if several are loaded */
bool lc_is_real_opener(const void *address); /* is it inside ggml's gguf_init_from_file? */
bool lc_is_numa(void);
int lc_activation_type(int type); /* to which ggml converts the activations that meet these weights; -1 if unknown */

/* probe.c */
struct lc_probe {
    const char *problem; /* NULL if this ggml can be used */
    int custom_op;
    int32_t computed_flag; /* on the nodes of a graph that are to be computed; 0 where all are */
};
const struct lc_probe *lc_probe(void);
const char *lc_problem_with_rewritten(void); /* those files need a little more */
bool lc_can_work(void);                      /* says once why not */

#endif

#include <pthread.h>

#include "operators/operator.h"

/* Those that start with the same op are tried in this order. */
#define OPERATORS(X)                                                                                                  \
    X(output_head) X(matmul) X(expert_matmul) X(gated_matmul) X(gated_expert_matmul) X(look_up) X(attention)          \
    X(weighted_sum) X(rms_norm) X(rowwise) X(rotary) X(convolution) X(staged) X(delta_net) X(scan)

#define DECLARE(name) extern const struct lc_operator lc_##name;
#define ADDRESS(name) &lc_##name,
OPERATORS(DECLARE)
static const struct lc_operator *const table[] = {OPERATORS(ADDRESS)};

enum { MOST_OPS = 256 };

static bool is_listed(const char *name, const char *list) {
    const size_t length = strlen(name);
    while (*list && (strncmp(list, name, length) || list[length] != ' ')) list = strchr(list, ' ') + 1;
    return *list;
}

/* Op numbers differ between versions of ggml, so each is looked up by its name when it is first met. */
const struct lc_operator *const *lc_operators_for(int op) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static const struct lc_operator *by_op[MOST_OPS][COUNT(table) + 1], *const none[] = {NULL};
    static atomic_bool is_known[MOST_OPS];
    if (op < 0 || op >= MOST_OPS) return none;
    if (is_known[op]) return by_op[op];
    pthread_mutex_lock(&lock);
    for (int i = 0, found = 0; i < COUNT(table) && !is_known[op]; i++)
        if (is_listed(REAL(ggml_op_name)(op), table[i]->first_ops)) by_op[op][found++] = table[i];
    is_known[op] = true;
    pthread_mutex_unlock(&lock);
    return by_op[op];
}

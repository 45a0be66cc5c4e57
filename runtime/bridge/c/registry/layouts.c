/* A matmul kernel for each layout of a file: by digest, never by name. */
#include <pthread.h>

#include "registry/registry.h"

static void append(char *list, size_t capacity, const char *name) {
    size_t used = strlen(list);
    snprintf(list + used, capacity - used, "%s%s", used ? ", " : "", name);
}

static void explain_no_target(const char *path, const char *tensor_name) {
    const char *forced = lc_setting("LAYOUTC_TARGET");
    const struct lc_target *unfit = NULL;
    char held[256] = "";
    for (const struct lc_target *target = lc_matmul_targets; target->name; target++) {
        append(held, sizeof held, target->name);
        if (!forced || !strcmp(forced, target->name)) unfit = target;
    }
    if (unfit)
        lc_say("%s: tensor '%s' cannot run on %s kernels, as this CPU lacks %s; %s", path, tensor_name, unfit->name,
               lc_missing_feature(unfit),
               forced ? "unset LAYOUTC_TARGET" : "build the library again with `layoutc bridge`, for this device");
    else
        lc_say("%s: tensor '%s' has no kernels for LAYOUTC_TARGET=%s; unset it, or choose from %s", path, tensor_name,
               forced ? forced : "", held);
}

static void explain_no_kernel(const char *path, const char *tensor_name, const char *target) {
    if (lc_can_build())
        lc_say("%s: no %s kernel could be built for the layout of tensor '%s'; see `layoutc doctor` and `layoutc "
               "verify`, or " USE_THE_ORIGINAL, path, target, tensor_name);
    else
        lc_say("%s: this library has no kernel for the layout of tensor '%s'; build one that has with `layoutc "
               "bridge %s --target %s -o LIB`, or use `layoutc run`", path, tensor_name, path, target);
}

/* The kernels in use are named once, at the first graph: by then every shard has been opened. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static matmul_kernel *in_use[4 * MAX_LAYOUTS];
static atomic_int in_use_count, announced_count;

static bool is_in_use(matmul_kernel *code) {
    int i = in_use_count;
    while (i > 0 && strcmp(in_use[i - 1]->descriptor.key, code->descriptor.key)) i--;
    return i > 0;
}

void lc_note_in_use(matmul_kernel *code) {
    if (is_in_use(code)) return;
    pthread_mutex_lock(&lock);
    if (!is_in_use(code) && in_use_count < COUNT(in_use)) in_use[in_use_count] = code, in_use_count++;
    pthread_mutex_unlock(&lock);
}

/* Among those that are yet to be announced. */
static int first_on(const char *target) {
    int i = announced_count;
    while (strcmp(in_use[i]->descriptor.target, target)) i++;
    return i;
}

void lc_announce_matmuls(void) {
    if (announced_count == in_use_count) return;
    pthread_mutex_lock(&lock);
    char layouts[1024] = "", rounded[1024] = "";
    static int fewest; /* 0 until any kernel rounds */
    for (int i = announced_count; i < in_use_count; i++) {
        const char *target = in_use[i]->descriptor.target;
        if (in_use[i]->rounding) append(rounded, sizeof rounded, in_use[i]->layout), fewest = in_use[i]->fewest_rounded;
        if (first_on(target) < i) continue;
        layouts[0] = 0;
        for (int j = i; j < in_use_count; j++)
            if (!strcmp(in_use[j]->descriptor.target, target)) append(layouts, sizeof layouts, in_use[j]->layout);
        lc_say("using %s kernels for %s", target, layouts);
    }
    announced_count = in_use_count;
    if (layouts[0] && lc_is_fast()) {
        if (rounded[0]) lc_say("--fast: batches of %d tokens or more round the weights of %s to int8", fewest, rounded);
        else if (!fewest) lc_say_once("--fast changes nothing: these kernels would gain no speed by rounding");
    }
    pthread_mutex_unlock(&lock);
}

bool lc_find_matmuls(const struct lc_header *header, FILE *file, const char *path, matmul_kernel **found) {
    const struct lc_target *target = lc_best_target(lc_matmul_targets);
    if (!target) {
        explain_no_target(path, header->records->name);
        return false;
    }
    const struct lc_layout *const layouts = header->layouts, *const end = layouts + header->layout_count;
    struct lc_request *const requests = lc_allocate(MAX_LAYOUTS * sizeof *requests), *request = requests;
    for (const struct lc_layout *layout = layouts; layout < end; layout++)
        if (layout->user)
            *request++ = (struct lc_request){"matmul", layout->digest, lc_target_for((int)layout->source_type),
                                             .is_fast = lc_is_fast(), .file = file, .text_offset = layout->text_offset,
                                             .text_size = layout->text_size};
    lc_find(requests, (int)(request - requests));

    const struct lc_layout *layout = layouts;
    for (request = requests; layout < end; layout++)
        if (layout->user && !(found[layout - layouts] = (matmul_kernel *)request++->found)) break;
    free(requests);
    if (layout < end) explain_no_kernel(path, layout->user->name, target->name);
    for (int i = 0; layout == end && i < header->layout_count; i++)
        if (layouts[i].user) lc_note_in_use(found[i]);
    return layout == end;
}

/* Chooses the target for this CPU, and a kernel for each layout: by digest, never by name. */
#include <pthread.h>
#include <string.h>

#include "bridge.h"

static const char *missing_feature(const struct lc_feature *feature) {
    while (feature->name && lc_cpu_has(feature)) feature++;
    return feature->name;
}

static void append(char *list, size_t capacity, const char *name) {
    size_t used = strlen(list);
    snprintf(list + used, capacity - used, "%s%s", used ? ", " : "", name);
}

static const char *forced_target(void) { return lc_setting("LAYOUTC_TARGET"); }

const char *lc_attention_target(void) {
    const char *forced = forced_target();
    const struct lc_target *target = lc_attention_targets;
    while (target->name && ((forced && strcmp(forced, target->owner)) || missing_feature(target->features))) target++;
    return target->name;
}

static const char *choose_target(const char *path, const char *tensor_name) {
    const char *forced = forced_target();
    const struct lc_target *unfit = NULL;
    char held[256] = "";
    for (const struct lc_target *target = lc_targets; target->name; target++) {
        append(held, sizeof held, target->name);
        if (forced && strcmp(forced, target->name)) continue;
        if (!missing_feature(target->features)) return target->name;
        unfit = target;
    }
    if (unfit)
        lc_say("%s: tensor '%s' cannot run on %s kernels, as this CPU lacks %s; %s", path, tensor_name, unfit->name,
               missing_feature(unfit->features),
               forced ? "unset LAYOUTC_TARGET" : "build the library again with `layoutc bridge`, for this device");
    else
        lc_say("%s: tensor '%s' has no kernels for LAYOUTC_TARGET=%s; unset it, or choose from %s", path, tensor_name,
               forced ? forced : "", held);
    return NULL;
}

static kernel *built_in(const char *digest, const char *target) {
    kernel *const *code = lc_kernels;
    while (*code && (strcmp((*code)->digest, digest) || strcmp((*code)->target, target))) code++;
    return *code;
}

/* The kernels in use are named once, at the first graph node: by then every shard has been opened. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static kernel *in_use[4 * MAX_LAYOUTS];
static atomic_int in_use_count, announced_count;

static void note_in_use(kernel *code) {
    pthread_mutex_lock(&lock);
    int i = 0;
    while (i < in_use_count && in_use[i] != code) i++;
    if (i == in_use_count && i < (int)(sizeof in_use / sizeof *in_use)) in_use[in_use_count++] = code;
    pthread_mutex_unlock(&lock);
}

void lc_announce_kernels(void) {
    if (announced_count == in_use_count) return;
    pthread_mutex_lock(&lock);
    char layouts[1024] = "", rounded[1024] = "";
    int fewest = 0;
    for (; announced_count < in_use_count; announced_count++) {
        kernel *code = in_use[announced_count];
        append(layouts, sizeof layouts, code->layout);
        if (code->rounding) append(rounded, sizeof rounded, code->layout), fewest = code->fewest_rounded;
    }
    if (layouts[0]) lc_say("using %s kernels for %s", in_use[in_use_count - 1]->target, layouts);
    if (layouts[0] && lc_is_fast()) {
        if (rounded[0]) lc_say("--fast: batches of %d tokens or more round the weights of %s to int8", fewest, rounded);
        else lc_say("--fast changes nothing: these kernels would gain no speed by rounding");
    }
    pthread_mutex_unlock(&lock);
}

bool lc_find_kernels(const struct lc_header *header, FILE *file, const char *path, kernel **found) {
    const char *target = choose_target(path, header->records->name);
    if (!target) return false;
    for (int i = 0; i < header->layout_count; i++) found[i] = built_in(header->layouts[i].digest, target);
    bool tried = lc_build_kernels(header, file, target, found);

    for (int i = 0; i < header->layout_count; i++) {
        const struct lc_record *user = header->layouts[i].user;
        if (!user || found[i]) continue;
        if (tried)
            lc_say("%s: no %s kernel could be built for the layout of tensor '%s'; see `layoutc doctor` and `layoutc "
                   "verify`, or " USE_THE_ORIGINAL, path, target, user->name);
        else
            lc_say("%s: this library has no kernel for the layout of tensor '%s'; build one that has with `layoutc "
                   "bridge %s --target %s -o LIB`, or use `layoutc run`", path, user->name, path, target);
        return false;
    }
    for (int i = 0; i < header->layout_count; i++)
        if (header->layouts[i].user) note_in_use(found[i]);
    return true;
}

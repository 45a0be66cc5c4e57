/* ggml has all threads meet after every node. Our steps meet only where one thread could touch what another writes, so
   they fall into stages, with a barrier after each. Steps that have the same strips give them to the same threads, and
   need no barrier as long as each strip keeps to its own memory. */
#include "graph/graph.h"

enum { MOST_PENDING = 64 };

struct stage {
    int number, steps, count;
    struct lc_region pending[MOST_PENDING]; /* of its steps so far */
};

static bool stay_on_one_thread(const struct lc_region *one, const struct lc_region *other) {
    if (!one->strips || one->strips != other->strips) return false;
    const uintptr_t first = MIN(one->start, other->start);
    const uintptr_t end = MAX(one->start + (uintptr_t)one->bytes, other->start + (uintptr_t)other->bytes);
    return one->strips == 1 || (one->stride == other->stride && (int64_t)(end - first) <= one->stride);
}

static bool can_join(const struct stage *stage, const struct lc_region *regions, int count) {
    for (const struct lc_region *region = regions; region < regions + count; region++)
        for (const struct lc_region *other = stage->pending; other < stage->pending + stage->count; other++)
            if (lc_conflict(region, other) && !stay_on_one_thread(region, other)) return false;
    return true;
}

static bool is_filler(const struct lc_step *step) { return step->input.filler == step; }

/* An earlier step may still be reading the memory that the team shares. */
static bool writes_shared_memory(const struct lc_step *step) {
    return is_filler(step) || (step->operator->scratch && step->operator->scratch(step).shared);
}

static void chain(struct lc_step *step) {
    step[-1].is_deferred = true;
    step->chained = step[-1].chained + 1;
}

/* A product quantises each token as it leaves the chain. It divides them in its own way, so the chain must be all that
   its stage holds. */
static bool takes_chain(const struct stage *stage, const struct lc_step *step) {
    struct lc_region regions[MOST_REGIONS];
    if (!is_filler(step) || !step->operator->chained_regions || step[-1].strips < 2) return false;
    const int count = step->operator->chained_regions(step, step[-1].strips, regions);
    return count && stage->steps == step[-1].chained + 1 && can_join(stage, regions, count);
}

void lc_place_barriers(struct lc_step *steps, int step_count) {
    struct stage stage;
    stage.number = stage.steps = stage.count = 0;
    for (struct lc_step *step = steps; step < steps + step_count; step++) {
        struct lc_region regions[MOST_REGIONS];
        const int count = lc_list_regions(step, regions);
        for (int i = 0; i < count; i++) regions[i].strips = step->strips;
        const bool may_join = stage.steps && stage.steps < LC_STAGE_STEPS && !step->follows_ggml;
        if (may_join && takes_chain(&stage, step)) {
            chain(step);
            stage.count = 0; /* its threads meet once they have quantised */
        } else if (may_join && stage.count + count <= MOST_PENDING && !writes_shared_memory(step) &&
                   can_join(&stage, regions, count)) {
            if (step->strips > 1 && step->strips == step[-1].strips) chain(step);
        } else {
            stage.number++, stage.steps = stage.count = 0;
        }
        memcpy(stage.pending + stage.count, regions, (size_t)count * sizeof *regions);
        stage.count += count;
        stage.steps++;
        step->stage = stage.number;
    }
}

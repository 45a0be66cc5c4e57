/* Makes the copies that a graph needs, before it runs: one tensor after another, each on all of ggml's threads. The
   original's pages are released on the way, so that memory holds little more than one model. */
#define _GNU_SOURCE
#include <sys/mman.h>

#include "parallel/parallel.h"
#include "plain/copies.h"

enum { RELEASE_BYTES = 4 << 20 }; /* at a time, since each release interrupts every core */

struct job {
    struct lc_copy *first;
    int threads;
    void *barrier_state;
    const context *judged; /* the last whose offers were held against the free memory */
    bool fits;
    /* Of the tensor in hand. */
    bool is_kept_on_disk, releases;
    enum lc_pages pages;
    struct lc_stored stored;
    char *fresh;
    _Atomic uint64_t checksum;
    atomic_bool was_locked;
};

/* It does not depend on how the groups are shared out. */
static uint64_t checksum_term(const char *bytes, struct lc_group group, int64_t index) {
    return lc_hash(bytes + group.offset, (size_t)group.size) * (2 * (uint64_t)index + 1);
}

static void check_groups(struct job *job, const struct lc_copy *copy, struct layoutc_range groups) {
    uint64_t sum = 0;
    for (int64_t i = groups.first; i < groups.end; i++)
        sum += checksum_term(job->stored.bytes, lc_group_at(copy, i), i);
    job->checksum += sum;
}

static void release(struct job *job, const struct lc_copy *copy, int64_t first, int64_t end) {
    if (job->releases && lc_release_pages(copy->original + first, end - first)) job->was_locked = true;
}

static void interleave_groups(struct job *job, const struct lc_copy *copy, struct layoutc_range groups) {
    uint64_t sum = 0;
    char *memory = copy->planes ? lc_begin_splitting(copy) : NULL;
    for (int64_t i = groups.first, held_from = lc_group_at(copy, i).offset; i < groups.end; i++) {
        const struct lc_group group = lc_group_at(copy, i);
        const char *from = copy->original + group.offset;
        const int64_t end = group.offset + group.size;
        if (copy->planes) lc_split_group(copy, memory, job->fresh, group);
        else if (!group.is_tile) memcpy(job->fresh + group.offset, from, (size_t)group.size);
        else copy->code->pack(job->fresh + group.offset, from, copy->code->tile_rows, copy->weights->ne[0]);
        if (job->is_kept_on_disk) sum += checksum_term(job->fresh, group, i);
        if (end - held_from >= RELEASE_BYTES) release(job, copy, held_from, end), held_from = end;
    }
    free(memory);
    job->checksum += sum;
}

/* Under NUMA a thread is the first to touch the rows that the scheduler will give it: a share of every matrix. */
static void share_out(struct job *job, const struct lc_copy *copy, const struct layoutc_team *team,
                      void (*work)(struct job *, const struct lc_copy *, struct layoutc_range)) {
    const int64_t all = lc_groups_in_matrix(copy) * copy->weights->ne[2] * copy->weights->ne[3];
    const int64_t run = lc_is_numa() ? lc_groups_in_matrix(copy) : all;
    const struct layoutc_range share = lc_own_share(team, run);
    for (int64_t start = 0; start < all; start += run)
        work(job, copy, (struct layoutc_range){start + share.first, start + share.end});
}

static void begin(struct job *job, struct lc_copy *copy) {
    job->pages = lc_pages_of(copy->weights);
    /* A file's pages come back by themselves. ggml's own must be restored, which a GPU's back end would not ask for. */
    const bool can_restore = job->pages == OWN_PAGES && !copy->keeps_original && !lc_is_beside_device;
    job->releases = job->pages == FILE_PAGES || (can_restore && lc_prepare_release(copy->original, copy->size));
    const bool suits_store = job->pages != OWN_PAGES && !copy->planes;
    job->stored = suits_store ? lc_open_stored(copy) : (struct lc_stored){0};
    job->is_kept_on_disk = job->stored.bytes || (suits_store && lc_can_store(copy->source));
    job->fresh = NULL, job->checksum = 0;
}

static void close_stored(struct job *job) {
    if (job->stored.bytes) munmap(job->stored.bytes, (size_t)job->stored.mapped_size);
    job->stored = (struct lc_stored){0};
}

static bool has_room(struct job *job, const struct lc_copy *copy) {
    if (job->releases && job->pages == OWN_PAGES) return true;
    if (copy->planes) return lc_memory_holds(copy->size);
    if (job->judged != copy->owner) job->fits = lc_memory_holds(MAX(lc_offered_bytes(copy->owner), copy->size));
    job->judged = copy->owner;
    if (!job->fits && !job->is_kept_on_disk)
        lc_say_once("the weights stay where they are mapped, as the free memory would not hold an interleaved copy");
    return job->fits;
}

static void choose(struct job *job, struct lc_copy *copy) {
    if (job->stored.bytes && job->checksum != job->stored.checksum) {
        lc_say("the stored copy of tensor '%s' is damaged, so it is made again", copy->weights->name);
        close_stored(job);
    }
    if (job->stored.is_current || !(has_room(job, copy) || job->is_kept_on_disk)) return;
    job->fresh = lc_new_pages(copy->size + lc_variances_bytes(copy)), job->checksum = 0;
    if (job->pages != OWN_PAGES) lc_read_ahead(copy->original, copy->size);
}

/* Leaves `stored` current, unless the disk would not take it. */
static void keep_on_disk(struct job *job, const struct lc_copy *copy) {
    if (job->stored.bytes && job->stored.checksum == job->checksum) {
        lc_confirm_stored(copy, job->checksum);
        job->stored.is_current = true;
        return;
    }
    close_stored(job);
    if (lc_store(copy, job->fresh, job->checksum)) job->stored = lc_open_stored(copy);
    job->stored.is_current &= job->stored.checksum == job->checksum; /* another process may have replaced it */
}

static void finish(struct job *job, struct lc_copy *copy) {
    if (job->fresh && job->is_kept_on_disk) keep_on_disk(job, copy);
    if (job->fresh && job->is_kept_on_disk && (job->stored.is_current || !job->fits))
        munmap(job->fresh, (size_t)copy->size), job->fresh = NULL;
    if (!job->stored.is_current) close_stored(job);
    copy->bytes = job->fresh ? job->fresh : job->stored.bytes;
    copy->mapped_size = job->fresh ? copy->size + lc_variances_bytes(copy) : job->stored.mapped_size;
    if (!copy->bytes) return;
    release(job, copy, 0, copy->size);
    if (job->was_locked) mlock(copy->bytes, (size_t)copy->size);
    copy->original_is_lost = job->releases && job->pages == OWN_PAGES;
    lc_note_in_use(copy->code);
    copy->state = MADE;
}

static void on_one_thread(struct job *job, struct lc_copy *copy, const struct layoutc_team *team,
                          void (*work)(struct job *, struct lc_copy *)) {
    lc_barrier(team);
    if (team->thread == 0) work(job, copy);
    lc_barrier(team);
}

static void run(tensor *node, int thread, int threads, void *userdata) {
    (void)node;
    struct job *job = userdata;
    const struct layoutc_team team = {
        .thread = thread, .threads = MIN(threads, job->threads), .barrier_state = job->barrier_state};
    for (struct lc_copy *copy = job->first; copy && thread < team.threads; copy = copy->next) {
        on_one_thread(job, copy, &team, begin);
        if (job->stored.bytes) share_out(job, copy, &team, check_groups);
        on_one_thread(job, copy, &team, choose);
        if (job->fresh) share_out(job, copy, &team, interleave_groups);
        on_one_thread(job, copy, &team, finish);
    }
}

static void make(struct lc_copy *first, struct lc_computer computer) {
    context *ctx = REAL(ggml_init)((struct ggml_init_params){.mem_size = 4096});
    char *scratch = lc_borrow_scratch(lc_barrier_bytes(computer.threads));
    if (ctx && scratch) {
        struct job job = {.first = first, .threads = computer.threads};
        job.barrier_state = memset(scratch, 0, (size_t)lc_barrier_bytes(computer.threads));
        cgraph *nodes = REAL(ggml_new_graph_custom)(ctx, 1, false);
        tensor *node = REAL(ggml_custom_4d)(ctx, TYPE_F32, 1, 1, 1, 1, NULL, 0, run, ALL_THREADS, &job);
        REAL(ggml_build_forward_expand)(nodes, node);
        computer.compute(nodes, computer.argument);
    }
    lc_return_scratch(scratch);
    REAL(ggml_free)(ctx);
    for (struct lc_copy *copy = first; copy; copy = copy->next)
        if (copy->state != MADE) copy->state = DROPPED;
}

/* Even by a node that has no tokens yet, as a head has in a long prompt, so that its table is not held twice. */
static struct lc_copy *wanted_by(const tensor *node, const tensor *head) {
    struct lc_copy *copy = lc_copy_of(node->src[0]);
    const bool is_wanted = copy && (copy->state == OFFERED || (copy->state == ONLY_AS_HEAD && node == head));
    return is_wanted && lc_is_usual_product(node) ? copy : NULL;
}

static bool choose_kernel(struct lc_copy *copy, bool is_head) {
    if (is_head && lc_choose_planes(copy)) return true;
    return copy->state == OFFERED && (copy->code = lc_interleaving_kernel(copy->weights));
}

void lc_make_copies(cgraph *nodes, const tensor *head, struct lc_computer computer) {
    tensor **const listed = REAL(ggml_graph_nodes)(nodes);
    const int count = lc_has_copies() ? REAL(ggml_graph_n_nodes)(nodes) : 0;
    bool any = false;
    for (int n = 0; n < count; n++) {
        if (listed[n]->view_src) lc_give_up_copy(listed[n]); /* it may write what it views */
        any = any || wanted_by(listed[n], head);
    }
    if (!any) return;

    lc_lock_copies();
    struct lc_copy *first = NULL, **last = &first;
    for (int n = 0; n < count; n++) {
        struct lc_copy *copy = wanted_by(listed[n], head);
        if (!copy || copy->code) continue;
        if (!choose_kernel(copy, listed[n] == head)) copy->state = DROPPED;
        else copy->original = copy->weights->data, copy->next = NULL, *last = copy, last = &copy->next;
    }
    if (first) make(first, computer);
    lc_unlock_copies();
}

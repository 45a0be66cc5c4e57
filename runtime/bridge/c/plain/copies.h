/* What the files of this folder share. */
#ifndef LAYOUTC_COPIES_H
#define LAYOUTC_COPIES_H

#include "model/tiles.h"
#include "plain/plain.h"

/* mode.c: what is known of devices other than the CPU, in this process and for the model that this thread loads. */
extern atomic_bool lc_is_beside_device;
extern _Thread_local bool lc_device_offloads;
void lc_say_if_no_target(void);

/* marks.c. A mark lives in a quantised leaf's op_params, after any tag. It holds no pointer, because RPC sends those
   words to another process. */
struct lc_mark {
    uint64_t magic;
    int32_t copy, source; /* numbers from 1, or 0 */
    bool is_left, is_offered, is_table, may_be_head;
};
struct lc_mark lc_mark_of(const tensor *any); /* zeros if it has none */
void lc_set_mark(const tensor *leaf, struct lc_mark mark);

/* copies.c. What is not atomic changes only under the lock, and before the state becomes MADE. */
struct lc_copy {
    _Atomic(const tensor *) weights; /* NULL if this record is free */
    _Atomic(context *) owner;
    _Atomic enum { OFFERED, ONLY_AS_HEAD, MADE, DROPPED } state;
    atomic_bool keeps_original;
    bool is_table, original_is_lost;
    int source;
    matmul_kernel *code;
    char *original, *bytes;
    int64_t size, mapped_size;
    struct lc_planes *planes; /* or NULL */
    struct lc_copy *next; /* of those that are being made */
};
void lc_lock_copies(void);
void lc_unlock_copies(void);
int lc_new_copy(context *owner, const tensor *weights, struct lc_mark mark); /* its number, or 0 if there is no room */
struct lc_copy *lc_copy_of(const tensor *any);
void lc_give_up_copy(const tensor *any);        /* whether or not it has been made */
int64_t lc_offered_bytes(const context *owner); /* that are yet to be copied */
matmul_kernel *lc_interleaving_kernel(const tensor *weights); /* NULL if none suits them */
static inline bool lc_is_quantised(const tensor *any) { return REAL(ggml_blck_size)(any->type) > 1; }

/* Floats have no blocks, so their rows may have any length. */
enum { FEWEST_FLOAT_ROWS = 64, FLOAT_PIECE = 32 };
static inline bool lc_is_float_matrix(const tensor *any) {
    return any->ne[1] >= FEWEST_FLOAT_ROWS && any->ne[0] % FLOAT_PIECE == 0;
}

/* llama.cpp makes no copy of floats, and one repays the wait only where each batch rounds them. */
static inline bool lc_is_worth_copying(const tensor *any) {
    return lc_is_quantised(any) || (lc_is_fast() && any->type != TYPE_F32 && lc_is_float_matrix(any));
}

bool lc_is_usual_product(const tensor *node);

/* A group is a tile's rows, or the last rows of a matrix, which stay in source order. */
struct lc_group {
    int64_t offset, size;
    bool is_tile;
};
int64_t lc_groups_in_matrix(const struct lc_copy *copy);
struct lc_group lc_group_at(const struct lc_copy *copy, int64_t index);

/* planes.c. Its groups have as many rows as any tile that they may come from. */
enum { FEWEST_HEAD_ROWS = 8192, PLANES_GROUP_ROWS = 32 };
bool lc_choose_planes(struct lc_copy *copy); /* false if there are no kernels for it */
int64_t lc_variances_bytes(const struct lc_copy *copy); /* that follow its weights */
char *lc_begin_splitting(const struct lc_copy *copy);   /* one thread's memory, which the caller frees */
void lc_split_group(const struct lc_copy *copy, char *memory, char *fresh, struct lc_group group);
void lc_forget_planes(struct lc_copy *copy);

/* pages.c */
enum lc_pages { OWN_PAGES, FILE_PAGES, OTHER_PAGES }; /* ggml's own memory, a shared mapping, or anything else */
enum lc_pages lc_pages_of(const tensor *weights);
bool lc_memory_holds(int64_t bytes);
char *lc_new_pages(int64_t size); /* NULL if there are none */
void lc_read_ahead(const char *start, int64_t size);
bool lc_prepare_release(char *start, int64_t size); /* of private pages; false where none can be released */
bool lc_release_pages(char *start, int64_t size); /* those that lie wholly inside; true if they were locked */

/* store.c keeps copies on disk, under `run --auto`. */
int lc_new_source(const char *path); /* its number, or 0 if there is no store */
bool lc_source_is_stored(int source);
bool lc_can_store(int source); /* nothing has failed yet */
struct lc_stored {
    char *bytes; /* mapped, or NULL */
    int64_t mapped_size;
    uint64_t checksum; /* that they should have */
    bool is_current;   /* nothing suggests that the original has changed */
};
struct lc_stored lc_open_stored(const struct lc_copy *copy);
void lc_confirm_stored(const struct lc_copy *copy, uint64_t checksum); /* it has been found to match the original */
bool lc_store(const struct lc_copy *copy, const char *bytes, uint64_t checksum); /* says why not */

#endif

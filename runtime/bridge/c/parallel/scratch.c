/* All the memory that a graph's operators work in. A thread's stack is no place for it: that belongs to the program,
   and may have as little as 32 KiB. One block is kept between graphs, so that its pages stay mapped. */
#define _GNU_SOURCE
#include "parallel/parallel.h"

struct block {
    int64_t size;
    _Alignas(CACHE_LINE) char bytes[];
};

static _Atomic(struct block *) kept;

char *lc_borrow_scratch(int64_t bytes) {
    struct block *block = atomic_exchange(&kept, NULL);
    if (block && block->size >= bytes) return block->bytes;
    free(block);
    const int64_t size = bytes + bytes / 8; /* attention asks for a little more as a conversation grows */
    void *larger;
    if (posix_memalign(&larger, CACHE_LINE, sizeof *block + (size_t)size)) return NULL;
    block = larger;
    block->size = size;
    return block->bytes;
}

void lc_return_scratch(char *scratch) {
    if (scratch) free(atomic_exchange(&kept, (struct block *)(scratch - sizeof(struct block))));
}

/* Each thread's scratch memory. Its stack belongs to the program, and may have as little as 16 KiB. */
#define _GNU_SOURCE
#include <pthread.h>

#include "params.h"

struct scratch {
    size_t size;
    _Alignas(ACT_ALIGNMENT) char bytes[];
};

static pthread_key_t key;
static bool has_key;

/* The destructor is libc's, so a thread may outlive this library. */
static void make_key(void) { has_key = pthread_key_create(&key, free) == 0; }

char *lc_scratch(size_t size) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_key);
    struct scratch *scratch = has_key ? pthread_getspecific(key) : NULL;
    if (scratch && scratch->size >= size) return scratch->bytes;
    free(scratch);
    void *larger;
    if (!has_key || posix_memalign(&larger, ACT_ALIGNMENT, sizeof *scratch + size) || pthread_setspecific(key, larger))
        lc_stop("there is no memory left for a thread's %zu bytes of scratch", size);
    scratch = larger;
    scratch->size = size;
    return scratch->bytes;
}

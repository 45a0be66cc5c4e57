/* Preloaded behind the bridge, each of these makes a real ggml look like one that the tests cannot have. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>
#include <string.h>

#if defined(DRAIN_LOG)
/* Not a pretence: llama.cpp's programs print from a thread that they do not wait for, so a busy machine loses their
   last lines. Hold up the exit until every other thread sleeps. */
#include <glob.h>
#include <stdio.h>
#include <unistd.h>

static int busy_threads(void) {
    glob_t threads;
    int busy = 0;
    if (glob("/proc/self/task/*/stat", 0, NULL, &threads)) return 0;
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        FILE *file = fopen(threads.gl_pathv[i], "r");
        char state;
        if (!file) continue;
        busy += fscanf(file, "%*d (%*[^)]) %c", &state) == 1 && state != 'S';
        fclose(file);
    }
    globfree(&threads);
    return busy;
}

__attribute__((destructor)) static void drain(void) {
    for (int quiet = 0, tries = 0; quiet < 3 && tries < 2000; tries++, usleep(5000))
        quiet = busy_threads() > 1 ? 0 : quiet + 1;
}
#elif defined(GPU)
#define NEXT(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))
static char gpu; /* every scheduler's first backend, and its device */
int ggml_backend_sched_get_n_backends(void *sched) { return 1 + NEXT(ggml_backend_sched_get_n_backends)(sched); }
void *ggml_backend_sched_get_backend(void *sched, int i) {
    return i ? NEXT(ggml_backend_sched_get_backend)(sched, i - 1) : &gpu;
}
void *ggml_backend_get_device(void *backend) { return backend == &gpu ? &gpu : NEXT(ggml_backend_get_device)(backend); }
const char *ggml_backend_name(void *backend) { return backend == &gpu ? "MockGPU" : NEXT(ggml_backend_name)(backend); }
int ggml_backend_dev_type(void *device) { return device == &gpu ? 1 : NEXT(ggml_backend_dev_type)(device); }
#elif defined(NOEXEC) /* a folder named "mounted" reports that flag, which only root could really set */
#include <sys/statvfs.h>
int statvfs64(const char *path, struct statvfs64 *status) {
    int failed = ((__typeof__(statvfs64) *)dlsym(RTLD_NEXT, "statvfs64"))(path, status);
    if (strstr(path, "/mounted")) status->f_flag |= ST_NOEXEC;
    return failed;
}
#elif defined(OTHER_ATTENTION) /* the probe does not find its scale again */
void *ggml_flash_attn_ext(void *ctx, void *q, void *k, void *v, void *mask, float scale, float bias, float cap) {
    __typeof__(ggml_flash_attn_ext) *real = dlsym(RTLD_NEXT, "ggml_flash_attn_ext");
    return real(ctx, q, k, v, mask, scale == 2 ? 0.5f : scale, bias, cap);
}
#elif defined(NUMA)
#include <fcntl.h>
#include <stdio.h>
_Bool ggml_is_numa(void) { return 1; }
int posix_fadvise(int file, off_t offset, off_t size, int advice) {
    if (advice == POSIX_FADV_DONTNEED) fputs("mock: evicted\n", stderr);
    return 0;
}
#elif defined(READING_AHEAD) /* not a pretence either: it tells when a whole file is asked for */
#include <stdio.h>
#include <sys/mman.h>
void *mmap(void *address, size_t size, int protection, int flags, int file, off_t offset) {
    if (file >= 0 && flags & MAP_POPULATE) fputs("mock: read ahead\n", stderr);
    return ((__typeof__(mmap) *)dlsym(RTLD_NEXT, "mmap"))(address, size, protection, flags, file, offset);
}
int posix_madvise(void *address, size_t size, int advice) {
    if (advice == POSIX_MADV_WILLNEED) fputs("mock: read ahead\n", stderr);
    return 0;
}
#elif defined(LITTLE_MEMORY) /* FREE_KB in the machine, or in a container whose tmpfs fills the rest */
#include <stdio.h>
#include <stdlib.h>
FILE *fopen(const char *path, const char *mode) {
    static char text[99];
    const int in_container = getenv("IN_CONTAINER") != NULL;
    const long room = atol(getenv("FREE_KB"));
    if (!in_container && !strcmp(path, "/proc/meminfo")) sprintf(text, "MemAvailable: %ld kB\n", room);
    else if (in_container && !strcmp(path, "/proc/self/cgroup")) strcpy(text, "0::/\n");
    else if (in_container && strstr(path, "/memory.max")) sprintf(text, "%ld\n", 8000000000 + 1024 * room);
    else if (in_container && strstr(path, "/memory.stat")) strcpy(text, "anon 1000000000\nshmem 7000000000\n");
    else return ((__typeof__(fopen) *)dlsym(RTLD_NEXT, "fopen"))(path, mode);
    return fmemopen(text, strlen(text), "r");
}
#elif defined(NO_REPACKING) /* as a build without CPU_REPACK lists its buffers */
static void *const *none(void *device) {
    static void *const empty[] = {NULL};
    return empty;
}
void *ggml_backend_reg_get_proc_address(void *registry, const char *name) {
    if (!strcmp(name, "ggml_backend_dev_get_extra_bufts")) return none;
    return ((__typeof__(ggml_backend_reg_get_proc_address) *)dlsym(RTLD_NEXT, __func__))(registry, name);
}
#elif defined(FULL_DISK)
#include <sys/statvfs.h>
int statvfs(const char *path, struct statvfs *status) {
    *status = (struct statvfs){.f_frsize = 4096, .f_bavail = 1};
    return 0;
}
#elif defined(FROZEN_STAMPS) /* as in two images that were built with fixed times */
#include <sys/stat.h>
int stat(const char *path, struct stat *status) {
    int failed = ((__typeof__(stat) *)dlsym(RTLD_NEXT, "stat"))(path, status);
    if (strstr(path, ".gguf")) status->st_ctim = status->st_mtim, status->st_ino = 1;
    return failed;
}
#elif defined(NO_LOCKS)
#include <errno.h>
int flock(int file, int operation) { return errno = ENOLCK, -1; }
#elif defined(LARGER_TENSOR)
size_t ggml_tensor_overhead(void) { return 384; }
#elif defined(MOVED_FIELD)
void *ggml_set_name(char *tensor, const char *name) {
    strcpy(tensor + 264, name);
    return tensor;
}
#endif

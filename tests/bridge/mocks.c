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
_Bool ggml_is_numa(void) { return 1; }
#elif defined(LARGER_TENSOR)
size_t ggml_tensor_overhead(void) { return 384; }
#elif defined(MOVED_FIELD)
void *ggml_set_name(char *tensor, const char *name) {
    strcpy(tensor + 264, name);
    return tensor;
}
#endif

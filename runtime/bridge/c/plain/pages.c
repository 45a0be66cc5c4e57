/* What the operating system knows of memory. Only under Linux is any of an original released. */
#define _GNU_SOURCE
#include <errno.h>
#include <inttypes.h>
#include <sys/mman.h>
#include <unistd.h>

#include "plain/copies.h"

static uintptr_t page_size(void) { return (uintptr_t)sysconf(_SC_PAGESIZE); }

static char *page_of(const void *address) { return (char *)((uintptr_t)address / page_size() * page_size()); }

enum lc_pages lc_pages_of(const tensor *weights) {
    if (weights->buffer && !strcmp(REAL(ggml_backend_buffer_name)(weights->buffer), "CPU")) return OWN_PAGES;
#ifdef __linux__
    /* Only a shared mapping can be duplicated, and only there does a released page keep its bytes. */
    void *twin = mremap(page_of(weights->data), 0, page_size(), MREMAP_MAYMOVE);
    if (twin != MAP_FAILED) return munmap(twin, page_size()), FILE_PAGES;
#endif
    return OTHER_PAGES;
}

char *lc_new_pages(int64_t size) {
    char *pages = mmap(NULL, (size_t)size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (pages == MAP_FAILED) return NULL;
#ifdef MADV_HUGEPAGE /* far fewer faults; but under NUMA, several threads' rows would lie on one node */
    if (!lc_is_numa()) madvise(pages, (size_t)size, MADV_HUGEPAGE);
#endif
    return pages;
}

static int advise(const char *start, int64_t size, int advice) {
    return madvise(page_of(start), (size_t)(start + size - page_of(start)), advice);
}

/* A loader that believes the machine to be NUMA has turned the system's own reading ahead off. */
void lc_read_ahead(const char *start, int64_t size) {
    advise(start, size, MADV_NORMAL);
    advise(start, size, MADV_WILLNEED);
}

bool lc_prepare_release(char *start, int64_t size) {
#ifdef __linux__
    advise(start, size, MADV_NOHUGEPAGE); /* or the system may fill the holes again, to make huge pages */
    return true;
#else
    return (void)start, (void)size, false;
#endif
}

bool lc_release_pages(char *start, int64_t size) {
#ifdef __linux__
    char *first = page_of(start + page_size() - 1), *end = page_of(start + size);
    if (first >= end || !madvise(first, (size_t)(end - first), MADV_DONTNEED) || errno != EINVAL) return false;
    munlock(first, (size_t)(end - first));
    return !madvise(first, (size_t)(end - first), MADV_DONTNEED);
#else
    return (void)start, (void)size, false;
#endif
}

/* The number after `key` on the first line of that file that starts with it. */
static int64_t number_in(const char *folder, const char *name, const char *key, int64_t otherwise) {
    char *path = lc_format("%s/%s", folder, name), line[128];
    FILE *file = fopen(path, "re");
    free(path);
    int64_t number = otherwise;
    while (file && fgets(line, sizeof line, file))
        if (!strncmp(line, key, strlen(key)) && sscanf(line + strlen(key), "%" SCNd64, &number) == 1) break;
    if (file) fclose(file);
    return number;
}

static int64_t held_in(const char *group, const char *key_in_version_1, const char *key) {
    return number_in(group, "memory.stat", key_in_version_1, number_in(group, "memory.stat", key, 0));
}

/* Under each limit from the process's group up to `root`. The page cache gives way, so it counts as room, but for the
   files of a tmpfs. */
static int64_t room_in_groups(const char *root, const char *group) {
    char *folder = lc_format("%s%s/", root, group);
    int64_t room = INT64_MAX;
    for (char *slash; (slash = strrchr(folder + strlen(root), '/'));) {
        *slash = 0;
        const int64_t held = held_in(folder, "total_rss ", "anon ") + held_in(folder, "total_shmem ", "shmem ");
        static const char *const limits[] = {"memory.max", "memory.high", "memory.limit_in_bytes"};
        for (int i = 0; i < COUNT(limits); i++) {
            const int64_t limit = number_in(folder, limits[i], "", INT64_MAX);
            room = MIN(room, limit - held);
        }
    }
    free(folder);
    return room;
}

/* With some to spare, for the buffers that the program has not yet touched. */
bool lc_memory_holds(int64_t bytes) {
    const int64_t physical = (int64_t)sysconf(_SC_PHYS_PAGES) * (int64_t)page_size();
    int64_t room = number_in("/proc", "meminfo", "MemAvailable:", physical / 1024) * 1024;
    FILE *groups = fopen("/proc/self/cgroup", "re");
    char line[512];
    while (groups && fgets(line, sizeof line, groups)) {
        line[strcspn(line, "\n")] = 0;
        const char *version_1 = strstr(line, ":memory:");
        const int64_t its_room = !strncmp(line, "0::", 3) ? room_in_groups("/sys/fs/cgroup", line + 3)
                                 : version_1 ? room_in_groups("/sys/fs/cgroup/memory", version_1 + strlen(":memory:"))
                                             : INT64_MAX;
        room = MIN(room, its_room);
    }
    if (groups) fclose(groups);
    const int64_t locked = number_in("/proc/self", "status", "VmLck:", 0) * 1024; /* released as they are copied */
    return bytes + bytes / 8 - MIN(bytes, locked) <= room;
}

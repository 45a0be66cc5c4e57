/* Calls a kernel library on behalf of harness.py, with every buffer between two unmapped pages.

   Usage: harness LIBRARY NAME. A request is a function's number, where to put buffers, a count and the arguments.
   An argument is a kind and a value, or a kind, a size, an alignment and bytes. The reply is the bytes of the output
   buffer, then the function's result. Every number is an int64. */
#define _DEFAULT_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernel.h"

#ifdef POISON
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, size) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(start, size) ((void)0)
#endif

enum { NUMBER, INPUT, OUTPUT };
enum { MARKER = 0xA5, MOST_ARGUMENTS = 8 };

struct buffer {
    uint8_t *pages, *data;
    size_t span, size;
};

static void *library;
static const char *name;
static size_t page;

static void fail(const char *why) {
    fprintf(stderr, "%s\n", why);
    exit(1);
}

static int64_t read_number(void) {
    int64_t number;
    if (fread(&number, sizeof number, 1, stdin) != 1) exit(0);
    return number;
}

static void *symbol(const char *suffix) {
    char full[256];
    snprintf(full, sizeof full, "%s_%s", name, suffix);
    void *found = dlsym(library, full);
    if (!found) fail(dlerror());
    return found;
}

/* A buffer touches the guard after it, or lies at the least aligned place after the guard before it. */
static struct buffer read_buffer(size_t size, size_t alignment, int at_end, int writable) {
    struct buffer b = {.size = size, .span = (size + 64 + page - 1) / page * page};
    b.pages = mmap(NULL, b.span + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (b.pages == MAP_FAILED) fail("out of memory");
    b.pages += page;
    mprotect(b.pages, b.span, PROT_READ | PROT_WRITE);
    memset(b.pages, MARKER, b.span);
    b.data = b.pages + (at_end ? (b.span - size) / alignment * alignment : alignment % 64);
    if (fread(b.data, 1, size, stdin) != size) fail("short request");
    if (!writable) mprotect(b.pages, b.span, PROT_READ);
    ASAN_POISON_MEMORY_REGION(b.pages, b.span);
    ASAN_UNPOISON_MEMORY_REGION(b.data, size);
    return b;
}

static void release(struct buffer b) {
    ASAN_UNPOISON_MEMORY_REGION(b.pages, b.span);
    for (uint8_t *at = b.pages; at < b.pages + b.span; at++) {
        if (at == b.data) at += b.size;
        if (at < b.pages + b.span && *at != MARKER) fail("a byte outside a buffer was written");
    }
    munmap(b.pages - page, b.span + 2 * page);
}

static int64_t call(int64_t function, const int64_t *n) {
    typedef void simple_repack(void *, const void *, int64_t, int64_t);
    typedef size_t simple_size(int64_t, int64_t);
    typedef void simple_quantize(void *, const float *, int64_t, int64_t);
    typedef void simple_matmul(float *, int64_t, const void *, const void *, int64_t, int64_t, int64_t);
    const struct layoutc_kernel *wide = symbol("kernel");
#define P(i) ((void *)(intptr_t)n[i])
    switch (function) {
    case 0: ((simple_repack *)symbol("pack"))(P(0), P(1), n[2], n[3]); break;
    case 1: ((simple_repack *)symbol("unpack"))(P(0), P(1), n[2], n[3]); break;
    case 2: return (int64_t)((simple_size *)symbol("act_size"))(n[0], n[1]);
    case 3: ((simple_quantize *)symbol("quantize"))(P(0), P(1), n[2], n[3]); break;
    case 4: ((simple_matmul *)symbol("matmul"))(P(0), n[1], P(2), P(3), n[4], n[5], n[6]); break;
    case 5: wide->pack(P(0), P(1), n[2], n[3]); break;
    case 6: wide->unpack(P(0), P(1), n[2], n[3]); break;
    case 7: return (int64_t)wide->act_size(n[0], n[1]);
    case 8: wide->quantize(P(0), P(1), n[2], P(3), n[4], n[5]); break;
    case 9: wide->matmul(P(0), n[1], P(2), P(3), P(4), n[5], n[6], n[7]); break;
    case 10:
        if (wide->planes) wide->planes->dequantize_row(P(0), P(1), P(2), n[3], n[4]);
        else wide->dequantize_row(P(0), P(1), n[2], n[3]);
        break;
    case 11: memcpy(P(0), wide, offsetof(struct layoutc_kernel, layout)); break;
    case 12: wide->round_scales(P(0), n[1], n[2]); break;
    case 13:
        wide = layoutc_kernel_for(wide, n[5], 1);
        void *scratch = aligned_alloc(64, (size_t)wide->scratch_bytes);
        wide->matmul_as(P(0), n[1], NULL, P(2), P(3), n[4], n[5], n[6], P(7), scratch);
        free(scratch);
        break;
    default: fail("no such function");
    }
    return 0;
}

int main(int argc, char **argv) {
    if (argc != 3) fail("usage: harness LIBRARY NAME");
    library = dlopen(argv[1], RTLD_NOW), name = argv[2], page = (size_t)sysconf(_SC_PAGESIZE);
    if (!library) fail(dlerror());
    for (;;) {
        const int64_t function = read_number(), at_end = read_number(), count = read_number();
        int64_t numbers[MOST_ARGUMENTS] = {0}, kinds[MOST_ARGUMENTS];
        struct buffer buffers[MOST_ARGUMENTS];
        for (int i = 0; i < count; i++) {
            kinds[i] = read_number(), numbers[i] = read_number();
            if (kinds[i] == NUMBER) continue;
            buffers[i] = read_buffer((size_t)numbers[i], (size_t)read_number(), (int)at_end, kinds[i] == OUTPUT);
            numbers[i] = (intptr_t)buffers[i].data;
        }
        const int64_t result = call(function, numbers);
        for (int i = 0; i < count; i++) {
            if (kinds[i] == OUTPUT) fwrite(buffers[i].data, 1, buffers[i].size, stdout);
            if (kinds[i] != NUMBER) release(buffers[i]);
        }
        fwrite(&result, sizeof result, 1, stdout);
        fflush(stdout);
    }
}

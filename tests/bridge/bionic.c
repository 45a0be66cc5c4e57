/* The two functions of Android's that the bridge calls, made from glibc's. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>

int __android_log_write(int priority, const char *tag, const char *text) { return 0; }

struct hooks {
    void *cookie;
    int (*read)(void *, char *, int);
    long (*seek)(void *, long, int);
};

static ssize_t read_hook(void *hooks, char *out, size_t size) {
    const struct hooks *own = hooks;
    return own->read(own->cookie, out, (int)size);
}

static int seek_hook(void *hooks, off64_t *offset, int whence) {
    const struct hooks *own = hooks;
    return (*offset = own->seek(own->cookie, *offset, whence)) < 0 ? -1 : 0;
}

FILE *funopen(void *cookie, int (*read)(void *, char *, int), void *write, long (*seek)(void *, long, int), void *end) {
    struct hooks *hooks = malloc(sizeof *hooks);
    *hooks = (struct hooks){cookie, read, seek};
    return fopencookie(hooks, "rb", (cookie_io_functions_t){.read = read_hook, .seek = seek_hook});
}

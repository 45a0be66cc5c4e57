/* Small files, in folders where others may have put anything. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/base.h"

char *lc_format(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text;
    if (vasprintf(&text, format, arguments) < 0) lc_stop("out of memory");
    va_end(arguments);
    return text;
}

/* The file is judged once it is open, and opening must not wait. */
int lc_open_regular(const char *path, int flags, int64_t *size) {
    struct stat status;
    const int file = open(path, flags | O_NONBLOCK | O_NOFOLLOW | O_CLOEXEC);
    if (file < 0) return -1;
    if (fstat(file, &status) || !S_ISREG(status.st_mode)) return close(file), -1;
    *size = status.st_size;
    return file;
}

void lc_read_start(const char *path, char *text, size_t capacity) {
    const int file = lc_open_regular(path, O_RDONLY, &(int64_t){0});
    const ssize_t got = file < 0 ? 0 : read(file, text, capacity - 1);
    text[MAX(got, 0)] = 0;
    if (file >= 0) close(file);
}

static bool write_all(int file, struct lc_bytes bytes) {
    for (ssize_t done = 0; bytes.size > 0; bytes.start += done, bytes.size -= done) {
        if ((done = write(file, bytes.start, (size_t)MIN(bytes.size, 1 << 30))) < 0 && errno != EINTR) return false;
        done = MAX(done, 0);
    }
    return true;
}

bool lc_replace_file(const char *path, struct lc_bytes first, struct lc_bytes second, void (*finish)(int file)) {
    struct rlimit limit; /* to pass it would end the program, by SIGXFSZ */
    if (!getrlimit(RLIMIT_FSIZE, &limit) && (rlim_t)(first.size + second.size) > limit.rlim_cur)
        return errno = EFBIG, false;
    char *draft = lc_format("%s.XXXXXX", path);
    const int file = mkstemp(draft);
    bool whole = file >= 0 && write_all(file, first) && write_all(file, second);
    if (whole && finish) finish(file);
    whole = file >= 0 && !close(file) && whole && !rename(draft, path);
    const int cause = errno;
    if (file >= 0 && !whole) unlink(draft);
    free(draft);
    errno = cause;
    return whole;
}

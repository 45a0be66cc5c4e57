/* What every part of the bridge uses. docs/architecture.md has the picture of its folders. */
#ifndef LAYOUTC_BASE_H
#define LAYOUTC_BASE_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))
#define COUNT(array) (int)(sizeof(array) / sizeof *(array))
#define EXPORTED __attribute__((visibility("default")))
#define USE_THE_ORIGINAL "use the original model for this (`layoutc restore` gives it back)"

/* message.c: one line on stderr. */
enum lc_occasion { EACH_TIME, ONCE, ONCE_IF_VERBOSE };
void lc_emit(enum lc_occasion occasion, const char *format, ...) __attribute__((format(printf, 2, 3)));
#define lc_say(...) lc_emit(EACH_TIME, __VA_ARGS__)
#define lc_say_once(...) lc_emit(ONCE, __VA_ARGS__)
#define lc_explain(...) lc_emit(ONCE_IF_VERBOSE, __VA_ARGS__)
_Noreturn void lc_stop(const char *format, ...) __attribute__((format(printf, 1, 2)));

static inline void *lc_allocate(size_t size) { /* zeros */
    void *memory = calloc(1, size);
    if (!memory) lc_stop("out of memory");
    return memory;
}

/* files.c */
char *lc_format(const char *format, ...) __attribute__((format(printf, 1, 2))); /* the caller frees it */
int lc_open_regular(const char *path, int flags, int64_t *size);                /* -1 for anything else */
void lc_read_start(const char *path, char *text, size_t capacity);              /* empty if it cannot be read */
struct lc_bytes {
    const char *start;
    int64_t size;
};
/* Whole or not at all. `finish`, if given, sees the new file before it is closed. */
bool lc_replace_file(const char *path, struct lc_bytes first, struct lc_bytes second, void (*finish)(int file));

/* settings.c */
static inline const char *lc_setting(const char *name) { /* an empty variable counts as unset */
    const char *text = getenv(name);
    return text && text[0] ? text : NULL;
}
bool lc_switch(const char *name, bool usually);
enum lc_mode { MODE_AUTO = 1, MODE_OTHER, MODE_OFF };
enum lc_mode lc_mode(const char *name, const char *other); /* of a variable that is "auto", that word or "off" */
static inline bool lc_is_fast(void) { return lc_switch("LAYOUTC_FAST", false); }
static inline bool lc_wants_fast_head(void) { return lc_switch("LAYOUTC_FAST_HEAD", false); }

/* checksum.c: is this the XXH3-128 of those bytes? Never so for 16 bytes or fewer, which nothing here is. */
enum { CHECKSUM_DIGITS = 32 };
bool lc_checksum_matches(const char digits[CHECKSUM_DIGITS], const void *bytes, size_t size);
uint64_t lc_hash(const void *bytes, size_t size); /* its low half, of 17 bytes or more */

/* cpu.c */
struct lc_feature {
    const char *name;
    unsigned bit;
    unsigned leaf, subleaf, state; /* x86: of CPUID, and the bits of XCR0 */
    enum { EAX, EBX, ECX, EDX } word;
    unsigned hwcap;     /* Arm under Linux: the entry of the auxiliary vector */
    const char *sysctl; /* Arm under macOS */
};
bool lc_cpu_has(const struct lc_feature *feature);

#endif

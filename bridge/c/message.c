/* Everything that the bridge says. Names come from strangers' files, so control codes are spelt out. */
#include <pthread.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#ifdef __ANDROID__
#include <android/log.h>
#endif

#include "bridge.h"

enum { MAX_MESSAGE = 2048 };

/* The bytes of the printable character at `text`, or 0. U+0080 to U+009F are controls too. */
static int printable_length(const unsigned char *text) {
    if (text[0] < 0x80) return text[0] >= ' ' && text[0] != 0x7f;
    int length = text[0] < 0xc3 ? 0 : text[0] < 0xe0 ? 2 : text[0] < 0xf0 ? 3 : text[0] < 0xf5 ? 4 : 0;
    for (int i = 1; i < length; i++)
        if ((text[i] & 0xc0) != 0x80) return 0;
    return length;
}

static void emit(const char *format, va_list arguments) {
    char raw[MAX_MESSAGE], safe[4 * MAX_MESSAGE], *out = safe;
    vsnprintf(raw, sizeof raw, format, arguments);
    for (const unsigned char *in = (const unsigned char *)raw; *in;) {
        int length = printable_length(in);
        if (!length) out += snprintf(out, 5, "\\x%02x", *in++);
        while (length--) *out++ = (char)*in++;
    }
    *out = 0;
    fprintf(stderr, "layoutc: %s\n", safe);
#ifdef __ANDROID__
    __android_log_write(ANDROID_LOG_WARN, "layoutc", safe); /* apps discard stderr */
#endif
}

void lc_say(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    emit(format, arguments);
    va_end(arguments);
}

static void emit_once(const char *format, va_list arguments) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct line {
        struct line *next;
        char text[MAX_MESSAGE];
    } *said;
    struct line fresh, *line;
    vsnprintf(fresh.text, sizeof fresh.text, format, arguments);
    pthread_mutex_lock(&lock);
    for (line = fresh.next = said; line && strcmp(line->text, fresh.text);) line = line->next;
    if (!line && (line = malloc(sizeof fresh))) {
        said = memcpy(line, &fresh, sizeof fresh);
        lc_say("%s", fresh.text);
    }
    pthread_mutex_unlock(&lock);
}

void lc_say_once(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    emit_once(format, arguments);
    va_end(arguments);
}

void lc_explain(const char *format, ...) {
    const char *verbose = lc_setting("LAYOUTC_VERBOSE");
    if (!verbose || !strcmp(verbose, "0")) return;
    va_list arguments;
    va_start(arguments, format);
    emit_once(format, arguments);
    va_end(arguments);
}

/* For calls that cannot report failure. Other threads may be computing, so no destructor may run. */
void lc_stop(const char *format, ...) {
    static atomic_flag stopping = ATOMIC_FLAG_INIT;
    while (atomic_flag_test_and_set(&stopping)) pause();
    va_list arguments;
    va_start(arguments, format);
    emit(format, arguments);
    va_end(arguments);
    fflush(stdout);
    fflush(stderr);
    _exit(1);
}

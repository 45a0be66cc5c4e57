/* Everything that the bridge says. Names come from strangers' files, so control codes are spelt out. */
#include <pthread.h>
#include <stdarg.h>
#include <unistd.h>
#ifdef __ANDROID__
#include <android/log.h>
#endif

#include "base/base.h"

#define PREFIX "layoutc: "
enum { MAX_MESSAGE = 2048 };

/* The bytes of the printable character at `text`, or 0. U+0080 to U+009F are controls too. */
static int printable_length(const unsigned char *text) {
    if (text[0] < 0x80) return text[0] >= ' ' && text[0] != 0x7f;
    int length = text[0] < 0xc3 ? 0 : text[0] < 0xe0 ? 2 : text[0] < 0xf0 ? 3 : text[0] < 0xf5 ? 4 : 0;
    for (int i = 1; i < length; i++)
        if ((text[i] & 0xc0) != 0x80) return 0;
    return length;
}

static void write_line(const char *raw) {
    static char line[sizeof PREFIX + 4 * MAX_MESSAGE] = PREFIX;
    char *const safe = line + strlen(PREFIX), *out = safe;
    for (const unsigned char *in = (const unsigned char *)raw; *in;) {
        int length = printable_length(in);
        if (!length) out += snprintf(out, 5, "\\x%02x", *in++);
        while (length--) *out++ = (char)*in++;
    }
#ifdef __ANDROID__
    *out = 0;
    __android_log_write(ANDROID_LOG_WARN, "layoutc", safe); /* apps discard stderr */
#endif
    *out++ = '\n';
    fwrite(line, 1, (size_t)(out - line), stderr);
}

static bool is_new(const char *text) {
    static struct line {
        struct line *next;
        char text[];
    } *said;
    for (const struct line *line = said; line; line = line->next)
        if (!strcmp(line->text, text)) return false;
    struct line *line = malloc(sizeof *line + strlen(text) + 1);
    if (!line) return false;
    line->next = said;
    strcpy(line->text, text);
    said = line;
    return true;
}

/* The buffers are static, under a lock, because a compute thread may have little stack. */
static void emit(enum lc_occasion occasion, const char *format, va_list arguments) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static char raw[MAX_MESSAGE];
    pthread_mutex_lock(&lock);
    vsnprintf(raw, sizeof raw, format, arguments);
    if (occasion == EACH_TIME || is_new(raw)) write_line(raw);
    pthread_mutex_unlock(&lock);
}

void lc_emit(enum lc_occasion occasion, const char *format, ...) {
    static _Atomic(const char *) verbose; /* read once: every graph has much to explain */
    if (!verbose) verbose = lc_setting("LAYOUTC_VERBOSE") && strcmp(getenv("LAYOUTC_VERBOSE"), "0") ? "1" : "0";
    if (occasion == ONCE_IF_VERBOSE && *verbose == '0') return;
    va_list arguments;
    va_start(arguments, format);
    emit(occasion, format, arguments);
    va_end(arguments);
}

/* For calls that cannot report failure. Other threads may be computing, so no destructor may run. */
void lc_stop(const char *format, ...) {
    static atomic_flag stopping = ATOMIC_FLAG_INIT;
    while (atomic_flag_test_and_set(&stopping)) pause();
    va_list arguments;
    va_start(arguments, format);
    emit(EACH_TIME, format, arguments);
    va_end(arguments);
    fflush(stdout);
    fflush(stderr);
    _exit(1);
}

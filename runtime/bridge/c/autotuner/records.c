/* Each calibration is one line in a file of its own, in the cache that the `layoutc` command uses too. It only affects
   speed: if it cannot be written, or does not name a candidate, it is found again. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sys/stat.h>
#include <unistd.h>

#include "autotuner/search.h"

#ifdef __APPLE__
#define CACHES_AT_HOME "/Library/Caches"
#else
#define CACHES_AT_HOME "/.cache"
#endif

/* NULL if there is no cache. In one that is shared, `layoutc` has made a folder for each user. The caller frees it. */
static char *find_path(uint64_t key, const char *suffix) {
    const char *chosen = lc_setting("LAYOUTC_CACHE"), *caches = lc_setting("XDG_CACHE_HOME");
    const char *home = lc_setting("HOME"), *start = chosen ? chosen : caches ? caches : home;
    const char *rest = chosen ? "" : caches ? "/layoutc" : CACHES_AT_HOME "/layoutc";
    if (chosen && chosen[0] == '~') start = chosen[1] == '/' ? home : NULL, rest = chosen + 1;
    char *folder, *path;
    if (!start || asprintf(&folder, "%s%s/user-%lu", start, rest, (unsigned long)geteuid()) < 0) return NULL;
    struct stat status;
    if (lstat(folder, &status) || !S_ISDIR(status.st_mode) || status.st_uid != geteuid()) *strrchr(folder, '/') = 0;
    if (asprintf(&path, "%s/calibration/%016" PRIx64 "%s", folder, key, suffix) < 0) path = NULL;
    free(folder);
    return path;
}

/* Others may be able to write in this folder, so the file is judged once it is open, and opening must not wait. */
static bool read_line(const char *path, char line[CANDIDATE_TEXT]) {
    int file = open(path, O_RDONLY | O_NONBLOCK | O_NOFOLLOW | O_CLOEXEC);
    if (file < 0) return false;
    struct stat status;
    bool got = !fstat(file, &status) && S_ISREG(status.st_mode) && read(file, line, CANDIDATE_TEXT - 1) > 0;
    close(file);
    bool whole = got && strchr(line, '\n');
    line[strcspn(line, "\r\n")] = 0;
    return whole;
}

const struct lc_candidate *lc_recall(uint64_t key, enum lc_batch batch) {
    char *path = find_path(key, ""), line[CANDIDATE_TEXT] = "", text[CANDIDATE_TEXT];
    bool whole = path && read_line(path, line);
    free(path);
    for (int i = 0; whole && i < lc_candidate_count(batch); i++) {
        lc_describe_candidate(text, lc_candidates(batch) + i);
        if (!strcmp(text, line)) return lc_candidates(batch) + i;
    }
    return NULL;
}

/* Only the last one is ours, so only there does something that is no folder give way. */
static void make_folders(char *path) {
    const char *last = strrchr(path, '/');
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = 0;
        struct stat status;
        if (slash == last && (lstat(path, &status) || !S_ISDIR(status.st_mode))) unlink(path);
        mkdir(path, 0700);
    }
}

/* For a folder in a record's place. What it holds is not ours to delete. */
static bool move_aside(const char *path, uint64_t key) {
    char *aside = find_path(key, ".damaged-XXXXXX");
    bool moved = aside && mkdtemp(aside) && !rename(path, aside);
    if (aside) rmdir(aside);
    free(aside);
    return moved;
}

static void write_record(uint64_t key, char *path, char *draft, const struct lc_candidate *candidate) {
    make_folders(path);
    int file = mkstemp(draft);
    if (file < 0) return;
    char text[CANDIDATE_TEXT + 1];
    lc_describe_candidate(text, candidate);
    size_t size = strlen(strcat(text, "\n"));
    bool whole = write(file, text, size) == (ssize_t)size;
    whole = !close(file) && whole;
    if (whole && !rename(draft, path)) return;
    if (whole && errno == EISDIR && move_aside(path, key) && !rename(draft, path)) return;
    unlink(draft);
}

void lc_remember(uint64_t key, const struct lc_candidate *candidate) {
    char *path = find_path(key, ""), *draft = find_path(key, ".XXXXXX");
    if (path && draft) write_record(key, path, draft, candidate);
    free(path);
    free(draft);
}

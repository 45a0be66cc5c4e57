/* Each calibration is one line in a file of its own, in the cache that the `layoutc` command uses too. It only affects
   speed: if it cannot be written, or does not name a candidate, it is found again. */
#define _GNU_SOURCE
#include <errno.h>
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
static char *find_path(uint64_t key) {
    const char *chosen = lc_setting("LAYOUTC_CACHE"), *caches = lc_setting("XDG_CACHE_HOME");
    const char *home = lc_setting("HOME"), *start = chosen ? chosen : caches ? caches : home;
    const char *rest = chosen ? "" : caches ? "/layoutc" : CACHES_AT_HOME "/layoutc";
    if (chosen && chosen[0] == '~') start = chosen[1] == '/' ? home : NULL, rest = chosen + 1;
    if (!start) return NULL;
    char *folder = lc_format("%s%s/user-%lu", start, rest, (unsigned long)geteuid());
    struct stat status;
    if (lstat(folder, &status) || !S_ISDIR(status.st_mode) || status.st_uid != geteuid()) *strrchr(folder, '/') = 0;
    char *path = lc_format("%s/calibration/%016" PRIx64, folder, key);
    free(folder);
    return path;
}

const struct lc_candidate *lc_recall(uint64_t key, enum lc_batch batch) {
    char *path = find_path(key), line[CANDIDATE_TEXT] = "", text[CANDIDATE_TEXT];
    if (path) lc_read_start(path, line, sizeof line);
    free(path);
    if (!strchr(line, '\n')) return NULL;
    line[strcspn(line, "\r\n")] = 0;
    for (const struct lc_candidate *each = lc_candidates(batch).first; each < lc_candidates(batch).end; each++)
        if (!strcmp(lc_describe_candidate(text, each), line)) return each;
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
static bool move_aside(const char *path) {
    char *aside = lc_format("%s.damaged-XXXXXX", path);
    const bool moved = mkdtemp(aside) && !rename(path, aside);
    rmdir(aside);
    free(aside);
    return moved;
}

void lc_remember(uint64_t key, const struct lc_candidate *candidate) {
    char *path = find_path(key), text[CANDIDATE_TEXT];
    if (!path) return;
    make_folders(path);
    const struct lc_bytes line = {text, (int64_t)strlen(lc_describe_candidate(text, candidate))}, end = {"\n", 1};
    if (!lc_replace_file(path, line, end, NULL) && errno == EISDIR && move_aside(path))
        lc_replace_file(path, line, end, NULL);
    free(path);
}

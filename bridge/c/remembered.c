/* Each calibration is one line in a file of its own, in the cache that the `layoutc` command uses too. It only affects
   speed: if it cannot be written, or does not name a candidate, it is found again. */
#define _GNU_SOURCE
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "contest.h"

#ifdef __APPLE__
#define CACHES_AT_HOME "/Library/Caches"
#else
#define CACHES_AT_HOME "/.cache"
#endif

enum { MAX_PATH = 4096 };

static bool find_path(char path[MAX_PATH], uint64_t key) {
    const char *chosen = lc_setting("LAYOUTC_CACHE"), *caches = lc_setting("XDG_CACHE_HOME");
    const char *home = lc_setting("HOME"), *start = chosen ? chosen : caches ? caches : home;
    const char *rest = chosen ? "" : caches ? "/layoutc" : CACHES_AT_HOME "/layoutc";
    if (chosen && chosen[0] == '~') start = chosen[1] == '/' ? home : NULL, rest = chosen + 1;
    return start && snprintf(path, MAX_PATH, "%s%s/calibration/%016" PRIx64, start, rest, key) < MAX_PATH;
}

const struct lc_candidate *lc_recall(uint64_t key, enum lc_batch batch) {
    char path[MAX_PATH], line[CANDIDATE_TEXT] = "", text[CANDIDATE_TEXT];
    FILE *file = find_path(path, key) ? fopen(path, "re") : NULL;
    if (!file) return NULL;
    bool whole = fgets(line, sizeof line, file) && strchr(line, '\n');
    fclose(file);
    line[strcspn(line, "\r\n")] = 0;
    for (int i = 0; whole && i < lc_candidate_count(batch); i++) {
        lc_describe_candidate(text, lc_candidates(batch) + i);
        if (!strcmp(text, line)) return lc_candidates(batch) + i;
    }
    return NULL;
}

void lc_remember(uint64_t key, const struct lc_candidate *candidate) {
    char path[MAX_PATH], draft[MAX_PATH + 8], text[CANDIDATE_TEXT];
    if (!find_path(path, key)) return;
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = 0;
        mkdir(path, 0700);
    }
    snprintf(draft, sizeof draft, "%s.XXXXXX", path);
    int file = mkstemp(draft);
    if (file < 0) return;
    lc_describe_candidate(text, candidate);
    bool written = dprintf(file, "%s\n", text) > 0;
    if (close(file) || !written || rename(draft, path)) unlink(draft);
}

/* Under `run --auto`, each copy is also a file in the folder LAYOUTC_AUTO_STORE, which later starts map. A source file
   has a folder there, with a record for `layoutc store`. A file is replaced whole or not at all, and is checked before
   each use, so there are no locks, and any file may be removed at any time. */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "plain/copies.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

enum { SAMPLE_BYTES = 1024, SAMPLES = 3, SPARE_BYTES = 1000000000 };

/* No program can set back the time of the last change, but a `chown` moves it on. So a new stamp proves nothing: the
   tensor is interleaved again, and written only if it differs. */
struct stamp {
    int64_t size, modified, changed, inode;
};

struct source {
    char *path, *given, *folder, *record; /* the first has no links */
    struct stamp stamp;
    atomic_bool is_stored, has_failed;
};
static _Atomic(struct source *) sources[4096];
static atomic_int source_count;

/* It follows the copy's bytes. */
struct trailer {
    uint64_t checksum;
    uint64_t form;        /* of the layout and the shape */
    uint64_t fingerprint; /* of the original */
    struct stamp stamp;
};

/* Frees it. */
static uint64_t hash_of_text(char *text) {
    char *padded = lc_format("%-32s.", text);
    const uint64_t hash = lc_hash(padded, strlen(padded));
    free(text), free(padded);
    return hash;
}

/* Its size and time of modification, or zeros. */
static struct stamp recorded_stamp(const struct source *source) {
    char line[64];
    struct stamp stamp = {0};
    lc_read_start(source->record, line, sizeof line);
    sscanf(line, "%" SCNd64 " %" SCNd64, &stamp.size, &stamp.modified);
    return stamp;
}

static bool is_same(struct stamp one, struct stamp other) {
    return one.size == other.size && one.modified == other.modified;
}

static bool is_recorded(const struct source *source) { return is_same(recorded_stamp(source), source->stamp); }

static int64_t nanoseconds(struct timespec time) { return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec; }

static const char *target_name(void) { return lc_best_target(lc_matmul_targets)->name; }

int lc_new_source(const char *given) {
    const char *store = lc_setting("LAYOUTC_AUTO_STORE");
    struct stat status;
    char *path = store && !stat(given, &status) && S_ISREG(status.st_mode) ? realpath(given, NULL) : NULL;
    if (!path) return 0;
    const struct stamp stamp = {status.st_size, nanoseconds(status.st_mtim), nanoseconds(status.st_ctim),
                                (int64_t)status.st_ino};
    for (int i = 0; i < MIN(source_count, COUNT(sources)); i++) { /* a sleeping server opens it at each waking */
        struct source *known = sources[i];
        if (!known || strcmp(known->path, path) || memcmp(&known->stamp, &stamp, sizeof stamp)) continue;
        known->is_stored = is_recorded(known);
        return free(path), i + 1;
    }
    const int place = source_count++;
    struct source *source = place < COUNT(sources) ? calloc(1, sizeof *source) : NULL;
    if (!source) return free(path), 0;
    source->path = path, source->given = lc_format("%s", given[0] == '/' ? given : path), source->stamp = stamp;
    const uint64_t key = hash_of_text(lc_format("%s %s", target_name(), path)); /* unlike machines may share a store */
    source->folder = lc_format("%s/model.layoutc-%016" PRIx64, store, key);
    source->record = lc_format("%s/source", source->folder);
    source->is_stored = is_recorded(source);
    sources[place] = source;
    return place + 1;
}

static struct source *source_numbered(int number) {
    return number > 0 && number <= COUNT(sources) ? sources[number - 1] : NULL;
}

bool lc_source_is_stored(int number) { return source_numbered(number) && source_numbered(number)->is_stored; }

bool lc_can_store(int number) { return source_numbered(number) && !source_numbered(number)->has_failed; }

/* Others could put any weights in a folder of theirs. */
static bool is_own_folder(const char *path) {
    struct stat status;
    errno = EPERM;
    return !lstat(path, &status) && S_ISDIR(status.st_mode) && (status.st_uid == geteuid() || status.st_uid == 0);
}

/* The caller frees it. */
static char *path_of(const struct lc_copy *copy) {
    const uint64_t key = hash_of_text(lc_format("%.64s", copy->weights->name));
    return lc_format("%s/%016" PRIx64, source_numbered(copy->source)->folder, key);
}

/* From the bytes that the program holds, which a loader may have patched, or a new mount swapped. */
static uint64_t fingerprint_of(const struct lc_copy *copy) {
    const int64_t size = MIN(SAMPLE_BYTES, copy->size);
    uint64_t sum = 0;
    for (int i = 0; i < SAMPLES; i++)
        sum = 3 * sum + lc_hash(copy->original + (copy->size - size) * i / (SAMPLES - 1), (size_t)size);
    return sum;
}

static struct trailer trailer_for(const struct lc_copy *copy, uint64_t checksum) {
    const int64_t *ne = copy->weights->ne;
    char *form = lc_format("%s %" PRId64 " %" PRId64, copy->code->descriptor.key, ne[0], ne[1]);
    return (struct trailer){checksum, hash_of_text(form), fingerprint_of(copy), source_numbered(copy->source)->stamp};
}

static int64_t stored_size(const struct lc_copy *copy) { return copy->size + (int64_t)sizeof(struct trailer); }

struct lc_stored lc_open_stored(const struct lc_copy *copy) {
    const struct source *source = source_numbered(copy->source);
    if (!source || !is_own_folder(source->folder)) return (struct lc_stored){0};
    char *path = path_of(copy), *bytes = MAP_FAILED;
    struct trailer found;
    int64_t size;
    const int file = lc_open_regular(path, O_RDONLY, &size);
    if (file >= 0 && size == stored_size(copy) && pread(file, &found, sizeof found, copy->size) == sizeof found)
        bytes = mmap(NULL, (size_t)size, PROT_READ, MAP_SHARED, file, 0);
    if (file >= 0) close(file);
    free(path);
    if (bytes == MAP_FAILED) return (struct lc_stored){0};
    const struct trailer wanted = trailer_for(copy, found.checksum);
    if (found.form != wanted.form) return munmap(bytes, (size_t)size), (struct lc_stored){0};
    madvise(bytes, (size_t)size, lc_is_numa() ? MADV_RANDOM : MADV_WILLNEED); /* a page lies where it is first read */
    return (struct lc_stored){bytes, size, found.checksum, !memcmp(&found, &wanted, sizeof found)};
}

/* So that the compute threads, and not the writer, are the first to touch its pages. */
static void evict(int file) {
#ifdef __linux__
    if (lc_is_numa() && !fdatasync(file)) posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED);
#else
    (void)file;
#endif
}

static bool write_record(const struct source *source) {
    char *text = lc_format("%" PRId64 " %" PRId64 " %s\n%s", source->stamp.size, source->stamp.modified,
                           target_name(), source->path);
    const bool written = lc_replace_file(source->record, (struct lc_bytes){text, (int64_t)strlen(text) + 1},
                                         (struct lc_bytes){source->given, (int64_t)strlen(source->given)}, evict);
    free(text);
    return written;
}

void lc_confirm_stored(const struct lc_copy *copy, uint64_t checksum) {
    const struct source *source = source_numbered(copy->source);
    const struct trailer trailer = trailer_for(copy, checksum);
    char *path = path_of(copy);
    int64_t size;
    const int file = lc_open_regular(path, O_WRONLY, &size);
    const bool is_renewed =
        file >= 0 && size == stored_size(copy) && pwrite(file, &trailer, sizeof trailer, copy->size) == sizeof trailer;
    if (is_renewed && !is_recorded(source)) write_record(source);
    if (file >= 0) close(file);
    free(path);
}

/* Another model has taken the source's place, and may lack some of these tensors. */
static void empty_folder(const char *path) {
    DIR *folder = opendir(path);
    for (const struct dirent *each; folder && (each = readdir(folder));) unlinkat(dirfd(folder), each->d_name, 0);
    if (folder) closedir(folder);
}

static bool has_disk_for(const struct source *source, int64_t bytes) {
    struct statvfs disk;
    errno = ENOSPC; /* a copy that nobody asked for by name must not fill the disk */
    if (statvfs(source->folder, &disk)) return true;
    return (int64_t)(disk.f_bavail * disk.f_frsize) >= bytes + MIN(bytes, SPARE_BYTES);
}

static bool prepare_folder(const struct source *source, int64_t bytes) {
    if ((mkdir(source->folder, 0700) && errno != EEXIST) || !is_own_folder(source->folder)) return false;
    const struct stamp recorded = recorded_stamp(source);
    if (recorded.size && recorded.size != source->stamp.size) empty_folder(source->folder);
    return has_disk_for(source, bytes) && (is_same(recorded, source->stamp) || write_record(source));
}

bool lc_store(const struct lc_copy *copy, const char *bytes, uint64_t checksum) {
    struct source *source = source_numbered(copy->source);
    if (!source || source->has_failed) return false;
    const struct trailer trailer = trailer_for(copy, checksum);
    const struct lc_bytes start = {bytes, copy->size}, end = {(const char *)&trailer, sizeof trailer};
    char *path = path_of(copy);
    const bool is_stored = prepare_folder(source, MAX(lc_offered_bytes(copy->owner), copy->size)) &&
                           lc_replace_file(path, start, end, evict);
    const int cause = errno;
    free(path);
    if (is_stored) {
        lc_say_once("keeping the interleaved weights of %s on disk; see `layoutc store`", source->given);
        return true;
    }
    lc_say("the interleaved weights of %s are not kept in %s: %s; see `layoutc store`, or set LAYOUTC_STORE to another "
           "folder", source->given, getenv("LAYOUTC_AUTO_STORE"), strerror(cause));
    source->has_failed = true;
    rmdir(source->folder);
    return false;
}

/* Under `layoutc run`, kernels are small libraries in the folder LAYOUTC_KERNELS. The interpreter LAYOUTC_PYTHON
   builds the missing ones, side by side. It gets a request's text on its input, and checks it against the key. */
#define _GNU_SOURCE
#include "registry/registry.h"

#ifdef LAYOUTC_ON_DEMAND

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>
#ifndef __ANDROID__
#include <spawn.h>
#endif

extern char **environ;

#define BUILDER "layoutc.runtime.bridge.on_demand"

enum { MAX_BUILDERS = 4, MAX_LIBRARY = 1 << 28 };

bool lc_can_build(void) { return getenv("LAYOUTC_KERNELS") && getenv("LAYOUTC_PYTHON"); }

/* A kernel that can also round its weights takes half as long again to compile, so it is a file of its own. The caller
   frees the path. */
static char *library_path(const struct lc_request *request) {
    return lc_format("%s/%s-%s-%s%s.so", getenv("LAYOUTC_KERNELS"), request->kind, request->key, request->target,
                     request->is_fast ? "-fast" : "");
}

/* Its size, or 0 unless it is a regular file that no other user can have written. */
static int64_t private_size(const char *path) {
    struct stat status;
    if (lstat(path, &status) || !S_ISREG(status.st_mode) || status.st_mode & (S_IWGRP | S_IWOTH)) return 0;
    return status.st_uid == geteuid() || status.st_uid == 0 ? status.st_size : 0;
}

/* The builder ends a library with the checksum of the rest. The loader would run a damaged one, or crash on it.
   launch.py chose a folder in which others cannot swap the file after this check. */
static bool is_intact(const char *path) {
    int64_t size = private_size(path), code = size - CHECKSUM_DIGITS;
    FILE *file = code > 0 && size <= MAX_LIBRARY ? fopen(path, "rbe") : NULL;
    if (!file) return false;
    char *bytes = malloc((size_t)size);
    bool whole = bytes && fread(bytes, (size_t)size, 1, file);
    bool intact = whole && lc_checksum_matches(bytes + code, bytes, (size_t)code);
    free(bytes);
    fclose(file);
    return intact;
}

/* A library that is used is never closed: tags point into it. */
static bool load(struct lc_request *request) {
    char *path = library_path(request);
    void *library = is_intact(path) ? dlopen(path, RTLD_NOW | RTLD_LOCAL) : NULL;
    free(path);
    descriptor *const *entry = library ? dlsym(library, "layoutc_kernel_entry") : NULL;
    dlerror();
    if (entry && lc_answers(*entry, request)) request->found = *entry;
    else if (library) dlclose(library);
    return request->found;
}

/* The builder checks what arrives. If it has died, a pipe would end this program with SIGPIPE; a socket need not. */
static void send_text(int channel, const struct lc_request *request) {
    FILE *file = request->file;
    if (!file || fseeko(file, request->text_offset, SEEK_SET)) return;
    char piece[512];
    for (size_t left = (size_t)request->text_size, size; (size = fread(piece, 1, MIN(left, sizeof piece), file));) {
        left -= size;
        for (size_t done = 0; done < size;) {
            ssize_t sent = send(channel, piece + done, size - done, MSG_NOSIGNAL);
            if (sent < 0 && errno != EINTR) return;
            if (sent > 0) done += (size_t)sent;
        }
    }
}

/* Its input is that descriptor, and its output goes to stderr. Returns an error number, or 0. */
static int spawn(pid_t *child, char *const *command, int input) {
#ifdef __ANDROID__ /* Termux has no posix_spawn */
    if ((*child = fork()) != 0) return *child < 0 ? errno : 0;
    if (dup2(input, STDIN_FILENO) >= 0 && dup2(STDERR_FILENO, STDOUT_FILENO) >= 0) execve(command[0], command, environ);
    _exit(127);
#else
    posix_spawn_file_actions_t actions;
    int error = posix_spawn_file_actions_init(&actions);
    if (error) return error;
    posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
    error = posix_spawn(child, command[0], &actions, NULL, command, environ);
    posix_spawn_file_actions_destroy(&actions);
    return error;
#endif
}

/* Returns the builder's process id, or 0. */
static pid_t start_builder(const struct lc_request *request) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends)) {
        lc_say("cannot open a socket to the builder of kernels: %s", strerror(errno));
        return 0;
    }
    for (int i = 0; i < 2; i++) fcntl(ends[i], F_SETFD, FD_CLOEXEC);
    char *path = library_path(request);
    const char *python = getenv("LAYOUTC_PYTHON"), *fast = request->is_fast ? "--fast" : NULL;
    const char *command[] = {python, "-P", "-m", BUILDER, path,
                             request->kind, request->key, request->target, fast, NULL};
    pid_t builder = 0;
    int error = spawn(&builder, (char *const *)command, ends[1]);
    free(path);
    close(ends[1]);
    if (!error) send_text(ends[0], request);
    shutdown(ends[0], SHUT_WR); /* another thread's fork may hold a copy */
    close(ends[0]);
    if (error) lc_say("cannot start %s: %s", python, strerror(error));
    return error ? 0 : builder;
}

/* The exit status is no use where the program ignores SIGCHLD, so success is the library's existing. */
static void wait_for(pid_t *builder) {
    while (*builder && waitpid(*builder, NULL, 0) < 0 && errno == EINTR) continue;
    *builder = 0;
}

void lc_build(struct lc_request *requests, int count) {
    pid_t builders[MAX_BUILDERS] = {0};
    for (int i = 0, started = 0; i < count; i++) {
        if (requests[i].found || load(&requests[i])) continue;
        pid_t *builder = &builders[started++ % MAX_BUILDERS];
        wait_for(builder);
        *builder = start_builder(&requests[i]);
    }
    for (int i = 0; i < MAX_BUILDERS; i++) wait_for(&builders[i]);
    for (int i = 0; i < count; i++)
        if (!requests[i].found) load(&requests[i]);
}

#else

bool lc_can_build(void) { return false; }

void lc_build(struct lc_request *requests, int count) { (void)requests, (void)count; }

#endif

/* Finds the real ggml. The preloaded library has no undefined ggml symbol, so any program can load it. */
#define _GNU_SOURCE
#include "ggml/ggml.h"

void lc_missing(const char *name) {
    lc_stop("the program called %s, which no ggml in this process has; run it without the layoutc bridge", name);
}

#if defined(LAYOUTC_WRAP) || defined(__APPLE__)
/* The linker has done the finding. A weak reference is NULL where this ggml lacks the function. */

#ifdef LAYOUTC_WRAP
#define ORIGINAL(name) __real_##name
#define CALLED_LINKAGE
#else
#define ORIGINAL(name) name
#define CALLED_LINKAGE __attribute__((weak))
#endif

#define DECLARE_CALLED(result, name, parameters) CALLED_LINKAGE result name parameters;
#define DECLARE_ORIGINAL(result, name, parameters) __attribute__((weak)) result ORIGINAL(name) parameters;
#define DECLARE_OPTIONAL(result, name, parameters) __attribute__((weak)) result name parameters;
CALLED_FUNCTIONS(DECLARE_CALLED)
OPTIONAL_FUNCTIONS(DECLARE_OPTIONAL)
WRAPPED_FUNCTIONS(DECLARE_ORIGINAL)
WRAPPED_CPU_FUNCTIONS(DECLARE_ORIGINAL)
__attribute__((weak)) bool ggml_is_numa(void);
__attribute__((weak)) const struct ggml_type_traits_cpu *ggml_get_type_traits_cpu(int type);

const struct lc_ggml *lc_ggml(void) {
#define POINT_TO_CALLED(result, name, parameters) name,
#define POINT_TO_ORIGINAL(result, name, parameters) ORIGINAL(name),
    static const struct lc_ggml linked = {CALLED_FUNCTIONS(POINT_TO_CALLED) OPTIONAL_FUNCTIONS(POINT_TO_CALLED)
                                              WRAPPED_FUNCTIONS(POINT_TO_ORIGINAL)};
    return &linked;
}

const struct lc_cpu_backend *lc_cpu_backend(const void *caller) {
    static const struct lc_cpu_backend linked = {WRAPPED_CPU_FUNCTIONS(POINT_TO_ORIGINAL)};
    (void)caller;
    return &linked;
}

void lc_enter(const void *caller) { (void)caller; }

bool lc_is_second_ggml(void) { return false; }

void lc_require_one_ggml(void) {}

bool lc_is_real_opener(const void *address) {
    (void)address; /* calls inside one library or object file never reach us */
    return false;
}

bool lc_is_numa(void) { return ggml_is_numa && ggml_is_numa(); }

int lc_activation_type(int type) {
    return ggml_get_type_traits_cpu ? ggml_get_type_traits_cpu(type)->vec_dot_type : -1;
}

#else
/* RTLD_NEXT cannot see a ggml that was opened with RTLD_LOCAL, as ctypes does, so look in every loaded library. */

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>

struct paths {
    char **each;
    size_t count;
};

/* Opening a library inside this callback could deadlock with another thread's dlopen. */
static int note_path(struct dl_phdr_info *library, size_t size, void *list) {
    (void)size;
    struct paths *paths = list;
    char **grown = realloc(paths->each, (paths->count + 1) * sizeof *grown);
    if (!grown) return 1;
    paths->each = grown;
    if (library->dlpi_name && library->dlpi_name[0] && (grown[paths->count] = strdup(library->dlpi_name)))
        paths->count++;
    return 0;
}

struct definition {
    void *library; /* a handle that reaches it, and keeps it loaded */
    void *address;
    void *rival; /* a second definition */
};

static struct definition find_loaded(const char *symbol) {
    struct paths paths = {0};
    struct definition found = {0};
    dl_iterate_phdr(note_path, &paths);
    for (size_t i = 0; i < paths.count; i++) {
        void *library = dlopen(paths.each[i], RTLD_LAZY | RTLD_NOLOAD);
        void *address = library ? dlsym(library, symbol) : NULL;
        if (address && !found.address) {
            found = (struct definition){library, address, NULL};
        } else if (library) {
            if (address && address != found.address) found.rival = address;
            dlclose(library);
        }
        free(paths.each[i]);
    }
    free(paths.each);
    dlerror(); /* leave no error of ours for the program to find */
    return found;
}

static const char *file_of(const void *address) {
    Dl_info info;
    return dladdr(address, &info) ? info.dli_fname : "?";
}

void lc_require_one_ggml(void) {
    struct definition found = find_loaded("ggml_init");
    if (found.rival)
        lc_stop("two copies of ggml are loaded, %s and %s, and only one can run rewritten models; use them in "
                "separate processes", file_of(found.address), file_of(found.rival));
}

static void resolve_in(void *library, struct lc_ggml *ggml) {
#define RESOLVE(result, name, parameters) ggml->name = (result(*) parameters)dlsym(library, #name);
    CALLED_FUNCTIONS(RESOLVE)
    OPTIONAL_FUNCTIONS(RESOLVE)
    WRAPPED_FUNCTIONS(RESOLVE)
    dlerror();
}

static struct lc_ggml real;                        /* the one that is served */
static atomic_bool in_global_scope;                /* then it would get every call without the bridge too */
static _Thread_local const struct lc_ggml *second; /* of the latest call on this thread, unless that was `real` */
static _Thread_local void *first_caller;

static void resolve(void) {
    const bool is_global = dlsym(RTLD_NEXT, "ggml_init") != NULL;
    void *library = is_global ? RTLD_NEXT : first_caller ? first_caller : find_loaded("ggml_init").library;
    if (library) resolve_in(library, &real);
    in_global_scope = is_global;
}

static const struct lc_ggml *served(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    static atomic_bool is_resolved; /* a graph asks thousands of times */
    if (!is_resolved) pthread_once(&once, resolve), is_resolved = true;
    return &real;
}

const struct lc_ggml *lc_ggml(void) { return second ? second : served(); }

bool lc_is_second_ggml(void) { return second; }

struct call_site {
    struct call_site *next;
    const void *address;
    bool tells; /* a tail call, or a binding such as ctypes, does not */
    struct lc_ggml *second;
};

/* The handle stays open, so that no other library comes to lie at this address. */
static struct call_site *examine(const void *caller) {
    struct call_site *site = lc_allocate(sizeof *site);
    void *library = dlopen(file_of(caller), RTLD_LAZY | RTLD_NOLOAD);
    const void *its_ggml = library ? dlsym(library, "ggml_init") : NULL;
    dlerror();
    *site = (struct call_site){.address = caller, .tells = its_ggml != NULL};
    if (its_ggml) first_caller = library;
    if (its_ggml && its_ggml != (void *)served()->ggml_init && !in_global_scope)
        resolve_in(library, site->second = lc_allocate(sizeof *site->second));
    return site;
}

void lc_enter(const void *caller) {
    static _Atomic(struct call_site *) sites;
    if (in_global_scope) return;
    struct call_site *site = sites;
    while (site && site->address != caller) site = site->next;
    if (!site)
        for (site = examine(caller); !atomic_compare_exchange_weak(&sites, &site->next, site);) continue;
    if (site->tells) second = site->second;
}

static bool (*_Atomic is_numa)(void); /* it belongs to the CPU back end */

static bool reaches_cpu_backend(void *library) {
    const void *address = dlsym(library, "ggml_graph_compute");
    return address && strcmp(file_of(address), file_of(&real)); /* a program's own handle would lead back here */
}

/* As the loader would bind the call: in the global scope, else beside the caller. The handle stays open, so that no
   other library comes to lie at this caller's address. */
static void *cpu_library(const void *caller) {
    static void *_Atomic in_use; /* for a tail call, or a binding such as ctypes: several variants may be loaded */
    if (reaches_cpu_backend(RTLD_NEXT)) return RTLD_NEXT;
    void *library = dlopen(file_of(caller), RTLD_LAZY | RTLD_NOLOAD);
    if (library && reaches_cpu_backend(library)) return in_use = library;
    if (!(library = in_use ? in_use : find_loaded("ggml_graph_plan").library)) lc_missing("ggml_graph_compute");
    return library;
}

const struct lc_cpu_backend *lc_cpu_backend(const void *caller) {
    static _Thread_local const void *last_caller;
    static _Thread_local struct lc_cpu_backend cpu;
    if (caller == last_caller) return &cpu;
    void *library = cpu_library(caller);
#define RESOLVE_IN_CPU(result, name, parameters) cpu.name = (result(*) parameters)dlsym(library, #name);
    WRAPPED_CPU_FUNCTIONS(RESOLVE_IN_CPU)
    if (!second) is_numa = (bool (*)(void))dlsym(library, "ggml_is_numa");
    dlerror();
    last_caller = caller;
    return &cpu;
}

bool lc_is_real_opener(const void *address) {
    Dl_info info;
    return dladdr(address, &info) && info.dli_saddr && info.dli_saddr == (void *)lc_ggml()->gguf_init_from_file;
}

bool lc_is_numa(void) {
    static atomic_bool has_looked; /* for a back end that never calls our wrapper */
    if (!is_numa && !atomic_exchange(&has_looked, true))
        is_numa = (bool (*)(void))find_loaded("ggml_is_numa").address;
    bool (*ask)(void) = is_numa;
    return ask && ask();
}

int lc_activation_type(int type) {
    static const struct ggml_type_traits_cpu *(*_Atomic traits)(int);
    if (!traits) traits = find_loaded("ggml_get_type_traits_cpu").address;
    const struct ggml_type_traits_cpu *(*ask)(int) = traits;
    return ask ? ask(type)->vec_dot_type : -1;
}

#endif

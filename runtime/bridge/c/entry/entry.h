/* The way in: wrappers that stand in front of public ggml functions. Nothing runs at load time. */
#ifndef LAYOUTC_ENTRY_H
#define LAYOUTC_ENTRY_H

#include "ggml/tensors.h"

/* A wrapper's name depends on who routes calls to it: the linker's --wrap, dyld's interposing or LD_PRELOAD. */
#if defined(LAYOUTC_WRAP) || defined(__APPLE__)
#define WRAPPER(name) __wrap_##name
#else
#define WRAPPER(name) name
#endif
#define DECLARE_WRAPPER(result, name, parameters) EXPORTED result WRAPPER(name) parameters;
WRAPPED_FUNCTIONS(DECLARE_WRAPPER)
WRAPPED_CPU_FUNCTIONS(DECLARE_WRAPPER)
/* Every wrapper starts with this. */
#define ENTER() lc_enter(__builtin_return_address(0))
/* A wrapper that only calls `guard` first, and one that returns `refusal` unless `is_admitted`. */
#define GUARDED(name, parameters, arguments, guard) \
    void WRAPPER(name) parameters { ENTER(), guard, REAL(name) arguments; }
#define ADMITTED(result, name, parameters, arguments, is_admitted, refusal) \
    result WRAPPER(name) parameters { return ENTER(), is_admitted ? REAL(name) arguments : refusal; }

/* graphs.c: how many graphs have reached ggml_graph_compute's wrapper on this thread. */
extern _Thread_local unsigned lc_arrivals;

/* methods.c. The first is for the CPU, whose graphs will then come to lc_compute, or for another back end, which will
   then be given no node that reads interleaved weights. It is false if that cannot be made sure of. */
bool lc_secure_backend(backend *any);
bool lc_is_bypassed(backend *cpu); /* does its call of ggml_graph_compute go past our wrapper? */

static inline int lc_type_of(backend *any) { return REAL(ggml_backend_dev_type)(REAL(ggml_backend_get_device)(any)); }

#endif

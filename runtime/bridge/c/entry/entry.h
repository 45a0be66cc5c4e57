/* The way in: wrappers that stand in front of public ggml functions. Nothing runs at load time. */
#ifndef LAYOUTC_ENTRY_H
#define LAYOUTC_ENTRY_H

#include "ggml/ggml.h"

/* A wrapper's name depends on who routes calls to it: the linker's --wrap, dyld's interposing or LD_PRELOAD. */
#if defined(LAYOUTC_WRAP) || defined(__APPLE__)
#define WRAPPER(name) __wrap_##name
#else
#define WRAPPER(name) name
#endif
#define DECLARE_WRAPPER(result, name, parameters) EXPORTED result WRAPPER(name) parameters;
WRAPPED_FUNCTIONS(DECLARE_WRAPPER)
WRAPPED_CPU_FUNCTIONS(DECLARE_WRAPPER)

/* graphs.c: how many graphs have reached ggml_graph_compute's wrapper on this thread. */
extern _Thread_local unsigned lc_arrivals;

/* methods.c. Each gives false, with a message, if it cannot be sure of that. */
bool lc_route_graphs(backend *cpu);       /* this back end's graphs will come to lc_compute */
bool lc_keep_weights_from(backend *other); /* a scheduler will give it no node that reads interleaved weights */
bool lc_is_bypassed(backend *cpu);        /* does its call of ggml_graph_compute go past our wrapper? */

#endif

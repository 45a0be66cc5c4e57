/* ggml's ops, with a pool of one thread, which a static program can have without starting the back end. */
#include "ggml-cpu-impl.h"
#include "ops.h"

void __wrap_ggml_barrier(struct ggml_threadpool *pool) {}
static int next_chunk;
void __wrap_ggml_threadpool_chunk_set(struct ggml_threadpool *pool, int chunk) { next_chunk = chunk; }
int __wrap_ggml_threadpool_chunk_add(struct ggml_threadpool *pool, int step) { return (next_chunk += step) - step; }
void ggml_critical_section_start(void) {}
void ggml_critical_section_end(void) {}

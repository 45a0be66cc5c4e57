/* The layoutc bridge runs rewritten models in an unmodified llama.cpp, by standing in front of public ggml functions.

   No file calls one above it.

   compute.c   readies a whole graph just before it is computed                         (inputs.c, marks.c)
   fusing.c    spares the passes over memory that lie next to our products              (weighted_sum.c)
   observer.c  shows a program that watches the graph the stock ops
   attending.c takes over its flash attention                                           (flash.c, cache_types.c)
   guard.c     refuses every use of an interleaved tensor in a graph but ours
   share.c     says how much of a model is on our kernels
   nodes.c     turns its matmuls and look-ups into custom graph nodes
   dense.c     and experts.c compute them                                    (meeting.c, work.c, last_rows.c, scratch.c)
   calibration.c times them, to find how this CPU reads memory best  (contest.c, candidates.c, remembered.c, cores.c)
   files.c     shows ggml a header that it accepts, and marks the interleaved tensors   (header.c parses it)
   kernels.c   finds each layout's kernel for this CPU                                  (cpu.c, on_demand.c)
   damage.c    holds that header to its checksums                                       (checksum.c)
   tensors.c   the mark, and what may be done to a marked tensor outside a graph
   probe.c     checks the real ggml                                                     (symbols.c finds it)

   Nothing runs at load time, and until a rewritten file is opened every wrapper only forwards its call, unless
   LAYOUTC_ATTENTION is always. */
#ifndef LAYOUTC_BRIDGE_H
#define LAYOUTC_BRIDGE_H

#include <stdatomic.h>
#include <stdlib.h>

#include "attention.h"
#include "ggml_abi.h"
#include "header.h"
#include "kernel.h"

typedef const struct layoutc_kernel kernel;
typedef const struct layoutc_attention attention;

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define USE_THE_ORIGINAL "use the original model for this (`layoutc restore` gives it back)"

/* A wrapper's name depends on who routes calls to it: the linker's --wrap, dyld's interposing or LD_PRELOAD. */
#if defined(LAYOUTC_WRAP) || defined(__APPLE__)
#define WRAPPER(name) __wrap_##name
#else
#define WRAPPER(name) name
#endif
#define EXPORTED __attribute__((visibility("default")))
#define DECLARE_WRAPPER(result, name, parameters) EXPORTED result WRAPPER(name) parameters;
WRAPPED_FUNCTIONS(DECLARE_WRAPPER)

/* message.c: one line on stderr. */
void lc_say(const char *format, ...) __attribute__((format(printf, 1, 2)));
void lc_say_once(const char *format, ...) __attribute__((format(printf, 1, 2)));
void lc_explain(const char *format, ...) __attribute__((format(printf, 1, 2))); /* once, under LAYOUTC_VERBOSE */
_Noreturn void lc_stop(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* settings.c */
static inline const char *lc_setting(const char *name) { /* an empty variable counts as unset */
    const char *text = getenv(name);
    return text && text[0] ? text : NULL;
}
bool lc_switch(const char *name, bool usually);
static inline bool lc_is_fast(void) { return lc_switch("LAYOUTC_FAST", false); }

/* symbols.c */
struct lc_ggml {
#define DECLARE_POINTER(result, name, parameters) result(*name) parameters;
    CALLED_FUNCTIONS(DECLARE_POINTER)
    OPTIONAL_FUNCTIONS(DECLARE_POINTER)
    WRAPPED_FUNCTIONS(DECLARE_POINTER)
};
const struct lc_ggml *lc_ggml(void);
_Noreturn void lc_missing(const char *name);
#define REAL(name) (lc_ggml()->name ? lc_ggml()->name : (lc_missing(#name), lc_ggml()->name))
void lc_survey_libraries(bool rewritten); /* call on opening a file: libraries come and go */
bool lc_is_real_opener(const void *address); /* is it inside ggml's gguf_init_from_file? */
bool lc_is_numa(void);

/* probe.c */
struct lc_probe {
    const char *problem; /* NULL if this ggml can be used */
    int custom_op, matmul_op, experts_op, rows_op;
};
const struct lc_probe *lc_probe(void);

/* checksum.c: is this the XXH3-128 of those bytes? Never so for 16 bytes or fewer, which nothing here is. */
bool lc_checksum_matches(const char digits[CHECKSUM_DIGITS], const void *bytes, size_t size);

/* damage.c: false, with a message, if the header does not match its checksums. `opened` is ggml's reading of it. */
bool lc_header_is_intact(const struct lc_header *header, FILE *file, const char *path);
bool lc_original_header_is_intact(const struct lc_header *header, FILE *file, const char *path, const gguf *opened);
bool lc_shard_belongs(const struct lc_header *header, const char *path); /* call for every file that is opened */

/* cpu.c */
struct lc_feature {
    const char *name;
    unsigned bit;
    unsigned leaf, subleaf, state; /* x86: of CPUID, and the bits of XCR0 */
    enum { EAX, EBX, ECX, EDX } word;
    unsigned hwcap;     /* Arm under Linux: the entry of the auxiliary vector */
    const char *sysctl; /* Arm under macOS */
};
bool lc_cpu_has(const struct lc_feature *feature);

/* cores.c: equal for cores of the same design. */
uint64_t lc_core_kind(void);

/* Written by layoutc for each build. Each list ends with a NULL. */
struct lc_target {
    const char *name;
    const char *owner; /* the value of LAYOUTC_TARGET that asks for it */
    const struct lc_feature *features;
};
extern const struct lc_target lc_targets[], lc_attention_targets[]; /* best first */
extern kernel *const lc_kernels[];
extern attention *const lc_attentions[];
extern const char *const lc_cache_types[]; /* all that attention can be generated for */

/* kernels.c: fills in a kernel for each layout that the file uses, or says why not. */
bool lc_find_kernels(const struct lc_header *header, FILE *file, const char *path, kernel **found);
void lc_announce_kernels(void);
const char *lc_attention_target(void); /* NULL if none fits */

/* cache_types.c: NULL if there is none, which it explains. */
attention *lc_find_attention(int key_type, int value_type);

/* on_demand.c: fills the gaps in `found`, and tells whether it could try. */
bool lc_build_kernels(const struct lc_header *header, FILE *file, const char *target, kernel **found);
bool lc_build_attention(const char *target, const char *key, const char *value, attention **found);

/* observer.c */
extern atomic_bool lc_is_observed; /* has the program ever set an observer? */

/* guard.c: false, with a message, if this scheduler must not be given these nodes. */
bool lc_admit(scheduler *sched, graph *nodes);
backend *lc_other_than_cpu(scheduler *sched);

/* tensors.c */
extern atomic_bool lc_active; /* has any tensor been marked? */
void lc_mark(tensor *weights, kernel *code);
kernel *lc_kernel_of(const tensor *weights);    /* NULL unless it is marked */
const tensor *lc_interleaved(const tensor *any); /* the marked tensor that it is or views, or NULL */

#endif

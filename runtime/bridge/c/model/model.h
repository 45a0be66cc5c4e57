/* A rewritten model: its header, and which of its tensors are interleaved. */
#ifndef LAYOUTC_MODEL_H
#define LAYOUTC_MODEL_H

#include "ggml/tensors.h"
#include "kernel.h"
#include "model/header.h"

typedef const struct layoutc_kernel matmul_kernel;

/* damage.c: false, with a message, if the header does not match its checksums. `opened` is ggml's reading of it. */
bool lc_header_is_intact(const struct lc_header *header, FILE *file, const char *path);
bool lc_original_header_is_intact(const struct lc_header *header, FILE *file, const char *path, const gguf *opened);
bool lc_shard_belongs(const struct lc_header *header, const char *path); /* call for every file that is opened */

/* tags.c */
extern atomic_bool lc_active; /* has any tensor been tagged? */
void lc_tag(tensor *weights, matmul_kernel *code);
matmul_kernel *lc_kernel_of(const tensor *weights); /* NULL unless it is tagged */
const tensor *lc_interleaved(const tensor *any);    /* the tagged tensor that it is or views, or NULL */
const tensor *lc_interleaved_source(const tensor *node);

/* This word of a tagged tensor's op_params is set once the program may hold its weights in source order, which must
   not be written back. */
enum { SEALED = 8 };

#endif

/* dense.c and experts.c. The size is that of the node's quantised input, or 0 if it suits the stack. */
#ifndef LAYOUTC_PRODUCTS_H
#define LAYOUTC_PRODUCTS_H

#include "params.h"

enum { MAX_EXPERTS = 4096 };

size_t lc_dense_input_size(const tensor *node);
void lc_multiply_dense(tensor *node, int thread, int threads, void *code);
size_t lc_experts_input_size(const tensor *node);
void lc_multiply_experts(tensor *node, int thread, int threads, void *code);

#endif

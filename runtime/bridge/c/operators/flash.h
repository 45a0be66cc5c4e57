/* ggml's flash attention node, as a problem for generated attention. */
#ifndef LAYOUTC_FLASH_H
#define LAYOUTC_FLASH_H

#include "attention.h"
#include "ggml/tensors.h"

const char *lc_flash_unknown(const tensor *node); /* what about it the problem cannot say, or NULL */
struct layoutc_attention_problem lc_flash_problem(const tensor *node);

#endif

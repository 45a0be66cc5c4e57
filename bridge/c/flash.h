/* ggml's flash attention node, as a problem for generated attention. */
#ifndef LAYOUTC_FLASH_H
#define LAYOUTC_FLASH_H

#include "bridge.h"

bool lc_is_flash(const tensor *node);
const char *lc_flash_unknown(const tensor *node); /* what about it the problem cannot say, or NULL */
struct layoutc_attention_problem lc_flash_problem(const tensor *node, const int32_t *stock_params);

#endif

/* Our graph nodes. Each takes the place of one stock node, with the same sources: weights, x and, for experts, ids.
   There is no room for more, as llama.cpp sizes a graph for the stock ops. So a product quantises x itself. */
#ifndef LAYOUTC_NODES_H
#define LAYOUTC_NODES_H

#include "params.h"

enum lc_role { FOREIGN, MULTIPLIES, MULTIPLIES_EXPERTS, LOOKS_UP };
enum lc_role lc_role_of(const tensor *node);

#endif

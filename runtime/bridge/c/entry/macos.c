/* dyld reads this table as a program starts. */
#include "entry/entry.h"

#if defined(__APPLE__) && !defined(LAYOUTC_WRAP)
#define DECLARE_ORIGINAL(result, name, parameters) __attribute__((weak)) result name parameters;
#define INTERPOSE(result, name, parameters) {(const void *)WRAPPER(name), (const void *)name},
WRAPPED_FUNCTIONS(DECLARE_ORIGINAL)
WRAPPED_CPU_FUNCTIONS(DECLARE_ORIGINAL)
__attribute__((used, section("__DATA,__interpose"))) static const void *const interposed[][2] = {
    WRAPPED_FUNCTIONS(INTERPOSE) WRAPPED_CPU_FUNCTIONS(INTERPOSE)};
#endif

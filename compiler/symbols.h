/* Define LAYOUTC_PREFIX, for example as avx2_, to link the same layout for several targets. */
#ifndef LAYOUTC_SYMBOL
#define LAYOUTC_JOIN_(prefix, name) prefix##name
#define LAYOUTC_JOIN(prefix, name) LAYOUTC_JOIN_(prefix, name)
#ifdef LAYOUTC_PREFIX
#define LAYOUTC_SYMBOL(name) LAYOUTC_JOIN(LAYOUTC_PREFIX, name)
#else
#define LAYOUTC_SYMBOL(name) name
#endif
#endif

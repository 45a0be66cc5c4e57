/* Asks the CPU, not /proc, which a hardened service cannot see. Each target's record says what to ask. */
#include "base/base.h"

#if defined(__x86_64__)
#include <cpuid.h>

/* Wide registers are usable only if the system saves them. */
static bool system_saves(unsigned state) {
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_OSXSAVE)) return false;
    __asm__("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    return (a & state) == state;
}

/* A subleaf that the CPU lacks reads as zeros. */
bool lc_cpu_has(const struct lc_feature *feature) {
    unsigned words[4];
    return __get_cpuid_count(feature->leaf, feature->subleaf, &words[EAX], &words[EBX], &words[ECX], &words[EDX]) &&
           words[feature->word] >> feature->bit & 1 && system_saves(feature->state);
}

#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

bool lc_cpu_has(const struct lc_feature *feature) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(feature->sysctl, &value, &size, NULL, 0) == 0 && value;
}

#elif defined(__aarch64__)
#include <sys/auxv.h>

bool lc_cpu_has(const struct lc_feature *feature) { return getauxval(feature->hwcap) >> feature->bit & 1; }

#else

bool lc_cpu_has(const struct lc_feature *feature) {
    (void)feature;
    return false;
}

#endif

/* Asks the CPU, not /proc, which a hardened service cannot see. The names are those of the target tables. */
#include <string.h>

#include "bridge.h"

#define IS(name) (strcmp(feature, name) == 0)

#if defined(__x86_64__)
#include <cpuid.h>

enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xe6 };

/* Wide registers are usable only if the system saves them. */
static bool system_saves(unsigned state) {
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_OSXSAVE)) return false;
    __asm__("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    return (a & state) == state;
}

bool lc_cpu_has(const char *feature) {
    unsigned unused, basic = 0, b = 0, c = 0;
    __get_cpuid(1, &unused, &unused, &basic, &unused);
    __get_cpuid_count(7, 0, &unused, &b, &c, &unused);
    unsigned ymm = IS("avx2") ? b & bit_AVX2 : IS("fma") ? basic & bit_FMA : IS("f16c") ? basic & bit_F16C : 0;
    unsigned zmm = IS("avx512f")      ? b & bit_AVX512F
                   : IS("avx512bw")   ? b & bit_AVX512BW
                   : IS("avx512vl")   ? b & bit_AVX512VL
                   : IS("avx512vnni") ? c & bit_AVX512VNNI
                                      : 0;
    return (ymm && system_saves(SAVES_YMM)) || (zmm && system_saves(SAVES_ZMM));
}

#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

static bool enabled(const char *name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, NULL, 0) == 0 && value;
}

bool lc_cpu_has(const char *feature) {
    return IS("neon") || (IS("dotprod") && enabled("hw.optional.arm.FEAT_DotProd")) ||
           (IS("i8mm") && enabled("hw.optional.arm.FEAT_I8MM"));
}

#elif defined(__aarch64__)
#include <sys/auxv.h>

enum { NEON_BIT = 1, DOTPROD_BIT = 20, I8MM_BIT = 13 }; /* old C libraries have no names for them */

bool lc_cpu_has(const char *feature) {
    return (IS("neon") && getauxval(AT_HWCAP) >> NEON_BIT & 1) ||
           (IS("dotprod") && getauxval(AT_HWCAP) >> DOTPROD_BIT & 1) ||
           (IS("i8mm") && getauxval(AT_HWCAP2) >> I8MM_BIT & 1);
}

#else

bool lc_cpu_has(const char *feature) {
    (void)feature;
    return false;
}

#endif

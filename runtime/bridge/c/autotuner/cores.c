/* Tells big cores from little ones, and one machine's from another's, by asking the core that the thread is on. */
#define _GNU_SOURCE
#include "autotuner/search.h"

#ifdef __APPLE__
#include <sys/sysctl.h>

/* A thread cannot be held to a core here, and those that compute are given the big ones. */
static int current_cpu(void) { return 0; }
#else
#include <sched.h>

static int current_cpu(void) { return sched_getcpu(); }
#endif

#if defined(__x86_64__)
#include <cpuid.h>

/* Family, model and stepping, and the type of core in a hybrid. */
static uint64_t ask_core(void) {
    unsigned model = 0, type = 0, b, c, d;
    __get_cpuid(1, &model, &b, &c, &d);
    __get_cpuid_count(0x1a, 0, &type, &b, &c, &d);
    return (uint64_t)type << 32 | model;
}

#elif defined(__APPLE__)

static uint64_t ask_core(void) {
    uint32_t family = 0;
    size_t size = sizeof family;
    sysctlbyname("hw.cpufamily", &family, &size, NULL, 0);
    return family;
}

#elif defined(__aarch64__)
#include <sys/auxv.h>

enum { ID_REGISTERS_ARE_READABLE = 1 << 11 }; /* HWCAP_CPUID: Linux answers for the core that asks */

static uint64_t ask_core(void) {
    uint64_t midr = 0;
    if (getauxval(AT_HWCAP) & ID_REGISTERS_ARE_READABLE) __asm__ volatile("mrs %0, midr_el1" : "=r"(midr));
    return midr;
}

#else

static uint64_t ask_core(void) { return 0; }

#endif

enum { MOST_CPUS = 1024 };

static _Atomic uint64_t ids[MOST_DESIGNS];

uint64_t lc_design_id(int design) { return ids[design]; }

/* The last number has no id, so any more than there is room for go untuned. */
static int number_design(uint64_t id) {
    for (int design = 0; design < MOST_DESIGNS - 1; design++) {
        uint64_t known = 0;
        if (atomic_compare_exchange_strong(&ids[design], &known, id) || known == id) return design;
    }
    return MOST_DESIGNS - 1;
}

/* Asking traps to the kernel or the hypervisor, so each CPU is asked once. */
int lc_current_design(void) {
    static atomic_char designs[MOST_CPUS]; /* plus one */
    const int cpu = current_cpu();
    atomic_char *known = &designs[(unsigned)cpu % MOST_CPUS];
    int design = atomic_load_explicit(known, memory_order_relaxed) - 1;
    if (design >= 0) return design;
    design = number_design(ask_core() + 1);
    if (current_cpu() == cpu) atomic_store_explicit(known, (char)(design + 1), memory_order_relaxed);
    return design;
}

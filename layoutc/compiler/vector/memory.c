__attribute__((unused)) static inline int32_t read32(const uint8_t *p) {
    int32_t word;
    memcpy(&word, p, sizeof word);
    return word;
}
__attribute__((unused)) static inline int64_t read64(const uint8_t *p) {
    int64_t word;
    memcpy(&word, p, sizeof word);
    return word;
}
__attribute__((unused)) static inline void write16(uint8_t *p, int16_t value) { memcpy(p, &value, sizeof value); }
__attribute__((unused)) static inline void write32(uint8_t *p, int32_t value) { memcpy(p, &value, sizeof value); }
__attribute__((unused)) static inline void write_float(uint8_t *p, float value) { memcpy(p, &value, sizeof value); }
__attribute__((unused)) static inline void write_planes(uint8_t *p, int high, int low, int32_t sum) {
    p[high] = (uint8_t)(sum >> 7);
    p[low] = (uint8_t)(sum & 127);
}
__attribute__((unused)) static inline void add_up(int32_t *sums, int k, int granule, bytes16 q) {
    for (int i = 0; i < 16; i++) sums[(k + i) / granule] += ((const int8_t *)&q)[i];
}

/* Clang aligns a frame only for its variables, and a spilled register that straddles two pages halves the speed. */
#define align_frame() \
    _Alignas(sizeof(ints)) char anchor; \
    if (sizeof(ints) > 16) __asm__ volatile("" : "=m"(anchor))

/* Has a value finished before anything later is loaded. Left alone, a C compiler overlaps phases, and spills. */
#ifdef REGISTER
#define settle(value) __asm__ volatile("" : : REGISTER(value) : "memory")
#else
#define settle(value) (void)(value)
#endif

/* A prefetch reads nothing and cannot fault, so its address may lie past the weights. */
#define prefetch_near(p, offset) __builtin_prefetch((const void *)((uintptr_t)(p) + (uintptr_t)(offset)), 0, 3)
#define prefetch_output(p) __builtin_prefetch(p, 1, 3)
#define prefetch_far(p, offset) __builtin_prefetch((const void *)((uintptr_t)(p) + (uintptr_t)(offset)), 0, 2)

/* XXH3-128 with no seed, as its specification defines it. The bridge is built where no library can be counted on. */
#include <inttypes.h>

#include "base/base.h"

static const uint64_t P32_1 = 0x9e3779b1, P32_2 = 0x85ebca77, P32_3 = 0xc2b2ae3d;
static const uint64_t P64_1 = 0x9e3779b185ebca87, P64_2 = 0xc2b2ae3d27d4eb4f, P64_3 = 0x165667b19e3779f9,
                      P64_4 = 0x85ebca77c2b2ae63, P64_5 = 0x27d4eb2f165667c5, P_MIX = 0x165667919e3779f9;

enum { SECRET_SIZE = 192, STRIPE = 64, STRIPES = 16, BLOCK = STRIPES * STRIPE, LANES = 8 };
static const char secret[SECRET_SIZE + 1] =
    "\xb8\xfe\x6c\x39\x23\xa4\x4b\xbe\x7c\x01\x81\x2c\xf7\x21\xad\x1c\xde\xd4\x6d\xe9\x83\x90\x97\xdb"
    "\x72\x40\xa4\xa4\xb7\xb3\x67\x1f\xcb\x79\xe6\x4e\xcc\xc0\xe5\x78\x82\x5a\xd0\x7d\xcc\xff\x72\x21"
    "\xb8\x08\x46\x74\xf7\x43\x24\x8e\xe0\x35\x90\xe6\x81\x3a\x26\x4c\x3c\x28\x52\xbb\x91\xc3\x00\xcb"
    "\x88\xd0\x65\x8b\x1b\x53\x2e\xa3\x71\x64\x48\x97\xa2\x0d\xf9\x4e\x38\x19\xef\x46\xa9\xde\xac\xd8"
    "\xa8\xfa\x76\x3f\xe3\x9c\x34\x3f\xf9\xdc\xbb\xc7\xc7\x0b\x4f\x1d\x8a\x51\xe0\x4b\xcd\xb4\x59\x31"
    "\xc8\x9f\x7e\xc9\xd9\x78\x73\x64\xea\xc5\xac\x83\x34\xd3\xeb\xc3\xc5\x81\xa0\xff\xfa\x13\x63\xeb"
    "\x17\x0d\xdd\x51\xb7\xf0\xda\x49\xd3\x16\x55\x26\x29\xd4\x68\x9e\x2b\x16\xbe\x58\x7d\x47\xa1\xfc"
    "\x8f\xf8\xb8\xd1\x7a\xd0\x31\xce\x45\xcb\x3a\x8f\x95\x16\x04\x28\xaf\xd7\xfb\xca\xbb\x4b\x40\x7e";

struct halves {
    uint64_t low, high;
};

static uint64_t word(const char *at) {
    uint64_t value;
    memcpy(&value, at, sizeof value);
    return value;
}

static uint64_t avalanche(uint64_t value) {
    value = (value ^ value >> 37) * P_MIX;
    return value ^ value >> 32;
}

/* Of 16 bytes. */
static uint64_t folded_product(const char *bytes, const char *key) {
    __uint128_t product = (__uint128_t)(word(bytes) ^ word(key)) * (word(bytes + 8) ^ word(key + 8));
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

static void mix_pair(struct halves *sum, const char *first, const char *second, const char *key) {
    sum->low = (sum->low + folded_product(first, key)) ^ (word(second) + word(second + 8));
    sum->high = (sum->high + folded_product(second, key + 16)) ^ (word(first) + word(first + 8));
}

static struct halves hash_short(const char *bytes, size_t size) {
    struct halves sum = {size * P64_1, 0};
    const char *end = bytes + size;
    if (size <= 128) {
        for (size_t i = (size - 1) / 32 + 1; i-- > 0;)
            mix_pair(&sum, bytes + 16 * i, end - 16 * (i + 1), secret + 32 * i);
    } else {
        for (size_t at = 0; at < 128; at += 32) mix_pair(&sum, bytes + at, bytes + at + 16, secret + at);
        sum = (struct halves){avalanche(sum.low), avalanche(sum.high)};
        for (size_t at = 128; at + 32 <= size; at += 32) mix_pair(&sum, bytes + at, bytes + at + 16, secret + at - 125);
        mix_pair(&sum, end - 16, end - 32, secret + 103);
    }
    uint64_t high = sum.low * P64_1 + sum.high * P64_4 + size * P64_2;
    return (struct halves){avalanche(sum.low + sum.high), -avalanche(high)};
}

static inline void add_stripe(uint64_t *lanes, const char *stripe, const char *key) {
    for (int i = 0; i < LANES; i++) {
        uint64_t keyed = word(stripe + 8 * i) ^ word(key + 8 * i);
        lanes[i] += word(stripe + 8 * (i ^ 1)) + (keyed & UINT32_MAX) * (keyed >> 32);
    }
}

static uint64_t merge(const uint64_t *lanes, uint64_t start, const char *key) {
    for (int i = 0; i < LANES; i += 2) start += folded_product((const char *)(lanes + i), key + 8 * i);
    return avalanche(start);
}

static struct halves hash_long(const char *bytes, size_t size) {
    uint64_t lanes[LANES] = {P32_3, P64_1, P64_2, P64_3, P64_4, P32_2, P64_5, P32_1};
    const char *last_key = secret + SECRET_SIZE - STRIPE;
    for (size_t at = 0; at + STRIPE < size; at += STRIPE) {
        add_stripe(lanes, bytes + at, secret + at % BLOCK / STRIPE * 8);
        if ((at + STRIPE) % BLOCK == 0)
            for (int i = 0; i < LANES; i++) lanes[i] = (lanes[i] ^ lanes[i] >> 47 ^ word(last_key + 8 * i)) * P32_1;
    }
    add_stripe(lanes, bytes + size - STRIPE, last_key - 7);
    return (struct halves){merge(lanes, size * P64_1, secret + 11), merge(lanes, ~(size * P64_2), last_key - 11)};
}

static struct halves hash_of(const char *bytes, size_t size) {
    return size <= 240 ? hash_short(bytes, size) : hash_long(bytes, size);
}

uint64_t lc_hash(const void *bytes, size_t size) { return size > 16 ? hash_of(bytes, size).low : 0; }

bool lc_checksum_matches(const char digits[CHECKSUM_DIGITS], const void *bytes, size_t size) {
    if (size <= 16) return false;
    struct halves hash = hash_of(bytes, size);
    char found[CHECKSUM_DIGITS + 1];
    snprintf(found, sizeof found, "%016" PRIx64 "%016" PRIx64, hash.high, hash.low);
    return memcmp(found, digits, CHECKSUM_DIGITS) == 0;
}

#ifndef LAYOUTC_KERNEL_ABI
#define LAYOUTC_KERNEL_ABI 2

#include <stddef.h>
#include <stdint.h>

/* Every generated kernel is a structure that starts with this. The rest is for callers that own threads, such as the
   llama.cpp bridge, and may change between releases: check `abi` first. That stays the same when fields are added at
   the end, so a caller must not be built with a later release's declaration than the kernel's. */
struct layoutc_descriptor {
    int32_t abi;
    const char *kind; /* says what the rest of the structure is */
    const char *key;  /* tells the kernels of a kind apart */
    const char *target;
};

/* How a kernel goes through memory. The best choice depends on the CPU, and no choice changes a bit of any result. */
struct layoutc_access {
    int64_t streams;        /* tiles of rows that one token reads side by side; a count that it lacks means its own */
    int64_t prefetch;       /* bytes ahead, shared among the streams; 0 or more */
    int64_t prefetch_level; /* the cache that they are fetched into, for one token: 1 or 2 */
    int64_t panel_bytes;    /* of unpacked weights, which many tokens meet in the L1 cache */
    int64_t l2_block_bytes; /* of their activations, which stay in the L2 cache */
};

/* A matrix with bit planes is its high plane, and then its low one. The kernel's own functions take it whole, and it
   has no `dequantize_row`. These take any range of whole tiles, by where that starts in each plane. */
struct layoutc_planes {
    int32_t high_bytes; /* of the `block_bytes` */
    void (*pack)(void *high, void *low, const void *src, int64_t rows, int64_t k);
    void (*unpack)(void *dst, const void *high, const void *low, int64_t rows, int64_t k);
    void (*dequantize_row)(float *y, const void *high, const void *low, int64_t row, int64_t k);
    void (*matmul_as)(float *y, int64_t y_stride, const int64_t *y_index, const void *high, const void *low,
                      const void *act, int64_t rows, int64_t tokens, int64_t k, const void *access, void *scratch);
};

/* A kernel of the kind "matmul". Its key is its layout's digest.

   Activations are independent groups of `token_group` tokens. If `first` is a multiple of that, the tokens from
   `first` on start at `act + act_size(first, k)`, a multiple of 64 bytes, and are an `act` in their own right.
   So any range of whole groups, or one that ends with the last token, is quantised and multiplied alone.
   Any range of whole tiles of rows is multiplied alone too. Strides count floats; an index may be NULL. */
struct layoutc_kernel {
    union {
        struct layoutc_descriptor descriptor;
        int32_t abi;
    };
    int32_t tile_rows;   /* `rows` is a multiple of this */
    int32_t block_size;  /* `k` is a multiple of this */
    int32_t block_bytes; /* of one row */
    int32_t token_group;
    int32_t row_step;    /* ranges of rows are fastest in multiples of this, itself a multiple of tile_rows */
    int32_t token_step;  /* likewise for tokens, a multiple of token_group */
    uint64_t act_format; /* kernels with the same value read each other's activations */
    const char *layout;
    void (*pack)(void *dst, const void *src, int64_t rows, int64_t k);
    void (*unpack)(void *dst, const void *src, int64_t rows, int64_t k);
    size_t (*act_size)(int64_t tokens, int64_t k);
    /* Token t is read from x + (x_index ? x_index[t] : t) * x_stride. */
    void (*quantize)(void *act, const float *x, int64_t x_stride, const int64_t *x_index, int64_t tokens, int64_t k);
    /* Token t is written to y + (y_index ? y_index[t] : t) * y_stride. */
    void (*matmul)(float *y, int64_t y_stride, const int64_t *y_index, const void *w, const void *act, int64_t rows,
                   int64_t tokens, int64_t k);
    /* Writes the k weights of one row of the matrix that starts at w. */
    void (*dequantize_row)(float *y, const void *w, int64_t row, int64_t k);
    /* Rounds the scales in `act` to f16's 11 significant bits, keeping f32's range, for callers that must follow
       an engine which stores them as f16. NULL for weights that are floats, whose activations have no scales. */
    void (*round_scales)(void *act, int64_t tokens, int64_t k);
    /* NULL in plain C. `matmul` is this with `access`, and with scratch memory on the stack. That of the caller has
       `scratch_bytes`, is aligned to 64 bytes, and may hold anything. */
    void (*matmul_as)(float *y, int64_t y_stride, const int64_t *y_index, const void *w, const void *act, int64_t rows,
                      int64_t tokens, int64_t k, const void *access, void *scratch);
    struct layoutc_access access;
    int32_t scratch_bytes;
    int32_t stream_counts;  /* those that it has, as bits: each is a power of two */
    int32_t fewest_rounded; /* tokens, for which `rounding` is worth it */
    /* NULL, or a kernel that is faster and not exact: it rounds the weights to int8. It needs its own `quantize`. */
    const struct layoutc_kernel *rounding;
    const struct layoutc_planes *planes; /* NULL unless its layout has bit planes */
    /* NULL, or the same product for a batch of `fewest_batched` tokens or more, whose sums run in another order. It
       needs its own `quantize`, so a caller that divides a batch chooses once for all of it. */
    const struct layoutc_kernel *batched;
    int32_t fewest_batched;
};

/* The one that quantises and multiplies a batch of that many tokens. */
__attribute__((unused)) static inline const struct layoutc_kernel *
layoutc_kernel_for(const struct layoutc_kernel *code, int64_t tokens, int may_round) {
    if (may_round && code->rounding && tokens >= code->fewest_rounded) return code->rounding;
    return code->batched && tokens >= code->fewest_batched ? code->batched : code;
}

#endif

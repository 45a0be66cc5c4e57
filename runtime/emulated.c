/* Makes one call of the kernel that -DKERNEL names, from stdin to stdout: see emulated.py.
   Usage: emulated pack|unpack|dequantize|matmul ROWS K TOKENS */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

extern const struct layoutc_kernel KERNEL;

static void *room(size_t size) {
    void *bytes = aligned_alloc(64, size / 64 * 64 + 64);
    if (!bytes) exit(1);
    return bytes;
}

static void *input(size_t size) {
    void *bytes = room(size);
    if (fread(bytes, 1, size, stdin) != size) exit(1);
    return bytes;
}

int main(int argc, char **argv) {
    if (argc != 5) return 2;
    const int64_t rows = atol(argv[2]), k = atol(argv[3]), tokens = atol(argv[4]);
    size_t size = rows * k / KERNEL.block_size * KERNEL.block_bytes;
    const void *weights = input(size);
    float *result;
    if (!strcmp(argv[1], "matmul")) {
        const struct layoutc_kernel *code = layoutc_kernel_for(&KERNEL, tokens, 1);
        void *act = room(code->act_size(tokens, k));
        code->quantize(act, input(tokens * k * sizeof(float)), k, NULL, tokens, k);
        code->matmul(result = room(size = tokens * rows * sizeof(float)), rows, NULL, weights, act, rows, tokens, k);
    } else if (!strcmp(argv[1], "dequantize")) {
        result = room(size = rows * k * sizeof(float));
        const struct layoutc_planes *planes = KERNEL.planes;
        const char *low = (const char *)weights + (planes ? rows * k / KERNEL.block_size * planes->high_bytes : 0);
        for (int64_t row = 0; row < rows; row++)
            if (planes) planes->dequantize_row(result + row * k, weights, low, row, k);
            else KERNEL.dequantize_row(result + row * k, weights, row, k);
    } else {
        (strcmp(argv[1], "pack") ? KERNEL.unpack : KERNEL.pack)(result = room(size), weights, rows, k);
    }
    return fwrite(result, 1, size, stdout) != size;
}

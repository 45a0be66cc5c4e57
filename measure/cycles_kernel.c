/* Calls one generated kernel, named by -DKERNEL, for the cycle model. */
#include "cycles.h"
#include "kernel.h"

extern const struct layoutc_kernel KERNEL;

int main(int argc, char **argv) {
    if (argc != 5) return 2;
    const struct work work = work_from(argv);
    const struct layoutc_kernel *code = layoutc_kernel_for(&KERNEL, work.tokens, 1);
    void *act = zeros(KERNEL.act_size(work.tokens, work.k));
    if (work.quantize) {
        const float *x = noise(work);
        trace_mark();
        code->quantize(act, x, work.k, NULL, work.tokens, work.k);
        trace_mark();
    } else {
        const void *w = zeros(work.rows * work.k / KERNEL.block_size * KERNEL.block_bytes);
        float *y = zeros(work.rows * work.tokens * sizeof *y);
        trace_mark();
        code->matmul(y, work.rows, NULL, w, act, work.rows, work.tokens, work.k);
        trace_mark();
    }
    return 0;
}

/* What may be done with plain weights in this process. */
#include "plain/copies.h"

static enum lc_mode read_mode(void) { return lc_mode("LAYOUTC_PLAIN", "mapped"); }

static bool has_target(void) {
    const struct lc_target *target = lc_best_target(lc_matmul_targets);
    return target && target->serves_plain;
}

enum lc_mode lc_plain_mode(void) {
    static _Atomic enum lc_mode mode;
    if (!mode) mode = has_target() ? read_mode() : MODE_OFF;
    return mode;
}

void lc_say_if_no_target(void) {
    if (read_mode() == MODE_OFF || has_target()) return;
    const char *forced = lc_setting("LAYOUTC_TARGET");
    if (forced)
        lc_say_once("ggml runs plain models itself, as LAYOUTC_TARGET=%s names no vector kernels here that suit this "
                    "CPU; unset it", forced);
    else
        lc_say_once("ggml runs plain models itself, as no vector kernels here suit this CPU");
}

atomic_bool lc_is_beside_device;
_Thread_local bool lc_device_offloads;

/* Would the scheduler send it the host's weights for a large batch? */
static bool offloads(device *other) {
    context *ctx = REAL(ggml_init)((struct ggml_init_params){.mem_size = 4096, .no_alloc = true});
    if (!ctx) return true;
    tensor *square = REAL(ggml_new_tensor_2d)(ctx, TYPE_F32, 4096, 4096);
    const bool would = REAL(ggml_backend_dev_offload_op)(other, REAL(ggml_mul_mat)(ctx, square, square));
    REAL(ggml_free)(ctx);
    return would;
}

void lc_note_device(device *used) {
    if (lc_device_offloads || !lc_serves_plain()) return;
    const int type = REAL(ggml_backend_dev_type)(used);
    if (type == DEVICE_CPU || type == DEVICE_CPU_HELPER) return;
    lc_is_beside_device = true;
    if (offloads(used)) lc_device_offloads = true;
}

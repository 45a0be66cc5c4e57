#ifndef LAYOUTC_OPERATORS_H
#define LAYOUTC_OPERATORS_H

#include "kernel.h"

/* A kernel of the kind "operator" is a `struct layoutc_KEY`. All its numbers are f32, and strides count bytes. */

enum { LAYOUTC_OPERATOR_STEP = 16 }; /* floats */

/* Each row of y comes from that row of a and of b. It may be either of them, but may overlap no other. A function that
   has no use for b does not read it. A norm's width is a multiple of the step. rowwise.py has each one's formula. */
typedef void layoutc_row_function(uint8_t *y, int64_t y_stride, const uint8_t *a, int64_t a_stride, const uint8_t *b,
                                  int64_t b_stride, int64_t rows, int64_t width, float first, float second);
struct layoutc_rowwise {
    struct layoutc_descriptor descriptor;
    layoutc_row_function *copy, *scale, *add, *multiply, *multiply_by_one;
    layoutc_row_function *sigmoid, *silu, *softplus, *gelu, *gelu_erf;
    layoutc_row_function *swiglu, *geglu, *geglu_erf, *geglu_quick, *swiglu_oai;
    layoutc_row_function *rms_norm, *rms_norm_multiply, *l2_norm, *layer_norm;
    layoutc_row_function *rotate_halves, *rotate_neighbours; /* of a width, or half width, that is whole steps */
};

/* y = the sum of each term times its weight, in that order, rounding every step. `count` is a multiple of the step. */
struct layoutc_weighted_sum {
    struct layoutc_descriptor descriptor;
    void (*weighted_sum)(uint8_t *y, const uint8_t *terms, const uint8_t *weights, int64_t stride, int64_t term_count,
                         int64_t count);
};

/* x and y are [token][channel], and y may be x. The weights are [channel][tap]. `before` and `after` are the history,
   [channel][taps - 1], and may be the same. The channels are a multiple of the step. */
enum { LAYOUTC_FEWEST_TAPS = 2, LAYOUTC_MOST_TAPS = 4, LAYOUTC_CONVOLVED_CHANNELS = 512 /* at most */ };
enum { LAYOUTC_CONVOLUTION_SCRATCH = 2 * LAYOUTC_MOST_TAPS * (4 * LAYOUTC_CONVOLVED_CHANNELS + 64) };
struct layoutc_convolution {
    struct layoutc_descriptor descriptor;
    void (*convolve)(uint8_t *y, int64_t y_stride, const uint8_t *x, int64_t x_stride, uint8_t *after,
                     const uint8_t *before, const uint8_t *weights, const uint8_t *bias, int64_t channels,
                     int64_t tokens, int64_t taps, int64_t has_bias, int64_t has_silu, uint8_t *scratch);
};

/* Takes some rows of one head's state through one token or more, by the rule in recurrence/rule.py. Strides lead from
   token to token. The state is [row][width], and `after` may be `before`. The width is a multiple of the step. A row
   gets the same bits in any call whose first row is a multiple of LAYOUTC_RECURRENT_ROWS. */
enum { LAYOUTC_RECURRENT_ROWS = 32 };
typedef void layoutc_recurrence(uint8_t *y, int64_t y_stride, const uint8_t *q, int64_t q_stride, const uint8_t *k,
                                int64_t k_stride, const uint8_t *v, int64_t v_stride, const uint8_t *gate,
                                int64_t gate_stride, const uint8_t *rate, int64_t rate_stride, uint8_t *after,
                                const uint8_t *before, int64_t rows, int64_t width, int64_t tokens, uint8_t *scratch);
struct layoutc_delta_net {
    struct layoutc_descriptor descriptor;
    layoutc_recurrence *by_head, *by_channel; /* a token has one gate, or `width` of them */
    int64_t (*scratch_bytes)(int64_t rows, int64_t width);
};
struct layoutc_scan {
    struct layoutc_descriptor descriptor;
    layoutc_recurrence *by_head, *by_channel;
    int64_t (*scratch_bytes)(int64_t rows, int64_t width);
    layoutc_recurrence *by_row; /* each row has its rate and its `width` gates; the rows are a multiple of the step */
};

/* Chooses the rows of an output head to finish; head.py has each function. `weigh` and `compare` leave a record for
   each segment of rows, and `threshold` and `fit` add those up, over `count` rows. The other counts, and k, are
   multiples of the step. */
enum { LAYOUTC_RECORD_FLOATS = 6, LAYOUTC_LINE_FLOATS = 3 };
struct layoutc_head {
    struct layoutc_descriptor descriptor;
    void (*weigh)(uint8_t *record, const uint8_t *coarse, const uint8_t *variances, int64_t count, float slope,
                  float cap);
    void (*threshold)(uint8_t *out, const uint8_t *records, int64_t stride, int64_t segments, int64_t count,
                      const uint8_t *x, int64_t k, float slope, float cap);
    void (*compare)(uint8_t *record, const uint8_t *exact, const uint8_t *coarse, const uint8_t *variances,
                    int64_t count, float centre);
    void (*fit)(uint8_t *line, const uint8_t *records, int64_t stride, int64_t segments, int64_t count);
    void (*correct)(uint8_t *y, uint8_t *margins, const uint8_t *variances, int64_t count, const uint8_t *line,
                    float centre, float least);
};

#endif

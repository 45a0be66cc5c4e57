"""The portable target: the activation quantiser and the matmul, in loops that a C compiler can vectorise."""

from layoutc.compiler.model import Layout
from layoutc.compiler.scalar.decode import SUM_DIGITS, Product, integer_type, products_of
from layoutc.compiler.scalar.text import indent, loop

TOKENS_PER_PASS = 64  # that share one decoding of the weights


def emit_portable(layout: Layout) -> str:
    """Needs what emit_dequantize defines."""
    return f"{_quantizer(layout.format.act_scale_span)}\n{_matmul(layout)}"


def _quantizer(size: int) -> str:
    summed = min(size, 1 << SUM_DIGITS)
    return f"""\
/* The activations of one token that share a scale. Each token's blocks begin at a multiple of 64 bytes. */
struct act_block {{
    int8_t q[{size}];
    int16_t sums[{size // summed}]; /* of {summed} each, for terms that are the same for all of them */
    float scale;
}};

static size_t act_size(int64_t tokens, int64_t k) {{
    return (size_t)tokens * (((size_t)(k / {size}) * sizeof(struct act_block) + 63) / 64 * 64);
}}

static inline size_t scale_offset(int64_t token, int64_t block, int64_t k) {{
    return act_size(token, k) + (size_t)block * sizeof(struct act_block) + offsetof(struct act_block, scale);
}}

static void quantize_block(struct act_block *restrict a, const float *restrict x) {{
    /* Magnitudes order as their bits do, with infinity and NaN on top. */
    int32_t top = 0;
    for (int j = 0; j < {size}; j++) {{
        int32_t bits = (int32_t)(get32((const uint8_t *)&x[j]) & 0x7fffffff);
        top = bits > top ? bits : top;
    }}
    const float largest = f32_value((uint32_t)top);
    if (top < 0x03800000 || top >= 0x7f800000) {{ /* under 2^-120, or not finite */
        memset(a, 0, sizeof *a);
        a->scale = top < 0x03800000 ? 0.0f : largest;
        return;
    }}
    const float inverse = 127.0f / largest;
    a->scale = largest / 127.0f;
    for (int j = 0; j < {size}; j++) {{
        /* Ties to even in fixed point, which needs no libm and which no fused multiply-add can change. */
        const float scaled = x[j] * inverse;
        const int32_t fixed = (int32_t)(scaled * 0x1p24f);
        a->q[j] = (int8_t)((fixed + 0x7fffff + (fixed >> 24 & 1)) >> 24);
    }}
    for (int i = 0; i < {size // summed}; i++) {{
        int sum = 0;
        for (int j = 0; j < {summed}; j++) sum += a->q[{summed} * i + j];
        a->sums[i] = (int16_t)sum;
    }}
}}

static void quantize(void *act, const float *x, int64_t x_stride, const int64_t *x_index, int64_t tokens, int64_t k) {{
    for (int64_t token = 0; token < tokens; token++) {{
        struct act_block *a = (void *)((uint8_t *)act + act_size(token, k));
        const float *from = x + (x_index ? x_index[token] : token) * x_stride;
        for (int64_t block = 0; block < k / {size}; block++) quantize_block(a + block, from + block * {size});
    }}
}}
"""


def _matmul(layout: Layout) -> str:
    format = layout.format
    act_blocks = format.block_size // format.act_scale_span
    dots = "\n".join(indent(line for product in products_of(format) for line in _dot(product, format.act_scale_span)))
    return f"""\
/* `a` meets the block's weights from `first` on. */
static inline double dot_block(const struct terms *t, int first, const struct act_block *a) {{
    double total = 0;
{dots}
    return total * a->scale;
}}

static void matmul(float *y, int64_t y_stride, const int64_t *y_index, const void *w, const void *act, int64_t rows,
                   int64_t tokens, int64_t k) {{
    enum {{ PASS = {TOKENS_PER_PASS} }}; /* tokens that share one decoding of the weights */
    const int64_t blocks = k / {format.block_size};
    for (int64_t first = 0; first < tokens; first += PASS) {{
        const int64_t count = tokens - first < PASS ? tokens - first : PASS;
        for (int64_t row = 0; row < rows; row++) {{
            const uint8_t *tile = (const uint8_t *)w + row / {layout.rows} * blocks * {layout.tile_bytes};
            double totals[PASS];
            for (int64_t i = 0; i < count; i++) totals[i] = 0;
            for (int64_t block = 0; block < blocks; block++, tile += {layout.tile_bytes}) {{
                struct terms t;
                read_terms(&t, tile, (int)(row % {layout.rows}));
                for (int64_t i = 0; i < count; i++) {{
                    const struct act_block *a = (const void *)((const uint8_t *)act + act_size(first + i, k));
                    for (int n = 0; n < {act_blocks}; n++)
                        totals[i] += dot_block(&t, n * {format.act_scale_span}, a + block * {act_blocks} + n);
                }}
            }}
            for (int64_t i = 0; i < count; i++)
                y[(y_index ? y_index[first + i] : first + i) * y_stride + row] = (float)totals[i];
        }}
    }}
}}
"""


def _dot(product: Product, span: int) -> list[str]:
    """An exact integer sum for each of the term's scales, among `span` weights."""
    whole, scale = product.whole_digits, product.scale_digits
    summed = min(1 << scale.start, span)
    length, sums = summed >> whole.start, span // summed
    kind = integer_type(product.magnitude * 127 * summed, least=32)
    element, number = (f"{length} * i + j", " + i") if sums > 1 else ("j", "")
    weight = f"t->whole{product.number}[(first >> {whole.start}) + {element}]"
    body = [
        f"{kind} sum = 0;",
        *loop("j", length, [f"sum += ({kind}){weight} * a->{'sums' if whole.start else 'q'}[{element}];"]),
        f"total += t->scale{product.number}[(first >> {scale.start}){number}] * (double)sum;",
    ]
    return loop("i", sums, body) if sums > 1 else ["{", *indent(body), "}"]

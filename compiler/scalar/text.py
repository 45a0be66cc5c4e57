"""Small pieces of C text, and the helpers that all scalar code calls."""

from collections.abc import Iterable, Sequence

_ACCESSORS = "".join(
    f"SCALAR_INLINE uint64_t get{bits}(const uint8_t *p) {{ uint{bits}_t v; memcpy(&v, p, sizeof v); return v; }}\n"
    f"SCALAR_INLINE void put{bits}(uint8_t *p, uint64_t x) "
    f"{{ uint{bits}_t v = (uint{bits}_t)x; memcpy(p, &v, sizeof v); }}\n"
    for bits in (8, 16, 32, 64)
)

HELPERS = f"""\
#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "this file needs a little-endian CPU"
#endif
#ifdef __GNUC__
#define SCALAR_INLINE static inline __attribute__((unused))
#else
#define SCALAR_INLINE static inline
#endif

/* Words at any alignment. */
{_ACCESSORS}
SCALAR_INLINE float f32_value(uint32_t bits) {{ float v; memcpy(&v, &bits, sizeof v); return v; }}

SCALAR_INLINE float bf16_value(uint16_t bits) {{ return f32_value((uint32_t)bits << 16); }}

SCALAR_INLINE double f64_value(uint64_t bits) {{ double v; memcpy(&v, &bits, sizeof v); return v; }}

SCALAR_INLINE double e8m0_value(uint8_t bits) {{ return f64_value((uint64_t)(bits + 1023 - 127) << 52); }}

SCALAR_INLINE float f16_value(uint16_t bits) {{
    uint32_t sign = (uint32_t)(bits >> 15) << 31, size = bits & 0x7fffu;
    if (size < 0x400) return (sign ? -0x1p-24f : 0x1p-24f) * (float)size;
    return f32_value(sign | ((size << 13) + (size < 0x7c00 ? 0x38000000u : 0x70000000u)));
}}
"""


def indent(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]


def braces(head: str, body: Iterable[str], end: str = "") -> list[str]:
    return [f"{head} {{", *indent(body), f"}}{end}"]


def loop(variable: str, stop: int, body: Sequence[str]) -> list[str]:
    return braces(f"for (int {variable} = 0; {variable} < {stop}; {variable}++)", body)


def number_rows(numbers: Sequence[object]) -> list[str]:
    return [", ".join(map(str, numbers[start : start + 16])) + "," for start in range(0, len(numbers), 16)]


def linear(products: Iterable[tuple[int, str]]) -> str:
    """The sum of factor * name, where an empty name stands for 1."""
    terms = [
        (name if factor == 1 else f"{factor} * {name}") if name else str(factor) for factor, name in products if factor
    ]
    return " + ".join(terms).replace("+ -", "- ") or "0"


def paragraphs(*texts: Sequence[str]) -> str:
    return "\n\n".join("\n".join(lines) for lines in texts if lines) + "\n"

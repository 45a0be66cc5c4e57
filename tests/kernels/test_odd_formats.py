"""Corners of the language that random formats seldom reach."""

import numpy as np
import pytest

from layoutc.compiler import reference
from layoutc.compiler.language import parse
from layoutc.compiler.targets import TARGET_NAMES
from tests.support.harness import Machine
from tests.support.kernel_checks import GENERAL_CHECKS, check_layout, layout_named, with_patterns

# The block size, the format's members, and its one-row layout.
FORMATS = {
    "one_byte_block": (8, "u1 q [k]; value = q;", "[k] q"),
    "terms_without_scales": (8, "f16 d; u8 m; i2 q [k]; value = q + d*m + 0.5;", "d m [k] q"),
    "unaligned_floats": (16, "f32 d; f16 e; u3 a; u5 b; i3 q [k]; value = d*e*q - a*b;", "a d^5 e b [k] q"),
    "greatest_product": (32, "i16 s [k4]; i16 q [k]; u1 t; u7 pad; value = s*q*(t + 1);", "[k4] s [k] q t pad"),
    "scale_for_two_weights": (32, "f16 d [k4:1]; u4 q [k]; value = d*(q - 8);", "[k4:1] { d [k0] q }"),
    "scattered_digits": (32, "e8m0 e [k2]; u4 s [k4 k1]; u2 q [k3 k0]; value = e*s*q;", "[k2] e [k1 k4] s [k0 k3] q"),
    "array_used_twice": (32, "f16 d; u4 q [k]; i8 s; value = d*s*s*q + d*d*(q - 3);", "d s [k] q"),
    "greatest_block": (1024, "f16 d; i8 q [k]; value = d*q;", "d [k] q"),
}


def odd_layout(name):
    size, members, items = FORMATS[name]
    text = f"format Odd[{size}] {{ {members} }} layout odd of Odd {{ all: {items}; }}"
    return parse(f"{text} layout {name} = interleave Odd rows 4 chunk 4;", "odd.layout")[-1]


@pytest.mark.parametrize("target", ["portable", "avx2", "neon-i8mm"])
@pytest.mark.parametrize("name", FORMATS)
def test_odd_format(name, target):
    check_layout(odd_layout(name), target, "gcc", GENERAL_CHECKS, flags=["-O1"], sanitize=target == "portable")


@pytest.mark.parametrize("target", [name for name in TARGET_NAMES if name != "portable"])
def test_a_layout_that_fits_no_instruction_is_right_and_says_what_to_change(target):
    (layout,) = parse("layout across of Q4_0 rows 4 { d: [r] d; qs: [k r] q; }", "across.layout")
    (warning,) = check_layout(layout, target, "gcc", GENERAL_CHECKS, flags=["-O1"]).text.warnings
    assert "across" in warning and target in warning and "chunk" in warning


@pytest.mark.parametrize(("format", "name", "count"), [("Q8_0", "d", 2**16), ("MXFP4", "e", 2**8)])
def test_look_ups_convert_every_scale(format, name, count):
    layout = layout_named(format, "portable")
    block = reference.random_blocks(layout, 1, layout.format.block_size, np.random.default_rng(0))
    row = with_patterns(layout, np.tile(block, count), {name: np.arange(count).reshape(-1, 1, 1)})
    blocks = np.repeat(row, layout.rows, axis=0)
    with Machine(layout, "portable") as machine:
        got = machine.dequantize_row(machine.pack(blocks), 1)
    np.testing.assert_array_equal(got, reference.dequantize(layout, row)[0])

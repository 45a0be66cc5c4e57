"""Corners of the language that random formats seldom reach."""

import random
import re

import numpy as np
import pytest

from layoutc.compiler import reference
from layoutc.compiler.generate import generate
from layoutc.compiler.language import interleave, parse
from layoutc.compiler.schedule import Schedule
from layoutc.compiler.targets import TARGET_NAMES
from tests.support.harness import Machine, instructions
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
    "greatest_offset": (1024, "f16 d; u4 q [k]; value = d*(q + 32767);", "d [k] q"),
    "weights_used_twice": (32, "f16 d; f16 e [k4]; u2 q [k]; value = d*q + e*q;", "d [k4] e [k] q"),
    "two_planes": (16, "f16 d; u4 lo [k]; u1 hi [k]; value = d*(lo + 16*hi - 15.5);", "d [k] lo [k] hi"),
    "scale_for_four_weights": (32, "f16 d; i4 s, m [k4:2]; u8 q [k]; value = d*(s*q + m);", "d [k4:2] { s m } [k] q"),
    "wide_scales": (32, "i12 s [k3]; u16 m; i8 q [k]; value = s*(q + 5) - 0.25*m;", "[k3] s m [k] q"),
    "three_bits": (16, "f16 d; u3 q [k]; value = d*(q - 4);", "d [k] q"),
    "smallest_tile": (16, "u2 q [k]; value = 2*q - 3;", "[k] q"),
}
# The formats that no vector kernel can serve, and what their warnings ask for.
REMEDIES = {
    "one_byte_block": "blocks of at least 16",
    "terms_without_scales": "blocks of at least 16",
    "greatest_product": "values of q span one byte",
    "scale_for_two_weights": "no scale of q depend on k1",
    "scattered_digits": "no scale of q depend on k1",
    "greatest_offset": "values of q nearer to zero",
}
VECTOR_CASES = [
    *((name, target, "gcc") for name in ("unaligned_floats", "array_used_twice") for target in ("avx2", "neon-i8mm")),
    ("greatest_block", "avx2", "gcc"),
    ("greatest_block", "neon-i8mm", "gcc"),
    ("weights_used_twice", "neon", "clang"),
    ("two_planes", "avx512-vnni", "clang"),
    ("scale_for_four_weights", "neon-i8mm", "gcc"),
    ("wide_scales", "avx2", "clang"),
    ("smallest_tile", "neon-dotprod", "clang"),
]


def shorthand_of(size, members, items, rows=4, chunk=4):
    text = f"format Odd[{size}] {{ {members} }} layout odd of Odd {{ all: {items}; }}"
    return parse(f"{text} layout odd_x = interleave Odd rows {rows} chunk {chunk};", "odd.layout")[-1]


def check_quickly(layout, target, compiler="gcc", **options):
    return check_layout(layout, target, compiler, GENERAL_CHECKS, flags=["-O1"], **options)


@pytest.mark.toolchains
@pytest.mark.parametrize("name", [*REMEDIES, "unaligned_floats", "array_used_twice"])
def test_odd_format_in_portable_c(name):
    check_quickly(shorthand_of(*FORMATS[name]), "portable", sanitize=True)


@pytest.mark.qemu
@pytest.mark.toolchains
@pytest.mark.parametrize(("name", "target", "compiler"), VECTOR_CASES)
def test_odd_format_in_vector_code(name, target, compiler):
    machine = check_quickly(shorthand_of(*FORMATS[name]), target, compiler)
    assert "portable" not in str(machine.text.warnings)


@pytest.mark.qemu
@pytest.mark.toolchains
def test_weights_in_two_arrays_get_both_dot_instructions():
    machine = check_quickly(shorthand_of(*FORMATS["two_planes"], rows=8, chunk=8), "neon-i8mm")
    assert {"sdot", "smmla"} <= instructions(machine.library) and not machine.text.warnings


@pytest.mark.parametrize("name", REMEDIES)
def test_a_format_that_fits_no_instruction_says_what_to_change(name):
    (warning,) = generate(shorthand_of(*FORMATS[name]), "neon-i8mm").warnings
    assert "runs as portable C" in warning and REMEDIES[name] in warning


@pytest.mark.qemu
@pytest.mark.toolchains
def test_a_format_that_fits_no_instruction_builds_for_a_vector_target():
    check_quickly(shorthand_of(*FORMATS["greatest_offset"]), "neon-dotprod")


@pytest.mark.parametrize(("name", "target"), [("three_bits", "neon-dotprod"), ("scale_for_four_weights", "neon-i8mm")])
def test_the_shorthand_that_a_warning_names_gets_no_warning(name, target):
    layout = shorthand_of(*FORMATS[name], chunk=8 if target == "neon-i8mm" else 4)
    (warning,) = generate(layout, target).warnings
    rows, chunk = map(int, re.search(r"interleave Odd rows (\d+) chunk (\d+)", warning).groups())
    assert not generate(interleave(layout, rows, chunk, "advised"), target).warnings


@pytest.mark.slow
def test_no_warning_asks_for_a_tile_past_the_limits():
    assert not generate(shorthand_of(*FORMATS["greatest_block"], rows=8), "avx512-vnni").warnings


def test_a_formula_at_the_limits_compiles_to_little_code():
    names = [f"d{number}" for number in range(8)]
    formula = " + ".join(f"{name}*(q + {offset})" for name in names for offset in (1, 2))
    members = f"e8m0 {', '.join(names)} [k9:3]; u4 q [k]; value = {formula};"
    generated = generate(shorthand_of(1024, members, f"[k9:3] {{ {' '.join(names)} }} [k] q", rows=8), "neon-i8mm")
    assert "too long to compile" in generated.warnings[0] and len(generated.source) < 100_000


@pytest.mark.qemu
@pytest.mark.toolchains
def test_a_layout_without_any_order_is_right_and_moves_its_bits_by_table():
    """Written out word by word, such a layout at the limits is megabytes of C."""
    rng, digits = random.Random(0), [f"k{digit}" for digit in range(7)]
    pieces = [f"[{' '.join(rng.sample(digits, 7))}] q@r={row}.{bit}^{row % 2}" for row in range(32) for bit in range(3)]
    text = "format F[128] { u3 q [k]; value = q; } layout f of F { all: [k] q; }"
    layout = parse(f"{text} layout jumble of F rows 32 {{ all: {' '.join(rng.sample(pieces, 96))}; }}", "jumble")[-1]
    source = check_quickly(layout, "portable").text.source
    assert source.count("origin[] =") > 2 and len(re.findall(r"get\d+\(", source)) < 2048


@pytest.mark.slow
def test_neither_a_schedule_nor_a_format_puts_a_panel_past_the_stack():
    source = generate(
        layout_named("Q8_0", "avx2"),
        "avx2",
        Schedule(gemv_vectors=1, gemm_vectors=1, gemm_tokens=1, panel_bytes=1 << 30, prefetch=0),
    ).source
    assert int(re.search(r"uint8_t panel\[(\d+)\]", source)[1]) < 100_000
    wide = shorthand_of(*FORMATS["greatest_block"], rows=8)
    assert (
        "stack"
        in generate(
            wide, "avx512-vnni", Schedule(gemv_vectors=1, gemm_vectors=8, gemm_tokens=1, panel_bytes=0, prefetch=0)
        ).warnings[0]
    )


@pytest.mark.qemu
@pytest.mark.toolchains
@pytest.mark.parametrize("target", [name for name in TARGET_NAMES if name != "portable"])
def test_a_layout_that_fits_no_instruction_is_right_and_says_what_to_change(target):
    (layout,) = parse("layout across of Q4_0 rows 4 { d: [r] d; qs: [k r] q; }", "across.layout")
    (warning,) = check_quickly(layout, target).text.warnings
    assert "across" in warning and target in warning and "chunk" in warning


@pytest.mark.qemu
@pytest.mark.toolchains
@pytest.mark.parametrize(("format", "name", "count"), [("Q8_0", "d", 2**16), ("MXFP4", "e", 2**8)])
def test_look_ups_convert_every_scale(format, name, count):
    layout = layout_named(format, "portable")
    block = reference.random_blocks(layout, 1, layout.format.block_size, np.random.default_rng(0))
    row = with_patterns(layout, np.tile(block, count), {name: np.arange(count).reshape(-1, 1, 1)})
    blocks = np.repeat(row, layout.rows, axis=0)
    with Machine(layout, "portable") as machine:
        got = machine.dequantize_row(machine.pack(blocks), 1)
    np.testing.assert_array_equal(got, reference.dequantize(layout, row)[0])

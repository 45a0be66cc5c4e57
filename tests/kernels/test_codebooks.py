"""Codebooks, signs, tables of floats and 8-bit scales: what the words mean, and kernels for formats unlike GGUF's."""

import random
import re

import gguf
import numpy as np
import pytest

from layoutc.compiler import reference
from layoutc.compiler.canonical import canonical_text, digest
from layoutc.compiler.generate import generate
from layoutc.compiler.language import parse, parse_standalone
from layoutc.compiler.targets import TARGET_NAMES
from layoutc.runtime.check import within_rounding
from tests.support.harness import Machine
from tests.support.kernel_checks import (
    GENERAL_CHECKS,
    MANY,
    Case,
    check_layout,
    check_repacking,
    layout_named,
    with_patterns,
)
from tests.support.strategies import codebook_text


def layout_of(members, items, size=32, rows=8, chunk=4):
    text = f"format F[{size}] {{ {members} }} layout f of F {{ all: {items}; }}"
    return parse(f"{text} layout g = interleave F rows {rows} chunk {chunk};", "codebook.layout")[-1]


def weights_of(members, items, data):
    return reference.dequantize(layout_of(members, items, 8).source, np.array([data], np.uint8))[0].tolist()


@pytest.mark.parametrize(
    ("members", "items", "data", "weights"),
    [
        ("u1 c [k2]; u6 p; table B of -3 5 7 = 0120 2211; value = B[c][k1:0];", "[k2] c p", [1], "7 7 5 5 -3 5 7 -3"),
        ("u1 c; u7 p; table B of 4 9 = 011 100; value = B[c][k2:0 - 2];", "c p", [0], "0 0 4 9 9 0 0 0"),
        ("u1 c; u7 p; table B of 4 9 = 011 100; value = B[c][k2:0 + 1];", "c p", [0], "9 9 0 0 0 0 0 0"),
        ("u1 q, s [k]; table S = 1 -1; value = (q + 2)*S[s];", "[k] q [k] s", [3, 6], "3 -3 -2 2 2 2 2 2"),
        ("u1 q [k]; table T = -0.25 1.5; value = T[q];", "[k] q", [0x7F], "1.5 1.5 1.5 1.5 1.5 1.5 1.5 -0.25"),
        ("u1 q [k]; table T = 0 0.1; value = T[q];", "[k] q", [2], "0 0.1 0 0 0 0 0 0"),
        (
            "e4m3 d [k2:1]; u1 q [k]; value = d*q;",
            "[k2:1] d [k] q",
            [1, 0xB8, 0x7E, 0, 0x55],
            f"{2**-9} 0 -1 0 448 0 0 0",
        ),
        (
            "ue4m3 d [k2:1]; u1 q [k]; value = d*q;",
            "[k2:1] d [k] q",
            [8, 0xB8, 0x7F, 0, 0x55],
            f"{2**-6} 0 1 0 0 0 0 0",
        ),
    ],
)
def test_what_a_formula_means(members, items, data, weights):
    assert weights_of(members, items, data) == np.array(weights.split(), np.float32).tolist()


def test_a_digest_sees_each_number_of_a_codebook_and_not_how_it_is_spelt():
    def digest_with(table, column="k0"):
        return digest(layout_of(f"u1 c [k4:1]; table B of {table}; value = B[c][{column}];", "[k4:1] c"))

    assert digest_with("1 2 = 01 11") == digest_with("2 9 1 = 20 00")
    others = digest_with("1 2 = 01 10"), digest_with("1 3 = 01 11"), digest_with("1 2 = 01 11", "k0 - 1")
    assert len({digest_with("1 2 = 01 11"), *others}) == 4


def codebook(levels, width, bits, name="B"):
    return codebook_text(random.Random(name), name, levels, width, bits)


NORMAL = (
    "table T = -1 -0.6962 -0.5251 -0.3949 -0.2844 -0.1848 -0.091 0 0.0796 0.1609 0.2461 0.3379 0.4407 0.5626 0.723 1;"
)
SIGN = "table S = 1 -1;"
# The format's members, its one-row layout, and whether it gets vector kernels.
FORMATS = {
    "rows_of_16": (f"f16 d; u6 c [k4]; u4 p; {codebook([-9, 0, 4], 16, 6)} value = d*B[c][k3:0];", "d [k4] c p", True),
    "rows_of_2": (f"f16 d; u4 c [k4:1]; {codebook([-9, 0, 4], 2, 4)} value = d*B[c][k0];", "d [k4:1] c", True),
    "greatest_codebook": (
        f"bf16 d; u12 c [k4:2]; {codebook([-127, 1, 127], 4, 12)} value = d*B[c][k1:0];",
        "d [k4:2] c",
        True,
    ),
    "two_codebooks": (
        f"f16 d; u5 a [k4:3]; u3 b [k4:3]; {codebook([-20, 20], 8, 5)} {codebook([-3, 1], 8, 3, 'C')}"
        "value = d*(B[a][k2:0] + C[b][k2:0]);",
        "d [k4:3] { a b }",
        True,
    ),
    "signs_of_a_codebook": (
        f"e4m3 d [k4]; u8 c [k4:2]; u4 s [k4:2]; {codebook([1, 90], 4, 8)} {codebook([-1, 1], 4, 4, 'S')}"
        "value = d*B[c][k1:0]*S[s][k1:0];",
        "[k4] d [k4:2] { c s }",
        True,
    ),
    "sign_and_size": (f"ue4m3 d; u3 q [k]; u1 s [k]; {SIGN} value = d*(q + 1)*S[s];", "d [k] { q s }", True),
    "sign_by_formula": ("f16 d; u3 q [k]; u1 s [k]; value = d*(q + 1)*(1 - 2*s);", "d [k] { q s }", True),
    "like_tables": (
        "f16 d; u2 q [k]; table T = 0 0.5 1 2; table U = 0 1 2 4; value = d*(T[q] + U[q]);",
        "d [k] q",
        True,
    ),
    "wide_levels": (f"f16 d; u4 c [k4:3]; {codebook([-300, 7], 8, 4)} value = d*B[c][k2:0];", "d [k4:3] c", False),
    "float_weights": (f"f16 d; u4 q [k]; {NORMAL} value = d*T[q];", "d [k] q", False),
    "float_scales": (f"u4 s [k4]; u4 q [k]; {NORMAL} value = T[s]*(q - 8);", "[k4] s [k] q", True),
}
TARGETS = ("neon-i8mm", "avx2", "neon", "avx512-vnni", "neon-dotprod")


@pytest.mark.parametrize("name", FORMATS)
def test_the_embedded_text_says_the_same(name):
    layout = layout_of(*FORMATS[name][:2])
    assert digest(parse_standalone(canonical_text(layout), "embedded")[-1]) == digest(layout)


@pytest.mark.qemu
@pytest.mark.toolchains
@pytest.mark.parametrize(
    ("name", "target"),
    [
        (name, target)
        for row, name in enumerate(FORMATS)
        for target in ("portable", TARGETS[row % 5], TARGETS[row % 5 - 1])
    ],
)
def test_kernels(name, target):
    members, items, vector = FORMATS[name]
    layout = layout_of(members, items, 32, 16 if "512" in target else 8, 8 if "i8mm" in target else 4)
    machine = check_layout(layout, target, "gcc", GENERAL_CHECKS, flags=["-O1"], sanitize=target == "portable")
    assert target == "portable" or ("portable" not in str(machine.text.warnings)) == vector, machine.text.warnings


@pytest.mark.qemu
@pytest.mark.toolchains
@pytest.mark.parametrize("target", TARGET_NAMES)
def test_every_nvfp4_scale_in_each_of_a_blocks_four_places(target):
    """Reported of a stand-in for SDOT: it filled its lanes in another order, and so mixed up the scales."""
    layout, rng = layout_named("NVFP4", target), np.random.default_rng(0)
    with Machine(layout, target) as machine:
        for count in (1, 3):
            codes = (np.arange(256)[:, None] + 37 * np.arange(4 * count)) % 128
            blocks = rng.integers(0, 256, (256, count, 36), np.uint8)
            blocks[..., :4] = codes.reshape(256, count, 4)
            blocks = blocks.reshape(256, -1)
            x = rng.integers(-126, 127, (MANY, 64 * count)).astype(np.float32)
            x[:, ::32] = 127
            weights = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType.NVFP4).astype(np.float64)
            for tokens in (1, 3, MANY):
                got = machine.matmul(machine.pack(blocks), x[:tokens])
                assert within_rounding(got, x[:tokens] @ weights.T, abs(x[:tokens]) @ abs(weights.T))


@pytest.mark.qemu
@pytest.mark.toolchains
@pytest.mark.parametrize("target", ["neon", "avx2"])
@pytest.mark.parametrize("name", ["TQ1_0", "TQ2_0"])
def test_long_ternary_rows_at_an_extreme_overflow_no_16_bit_sum(name, target):
    layout, type, k = layout_named(name, target), gguf.GGMLQuantizationType[name], 4096
    levels = np.resize([1, -1], layout.rows)
    blocks = gguf.quants.quantize(np.outer(levels, np.ones(k)).astype(np.float32), type)
    x = np.outer(np.resize([127, -127], MANY), np.ones(k)).astype(np.float32)
    with Machine(layout, target) as machine:
        for tokens in (1, 2, 4, MANY):
            got = machine.matmul(machine.pack(blocks), x[:tokens])
            np.testing.assert_array_equal(got, np.outer(x[:tokens, 0], levels * k))


@pytest.mark.qemu
@pytest.mark.toolchains
@pytest.mark.parametrize("target", ["portable", "avx2", "neon-dotprod"])
def test_every_e4m3_scale(target):
    layout = layout_of("e4m3 d; i4 q [k]; value = d*q;", "d [k] q")
    blocks = reference.random_blocks(layout, 256, 32, np.random.default_rng(0))
    blocks = with_patterns(layout, blocks, {"d": np.arange(256).reshape(-1, 1, 1)})
    with np.errstate(invalid="ignore"):
        case = Case(layout, 256, 32, MANY, blocks=blocks)
    numbers = np.arange(256) % 128 != 127
    with Machine(layout, target, "gcc", flags=["-O1"]) as machine:
        for tokens in (1, MANY):
            got = machine.matmul(case.packed, case.x[:tokens])
            assert np.isnan(got[:, ~numbers]).all()
            assert within_rounding(*(each[:tokens, numbers] for each in (got, case.y, case.sizes)))


@pytest.mark.qemu
@pytest.mark.toolchains
@pytest.mark.parametrize("level", ["-O1", "-O2", "-O3"])
def test_gcc_keeps_a_loop_whose_addresses_it_bases_on_zero(level):
    check_layout(layout_of(*FORMATS["signs_of_a_codebook"][:2]), "neon", "gcc", [check_repacking], flags=[level])


@pytest.mark.parametrize("target", ["avx2", "avx512-vnni"])
@pytest.mark.parametrize("name", ["IQ2_S", "IQ3_XXS"])
def test_gemvs_that_fetch_are_rerolled_on_x86_and_prefetch_as_they_go(name, target):
    source = generate(layout_named(name, target), target).source
    for gemv in re.findall(r"void gemv_microkernel_\d+\(.*?\n}\n", source, re.DOTALL) or [""]:
        before, _, loop = gemv.partition("for (int64_t iteration")
        assert "v_fetch" in loop and "v_prefetch" in loop and "v_prefetch" not in before

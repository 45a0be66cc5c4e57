"""Bit planes in the language, and what a high plane means by itself."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

from layoutc.compiler import reference
from layoutc.compiler.canonical import canonical_text, digest
from layoutc.compiler.language import interleave, parse, parse_standalone
from layoutc.compiler.language.builtin import source_layout, source_layouts
from layoutc.compiler.planes import coarse_layout, split_factor, variance_layout, why_not_split
from layoutc.errors import LayoutcError
from layoutc.measure.tune import layout_file
from layoutc.rewriter.stamp import describe, parse_stored
from layoutc.rewriter.tensors import TYPES
from tests.compiler.test_language_errors import assert_only_error
from tests.support.gguf_files import write_gguf

SPLIT = {each.format.name: each for each in source_layouts().values() if not why_not_split(each.format)}
CASES = [(name, high) for name, each in SPLIT.items() for high in {1, split_factor(each.format).array.bits - 1}]


def with_low_bits(layout, packed, byte):
    changed = packed.copy()
    reference.planes_of(layout, changed)[1][...] = byte
    kind = gguf.GGMLQuantizationType(layout.source.type_id)
    return gguf.quants.dequantize(reference.unpack(layout, changed), kind).astype(np.float64)


def of_high_plane(derived, layout, packed):
    return reference.dequantize(derived, reference.unpack(derived, reference.planes_of(layout, packed)[0]))


@pytest.mark.parametrize(("name", "high"), CASES)
def test_planes_are_a_permutation_and_their_text_gives_them_back(name, high):
    layout = interleave(SPLIT[name], 4, 8, high=high)
    blocks = reference.random_blocks(layout, 12, 512, np.random.default_rng(0))
    packed = reference.pack(layout, blocks)
    assert packed.shape == blocks.shape and np.array_equal(reference.unpack(layout, packed), blocks)
    assert digest(parse_standalone(canonical_text(layout), "text")[-1]) == digest(layout)
    assert digest(layout) != digest(replace(layout, low_bits=0))


@pytest.mark.parametrize(
    ("name", "high"), [("Q4_K", 2), ("Q5_K", 3), ("Q6_K", 3), ("Q8_0", 4), ("Q8_0", 3), ("Q4_0", 1)]
)
def test_the_high_plane_gives_the_mean_and_the_variance_over_the_low_bits(name, high):
    layout = interleave(SPLIT[name], 4, 4, high=high)
    packed = reference.pack(layout, reference.random_blocks(layout, 8, 512, np.random.default_rng(0), exact=True))
    least, most = (with_low_bits(layout, packed, byte) for byte in (0, 255))
    levels = np.linspace(least, most, 1 << layout.low_bits)
    np.testing.assert_allclose(of_high_plane(coarse_layout(layout), layout, packed), levels.mean(axis=0), 1e-6, 1e-9)
    np.testing.assert_allclose(of_high_plane(variance_layout(layout), layout, packed), levels.var(axis=0), 1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "= interleave IQ4_NL rows 4 chunk 4 high §2;",
            "IQ4_NL cannot be split into bit planes: its weights are looked up",
        ),
        ("= interleave IQ2_S rows 4 chunk 4 high §1;", "its weights are looked up"),
        ("= interleave Q1_0 rows 4 chunk 4 high §1;", "cannot be split"),
        ("= interleave Q6_K rows 4 chunk 4 high §6;", "high must be from 1 to 5"),
        ("= interleave Q6_K rows 4 chunk 4 high §0;", "high must be from 1 to 5"),
        ("of Q4_0 { a: [k] q.3:2; §| b: d [k] q.1:0; }", "move d before it"),
        ("of Q4_0 { a: d [k] q.1:0; §| b: [k] q.3:2; }", "the same low bits of every q"),
        ("of Q4_0 { a: d; §| b: [k] q; }", "the same low bits of every q"),
        ("of Q4_0 { a: d [k3:0] q@k4=1 [k3:0] q@k4=0.3:1; §| b: [k3:0] q@k4=0.0; }", "the same low bits of every q"),
        ("of Q4_0 { a: d [k] q.3:2; | b: [k] q.1; §| c: [k] q.0; }", "at most two planes"),
    ],
)
def test_what_cannot_be_split_says_why(text, message):
    assert_only_error(f"layout h {text}", message)


def test_high_is_still_a_name():
    text = "format F[32] { f16 high; u4 q [k]; value = high*q; } layout high of F { high: high [k] q; }"
    assert parse_standalone(text, "text")[0].name == "high"


def test_no_file_holds_planes(cli, tmp_path):
    layout = interleave(source_layout("Q4_K"), 4, 4, high=2)
    with pytest.raises(LayoutcError, match="bit planes"):
        parse_stored(*reversed(describe(layout)), TYPES[12])
    (tmp_path / "h.layout").write_text("layout h = interleave Q4_K rows 4 chunk 4 high 2;")
    result = cli("rewrite", write_gguf(tmp_path / "m.gguf"), "--layout", "h.layout", status=1)
    assert "h.layout" in result.stderr and "--fast-head" in result.stderr


def test_explain_draws_the_planes(cli, tmp_path):
    (tmp_path / "h.layout").write_text("layout h = interleave Q8_0 rows 4 chunk 4 high 4;")
    shown = cli("explain", "h.layout", "--target", "neon-dotprod").stdout
    high, _, low = shown.partition("The high plane,")[2].partition("Plan for")[0].partition("The low plane,")
    assert "72 bytes" in high and "q.7:4" in high and "q.3:0" not in high
    assert "64 bytes" in low and "q.3:0" in low and "q.7:4" not in low
    assert "value = 16*d*q - 120.5*d" in shown


def test_tuning_keeps_the_planes():
    text = "layout h = interleave Q8_0 rows 4 chunk 8 high 3;\n"
    assert layout_file(*parse(text, "text")) == text

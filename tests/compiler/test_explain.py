"""`layoutc explain`, and the picture behind it."""

import re

import pytest

from layoutc.compiler.canonical import digest
from layoutc.compiler.generate import generate
from layoutc.compiler.language.builtin import builtin_layout
from layoutc.compiler.picture import draw
from layoutc.runtime.sources import read_layout
from tests.support.folders import ROOT
from tests.support.strategies import last_layout

SHORTHAND = ROOT / "examples/shorthand.layout"


def test_the_picture_says_whose_bytes_lie_where():
    lines = draw(builtin_layout("q4k_x4"))
    assert [line.offset for line in lines] == list(range(0, 576, 16))
    assert (lines[0].contents, lines[3].contents) == (("d", "dmin"), ("sc.3:0 k=0-255", "mn.3:0 k=0-255"))
    assert lines[1].rows == ((0, 2),) * 8 + ((1, 3),) * 8
    assert (lines[5].rows, lines[5].contents) == (((2,),) * 8 + ((3,),) * 8, ("q k=0-7,16-23",))


def test_the_rows_can_be_read_without_colour_and_differ_with_it(cli):
    plain = cli("explain", "q4k_x4.layout", "--target", "neon-i8mm", env={"FORCE_COLOR": ""}).stdout
    assert "\x1b" not in plain
    assert re.search(r"^ +80( +2){8}( +3){8} +q k=0-7,16-23$", plain, re.MULTILINE)
    assert re.search(r"gemv: SDOT.*gemm: SMMLA.*total +\d", plain, re.DOTALL)
    coloured = cli("explain", "q4k_x4.layout", env={"FORCE_COLOR": 1, "NO_COLOR": "", "TERM": "xterm"}).stdout
    colours = dict(re.findall(r"\x1b\[([\d;]+)m +(\d)\x1b", coloured))
    assert sorted(colours.values()) == list("0123")


def test_the_long_form_of_a_shorthand_can_be_pasted_back(cli):
    shown = cli("explain", SHORTHAND, "--name", "q6k_x8", "--target", "portable").stdout
    (long_form,) = re.findall(r"Long form\n(.*?)\n\n", shown, re.DOTALL)
    assert digest(last_layout(long_form)) == digest(read_layout(SHORTHAND, "q6k_x8"))


@pytest.mark.parametrize(("chunk", "mention"), [(4, "minus 32"), (8, "-32")])
def test_the_plan_counts_an_offset_once(chunk, mention):
    """It either starts each sum, or is a term of its own."""
    plan = generate(last_layout(f"layout x = interleave Q6_K rows 8 chunk {chunk};"), "avx2").plan
    assert re.findall(r"minus 32|-32", plan.partition("gemm: ")[0]) == [mention]


def test_the_ir_is_the_whole_kernel(cli):
    shown = cli("explain", "q4k_x4.layout", "--target", "neon-i8mm", "--ir").stdout
    assert {"quantize", "gemv_microkernel_1", "gemm_microkernel", "matmul"} <= set(
        re.findall(r"^function (\w+)\(", shown, re.M)
    )
    assert re.search(r"reduce y_r0_t0: floats from zero_floats.*= matrix_dot\(.*next y_r0_t0 = ", shown, re.DOTALL)
    assert "call read_terms(" in cli("explain", "q4k_x4.layout", "--target", "portable", "--ir").stdout


def test_a_poor_layout_is_drawn_and_warned_about(cli, tmp_path):
    (tmp_path / "poor.layout").write_text("layout poor of Q5_0 rows 4 { d: [r] d; qs: [k r] q.4 [k r] q.3:0; }")
    result = cli("explain", "poor.layout", "--target", "neon-dotprod")
    assert "* is a byte that more than two rows share" in result.stdout
    assert "warning: poor on neon-dotprod" in result.stderr


def test_a_mistake_goes_to_stderr(cli, tmp_path):
    (tmp_path / "bad.layout").write_text("layout x = interleave Q4K rows 4 chunk 4;")
    result = cli("explain", "bad.layout", status=1)
    assert result.stdout == ""
    assert "bad.layout:1:23: there is no format named Q4K; did you mean Q4_K?" in result.stderr


def test_attention_is_explained(cli):
    arguments = ("explain", "--attention", "Q8_0/f16", "--target", "neon-i8mm")
    shown = cli(*arguments).stdout
    assert shown.startswith("neon-dotprod attention for q8_0 keys and f16 values\n")
    assert re.search(r"prefill +16 +rows .* 2 cells x 4 registers", shown) and "Heads of keys must be" in shown
    assert "SDOT" in shown and "SDOT" not in cli(*arguments[:-1], "neon").stdout
    assert "function attend_prefill(" in cli(*arguments, "--ir").stdout


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [([], 2, "either"), (["q4k_x4.layout", "--attention", "f16"], 2, "either"), (["--attention", "q4_k"], 1, "q8_0")],
)
def test_it_takes_a_file_or_a_cache_type(cli, arguments, status, words):
    assert words in cli("explain", *arguments, status=status).stderr

"""Which tensors are interleaved, and the reason for each that is not."""

import pytest

from layoutc import rewriter
from layoutc.compiler.canonical import digest
from layoutc.compiler.language.builtin import source_layouts
from layoutc.compiler.targets import TARGET_NAMES
from layoutc.runtime.hardware import defaults
from tests.support.gguf_files import Tensor, weight, write_gguf
from tests.support.rewriting import layout_file, refused, rewrite, round_trip

HEAD = Tensor("output.weight", "Q6_K")
TABLE = Tensor("token_embd.weight")
READ_BY_OFFSET = (
    *(f"a.gen.{stack}.blk.11.ffn_up.weight" for stack in ("nar", "res", "prosody", "acoustic")),
    "a.gen.res.output_norm.weight",
)


@pytest.fixture
def choose(tmp_path):
    """The choice for the first tensor."""

    def run(*tensors, keys=(), **options):
        path = write_gguf(tmp_path / "m.gguf", tensors, keys, sparse=True)
        choice = rewrite(path, dry_run=True, **options).plan.choices[0]
        assert (choice.layout is None) == bool(choice.reason)
        return choice

    return run


@pytest.mark.parametrize(
    "tensor",
    [
        HEAD,
        *map(weight, ["attn_qkv", "attn_q_b", "attn_output_b", "ffn_up_shexp", "ssm_in", "shortconv.in_proj"]),
        Tensor("blk.117.ffn_down.weight", "Q5_0", (576, 8)),
        weight("ffn_up_exps", shape=(256, 8, 3)),
        weight("ffn_down_exps", shape=(256, 6, 2)),
        weight("attn_k_b", "Q8_0", (128, 32, 2)),
        weight("attn_v_b", "IQ2_XS", (512, 32, 2)),
        Tensor("v.blk.0.attn_q.weight", "Q8_0"),
        Tensor("a.blk.3.ffn_up.weight", "Q8_0"),
        Tensor("mm.2.weight", "Q8_0"),
        Tensor("v.deepstack.5.fc1.weight", "Q8_0"),
        Tensor("mm.a.local_blk.1.ffn_up.weight", "Q8_0"),
    ],
    ids=lambda tensor: tensor.name,
)
def test_matmul_weights_are_interleaved(choose, tensor):
    assert choose(tensor).layout.source.format.name == tensor.type


@pytest.mark.parametrize(
    ("tensor", "reason", "can_be_forced"),
    [
        (TABLE, "only looked up", True),
        (Tensor("position_embd.weight"), "only looked up", True),
        (weight("attn_kv_b", "Q8_0", (256, 32)), "MLA", True),
        (Tensor("x.blk.0.attn_q.weight"), "not a known", True),
        (Tensor("blk.0.attn_q.weight.extra"), "not a known", True),
        (Tensor("blk.0.attn_q.weight\n"), "not a known", True),
        (Tensor("blk.N.attn_q.weight"), "not a known", True),
        (weight("attn_k_b", "Q8_0", (128, 32, 2, 2)), "dimensions", False),
        (weight("attn_output_a", "Q8_0", (64, 16)), "reshapes", False),
        (weight("time_mix_w2"), "reshapes", False),
        (Tensor("mm.input_projection.weight"), "reshapes", False),
        (Tensor("per_layer_token_embd.weight"), "parts of it", False),
        (Tensor("token_types.weight"), "parts of it", False),
        *((Tensor(name), "by its place in the file", False) for name in READ_BY_OFFSET),
        (Tensor("a.gen.nar.out.weight"), "not a known", True),
        (weight("attn_q", shape=(256, 16, 2)), "dimensions", False),
        (weight("ffn_up_exps", shape=(256, 16, 2, 2)), "dimensions", False),
        (weight("ffn_up_exps", shape=(256, 3, 4)), "3 to a matrix", False),
        (weight("attn_q", shape=(256,)), "1 to a matrix", False),
        (weight("attn_q", shape=(1 << 22, 16)), "too long", False),
        (weight("attn_q", shape=(256, 0)), "empty", False),
        (weight("attn_q", "F16"), "F16 in a projector or a quantised model", False),
        (weight("attn_q", "Q8_K"), "no built-in layout describes Q8_K", False),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_other_tensors_stay_plain(choose, tensor, reason, can_be_forced):
    assert reason in choose(tensor, HEAD).reason
    assert bool(choose(tensor, HEAD, include=["."]).layout) == can_be_forced


def test_a_tied_table_is_interleaved(choose):
    assert choose(TABLE).layout


def test_a_hadamard_folded_model_stays_plain(choose):
    assert "Hadamard" in choose(HEAD, keys={"prism.hadamard.version": 1}, include=["."]).reason


@pytest.mark.parametrize("target", TARGET_NAMES)
def test_the_tallest_tile_that_fits_is_used(choose, target):
    default = defaults.default_layout(source_layouts()[14], target)
    for rows, tallest in {1: 0, 3: 0, 7: 4, 33: 32, 6: 4, 12: 4, 24: 8, 48: 16, 64: 64}.items():
        choice = choose(Tensor("output.weight", "Q6_K", (256, rows)), target=target)
        if tallest:
            assert choice.layout.rows == min(tallest, default.rows)
        else:
            assert f"{rows} to a matrix" in choice.reason
    assert digest(choice.layout) == digest(default)


def test_a_type_stays_plain_where_we_would_be_slower(choose, tmp_path):
    name, target = "TQ2_0", "portable"
    assert "faster" in choose(weight("attn_q", name), target=target).reason
    assert choose(weight("attn_q", name), target=target, layouts=[layout_file(tmp_path, name)]).layout
    assert choose(weight("attn_q", name), target=target, include=["attn_q"]).layout
    assert choose(weight("attn_q", "Q4_0"), target="neon-dotprod").layout


def test_a_given_layout_replaces_the_default_for_its_format_alone(choose, tmp_path):
    mine = [layout_file(tmp_path, rows=8)]
    assert choose(weight("attn_q"), layouts=mine).layout.name == "mine_q4_k_x8"
    assert choose(HEAD, layouts=mine).layout is choose(HEAD).layout
    experts = weight("ffn_up_exps", shape=(256, 12, 2))
    assert choose(experts, layouts=mine).layout.rows == 8
    assert "fill no tile of 8" in choose(weight("attn_q", shape=(256, 7)), layouts=mine).reason
    assert choose(experts, layouts=[*mine, layout_file(tmp_path, rows=2)]).layout.rows == 2


OWN_FORMAT = """
format Mine[32] {{ f16 s; i8 w [k]; value = {formula}; }}
layout row of Mine {{ s: s; w: [k] w; }}
layout pairs of Mine rows 2 {{ s: [r] s; w: [k r] w; }}
"""


def test_a_declared_format_is_matched_by_meaning_and_not_by_name(tmp_path):
    path, mine = write_gguf(tmp_path / "m.gguf", [weight("attn_q", "Q8_0")]), tmp_path / "mine.layout"
    mine.write_text(OWN_FORMAT.format(formula="s*w"))
    (choice,) = rewriter.inspect(round_trip(path, layouts=[mine]))
    assert (choice.layout.name, choice.tensor.type.name) == ("pairs", "Q8_0")
    mine.write_text(OWN_FORMAT.format(formula="s*(w - 1)"))
    with refused(tmp_path, "mine.layout", "none of the GGUF types"):
        rewrite(path, layouts=[mine])


TERNARY = """
format Ternary[256] {{ f16 d; u2 q [k]; table T = {zero} 0 1 2; value = d*T[q]; }}
layout row of Ternary type {type_id} {{ qs: [k7 k4:0 k6:5] q; d: d; }}
layout ternary_x4 = interleave Ternary rows 4 chunk 4;
"""


def test_a_format_that_is_not_built_in_names_its_type_and_is_checked_against_gguf(tmp_path):
    path, mine = write_gguf(tmp_path / "m.gguf", [weight("attn_q", "TQ2_0")]), tmp_path / "mine.layout"
    mine.write_text(TERNARY.format(zero=-1, type_id=35))
    assert rewriter.inspect(round_trip(path, layouts=[mine]))[0].layout.name == "ternary_x4"
    for zero, type_id, words in ((2, 35, "as TQ2_0"), (-1, 12, "as Q4_K"), (-1, 999, "none of the GGUF types")):
        mine.write_text(TERNARY.format(zero=zero, type_id=type_id))
        with refused(tmp_path, "mine.layout", words):
            rewrite(path, layouts=[mine])


def test_include_and_exclude(choose):
    assert choose(HEAD, include=["ffn"]).reason == "--include does not match it"
    assert choose(HEAD, include=["ffn", "^output"]).layout
    assert choose(HEAD, include=["output"], exclude=["put"]).reason == "--exclude matches it"


def test_warnings(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", [Tensor("novel.weight")])
    unused, forced = rewrite(path, layouts=[layout_file(tmp_path, "Q8_0")], include=["novel"]).warnings
    assert "mine_q8_0_x8" in unused and "novel.weight" in forced


def test_every_doubtful_tensor_that_a_pattern_takes_is_named_with_the_reason(tmp_path):
    names = ["blk.0.attn_kv_b.weight", "blk.1.attn_kv_b.weight", "novel.weight", "other.weight"]
    path = write_gguf(tmp_path / "m.gguf", [HEAD, *map(Tensor, names)])
    doubtful, unknown = rewrite(path, include=["."], dry_run=True).warnings
    assert "blk.0.attn_kv_b.weight (and in 1 more layer)" in doubtful and "take views of" in doubtful
    assert "novel.weight, other.weight: not a known" in unknown
    assert rewrite(path, include=["."], exclude=["kv_b|novel|other"]).warnings == ()


def test_refusals(tmp_path):
    path = write_gguf(tmp_path / "m.gguf")
    with refused(tmp_path, "not a regular expression"):
        rewrite(path, exclude=["("])


@pytest.mark.parametrize("name", READ_BY_OFFSET)
def test_no_option_takes_in_a_tensor_that_is_read_by_offset(tmp_path, choose, name):
    for options in ({"layouts": [layout_file(tmp_path)]}, {"for_ik_llama": True}):
        assert "by its place in the file" in choose(Tensor(name), include=["."], **options).reason


def test_inspect_gives_the_reasons_of_the_rewrite_itself(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", [HEAD, weight("attn_q"), TABLE])
    assert [choice.reason for choice in rewriter.inspect(path)][:2] == ["not rewritten yet"] * 2
    result = rewrite(path, exclude=["output"])
    assert [c.reason for c in rewriter.inspect(result.paths)] == [c.reason for c in result.plan.choices]
    assert result.plan.choices[0].reason == "--exclude matches it"


@pytest.mark.parametrize(("name", "type_id", "size", "bits"), [("Q1_0", 41, 128, 1), ("Q2_0", 42, 64, 2)])
def test_a_claim_to_a_type_that_gguf_cannot_dequantise_is_checked_too(tmp_path, name, type_id, size, bits):
    path, mine = write_gguf(tmp_path / "m.gguf", [weight("attn_q", name)]), tmp_path / "mine.layout"
    mine.write_text(
        f"format F[{size}] {{ f16 d; u{bits} q [k]; value = d*q; }} layout row of F type {type_id} {{ a: d [k] q; }}"
        "layout mine = interleave F rows 4 chunk 4;"
    )
    with refused(tmp_path, "mine.layout", f"as {name}"):
        rewrite(path, layouts=[mine])

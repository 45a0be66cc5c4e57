"""What legal text means."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layoutc.compiler.canonical import canonical_text, digest
from layoutc.compiler.language import interleave, parse, parse_standalone
from layoutc.compiler.language.builtin import builtin_layout, source_layout, source_type_id
from layoutc.errors import LayoutcError
from tests.support.strategies import last_layout, layout_texts, shorthand_texts, wild_texts

FOUR_BIT = "format F[32] { f16 d; u4 q [k]; value = d*(q - 8); } layout f of F { d: d; qs: [k3:0 k4] q; }"


def terms(formula):
    layout = last_layout(f"""
        format F[8] {{ f16 d; u8 s; u2 q, p [k]; table T = -3 -1 +1 3; value = {formula}; }}
        layout f of F {{ all: d s [k] {{ q p }}; }}""")
    assert last_layout(canonical_text(layout)).format == layout.format
    return [
        (term.coefficient, " ".join(f"{'T' * bool(f.table)}{f.array.name}{f.offset:+}" for f in term.factors))
        for term in layout.format.terms
    ]


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("d*(s - 32)*(q - 2)", [(1, "d+0 s-32 q-2")]),
        ("(T[q] + 1)*d*0.5", [(0.5, "d+0 Tq+1")]),
        ("d*(2 - q)", [(-1, "d+0 q-2")]),
        ("((q - 2) - 1)*d", [(1, "d+0 q-3")]),
        ("d*(2*q - 3)", [(2, "d+0 q+0"), (-3, "d+0")]),
        ("d*(q - 1.5)", [(1, "d+0 q+0"), (-1.5, "d+0")]),
        ("d*(q - s)", [(1, "d+0 q+0"), (-1, "d+0 s+0")]),
        ("(d + 1)*q", [(1, "d+0 q+0"), (1, "q+0")]),
        ("-d*q + 4*d*p + 1e-5", [(-1, "d+0 q+0"), (4, "d+0 p+0"), (1e-5, "")]),
        ("d*q + q*d + s - s", [(2, "d+0 q+0")]),
        ("2*(0.5*q + 4)", [(1, "q+8")]),
    ],
)
def test_a_formula_becomes_a_sum_of_products(formula, expected):
    assert terms(formula) == expected


def test_addresses_follow_the_text():
    layout = builtin_layout("q4k_x4")
    # Row 3, k = 32 + 16 + 8 + 5, is the top nibble of the byte that k5, k3, the row and k2:0 select.
    assert layout.address["q"][3, 61].tolist() == [8 * (64 + 64 + 32 + 3 * 8 + 5) + bit for bit in (4, 5, 6, 7)]
    low, high = 8 * (48 + 1), 8 * (16 + 1) + 6
    assert layout.address["sc"][2, 32:64].tolist() == [[low, low + 1, low + 2, low + 3, high, high + 1]] * 32


def test_xor_applies_to_the_bits_that_were_taken():
    layout = last_layout("layout x of Q4_0 rows 2 { d: [r] d; qs: [r k] { q.3:2^1 q.1:0 }; }")
    assert (layout.inverted["q"] == [False, False, True, False]).all()
    assert not layout.inverted["d"].any()


@pytest.mark.parametrize(
    "items",
    ["d@r=0 d@r=1 d@r=2 d@r=3", "[r1] [r0] d", "[r1] { d@r0=0 { d@r0=1.7:0 d@r0=1.15:8 } }", "[r0] d@r1=0 [r0] d@r1=1"],
)
def test_other_spellings_of_a_repeat(items):
    template = "layout x of Q8_0 rows 4 {{ d: {}; qs: [r k] q; }}"
    assert digest(last_layout(template.format(items))) == digest(last_layout(template.format("[r] d")))


def test_declarations_may_come_in_any_order():
    wide, source, other = parse(
        """layout wide = interleave F rows 4 chunk 4 type 99;
           layout first of F { all: [k] q; }
           layout second of F { all: [k0 k2:1] q; }
           format F[8] { value = q; i8 q [k]; }""",
        "f",
    )
    assert (wide.source, source.source, other.source, wide.type_id) == (source, None, source, 99)


def test_a_built_in_format_keeps_its_source():
    reordered = "layout mine of Q4_0 { qs: [k] q; d: d; }"
    assert last_layout(reordered).source is source_layout("Q4_0")
    redeclared = "format Q8_0[32] { f16 d; i8 q [k]; value = d*q; } layout x = interleave Q8_0 rows 4 chunk 4;"
    assert last_layout(redeclared).source is source_layout("Q8_0")


@pytest.mark.parametrize(
    ("old", "new", "type_id"),
    [
        ("F", "Q8_0", 2),
        ("f16 d; u4 q [k];", "u4 q [k]; f16 d;", 2),
        ("d*(q - 8)", "q*d - 8*d", 2),
        ("q - 8", "q - 7", None),
        ("k3:0 k4", "k", None),
        ("] q;", "] q^8;", None),
        ("u4", "i4", None),
        ("of F { d: d; qs: [k3:0 k4] q; }", "of F type 2 { qs: [k3:0 k4] q; d: d; }", None),
    ],
)
def test_a_format_is_matched_by_meaning_and_never_by_name(old, new, type_id):
    assert old in FOUR_BIT
    assert source_type_id(last_layout(FOUR_BIT.replace(old, new))) == type_id


def test_the_digest_ignores_names_and_sees_all_else():
    def digest_of(source, body="[r] d [k r] q"):
        return digest(last_layout(f"{source} layout x of F rows 2 {{ all: {body}; }}"))

    renamed = "format F[32] { u4 w [k]; f16 s; value = (w - 8)*s; } layout g of F { a: s [k3:0 k4] w; }"
    assert digest_of(renamed, "[r] s [k r] w") == digest_of(FOUR_BIT)
    changes = [("q - 8", "q - 7"), ("d*", "2*d*"), ("k3:0 k4", "k"), ("u4", "i4"), ("", "")]
    digests = [digest_of(FOUR_BIT.replace(*change)) for change in changes]
    digests += [digest_of(FOUR_BIT, "[r] d [r k] q"), digest_of(FOUR_BIT, "[r] d [k r] q^1")]
    assert len(set(digests)) == len(digests)


@settings(max_examples=120)
@given(st.one_of(layout_texts(), wild_texts(), shorthand_texts(tame=False, rows=(1, 2, 16), chunks=(1, 2, 8))))
def test_each_bit_has_one_address_and_canonical_text_says_the_same(text):
    layout = last_layout(text)
    addresses = np.concatenate([np.unique(table) for table in layout.address.values()])
    assert sorted(addresses) == list(range(8 * layout.tile_bytes))
    canonical = canonical_text(layout)
    again = parse_standalone(canonical, "embedded")[-1]
    assert (digest(again), again.format, canonical_text(again)) == (digest(layout), layout.format, canonical)


def test_canonical_text_has_the_source_type_and_no_comment_or_shorthand():
    text = canonical_text(last_layout(f"{FOUR_BIT} # secret\n layout x = interleave F rows 4 chunk 4;"))
    assert "layout f of F type 2 {" in text
    assert "secret" not in text
    assert "interleave" not in text


def test_a_layout_may_share_the_name_of_a_built_in_source():
    layout = interleave(source_layout("Q4_K"), 4, 4, "q4_k")
    assert [each.name for each in parse_standalone(canonical_text(layout), "embedded")] == ["source", "q4_k"]


def test_interleave_is_the_shorthand():
    written = last_layout("layout x = interleave Q6_K rows 8 chunk 4;")
    assert canonical_text(interleave(source_layout("Q6_K"), 8, 4, "x")) == canonical_text(written)


@pytest.mark.parametrize(
    ("rows", "chunk", "name"), [(3, 4, "x"), (4, 0, "x"), (-4, 4, "x"), (4, 4, "a;b"), (4, 4, "é")]
)
def test_interleave_checks_its_arguments(rows, chunk, name):
    with pytest.raises(LayoutcError):
        interleave(source_layout("Q4_0"), rows, chunk, name)

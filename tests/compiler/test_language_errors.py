"""What users are told about bad text, and what hostile text cannot do."""

import re
import tracemalloc

import pytest

from layoutc.compiler.canonical import canonical_text, digest
from layoutc.compiler.language import limits, parse, parse_standalone
from layoutc.errors import LayoutcError

HERE = "§"  # marks where an error must point


def errors(text, parser=parse):
    with pytest.raises(LayoutcError) as caught:
        parser(text, "my.layout")
    return str(caught.value)


def assert_only_error(marked, message):
    headings = re.findall(r"^my\.layout:(\d+):(\d+): (.*)", errors(marked.replace(HERE, "")), re.MULTILINE)
    assert [(line, int(column)) for line, column, _ in headings] == [("1", marked.index(HERE) + 1)], headings
    assert message in headings[0][2]


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ("[r k] q [r] §q@k=3.2", "bit 2 of q[r=0, k=3] is stored twice (first at 1:47)"),
        ("[r k] §qq", "there is no array named qq; did you mean q?"),
        ("[r k] §weights", "the arrays are d, q"),
        ("[r k4:1] §q", "q also depends on k0"),
        ("[r k] { q §d }", "d does not depend on k"),
        ("[r §k5:0] q", "there is no k5: a block of 32 has only k4 to k0"),
        ("[§r2 r k] q", "there is no r2: 4 rows have only r1 to r0"),
        ("[r §k0:4] q", "write k4:0"),
        ("[r §k:0] q", "a range starts at a digit"),
        ("[§row k] q", "row is not a digit; the digits here are k4 to k0 and r1 to r0"),
        ("[r k §k2] q", "k2 is listed twice"),
        ("[r k] { [§k2] q }", "k2 is already repeated"),
        ("[r k] q@§k2=0", "k2 is already repeated"),
        ("[r0 k] q@r1=0@§r1=1", "r1 is already pinned"),
        ("[r0 k] q@r1=§2", "the greatest value of this pin is 1"),
        ("[r k] q [r] d@§k0=0", "d does not depend on k0"),
        ("[r k] q.§4", "q has no bit 4"),
        ("[r k] q.§0:3", "write .3:0"),
        ("[r k] q^§16", "^16 does not fit the 4-bit piece"),
        ("[r k] q.1:0 §high: [r k] q.3:2", "expected ';' before the section high"),
        ("[r k §; x: q", "expected ':', ']' or a name, not ';'"),
        ("[r k] §\u2212q", "U+2212 is not ASCII"),
    ],
)
def test_mistakes_in_a_layout(items, message):
    assert_only_error(f"layout x of Q4_0 rows 4 {{ d: [r] d; qs: {items}; }}", message)


def test_float_weights_with_a_scale_cannot_be_interleaved():
    text = "format F[32] { f32 x [k]; value = 2*x; } layout f of F { a: [k] x; } layout g of §F rows 4 { a: [r k] x; }"
    assert_only_error(text, "x is f32 and depends on k0")


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ("§f61 e; value = d*e*q;", "f61 is not a type; did you mean f16?"),
        ("§u17 e; value = q;", "1 to 16 bits"),
        ("u8 §d; value = q;", "d is declared twice"),
        ("u8 §layout; value = q;", "is a keyword"),
        ("u8 s [§r]; value = q;", "r is not a digit"),
        ("value = §dd*q;", "did you mean d?"),
        ("value = q; §value = q;", "already has a formula"),
        ("§value = d;", "needs an array that differs between weights"),
        ("§value = q - q;", "needs an array that differs between weights"),
        ("§value = d*q*(q + 1);", "q and q differ between weights"),
        ("table T = 1 2; value = §T[q];", "T has 2 entries, but q has 16 values"),
        ("table T = 1 2; i1 s [k]; value = T[§s];", "must be unsigned"),
        ("table T = 1 2; value = §T*q;", "T is a table"),
        ("table Book = 1 2; value = §book[q];", "did you mean Book?"),
        ("table §T = 1 40000; value = q;", "entries must lie between"),
        ("table §T = 1 1e-30; value = q;", "must be 0, or at least"),
        ("table §T = 1 1e999; value = q;", "entries must lie between"),
        ("table §B of 1 40000 = 01; value = q;", "entries must lie between"),
        ("table B of 1 2 = 01 §011; value = q;", "this row has 3 digits, and the first has 2"),
        ("table B of 1 2 = 01 §02; value = q;", "the digit 2 picks no level"),
        ("table B of 1 2 = 01 §G1; value = q;", "a row of the digits 0-9 and a-f"),
        ("table B of 1 2 = 01 10; value = §B[q][k0];", "B has 2 entries, but q has 16 values"),
        ("table B of 1 2 = 01 10; u1 c [k4:1]; value = §B[c];", "say which digits pick a number"),
        ("table B of 1 2 = 01 10; u1 c [k4:1]; value = B[c][§k5];", "there is no k5"),
        ("table B of 1 2 = 01 10; u1 c [k4:1]; value = B[c][§k0 + 2];", "outside the 2 columns of B"),
        ("table B of 1 2 = 01 10; u1 c [k4:1]; §value = B[c][k0]*q;", "differ between weights"),
        ("table B of 1 2 = 01 10; u1 c [k4:1]; §value = B[c][k4]*q;", "a codebook always counts as one"),
        (f"table §B of {'1 ' * 17} = 01 10; value = q;", "at most 16 levels"),
        ("table T = 1 2; u1 c [k]; value = T[c][§k0];", "takes just one index"),
        ("table S = 1 -1; u1 a, b [k]; §value = q*S[a]*S[b];", "differ between weights"),
        ("value = d*§q[k];", "takes no index"),
        ("§value = 1e999*q;", "the coefficient inf"),
        ("§value = 1e-30*q;", "the coefficient 1e-30"),
        ("u16 a, b; §value = a*b*q;", "can exceed"),
        ("§value = d*d*d*d*d*d*d*d*q;", "at most 8 factors"),
        ("f16 a, b, c, e; §value = (a + 1)*(b + 1)*(c + 1)*(d + 1)*(e + 1)*q;", "at most 16 terms"),
        ("value = d*q§/2;", "not '/'"),
    ],
)
def test_mistakes_in_a_format(members, message):
    assert_only_error(f"format F[32] {{ f16 d; u4 q [k]; {members} }} layout f of F {{ all: d [k] q; }}", message)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("layout §x of Q4_0 { qs: [k] q; }", "d is never stored"),
        ("layout §x of Q4_0 { d: d; qs: [k] q.2:0; }", "bit 3 of q[k=0] is never stored (32 bits of q are missing"),
        ("layout x of Q4_0 { d: [§r0] d; qs: [k] q; }", "add `rows N`"),
        ("layout x = interleave §q4_k rows 4 chunk 4;", "did you mean Q4_K?"),
        ("layout x = interleave Q4_K rows §6 chunk 4;", "rows must be a power of two from 1 to 32, not 6"),
        ("layout x = interleave Q4_K rows §0 chunk 4;", "rows must be a power of two"),
        ("layout x = interleave Q4_0 rows 4 chunk §64;", "chunk must be a power of two from 1 to 32"),
        ("layout x = interleave Q4_0 rows 4 chunk 4 type §65536;", "at most 65535"),
        ("layout x = §interlave Q4_0 rows 4 chunk 4;", "did you mean interleave?"),
        ("layout x = interleave Q4_0 rows 4 chunk 4§", "unfinished: expected ';', 'high' or 'type'"),
        ("§layuot x of Q4_0 { }", "did you mean layout?"),
        ("layout §_x = interleave Q4_0 rows 4 chunk 4;", "must start with a letter"),
        ("layout §stdint = interleave Q4_0 rows 4 chunk 4;", "would hide the C header"),
        ("layout a§/b = interleave Q4_0 rows 4 chunk 4;", "not '/'"),
        ("layout x = interleave Q4_0 rows 4 chunk 4; layout §X of Q8_0 { a: d [k] q; }", "already a layout named x"),
        ("format F[§48] { u8 q [k]; value = q; }", "the block size must be a power of two"),
        ("format §F[8] { u8 q [k]; }", "has no formula"),
        ("format §F[8] { u8 q [k]; u3 s; value = q; }", "67 bits, not whole bytes; pad it with `u5 spare;`"),
        ("format F[8] { u8 q [k]; value = q; } format §F[8] { }", "declared twice"),
        ("format F[8] { u8 q [k]; value = q; } layout x of §F rows 2 { a: [r k] q; }", "no one-row layout"),
        ("format F[1024] { u8 q [k]; value = q; } layout x = interleave F rows §16 chunk 4;", "16384 weights"),
    ],
)
def test_mistakes_in_declarations(text, message):
    assert_only_error(text, message)


def test_the_line_is_shown_under_a_caret_whatever_its_ending():
    text = "\ufeff# größe\r\nlayout x of Q8_0 {\r\n\td: d;  qs: [k] w;  # why\r\n}"
    assert errors(text).split("\n") == [
        "my.layout:3:17: there is no array named w; the arrays are d, q",
        "     d: d;  qs: [k] w;  # why",
        "                    ^",
    ]


def test_errors_come_all_at_once_and_in_order():
    text = """layout a of Q8_0 { d: dd;
                                 qs: [k9] q; }
              layout b of Q8_0 { d d;
                                 qs: [k] q.; }
              format F[8] { x8 q [k];
                            value = w; }"""
    assert re.findall(r"my\.layout:(\d+):", errors(text)) == list("123456")


@pytest.mark.parametrize(
    "misspelt",
    [
        "layuot b of Q8_0 { d: d; qs: [k] q; }",
        "Layout b = interleave Q8_0 rows 4 chunk 4;",
        "fromat F[8] { u8 q [k]; value = q; } layout f of F { all: [k] q; }",
    ],
)
@pytest.mark.parametrize(
    ("first", "message"),
    [
        ("layout a of Q8_0 { qs: [k] q; }", "d is never stored"),
        ("layout a = interleave Q8_0 rows 3 chunk 4;", "power of two"),
        ("layout a of Q8_0 { d d; qs: [k] q; }", "expected ':'"),
    ],
)
def test_a_misspelt_keyword_hides_no_other_error_and_adds_none(first, message, misspelt):
    before, after = re.findall(r"^my\.layout:(.*)", errors(f"{first}\n{misspelt}"), re.MULTILINE)
    assert before.startswith("1:") and message in before
    assert after.startswith("2:1:") and "did you mean" in after


def test_embedded_text_must_stand_alone():
    assert "no format named Q8_0" in errors("layout x of Q8_0 { a: d [k] q; }", parse_standalone)
    text = "format F[8] { u8 q [k]; value = q; } layout f of F { a: [k] q; } layout x = interleave F rows 2 chunk 4;"
    assert "not the shorthand" in errors(text, parse_standalone)


def test_control_codes_are_spelt_out():
    message = errors("layout x of \x1b[2J\x07\u202e\udc80 # \x9b")
    assert all(line.isprintable() for line in message.split("\n"))
    assert r"\x1b[2J" in message


def widest(name_length=3):
    """A format at the limits, with its source."""
    names = [f"a{number:02}".ljust(name_length, "x") for number in range(limits.ARRAYS - 1)]
    return f"""format F[{limits.BLOCK_SIZE}] {{ f32 {", ".join(names)}; u8 q [k]; value = q; }}
               layout f of F {{ all: {" ".join(names)} [k] q; }}"""


HOSTILE = {
    "longer than": "#" * (limits.TEXT_LENGTH + 1),
    "at most 48 characters": f"layout x of Q8_0 rows {'9' * 5000} {{ }}",
    "nest at most": f"layout x of Q8_0 {{ a: {'{' * 30000} d {'}' * 30000}; }}",
    "parentheses may nest": f"format F[8] {{ value = {'(' * 30000} 1 {')' * 30000}; }}",
    "listed twice": f"layout x of Q8_0 {{ a: {'[k]' * 5000} q; }}",
    "128 declarations": "layout x " * 5000,
    "stopped after 20 errors": f"layout x of Q8_0 {{ {';' * 60000} }}",
    "did you mean layout?": "layuot x of y { }" * 3000,
    "1024 pieces": f"layout x of Q8_0 {{ a: {'d ' * 5000}; }}",
    "16 arrays": f"format F[8] {{ u8 {', '.join(f'a{number}' for number in range(5000))}; value = a0; }}",
    "8 tables": f"format F[8] {{ {' '.join(f'table t{number} = 1;' for number in range(9))} value = 1; }}",
    "256 entries": f"format F[8] {{ table t = {'1 ' * 5000}; value = 1; }}",
    "4096 rows": f"format F[8] {{ table t of 1 = {'0 ' * 5000}; value = 1; }}",
    "at most 16 digits": f"format F[8] {{ table t of 1 = {'0' * 17}; value = 1; }}",
    "20480 digits": f"format F[8] {{ table t of 1 = {'00000000 ' * 2048}; table u of 1 = {'0000 ' * 2048}; }}",
    "at most 8 factors": f"format F[8] {{ f16 d; value = {'(d + 1)*' * 2000} 1; }}",
    "there is no k9999": f"layout x of Q8_0 {{ a: [k{'9' * 40}:0] q; }}",
    "has no bit 9999": f"layout x of Q8_0 {{ a: d.{'9' * 40}:0; }}",
    "too large for one file": widest() + "".join(f"layout x{n} = interleave F rows 8 chunk 4;" for n in range(100)),
    "long form may have": "layout x of Q8_0 rows 16 { d: [r] d; "
    + "".join(f"{'s' * 40}: q@r={row}@k={k};" for row in range(16) for k in range(32))
    + "}",
}


@pytest.mark.slow
@pytest.mark.parametrize("message", HOSTILE)
def test_hostile_text_is_refused_in_bounded_memory(message):
    tracemalloc.start()
    try:
        report = errors(HOSTILE[message])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert message in report
    assert len(report) < 20_000
    assert peak < 64 << 20


def test_a_layout_at_the_limits_still_fits_a_model_file():
    layout = parse(widest(limits.WORD_LENGTH) + "layout x = interleave F rows 8 chunk 1;", "wide")[-1]
    assert digest(parse_standalone(canonical_text(layout), "embedded")[-1]) == digest(layout)

"""Fuzzes the layout language with atheris. Not part of CI; each finding becomes a test in tests/compiler.

    pip install atheris
    python fuzz/language.py -max_total_time=600 -timeout=10 -rss_limit_mb=1024

Any text must be refused with a printable LayoutcError, or give layouts that lose nothing and survive being printed.
"""

import random
import re
import sys
from pathlib import Path

import atheris  # type: ignore[import-untyped]
import numpy as np

with atheris.instrument_imports(include=["layoutc"]):
    from layoutc.compiler import reference
    from layoutc.compiler.canonical import canonical_text, digest
    from layoutc.compiler.language import parse, parse_standalone
    from layoutc.compiler.model import Layout
    from layoutc.errors import LayoutcError

ROOT = Path(__file__).parent.parent
TOKEN = re.compile(r"#.*|\w+|\S")
SAMPLES = [
    [token for token in TOKEN.findall(path.read_text("utf-8")) if not token.startswith("#")]
    for folder in ("grammars", "examples")
    for path in sorted((ROOT / folder).rglob("*.layout"))
]
EDGE_CASES = ["0", "1", "1024", "32768", "1e308", "0.5", "9" * 48, "k9", "r4", "u1", "i16", "f32", "(", ")", "- 1"]
WORDS = sorted({token for sample in SAMPLES for token in sample}) + EDGE_CASES


def mutate(data: bytes, max_size: int, seed: int) -> bytes:
    """Mostly edits whole tokens, since changed bytes seldom get past the parser."""
    rng = random.Random(seed)
    if rng.random() < 0.1:
        return bytes(atheris.Mutate(data, max_size))
    tokens = TOKEN.findall(data.decode("utf-8", "replace"))
    if not tokens or rng.random() < 0.5:
        tokens = list(rng.choice(SAMPLES))
    at = rng.randrange(len(tokens))
    if rng.random() < 0.5:
        alike = [word for word in tokens + WORDS if _kind(word) == _kind(tokens[at])]
        old, new = tokens[at], rng.choice(alike)
        everywhere = rng.random() < 0.3
        tokens = [new if token == old and (everywhere or i == at) else token for i, token in enumerate(tokens)]
    else:
        donor = rng.choice([tokens, WORDS, *SAMPLES])
        start = rng.randrange(len(donor))
        tokens[at : at + rng.randrange(4)] = donor[start : start + rng.choice([0, 1, 2, 4, 8, 200])]
    return " ".join(tokens).replace("0 . 5 *", "0.5 *").encode()[:max_size]


def _kind(token: str) -> tuple[bool, bool]:
    return token[0].isdigit(), token[0].isalpha()


def check_text(data: bytes) -> None:
    try:
        layouts = parse(data.decode("utf-8", "surrogateescape"), "fuzz.layout")
    except LayoutcError as error:
        assert all(line.isprintable() for line in str(error).split("\n"))
        return
    for layout in layouts:
        check_layout(layout)


def check_layout(layout: Layout) -> None:
    assert re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", layout.name)
    text = canonical_text(layout)
    again = parse_standalone(text, "canonical")[-1]
    assert (digest(again), canonical_text(again)) == (digest(layout), text)
    blocks = reference.random_blocks(layout, layout.rows, layout.format.block_size, np.random.default_rng(0))
    assert np.array_equal(reference.unpack(layout, reference.pack(layout, blocks)), blocks)
    reference.dequantize(layout, blocks)


if __name__ == "__main__":
    atheris.Setup([sys.argv[0], "-len_control=0", *sys.argv[1:]], check_text, custom_mutator=mutate)
    atheris.Fuzz()
